"""Samples of the normalisations."""

import torch

from npusim.ops.samples import Calls, call, floats, samples


@samples("npu_rms_norm", "npu_gemma_rms_norm")
def _rms_norm() -> Calls:
    yield call(floats(2, 3, 8), floats(8))
    yield call(floats(8, 4, dtype=torch.float32).t(), floats(4, 8, dtype=torch.float32), 1e-5)
