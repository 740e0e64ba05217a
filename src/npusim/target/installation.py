"""npusim's place among the installed distributions."""

import os
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

_INSTALLER = "npusim\n"


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "npusim"
    return Path(os.environ.get("NPUSIM_CACHE_DIR") or default).expanduser().absolute()


def records(name: str, version: str) -> dict[str, str]:
    """The files that describe a distribution for which npusim stands in."""
    text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: simulated by npusim\n"
    return {"METADATA": text, "INSTALLER": _INSTALLER}


def is_provided(distribution: metadata.Distribution) -> bool:
    return distribution.read_text("INSTALLER") == _INSTALLER


class _StandIn(metadata.Distribution):
    def __init__(self, version: str) -> None:
        self._records = records("torch_npu", version)

    def read_text(self, filename: str) -> str | None:
        return self._records.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[2] / path

    def find_spec(self, *request: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if (getattr(context, "name", None) or "").lower().replace("-", "_") == "torch_npu":
            yield self


def answer_for_torch_npu(version: str) -> str:
    """Libraries such as diffusers take `torch_npu` for missing unless `importlib.metadata` knows its version.

    Gives the version that it will answer with, which is another if `npusim provide` chose one.
    """
    sys.meta_path.append(_StandIn(version))
    return metadata.version("torch_npu")


def require_sole_owner() -> None:
    """Huawei's wheel writes to the same `torch_npu` folder, which leaves a mix of both packages' files."""
    for rival in metadata.distributions(name="torch-npu"):
        if is_provided(rival):
            continue
        raise ImportError(
            f"Huawei's torch-npu {rival.version} is installed beside npusim, and both provide `torch_npu`. "
            "Use separate environments: run `pip uninstall torch-npu npusim`, then install the one that you want."
        )
