"""The wrappers of the older kernels, which serve while JIT compile is on: by default, before the 910B."""

from typing import Any

from npusim.ops.aten.rules.kernels import parse_dtypes
from npusim.ops.aten.wrappers.declaration import Kernel, breaks
from npusim.ops.aten.wrappers.names import scalar_type
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import BEFORE_950
from npusim.target.errors import Code

_CURE = "Call torch.npu.set_compile_mode(jit_compile=False)."


def _rule(label: str, summary: str, file: str, program: str, **settings: Any) -> Rule:
    source = f"op-plugin:op_plugin/ops/aclops/{file}KernelNpu.cpp"
    proof = Proof(program, chip="310P")
    return Rule(f"jit.{label}", f"with JIT compile, {summary}", _CURE, source, BEFORE_950, proof=proof, **settings)


def _saying(message: str) -> Kernel:
    return lambda: message


DTYPES = _rule(
    "dtype",
    "`dot`, `histc`, `kthvalue`, `renorm` and the matrix products refuse some dtypes",
    "Kthvalue",
    "<<i64|i32>>(4).kthvalue(1)",
    code=(Code.TYPE, "OPS"),
)
_ALL = "floats f64 ints uints bool complex"
_REFUSED = {
    "mm mm.out": ("i8", "mm is not support int8 dtype"),
    "bmm bmm.out": ("i8", "bmm is not support int8 dtype"),
    "matmul": ("i8", "matmul is not support int8 dtype"),
    "dot dot.out": ("u8 i8 i32", "'dot_npu' not implemented for 'Int'"),
    "histc": (f"{_ALL} -f32 -f16 -i32", "histc input only supported Int32, Float16, Float32"),
    "kthvalue kthvalue.values": (f"{_ALL} -f32 -f16 -i32", "the type of input must be float16, float32, or int32"),
    "renorm renorm.out renorm_": (f"{_ALL} -f32 -f16", "Renorm only support float16 or float32 type."),
}
for _operators, (_words, _message) in _REFUSED.items():
    breaks(DTYPES, _operators, _saying(_message), dtypes=parse_dtypes(_words), dtypes_of=("self",), only_jit=True)

breaks(
    _rule(
        "same_dtype",
        "`equal` and `logical_and_` take only two tensors of one dtype",
        "Equal",
        "torch.equal(f32(4), <<f16|f32>>(4))",
        code=(Code.TYPE, "OPS"),
    ),
    "equal logical_and_",
    lambda self, other: (
        self.shape == other.shape
        and f"Expected object of scalar type {scalar_type(self.dtype)}, but got {scalar_type(other.dtype)}"
    ),
    mixed_dtypes=True,
    only_jit=True,
)
breaks(
    _rule(
        "adaptive_avg_pool3d",
        "`adaptive_avg_pool3d` pools only to one element",
        "AdaptiveAvgPool3d",
        "F.adaptive_avg_pool3d(f32(1, 4, 4, 4), <<2|1>>)",
    ),
    "_adaptive_avg_pool3d adaptive_avg_pool3d.out",
    lambda output_size: max(output_size) > 1 and "adaptive_avg_pool3d only support D=1 && H=1 && W=1 current!",
    only_jit=True,
)
breaks(
    _rule(
        "avg_pool2d",
        "the `divisor_override` of `avg_pool2d` is from 1 to 255",
        "AvgPool2d",
        "F.avg_pool2d(f32(1, 2, 2), 2, divisor_override=<<256|255>>)",
    ),
    "avg_pool2d avg_pool2d.out",
    lambda divisor_override: (
        divisor_override is not None
        and not 0 < divisor_override < 256
        and f"The value of divisor_override = {divisor_override} is invaild, only support [1, 255] at present."
    ),
    only_jit=True,
)

FALLBACK = _rule("fallback", "some more operators run on the CPU", "Sinc", "f32(4).<<sinc|sin>>()", severity="warning")
for _operators in ("gcd gcd.out", "isneginf isneginf.out", "isposinf isposinf.out", "nanmedian nanmedian.dim", "sinc"):
    _message = f"kernel [{_operators.split()[0]}] is not supported by NPU currently. Now this kernel is running on CPU."
    breaks(FALLBACK, _operators, _saying(_message), only_jit=True)
