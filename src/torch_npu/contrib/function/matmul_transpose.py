"""`matmul_transpose(a, b)` is `a @ b.mT`."""

from torch_npu.contrib.function import _matmul_transpose

matmul_transpose = _matmul_transpose.MatmulApply.apply
