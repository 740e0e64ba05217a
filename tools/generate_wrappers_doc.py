"""Write docs/wrappers.md from ops/aten/wrappers. With --check, only say whether it is up to date."""

import collections
import inspect
import textwrap

from pages import cell, publish, table

import torch_npu  # noqa: F401
from npusim.ops.aten import support
from npusim.ops.aten.rules import float64
from npusim.ops.aten.wrappers import attention, dropout, recurrent
from npusim.ops.aten.wrappers.declaration import DIFFERENCES
from npusim.rules.rule import Rule

PREFACE = """\
# ATen's operators on the chip

<!-- Written by tools/generate_wrappers_doc.py. Change src/npusim/ops/aten/wrappers, then run `make docs`. -->

Upstream has a C++ *wrapper* for {count} of ATen's operators. It checks the arguments, allocates the results and calls a
CANN kernel. This page lists where a wrapper differs from the CPU, and whether npusim follows it. It was made by reading
upstream's source, not by running a chip. The dtypes that each kernel takes are among the [rules](rules.md).

`npusim explain RULE` shows a rule's source and an example. `NPUSIM_RULES=off` gives the CPU's behaviour for everything
under "Followed". With JIT compile on, which is the default before the 910B, most operators have another wrapper: then
the `jit.` rules apply, and of the others only those that hold for both.

## Followed

A rule under *gives* changes a result's dtype, shape or strides, and says nothing, as on the chip.

{followed}
## Not followed

{unfollowed}
## No difference found

Beyond what all wrappers share: the dtypes of their kernels, contiguous results, and the refusal of CPU tensors.

{rest}
"""

# Rules that a replacement breaks by itself, and those that are declared elsewhere.
OTHER_RULES = {
    "scaled_dot_product_attention": [rule for rule in vars(attention).values() if isinstance(rule, Rule)],
    "native_dropout": [dropout.SECOND_GRADIENT],
    "_pad_packed_sequence": [recurrent.UNPADDED, recurrent.PADDING_IGNORED],
    "sort": [float64.STABLE_SORT],
    "upsample_bilinear2d": [float64.BILINEAR],
}
WARNING_REPLACEMENTS = ("fused_adamw.scaler", "packed_sequence.gru")

NOT_FOLLOWED = {
    "scaled_dot_product_attention": "A mask that broadcasts over the queries is expanded, and so takes more memory.",
    "gelu": "The values are always those of `approximate='tanh'`.",
    "binary_cross_entropy_with_logits": "The target gets no gradient.",
    "_pack_padded_sequence": "The gradient is torch's formula, which does not expect the padding.",
    "lstm": "There is no dropout between layers.",
    "native_dropout": "The mask is bits under `inference_mode`, transforms and dispatch modes too.",
    "native_layer_norm_backward native_batch_norm_backward": "The parameters' gradients are float32, until autograd "
    "casts them.",
    "_embedding_bag _embedding_bag_forward_only _ctc_loss": "What only the gradient reads has other shapes.",
    "_fft_c2c _fft_c2r _fft_r2c": "Results have other strides.",
    "cat": "If every tensor is empty and has one dimension, the result has the dtype of the first.",
    "resize_as_": "It refuses `channels_last`.",
    "logspace": "It warns of a base below 0 with bounds that are no integers.",
    "linalg_vector_norm": "For a complex input, the result is allocated complex.",
}


def packet(name: str) -> str:
    """An operator's in-place form counts as the operator."""
    found = name.removeprefix("aten::").partition(".")[0]
    return found if found.endswith("__") else found.removesuffix("_")


def column(rule: Rule, changes_results: bool) -> str:
    if rule.severity == "error":
        return "refuses"
    return "gives" if changes_results and rule.id not in WARNING_REPLACEMENTS else "warns"


def followed() -> dict[str, dict[str, dict[str, None]]]:
    rows: dict[str, dict[str, dict[str, None]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for name, differences in DIFFERENCES.items():
        for each in differences:
            if each.rule:
                rows[packet(name)][column(each.rule, each.kind != "checks")][f"`{each.rule.id}`"] = None
            else:
                rows[packet(name)]["also"][cell(inspect.getdoc(each.function) or "")] = None
    for name, rules in OTHER_RULES.items():
        for rule in rules:
            rows[name][column(rule, False)][f"`{rule.id}`"] = None
    return rows


def quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def render() -> str:
    heading = ("operators", "refuses", "warns", "gives", "also")
    rows, alike = followed(), collections.defaultdict(list)
    for name in sorted(rows):
        alike[tuple(", ".join(rows[name][key]) for key in heading[1:])].append(name)
    wrapped = {packet(name) for name in support.having("kernel")}
    rest = wrapped - rows.keys() - {packet(name) for names in NOT_FOLLOWED for name in names.split()}
    return PREFACE.format(
        count=len(wrapped),
        followed=table(heading, ([quoted(names), *cells] for cells, names in alike.items())),
        unfollowed=table(
            ("operators", "on the chip"), ([quoted(names.split()), cell(text)] for names, text in NOT_FOLLOWED.items())
        ),
        rest=textwrap.fill(quoted(sorted(rest)), 120),
    )


if __name__ == "__main__":
    publish("wrappers.md", render())
