"""Batch normalisation that counts its batches in int32, which older chips add faster than int64."""

from typing import Any

from torch import nn


class _Int32Count(nn.modules.batchnorm._BatchNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked = self.num_batches_tracked.int()


class FastBatchNorm1d(_Int32Count, nn.BatchNorm1d):
    pass


class FastBatchNorm2d(_Int32Count, nn.BatchNorm2d):
    pass


class FastBatchNorm3d(_Int32Count, nn.BatchNorm3d):
    pass


class FastSyncBatchNorm(_Int32Count, nn.SyncBatchNorm):
    pass
