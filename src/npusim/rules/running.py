"""Faults that no single call shows. `npusim check` finds them by watching the whole run."""

from npusim.rules.rule import Rule

STREAM_RACE = Rule(
    "stream-race",
    "Streams run in any order, so two that touch the same bytes, one of them writing, need a wait between them",
    "Wait in between: later.wait_stream(earlier), an event, or a collective's work.wait().",
    "pytorch:torch_npu/npu/_stream_check.py",
)
STREAM_REUSE = Rule(
    "stream-reuse",
    "Freed memory goes back to the stream that allocated it at once, even if another stream is still using it",
    "Call tensor.record_stream(stream) for the other stream, or wait for that stream before the tensor is freed.",
    "pytorch:torch_npu/npu/_stream_check.py",
    severity="warning",
)
HOST_SYNC = Rule(
    "host-sync",
    "Reading a value or a blocking copy stops the host until the stream is empty, which in a loop starves the chip",
    "Read values after the loop, and copy from pinned memory with non_blocking=True.",
    "pytorch:torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp",
    severity="warning",
)
OUT_OF_MEMORY = Rule(
    "out-of-memory",
    "A process cannot reserve more memory than the card has",
    "Use a smaller batch or dtype, recompute activations, or free tensors sooner.",
    "pytorch:torch_npu/csrc/core/npu/NPUCachingAllocator.cpp",
)
