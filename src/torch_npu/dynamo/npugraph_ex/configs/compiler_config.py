from torch_npu.dynamo._options import NPUGRAPH_EX, Options

__all__ = ["CompilerConfig"]


class CompilerConfig(Options):
    def __init__(self) -> None:
        super().__init__(NPUGRAPH_EX)
