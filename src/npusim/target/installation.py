"""npusim's place among the installed distributions."""

import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any


class _StandIn(metadata.Distribution):
    def __init__(self, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\nSummary: simulated by npusim\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[2] / path

    def find_spec(self, *request: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if (getattr(context, "name", None) or "").lower().replace("-", "_") == "torch_npu":
            yield self


def answer_for_torch_npu(version: str) -> None:
    """Libraries such as diffusers take `torch_npu` for missing unless `importlib.metadata` knows its version."""
    sys.meta_path.append(_StandIn(version))


def require_sole_owner() -> None:
    """Huawei's wheel writes to the same `torch_npu` folder, which leaves a mix of both packages' files."""
    for rival in metadata.distributions(name="torch-npu"):
        if isinstance(rival, _StandIn):
            continue
        raise ImportError(
            f"Huawei's torch-npu {rival.version} is installed beside npusim, and both provide `torch_npu`. "
            "Use separate environments: run `pip uninstall torch-npu npusim`, then install the one that you want."
        )
