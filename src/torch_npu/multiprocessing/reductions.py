from npusim.integration.sharing import rebuild_npu_tensor

__all__ = ["rebuild_npu_tensor"]
