import pytest
import torch
from support import run_op
from torch.testing import assert_close

import torch_npu


def bits(mask):
    return ((mask.cpu()[:, None] >> torch.arange(8)) & 1).flatten()


@pytest.mark.parametrize(("name", "flags"), [("_npu_dropout", bits), ("_dropout_with_byte_mask", torch.Tensor.cpu)])
def test_the_mask_explains_the_result_and_the_gradient(name, flags):
    x = torch.randn(4000).npu().requires_grad_()
    result, mask = getattr(torch_npu, name)(x, 0.25)
    result.sum().backward()
    gain = flags(mask)[:4000] / 0.75
    assert gain.mean() == pytest.approx(1, abs=0.05)
    assert_close(result.cpu(), x.cpu() * gain)
    assert_close(x.grad.cpu(), gain)
    assert run_op(name, torch.ones(3, 5), 1.0)[0].count_nonzero() == 0


def test_masks_follow_the_device_seed_and_come_in_blocks_of_128():
    def draw():
        return torch_npu.npu_dropout_gen_mask([3, 50], 0.5, device="npu")

    torch.npu.manual_seed(1)
    first, second = draw(), draw()
    torch.npu.manual_seed(1)
    assert first.shape == (32,) and torch.equal(draw(), first) and not torch.equal(first, second)


def test_a_seeded_mask_depends_on_its_seed_and_offset():
    same, again, other = (run_op("_npu_dropout_gen_mask.Tensor", torch.ones(1), [999], 0.1, 7, at) for at in (0, 0, 4))
    assert torch.equal(same, again) and not torch.equal(same, other)
    assert bits(same).float().mean() == pytest.approx(0.9, abs=0.03)


def test_a_given_mask_is_applied():
    mask, x = torch.tensor([0b1001], dtype=torch.uint8), torch.ones(2, 2, requires_grad=True)
    assert run_op("npu_dropout_do_mask", x, mask, 0.5)[0].tolist() == [[2, 0], [0, 2]]
    with pytest.raises(RuntimeError, match="covers 8 elements"):
        torch_npu.npu_dropout_do_mask(torch.ones(9).npu(), mask.npu(), 0.5)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch_npu._npu_dropout(x.npu(), 1.5)


def test_byte_mask_dropout_acts_only_in_training():
    x = torch.ones(200).npu().requires_grad_()
    assert torch.equal(torch_npu.dropout_with_byte_mask(x, 0.5, False), x)
    result = torch_npu.dropout_with_byte_mask(x, 0.5, True)
    assert result.unique().tolist() == [0, 2]
    assert_close(torch.autograd.grad(result.sum(), x)[0], result)


def test_dropout_with_add_softmax():
    scores, bias, grad = torch.randn(3, 2, 4, 8)
    run_op("npu_dropout_with_add_softmax", scores, bias, 0.5, 0.25, -1)
    leaf = scores.npu().requires_grad_()
    mask, probabilities, result = torch_npu.npu_dropout_with_add_softmax(leaf, bias.npu(), 0.5, 0.25, -1)
    result.backward(grad.npu())
    expected = (bias + 0.5 * scores.requires_grad_()).softmax(-1)
    dropped = expected * mask.cpu()[:64].view(2, 4, 8) / 0.75
    dropped.backward(grad)
    assert_close((probabilities, result, leaf.grad), (expected, dropped, scores.grad), check_device=False)
    with pytest.raises(RuntimeError, match="prob below 1"):
        torch_npu.npu_dropout_with_add_softmax(leaf, leaf, 1, 1.0, -1)


def test_each_replay_of_a_graph_draws_a_new_mask():
    graph, masks = torch.npu.NPUGraph(), []
    with torch.npu.graph(graph):
        mask = torch_npu.npu_dropout_gen_mask([4096], 0.25, device="npu")
    for _ in range(2):
        graph.replay()
        masks.append(bits(mask))
    assert not torch.equal(*masks)
    assert masks[1].float().mean() == pytest.approx(0.75, abs=0.05)
