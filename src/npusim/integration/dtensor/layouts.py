"""The operators that take DTensors on the chip, and the dimensions along which each splits."""

from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from torch import Tensor

from npusim.device.calls import Arguments, tensors_in
from npusim.integration.dtensor.dispatch import splits
from npusim.integration.dtensor.split import WHOLE, Gradient, Layout


def _every(tensor: Tensor, *, but_last: int = 0) -> str:
    """A letter for each dimension. Capitals, so that they differ from those written out below."""
    return ascii_uppercase[: max(tensor.dim() - but_last, 0)] + WHOLE * but_last


def _backward(forward: Layout, given: dict[str, Any], *of: str) -> Layout:
    """`given` are the further inputs, and `of` the arguments whose gradients come out."""
    return replace(forward, inputs=forward.inputs | given, outputs=[Gradient(name) for name in of])


@splits("npu_dtype_cast", "_npu_dtype_cast", "npu_dtype_cast_backward", "_npu_dtype_cast_backward")
@splits("fast_gelu", "npu_fast_gelu", "npu_fast_gelu_backward", "npu_apply_adam_w.out")
def _pointwise(arguments: Arguments) -> Layout:
    names = [name for name in ("var", "m", "v", "self", "grad", "max_grad_norm") if tensors_in(arguments.get(name))]
    letters = _every(arguments[names[0]])
    return Layout(dict.fromkeys(names, letters), [letters])


@splits("npu_transpose")
def _transpose(self: Tensor, perm: list[int]) -> Layout:
    return Layout({"self": _every(self)}, ["".join(_every(self)[dim] for dim in perm)])


@splits("npu_layer_norm_eval")
def _layer_norm(input: Tensor, normalized_shape: list[int]) -> Layout:
    rows = _every(input, but_last=len(normalized_shape))
    return Layout({"input": rows}, [rows])


@splits("npu_rms_norm")
def _rms_norm(self: Tensor, gamma: Tensor) -> Layout:
    rows = _every(self, but_last=gamma.dim())
    return Layout({"self": rows}, [rows])


@splits("npu_rms_norm_backward")
def _rms_norm_backward(self: Tensor, gamma: Tensor) -> Layout:
    forward = _rms_norm(self, gamma)
    return _backward(forward, dict.fromkeys(("dy", "rstd"), forward.inputs["self"]), "self", "gamma")


@splits("npu_add_rms_norm")
def _add_rms_norm(x1: Tensor, gamma: Tensor) -> Layout:
    rows = _every(x1, but_last=gamma.dim())
    return Layout({"x1": rows, "x2": rows}, [rows])


@splits("npu_rotary_mul")
def _rotary(self: Tensor) -> Layout:
    rows = _every(self, but_last=1)
    return Layout(dict.fromkeys(("self", "r1", "r2"), rows), [rows])


@splits("npu_rotary_mul_backward")
def _rotary_backward(self: Tensor) -> Layout:
    return _backward(_rotary(self), {"grad": _every(self, but_last=1)}, "self", "r1", "r2")


@splits("npu_swiglu", "npu_swiglu_backward")
def _swiglu(self: Tensor, dim: int) -> Layout:
    others = "".join(WHOLE if dim in (axis, axis - self.dim()) else letter for axis, letter in enumerate(_every(self)))
    return Layout({"self": others, "grad_output": others}, [others])


@splits("npu_conv2d")
def _convolution(groups: int) -> Layout:
    channel = "c" if groups == 1 else WHOLE
    return Layout({"input": "b...", "weight": f"{channel}...", "bias": channel}, [f"b{channel}.."])


@splits("npu_conv2d_backward")
def _convolution_backward(groups: int) -> Layout:
    forward = _convolution(groups)
    backward = _backward(forward, {"grad_output": forward.outputs[0]}, "input", "weight")
    return replace(backward, outputs=[*backward.outputs, forward.inputs["bias"]], summed="b")


@splits("npu_cross_entropy_loss")
def _cross_entropy(reduction: str, return_zloss: bool) -> Layout:
    if reduction == "mean" or return_zloss:  # a mean of the ranks' means is wrong when targets are ignored
        return Layout({}, [""])
    return Layout({"input": "b.", "target": "b"}, ["b" if reduction == "none" else "", "b.", ""], summed="b")


@splits("npu_bmmV2")
def _batched_product(self: Tensor, mat2: Tensor, output_sizes: list[int]) -> Layout:
    if output_sizes or min(self.dim(), mat2.dim()) < 2:
        return Layout({}, [""])
    batch = ascii_uppercase[: max(self.dim(), mat2.dim()) - 2]
    return Layout({"self": f"{batch}mk", "mat2": f"{batch}kn"}, [f"{batch}mn"], summed="k")


@splits("npu_grouped_matmul", "npu_grouped_matmul.List")
def _grouped_product(arguments: Arguments, x: list[Tensor], weight: list[Tensor], group_type: int | None) -> Layout:
    extras = {name for name, value in arguments.items() if tensors_in(value)} - {"x", "weight", "group_list"}
    if extras - {"bias"} or group_type not in (None, -1, 0) or arguments["act_type"] or not x:
        return Layout({}, [""])
    k = WHOLE if extras else "k"  # each rank would add the bias
    apart = arguments["group_list"] is None and len(x) == len(weight) > 1 and arguments["split_item"] in (None, 0, 1)
    rows = _every(x[0])[:-1] if apart else WHOLE
    return Layout({"x": rows + k, "weight": f"{k}n", "bias": "n"}, [f"{rows}n"], summed="k")


@splits("npu_grouped_matmul_add_")
def _grouped_product_add() -> Layout:
    return Layout({"self": "n", "weight": "n"}, ["n"])


@splits("npu_moe_token_permute")
def _permute() -> Layout:
    return Layout({"tokens": "h"}, ["h", ""])


@splits("npu_moe_token_permute_grad", "npu_moe_token_permute_grad_v2")
def _permute_backward() -> Layout:
    return Layout({"grad_permuted_tokens": "h", "tokens": "h"}, ["h"])


@splits("npu_moe_token_unpermute", "_npu_moe_token_unpermute")
def _unpermute() -> Layout:
    return Layout({"permuted_tokens": "h"}, ["h"])


@splits("npu_moe_token_unpermute_grad", "npu_moe_token_unpermute_grad_v2")
def _unpermute_backward() -> Layout:
    return Layout({"grad_unpermuted_tokens": "h", "permuted_tokens": "h"}, ["h", Gradient("probs")])


@splits("npu_fusion_attention", "npu_fusion_attention_v3")
def _attention(arguments: Arguments, input_layout: str, keep_prob: float) -> Layout:
    extras = (arguments[name] for name in ("pse", "padding_mask", "prefix", "actual_seq_qlen", "sink"))
    if keep_prob < 1 or any(extra is not None for extra in extras):
        return Layout({}, [""], plain=True)
    tokens = "".join(letter if letter in "BN" else WHOLE for letter in input_layout)
    scores = "BN.." if "N" in tokens else "B..."

    def heads(local: Arguments) -> Arguments:
        if "N" not in tokens or arguments["head_num"] != arguments["query"].shape[tokens.index("N")]:
            return {}  # the operator reports a wrong count
        return {"head_num": local["query"].shape[tokens.index("N")]}

    inputs = dict.fromkeys(("query", "key", "value"), tokens) | {"atten_mask": scores}
    return Layout(inputs, [tokens, scores], even="N", plain=True, localise=heads)


@splits("npu_fusion_attention_grad", "npu_fusion_attention_grad_v3")
def _attention_backward(arguments: Arguments, input_layout: str, keep_prob: float) -> Layout:
    forward = _attention(arguments, input_layout, keep_prob)
    given = dict.fromkeys(("dy", "attention_in"), forward.outputs[0])
    given |= dict.fromkeys(("softmax_max", "softmax_sum"), forward.outputs[-1])
    return _backward(forward, given, "query", "key", "value", "pse", "sink")


@splits("npu_all_gather_base_mm")
def _gather_and_multiply() -> Layout:
    return Layout({"x2": "n", "bias": "n", "x2_scale": "n"}, ["n", ""], fixed={"self": 0, "x1_scale": 0})


@splits("npu_mm_reduce_scatter_base")
def _multiply_and_scatter() -> Layout:
    return Layout({}, [""], fixed={"self": 1, "x1_scale": 1, "x2": 0, "x2_scale": 0, "bias": 0, 0: 0})
