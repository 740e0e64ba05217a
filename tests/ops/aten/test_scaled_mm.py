import pytest
import torch
from support import to_npu

A, B = (torch.linspace(-2, 2, 512).view(shape).to(torch.float8_e4m3fn) for shape in ((16, 32), (32, 16)))
ONE = torch.ones(())


@pytest.mark.parametrize("shapes", [((), ()), ((16, 1), (1, 16))])
def test_scales_by_tensor_and_by_row(use_chip, shapes):
    use_chip("950")
    left, right, bias = *map(torch.rand, shapes), torch.randn(16).half()
    found = torch._scaled_mm(*to_npu((A, B, left, right, bias)), out_dtype=torch.float16)
    torch.testing.assert_close(found.cpu(), ((A.double() * left) @ (B.double() * right) + bias).half())


@pytest.mark.skipif(not hasattr(torch, "_scaled_mm_v2"), reason="newer than this torch")
def test_the_second_form(use_chip):
    use_chip("950")
    a, b, scale = to_npu((A, B, ONE / 2))
    found = torch._scaled_mm_v2(a, b, [scale], [0], [], [scale], [0], [], None, torch.float32)
    torch.testing.assert_close(found.cpu(), A.float() @ B.float() / 4)


@pytest.mark.parametrize(
    ("chip", "arguments", "message"),
    [
        ("910B", (A, B, ONE, ONE), "_scaled_mm.chip"),
        ("950", (A.half(), B, ONE, ONE), "mat_a must be float8"),
        ("950", (A, A, ONE, ONE), "shapes cannot be multiplied"),
        ("950", (A, B, ONE, ONE, torch.ones(16).half()), "Bias must be BFloat16"),
    ],
)
def test_refusals(use_chip, chip, arguments, message):
    use_chip(chip)
    with pytest.raises(RuntimeError, match=message):
        torch._scaled_mm(*to_npu(arguments), out_dtype=torch.bfloat16)
