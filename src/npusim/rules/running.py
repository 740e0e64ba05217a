"""Faults that no single call shows. `npusim check` finds them by watching the whole run."""

from npusim.rules.proof import Proof
from npusim.rules.rule import Rule

STREAM_RACE = Rule(
    "stream-race",
    "Streams run in any order, so two that touch the same bytes, one of them writing, need a wait between them",
    "Wait in between: later.wait_stream(earlier), an event, or a collective's work.wait().",
    "pytorch:torch_npu/npu/_stream_check.py",
    proof=Proof(
        """
            x, side = f32(4), torch.npu.Stream()
            x.add_(1)
            <<|side.wait_stream(torch.npu.current_stream())>>
            with torch.npu.stream(side):
                x.mul_(2)
            torch.npu.synchronize()
        """,
        watched=True,
    ),
)
STREAM_REUSE = Rule(
    "stream-reuse",
    "Freed memory goes back to the stream that allocated it at once, even if another stream is still using it",
    "Call tensor.record_stream(stream) for the other stream, or wait for that stream before the tensor is freed.",
    "pytorch:torch_npu/npu/_stream_check.py",
    severity="warning",
    proof=Proof(
        """
            x, side = f32(1024), torch.npu.Stream()
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                y = x * 2
            <<|x.record_stream(side)>>
            del x
            z = torch.zeros(1024, device="npu")
            torch.npu.synchronize()
        """,
        watched=True,
    ),
)
HOST_RACE = Rule(
    "host-race",
    "A `non_blocking` copy uses its pinned memory until the host has waited for it",
    "Wait first: torch.npu.synchronize(), or an event recorded after the copy. Or drop non_blocking=True.",
    "verl-project/verl#3222",
    proof=Proof(
        """
            y = f32(4).to("cpu", non_blocking=True)
            <<|torch.npu.synchronize()>>
            y.sum()
        """,
        watched=True,
    ),
)
EARLY_ARRAY = Rule(
    "early-array",
    "`numpy()` does not wait for a `non_blocking` copy, so its array holds the values only once the host has waited",
    "This is safe if the program waits before it reads the array. Otherwise call torch.npu.synchronize() first.",
    "verl-project/verl#3222",
    severity="warning",
    proof=Proof(
        """
            y = f32(4).to("cpu", non_blocking=True)
            <<|torch.npu.synchronize()>>
            y.numpy()
        """,
        watched=True,
    ),
)
HOST_SYNC = Rule(
    "host-sync",
    "Reading a value or a blocking copy stops the host until the stream is empty, which in a loop starves the chip",
    "Read values after the loop, and copy from pinned memory with non_blocking=True.",
    "pytorch:torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp",
    severity="warning",
    proof=Proof(
        """
            x, total = f32(4), 0
            for step in range(30):
                total += x.sum()<<.item()|>>
        """,
        watched=True,
    ),
)
OUT_OF_MEMORY = Rule(
    "out-of-memory",
    "A process cannot reserve more memory than the card has",
    "Use a smaller batch or dtype, recompute activations, or free tensors sooner.",
    "pytorch:torch_npu/csrc/core/npu/NPUCachingAllocator.cpp",
    proof=Proof(
        """
            size = torch.npu.get_device_properties(0).total_memory
            torch.empty(size <<* 2|// 1024>>, dtype=torch.uint8, device="npu")
        """,
        watched=True,
    ),
)
