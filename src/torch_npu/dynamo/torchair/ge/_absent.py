from collections.abc import Callable
from typing import NoReturn


def node_maker(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"npusim does not simulate CANN's graph engine, which torchair.ge.{name} builds a graph for. "
            "Call the operator itself: under torch.compile it runs as it is, without its converter."
        )

    return refuse
