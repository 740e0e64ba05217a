"""Stands in for `vllm_ascend.vllm_ascend_C`, whose import registers `torch.ops._C_ascend`."""

from npusim.integration.patches import extensions

extensions.explain_missing("_C_ascend")
