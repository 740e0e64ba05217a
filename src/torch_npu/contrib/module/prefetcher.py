"""Copying the next batch to the device while the current one is in use."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torch_npu import npu


class Prefetcher:
    """`next()` gives an input and its target on the device, and two Nones at the end."""

    def __init__(self, loader: Iterable[Any], stream: npu.Stream | None = None) -> None:
        self.loader = iter(loader)
        self.stream = npu.Stream() if stream is None else stream
        self.preload()

    def preload(self) -> None:
        batch = next(self.loader, (None, None))
        with npu.stream(self.stream):
            self.next_input, self.next_target = (x if x is None else x.npu(non_blocking=True) for x in batch)

    def next(self) -> tuple[Tensor | None, Tensor | None]:
        npu.current_stream().wait_stream(self.stream)
        batch = self.next_input, self.next_target
        for tensor in batch:
            if tensor is not None:
                tensor.record_stream(npu.current_stream())
        self.preload()
        return batch
