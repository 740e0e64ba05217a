import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_policies(low):
    wide = torch.ones(2, 2, device="npu")
    narrow = wide.to(low)
    with torch.autocast("npu", low):
        assert {result.dtype for result in (wide @ wide, F.linear(wide, wide), narrow.relu())} == {low}
        assert {result.dtype for result in (narrow.exp(), narrow.sum(), narrow.softmax(0))} == {torch.float32}
        assert narrow.sum(dtype=low).dtype == F.rms_norm(narrow, [2]).dtype == low
        assert torch.dot(wide[0], narrow[0]).dtype == (wide.cpu() @ wide.cpu()).dtype == torch.float32


def test_the_default_is_float16_and_cpu_autocast_stays_on_the_cpu():
    x = torch.ones(2, 2, device="npu")
    with torch.npu.amp.autocast():
        assert (x @ x).dtype == torch.float16
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32


def test_binary_cross_entropy_is_refused():
    x = torch.full([2], 0.5, device="npu")
    with torch.autocast("npu"):
        assert F.binary_cross_entropy_with_logits(x, x).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)


def train(scaler, factors):
    weight = torch.ones(1, 1, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for factor in factors:
        optimizer.zero_grad()
        with torch.autocast("npu"):
            loss = (weight @ torch.full_like(weight, factor)).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight.item(), scaler.get_scale()


@pytest.mark.parametrize("chip", ["910B", "910A"])
def test_the_scaler_skips_a_step_that_overflows(use_chip, chip):
    use_chip(chip)
    assert train(torch.npu.amp.GradScaler(init_scale=1024), [1, 1000, 1]) == (0.5, 512)


def test_one_overflow_skips_every_optimizer():
    scaler, weights = torch.npu.amp.GradScaler(), [torch.ones(1, device="npu", requires_grad=True) for _ in range(2)]
    scaler.scale(weights[0] * torch.inf + weights[1]).backward()
    for optimizer in [torch.optim.SGD([weight], lr=1) for weight in weights]:
        scaler.step(optimizer)
    assert [weight.item() for weight in weights] == [1, 1]


def test_torchs_own_scaler_grows():
    assert train(torch.amp.GradScaler("npu", init_scale=4, growth_interval=2), [1, 1]) == (0.5, 8)


def test_a_fixed_scale():
    assert train(torch.npu.amp.GradScaler(init_scale=4, growth_interval=1, dynamic=False), [1, 1]) == (0.5, 4)


def test_overflow_checks(use_chip):
    large = torch.full([2], 12.0, dtype=torch.float16, device="npu")
    assert torch.npu.utils.npu_check_overflow(large.exp()) and not torch.npu.utils.npu_check_overflow(large)
    with pytest.raises(RuntimeError, match="use npu_check_overflow"):
        torch.npu.get_npu_overflow_flag()
    use_chip("910A")
    torch.npu.clear_npu_overflow_flag()
    assert (large + large).tolist() == [24, 24] and not torch.npu.get_npu_overflow_flag()
    assert large.exp().tolist() == [65504, 65504] and torch.npu.get_npu_overflow_flag()


def test_a_disabled_scaler_takes_every_call_and_steps_plainly():
    weight = torch.ones(2, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=0.25), torch.npu.amp.GradScaler(enabled=False)
    scaler.scale(weight.sum() * 2).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    scaler.load_state_dict(scaler.state_dict())
    assert weight.tolist() == [0.5, 0.5] and scaler.get_scale() == 1


def test_the_scaler_says_what_it_does(capsys):
    train(torch.npu.amp.GradScaler(init_scale=1024, growth_interval=1), [1000, 1])
    assert capsys.readouterr().out.splitlines() == [
        "Gradient overflow. Skipping step",
        "Loss scaler reducing loss scale to 512.0",
        "Loss scaler increasing loss scale to 1024.0",
    ]


def test_float16_gradients_are_a_type_error():
    weight, scaler = torch.ones(1, device="npu").half().requires_grad_(), torch.npu.amp.GradScaler()
    scaler.scale(weight.sum()).backward()
    with pytest.raises(TypeError, match="FP16 gradients"):
        scaler.step(torch.optim.SGD([weight]))
