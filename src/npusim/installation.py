"""Checks of the environment that npusim is installed in."""

from importlib import metadata


def require_sole_owner() -> None:
    """Huawei's wheel writes to the same `torch_npu` folder, which leaves a mix of both packages' files."""
    for rival in metadata.distributions(name="torch-npu"):
        raise ImportError(
            f"Huawei's torch-npu {rival.version} is installed beside npusim, and both provide `torch_npu`. "
            "Use separate environments: run `pip uninstall torch-npu npusim`, then install the one that you want."
        )
