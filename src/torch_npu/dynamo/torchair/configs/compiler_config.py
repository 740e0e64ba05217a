from torch_npu.dynamo._options import TORCHAIR, Options

__all__ = ["CompilerConfig"]


class CompilerConfig(Options):
    def __init__(self) -> None:
        super().__init__(TORCHAIR)
