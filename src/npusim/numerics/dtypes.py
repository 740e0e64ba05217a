"""Groups of dtypes, and the names and integer codes that CANN gives them."""

import torch

from npusim.target.dtype_numbers import DTYPE_NAMES

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)

# Types that operators take as plain integers: 256 plus CANN's code.
INT4 = 285
HIFLOAT8 = 290
FLOAT8_E5M2 = 291
FLOAT8_E4M3FN = 292
FLOAT8_E8M0FNU = 293
FLOAT4_E2M1FN_X2 = 296
FLOAT4_E1M2FN_X2 = 297
CANN_TYPES = {
    "float32": 256,
    "float16": 257,
    "int8": 258,
    "int32": 259,
    "uint8": 260,
    "int16": 262,
    "uint16": 263,
    "uint32": 264,
    "int64": 265,
    "uint64": 266,
    "float64": 267,
    "bool": 268,
    "complex64": 272,
    "complex128": 273,
    "bfloat16": 283,
    "int4": INT4,
    "complex32": 289,
    "hifloat8": HIFLOAT8,
    "float8_e5m2": FLOAT8_E5M2,
    "float8_e4m3fn": FLOAT8_E4M3FN,
    "float8_e8m0fnu": FLOAT8_E8M0FNU,
    "float4_e2m1fn_x2": FLOAT4_E2M1FN_X2,
    "float4_e1m2fn_x2": FLOAT4_E1M2FN_X2,
}

SCALAR_TYPES = {number: getattr(torch, name) for number, name in DTYPE_NAMES.items()}

_IRREGULAR_CANN_NAMES = {torch.float32: "DT_FLOAT", torch.float64: "DT_DOUBLE"}


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cann_name(dtype: torch.dtype) -> str:
    return _IRREGULAR_CANN_NAMES.get(dtype) or f"DT_{short_name(dtype).upper()}"


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the precision that the chip computes in: float32, or float64 if it has that already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
