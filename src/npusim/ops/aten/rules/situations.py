"""Rules about making and copying tensors. The core has kernels of its own for these, and asks here."""

from npusim.device import options
from npusim.rules.rule import Rule

DOUBLE_CAST = Rule(
    "float64-cast",
    "`.double()` and `.to(torch.float64)` on the device give float32",
    "Do float64 work on the CPU: x.cpu().double().",
    "pytorch:torch_npu/csrc/aten/common/ToKernelNpu.cpp",
    severity="warning",
    proof="f16(4).<<double|float>>()",
)
CHANNELS_LAST = Rule(
    "channels-last",
    "`to`, `empty` and `contiguous` refuse `channels_last`: only a contiguous memory format is supported for creating "
    "an NPU tensor",
    "Leave out memory_format; the chip picks its own layouts.",
    "pytorch:torch_npu/csrc/aten/common/ToKernelNpu.cpp",
    proof="f32(1, 2, 3, 3).to(memory_format=torch.<<channels_last|contiguous_format>>)",
)
COMPLEX_WITH_JIT = Rule(
    "complex-with-jit-compile",
    "complex tensors cannot be allocated while JIT compile is on",
    "Call torch.npu.set_compile_mode(jit_compile=False).",
    "pytorch:torch_npu/csrc/aten/common/TensorFactories.cpp",
    proof="""
        torch.npu.set_compile_mode(jit_compile=<<True|False>>)
        torch.empty(4, dtype=torch.complex64, device="npu")
    """,
)


def consult(situation: str, operator: str) -> bool:
    """Apply the rule for a situation. True if the core must act as the chip does, not as the CPU does."""
    if situation == "double_cast":
        DOUBLE_CAST.broken("Device do not support double dtype now, dtype cast replace with float.")
        return DOUBLE_CAST.active
    if situation == "channels_last":
        if operator == "aten::empty":
            CHANNELS_LAST.broken("Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor")
        elif operator != "aten::clone":
            CHANNELS_LAST.broken("Only contiguous_format or preserve_format is supported.")
        return CHANNELS_LAST.active
    if options.compiles_just_in_time():
        COMPLEX_WITH_JIT.broken("Current settings do not support Complex dtype.")
    return False
