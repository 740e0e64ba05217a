"""Stands in for `vllm_ascend.vllm_ascend_C`, whose import registers `torch.ops._C_ascend`.

Many of these operators are the project's own variants of CANN's. The limits of those kernels are not published, so no
chip rule applies to an adapter.
"""

from npusim.integration.patches import extensions
from npusim.integration.projects.vllm_ascend import (  # noqa: F401
    attention,
    caches,
    drafting,
    experts,
    layers,
    linear_attention,
    lora,
    prologue,
    runtime,
)

extensions.explain_missing("_C_ascend")
