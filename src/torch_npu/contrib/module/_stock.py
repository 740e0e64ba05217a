"""Random tensors that are drawn on a side stream, one pass of a model ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from torch_npu import npu


@contextmanager
def aside(stream: npu.Stream) -> Iterator[None]:
    """Work on `stream`, after what the current stream has been given and before what it is given next."""
    stream.wait_stream(npu.current_stream())
    with npu.stream(stream):
        yield
    npu.current_stream().wait_stream(stream)


class Stock:
    """Tensors of one kind. A request that finds none gets None, and has one more drawn from then on."""

    def __init__(self, draw: Callable[[], Tensor]) -> None:
        self.draw, self.wanted = draw, 0
        self.ready: deque[Tensor] = deque()

    def take(self) -> Tensor | None:
        if self.ready:
            return self.ready.popleft()
        self.wanted += 1
        return None


def refill(stocks: Iterable[Stock], stream: npu.Stream) -> None:
    with aside(stream):
        for stock in stocks:
            stock.ready.extend([stock.draw() for _ in range(stock.wanted - len(stock.ready))])
