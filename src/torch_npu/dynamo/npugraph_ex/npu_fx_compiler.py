"""The compiler as an object, which vllm-ascend wraps to keep the code that it generates. Here there is none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.fx import GraphModule

from torch_npu.dynamo import _backend
from torch_npu.dynamo._options import Options


@dataclass
class _CompiledFxArtifacts:
    py_code: str | None = None


@dataclass(eq=False)
class _CompiledFxGraph:
    runner: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.runner(*args)

    def get_code(self) -> None:
        return None

    @staticmethod
    def load_artifacts(artifacts: _CompiledFxArtifacts) -> NoReturn:
        raise NotImplementedError(
            "npusim cannot run code that npugraph_ex generated for a real chip. "
            "Delete the compile cache that holds it, or choose another folder (VLLM_CACHE_ROOT, for vLLM)."
        )


@dataclass(eq=False)
class _NpuFxCompiler:
    config: Options

    def __call__(self, gm: GraphModule, example_inputs: Any) -> _CompiledFxGraph:
        return self._get_compiled_gm(gm, example_inputs)

    def _get_compiled_gm(self, gm: GraphModule, example_inputs: Any) -> _CompiledFxGraph:
        return _CompiledFxGraph(_backend.compile_aten(gm, example_inputs, self.config))
