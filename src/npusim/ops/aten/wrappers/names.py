"""How upstream's messages print a dtype."""

import torch

_CPP_NAMES = {
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.complex64: "c10::complex<float>",
    torch.complex128: "c10::complex<double>",
}


def scalar_type(dtype: torch.dtype) -> str:
    """As in `Float` or `Long`."""
    return torch.empty(0, dtype=dtype, device="cpu").type().removeprefix("torch.").removesuffix("Tensor")


def cpp_type(dtype: torch.dtype) -> str:
    """As in `float` or `c10::Half`."""
    return _CPP_NAMES.get(dtype) or scalar_type(dtype).lower()
