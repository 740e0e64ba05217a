"""The backend's classes, under the names that upstream's extension module gives them."""

from npusim.hccl.backend import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]


def _is_support_hccl_comm_name() -> bool:
    return True
