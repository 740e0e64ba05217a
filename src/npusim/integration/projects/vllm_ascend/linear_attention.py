"""The gated delta networks of Qwen3-Next and Qwen3.5: a short convolution, then the delta rule by step or by chunk."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from npusim.integration.adapters import adapter
from npusim.integration.projects.vllm_ascend.variants import as_torch_npu
from npusim.numerics.preconditions import given, has_values, require_choice, require_range, require_values
from npusim.numerics.shapes import require_shapes
from npusim.ops.quant.arguments import plus
from npusim.ops.registry import Tensors
from npusim.target.errors import require

_PREFILL, _DECODE = range(2)
_CHUNK = 64


def _stretches(name: str, bounds: list[int], count: int) -> list[slice]:
    is_rising = all(low <= high for low, high in itertools.pairwise([0, *bounds, count]))
    require_values(is_rising, f"{name} must rise within 0 to {count}, but is {bounds}")
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


@adapter(
    """_C_ascend::npu_causal_conv1d_custom(Tensor output, Tensor x, Tensor weight, Tensor conv_state, Tensor? bias_opt,
    Tensor? query_start_loc_opt, Tensor? cache_indices_opt, Tensor? initial_state_mode_opt,
    Tensor? num_accepted_tokens_opt, int activation_mode, int pad_slot_id, int run_mode) -> (Tensor output)""",
    shapes="x[T,C] output[T,C] weight[_+,C] conv_state[_,_,C] bias_opt[C] query_start_loc_opt[_+]",
    writes=("output", "conv_state"),
)
def npu_causal_conv1d_custom(
    output: Tensor,
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    bias_opt: Tensor | None,
    query_start_loc_opt: Tensor | None,
    cache_indices_opt: Tensor | None,
    initial_state_mode_opt: Tensor | None,
    num_accepted_tokens_opt: Tensor | None,
    activation_mode: int,
    pad_slot_id: int,
    run_mode: int,
) -> Tensor:
    """Convolves each sequence's tokens after its cached ones, which start its line of `conv_state`.

    With drafted tokens, the line keeps them all, and the next call reads on from the last that was accepted.
    """
    require_choice("activation_mode", activation_mode, 0, 1)
    require_choice("run_mode", run_mode, _PREFILL, _DECODE)
    if run_mode == _PREFILL:
        given("query_start_loc_opt", query_start_loc_opt, "in run_mode 0")
    history, (lines, room, _) = weight.shape[0] - 1, conv_state.shape
    require(room >= history, f"conv_state must hold {history} tokens, but holds {room}")
    count = x.shape[0] if query_start_loc_opt is None else query_start_loc_opt.shape[0] - 1
    require_shapes(
        "cache_indices[count]|[count,_+] initial_state_mode[count] num_accepted_tokens[count]",
        count=count,
        cache_indices=cache_indices_opt,
        initial_state_mode=initial_state_mode_opt,
        num_accepted_tokens=num_accepted_tokens_opt,
    )
    if not has_values(x):
        return output
    bounds = list(range(count + 1)) if query_start_loc_opt is None else query_start_loc_opt.tolist()
    for number, rows in enumerate(_stretches("query_start_loc_opt", bounds, len(x))):
        line = number if cache_indices_opt is None else int(cache_indices_opt[number].flatten()[0])
        if line == pad_slot_id or rows.start == rows.stop:
            continue
        require_values(0 <= line < lines, f"cache_indices_opt must lie in [0, {lines}), but holds {line}")
        skipped, kept = 0, history
        if num_accepted_tokens_opt is not None:
            skipped, kept = int(num_accepted_tokens_opt[number]) - 1, history - 1 + rows.stop - rows.start
            fits = 0 <= skipped <= room - history and kept <= room
            require_values(fits, f"a conv_state of {room} tokens cannot skip {skipped} and keep {kept}")
        past = conv_state[line, skipped : skipped + history]
        has_past = run_mode == _DECODE or (initial_state_mode_opt is not None and initial_state_mode_opt[number])
        joined = torch.cat((past if has_past else torch.zeros_like(past), x[rows]))
        conv_state[line, :kept] = joined[len(joined) - kept :]
        result = plus((joined.float().unfold(0, history + 1, 1) * weight.T).sum(2), bias_opt)
        output[rows] = functional.silu(result) if activation_mode else result
    return output


@adapter(
    """_C_ascend::npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *,
    Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None,
    Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None) -> Tensor""",
    shapes="value[_,_,_] actual_seq_lengths[_+]",
)
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    beta: Tensor | None,
    scale: float | None,
    actual_seq_lengths: Tensor | None,
    ssm_state_indices: Tensor | None,
    num_accepted_tokens: Tensor | None,
    g: Tensor | None,
    gk: Tensor | None,
) -> Tensor:
    """As `torch_npu`'s, but `actual_seq_lengths` starts with the number of tokens to pass over."""
    lengths = given("actual_seq_lengths", actual_seq_lengths)
    first = int(lengths[0]) if has_values(lengths) else 0
    require_values(0 <= first < value.shape[0], f"actual_seq_lengths must start with a token's place, not {first}")
    by_token = {"query": query, "key": key, "value": value, "beta": beta, "g": g, "gk": gk}
    by_token["ssm_state_indices"] = ssm_state_indices
    out = as_torch_npu(
        "npu_recurrent_gated_delta_rule",
        **{name: tensor if tensor is None else tensor[first:] for name, tensor in by_token.items()},
        state=state,
        scale=scale,
        actual_seq_lengths=lengths[1:],
        num_accepted_tokens=num_accepted_tokens,
    )
    return functional.pad(out, (0, 0, 0, 0, first, 0))


def _chunks(
    tokens: Tensor, chunk_size: int | None, cu_seqlens: list[int] | None, chunk_indices: list[int] | None
) -> list[tuple[int, slice]]:
    """The sequence and the rows of every chunk. With `cu_seqlens`, the batch is one row of packed sequences."""
    size, (batch, _, count, _) = _CHUNK if chunk_size is None else chunk_size, tokens.shape
    require_range("chunk_size", size, 1)
    require(not cu_seqlens or batch == 1, f"with cu_seqlens the batch must be 1, but is {batch}")
    chunks = [
        (number, slice(start, min(start + size, rows.stop)))
        for number, rows in enumerate(_stretches("cu_seqlens", cu_seqlens or [0, count], count))
        for start in range(rows.start, rows.stop, size)
    ]
    if chunk_indices is not None:
        require(
            len(chunk_indices) == 2 * len(chunks), f"chunk_indices must have a pair for each of {len(chunks)} chunks"
        )
    return chunks


def _for_each_head(heads: int, *parts: Tensor) -> Iterator[Tensor]:
    for part in parts:
        require(heads % part.shape[1] == 0, f"the {part.shape[1]} heads of the keys must divide the values' {heads}")
        yield part.float().repeat_interleave(heads // part.shape[1], 1)


@adapter(
    """_C_ascend::chunk_gated_delta_rule_fwd_h(Tensor k, Tensor w, Tensor u, Tensor? g=None, *, Tensor? gk=None,
    Tensor? initial_state=None, bool? output_final_state=False, int? chunk_size=None, bool? save_new_value=True,
    int[]? cu_seqlens=None, int[]? chunk_indices=None, bool? use_exp2=False, bool? transpose_state_layout=False)
    -> (Tensor h_out, Tensor v_new_out, Tensor final_state_out)""",
    shapes="k[B,_+,T,K] u[B,H,T,V] w[B,H,T,K] g[B,H,T] initial_state[_,H,K,V]",
)
def chunk_gated_delta_rule_fwd_h(
    k: Tensor,
    w: Tensor,
    u: Tensor,
    g: Tensor | None,
    initial_state: Tensor | None,
    output_final_state: bool | None,
    chunk_size: int | None,
    cu_seqlens: list[int] | None,
    chunk_indices: list[int] | None,
) -> Tensors:
    """The state before each chunk, the values `u - w @ state` that it adds, and the state after each sequence.

    `g` is the log of the decay since the start of the chunk.
    """
    chunks, (batch, heads, _, size) = _chunks(u, chunk_size, cu_seqlens, chunk_indices), u.shape
    shape = (len(cu_seqlens) - 1 if cu_seqlens else batch, heads, k.shape[3], size)
    require_shapes("initial_state[sequences,...]", initial_state=initial_state, sequences=shape[0])
    states = u.new_zeros(shape, dtype=torch.float32) if initial_state is None else initial_state.float().clone()
    before, added = u.new_zeros(batch, heads, len(chunks), *shape[2:]), torch.zeros_like(u)
    (keys,) = _for_each_head(heads, k)
    for place, (number, rows) in enumerate(chunks if has_values(u) else ()):
        state = states[number : number + batch]
        elapsed = u.new_zeros(1, 1, 1, 1) if g is None else g[:, :, rows, None].float()
        change = u[:, :, rows] - w[:, :, rows].float() @ state
        before[:, :, place], added[:, :, rows], total = state, change, elapsed[:, :, -1:]
        state.mul_(total.exp()).add_(keys[:, :, rows].mT @ (change * (total - elapsed).exp()))
    final = states if initial_state is None else states.to(initial_state.dtype)
    return before, added, final if output_final_state else u.new_zeros(1)


@adapter(
    """_C_ascend::chunk_fwd_o(Tensor q, Tensor k, Tensor v, Tensor h, float scale, *, Tensor? g=None,
    Tensor? g_gamma=None, int[]? cu_seqlens=None, int[]? chunk_indices=None, int? chunk_size=None,
    bool? transpose_state_layout=False) -> Tensor""",
    shapes="q[B,N+,T,K] k[B,N,T,K] v[B,H,T,V] h[B,H,_,K,V] g[B,H,T]",
)
def chunk_fwd_o(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    h: Tensor,
    scale: float,
    g: Tensor | None,
    cu_seqlens: list[int] | None,
    chunk_indices: list[int] | None,
    chunk_size: int | None,
) -> Tensor:
    """What each query reads from the state `h` before its chunk, and from the values added since."""
    chunks, out = _chunks(v, chunk_size, cu_seqlens, chunk_indices), torch.zeros_like(v)
    require(h.shape[2] == len(chunks), f"h must have a state for each of {len(chunks)} chunks, but has {h.shape[2]}")
    queries, keys = _for_each_head(v.shape[1], q, k)
    for place, (_, rows) in enumerate(chunks if has_values(v) else ()):
        elapsed, query = v.new_zeros(1, 1, 1, 1) if g is None else g[:, :, rows, None].float(), queries[:, :, rows]
        weights = (query @ keys[:, :, rows].mT * (elapsed - elapsed.mT).exp()).tril()
        out[:, :, rows] = scale * (elapsed.exp() * (query @ h[:, :, place].float()) + weights @ v[:, :, rows].float())
    return out
