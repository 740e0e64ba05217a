"""Filtering logits, and choosing the next token from them."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import (
    has_values,
    require_choice,
    require_within,
)
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import round_up
from npusim.ops.limits import check_same_dtype, same_dtype, warn_unread
from npusim.ops.registry import operator
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_INT32 = (torch.int32,)
_LARGEST_K = 1024
_FILTER_DTYPES = same_dtype("npu_top_k_top_p", "logits", "p")
_SAMPLE_DTYPES = same_dtype("npu_top_k_top_p_sample", "logits", "top_p")


@operator(
    "npu::npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
    shapes="logits[B,_] p[B] k[B]",
    dtypes={"logits": FLOATS, "k": _INT32},
    chips=FROM_A2,
)
def npu_top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    """Sets to -inf the logits below each row's k-th, and then the least likely ones that add up to 1 - p."""
    require(p is not None or k is not None, "p and k cannot both be None")
    check_same_dtype(_FILTER_DTYPES, logits, p)
    if not has_values(logits) or not logits.numel():
        return logits
    size = logits.shape[1]
    if k is not None:
        require_within("k", k, 1, size + 1)
        low = logits < logits.topk(int(k.max())).values.gather(1, k.long()[:, None] - 1)
        logits, size = logits.masked_fill(low, -torch.inf), size - int(low.count_nonzero(1).min())
    if p is None:
        return logits
    if size < logits.shape[1]:  # only the survivors need sorting
        tokens = logits.topk(size, sorted=False).indices.sort().values
        values, order = logits.gather(1, tokens).sort(stable=True)
        tokens = tokens.gather(1, order)
    else:
        values, tokens = logits.sort(stable=True)
    tail = values.softmax(1, torch.float32).cumsum(1) <= 1 - p.float()[:, None]
    tail[:, -1] = False
    return logits.scatter(1, tokens, values.masked_fill_(tail, -torch.inf))


@operator(
    """npu::npu_top_k_top_p_sample(Tensor logits, Tensor top_k, Tensor top_p, Tensor? q=None, float? eps=1e-8,
    bool? is_need_logits=False, int? top_k_guess=32, Tensor? min_ps=None, int? ks_max=1024, bool? input_is_logits=True,
    str? post_sample='qSample', Generator? generator=None) -> (Tensor, Tensor)""",
    shapes="logits[B+,_+] top_k[B] top_p[B] min_ps[B]",
    dtypes={"logits": FLOATS, "top_k": _INT32},
    hints=("top_k_guess",),
    limits="Without `is_need_logits` the second output is zero. Only 'multiNomial' reads `generator`; it ignores `q`.",
)
def npu_top_k_top_p_sample(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    q: Tensor | None,
    eps: float | None,
    is_need_logits: bool | None,
    min_ps: Tensor | None,
    ks_max: int | None,
    input_is_logits: bool | None,
    post_sample: str | None,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Filters by top-k, top-p and min-p, then picks a token. A setting outside its range skips that filter."""
    require_choice("post_sample", post_sample, None, "qSample", "multiNomial", "None")
    require(ks_max is None or ks_max > 0, f"ks_max must be positive, but is {ks_max}")
    check_same_dtype(_SAMPLE_DTYPES, logits, top_p)
    (batch, size), normalised, draws = logits.shape, input_is_logits is False, post_sample == "multiNomial"
    noise = q if post_sample in (None, "qSample") else None
    warn_unread(f"with post_sample={post_sample!r}", q=q is not noise)
    require_shapes("logits[B,V] q[B,V]", logits=logits, q=noise)
    if not has_values(logits):
        return logits.new_empty(batch, dtype=torch.int64), logits.new_empty(batch, size, dtype=torch.float32)
    k, p = top_k[:, None], top_p.float()[:, None]
    least = torch.zeros_like(p) if min_ps is None else min_ps.float()[:, None]
    by_k = (k > 0) & (k <= min(size, _LARGEST_K, round_up(ks_max or _LARGEST_K, 8)))

    # The order of the candidates decides which entry of `q` each one meets; an unfiltered row stays as it is.
    ranks, values = torch.arange(size), logits.float()
    tokens = values.argsort(descending=True, stable=True).where(by_k | (p < 1) | (least >= 1), ranks)
    kept = ~by_k | (ranks < k)
    probs = values.gather(1, tokens)
    probs = probs if normalised else probs.masked_fill(~kept, -torch.inf).softmax(1)
    kept &= (p >= 1) | (probs.cumsum(1) - probs < p) | (ranks == 0)
    kept &= torch.where(least >= 1, ranks == 0, (least <= 0) | (probs >= probs.amax(1, keepdim=True) * least))
    packed = (~kept).to(torch.int8).argsort(stable=True)
    tokens, probs, kept = (tensor.gather(1, packed) for tensor in (tokens, probs, kept))

    if draws:
        picks = torch.multinomial(probs * kept, 1, True, generator=generator)
    else:
        probs = probs if noise is None else probs / (noise.abs() + (1e-8 if eps is None else eps))
        picks = probs.masked_fill(~kept, -torch.inf).argmax(1, keepdim=True)
    filtered = torch.zeros_like(values)
    if is_need_logits:
        filtered = values.where(torch.empty_like(kept).scatter_(1, tokens, kept), 0 if normalised else -torch.inf)
    return tokens.gather(1, picks)[:, 0], filtered


@operator(
    "npu::npu_sim_exponential_(Tensor(a!) self, float lambd=1, *, Generator? generator=None) -> Tensor(a!)",
    dtypes={"self": FLOATS},
    chips=FROM_A2,
)
def npu_sim_exponential_(self: Tensor, lambd: float, generator: torch.Generator | None) -> Tensor:
    """Fills `self` with exponentially distributed numbers."""
    require(lambd > 0, f"npu_sim_exponential_ expects lambd > 0.0, but found lambd={lambd}")
    return self.exponential_(lambd, generator=generator)
