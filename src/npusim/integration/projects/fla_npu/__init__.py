"""Stands in for `fla_npu.ops.ascendc`, and its parents. From 0.35, vllm-ascend imports it whatever the model.

Only models with linear attention call these, and none has an adapter yet.
"""

from npusim.integration.adapters import Extension

_kernels = Extension("fla_npu")

causal_conv1d_fn = _kernels.causal_conv1d_fn
causal_conv1d_update = _kernels.causal_conv1d_update
chunk_kda_fwd = _kernels.chunk_kda_fwd
recurrent_gated_delta_rule = _kernels.recurrent_gated_delta_rule
recurrent_kda = _kernels.recurrent_kda
