"""How the inference operators read `atten_mask` and `pse_shift`. Both may be larger than the scores."""

import dataclasses

import torch
from torch import Tensor

from npusim.numerics.attention.core import Scoring
from npusim.numerics.attention.layouts import Span
from npusim.numerics.preconditions import given, require_choice, require_rank
from npusim.ops.attention import masks
from npusim.ops.attention.inference_arguments import InferenceArguments
from npusim.ops.attention.inference_rules import COMPRESSED_MASK, MASK_SHAPE
from npusim.ops.limits import warn_unread
from npusim.target.errors import require

_COMPRESSED = (masks.LEFT_UP, masks.RIGHT_DOWN, masks.BAND)


class InferenceMask:
    def __init__(self, call: InferenceArguments, spans: list[Span], sizes: tuple[int, int]) -> None:
        self.call, self.spans, self.mode, self.mask = call, spans, call.sparse_mode, call.atten_mask
        self.sequences = len(spans) if call.packed else call.q.shape[0]
        self.sound = True
        require_choice("sparse_mode", self.mode, masks.DEFAULT, masks.ALL, *_COMPRESSED, masks.TREE)
        mask = self.mask
        compressed = mask is not None and mask.shape[-2:] == masks.TRIANGLE and mask.shape[:-2].numel() == 1
        if call.decoding:  # one query sees every key in mode 3 too
            warn_unread("on a single query", sparse_mode=self.mode in (masks.LEFT_UP, masks.BAND))
            self.mode, self.mask = masks.ALL, None if compressed and self.mode in _COMPRESSED else mask
        if self.mode in _COMPRESSED:
            found = None if mask is None else list(mask.shape)
            COMPRESSED_MASK.check(
                compressed or (mask is None and sizes[0] <= 1), f"atten_mask {found} in mode {self.mode}"
            )
            self.mask = mask.view(masks.TRIANGLE) if mask is not None and compressed else None
            self.sound = self.mask is None or masks.is_triangle(self.mask, "atten_mask")
        elif self.mask is not None and self.mode != masks.TREE:
            self.mask = self._in_four_dimensions(self.mask, sizes[0])

    def _in_four_dimensions(self, mask: Tensor, queries: int) -> Tensor:
        require_rank("atten_mask", mask, 2, 3, 4)
        found = list(mask.shape)
        if mask.dim() == 2:
            mask = mask[:, None] if self.call.decoding and len(mask) == self.sequences else mask[None]
        mask = mask[:, None] if mask.dim() == 3 else mask
        if queries > 1:
            MASK_SHAPE.check(mask.shape[1] == 1 and mask.shape[2] > 1, f"atten_mask {found} for {queries} queries")
        return mask.expand(-1, -1, self.call.q.shape[2], -1) if mask.shape[2] == 1 else mask

    def _part_of(self, name: str, tensor: Tensor, span: Span) -> Tensor:
        require_rank(name, tensor, 4)
        entries, rows, keys = span.batch, span.queries, span.keys
        if self.call.packed:
            entries, rows, keys = slice(span.number, span.number + 1), *(slice(0, size) for size in span.sizes)
        batch, heads, height, width = tensor.shape
        if (
            batch not in (1, self.sequences)
            or heads not in (1, self.call.num_heads)
            or height < rows.stop
            or width < keys.stop
        ):
            wanted = f"[{self.sequences} or 1, {self.call.num_heads} or 1, at least {rows.stop}, at least {keys.stop}]"
            require(False, f"{name} must be {wanted}, but is {list(tensor.shape)}")
        return tensor[entries if batch > 1 else slice(None), :, rows, keys]

    def _tree(self, span: Span) -> Tensor:
        """The tree says which of the newest keys, one for each query, a query sees. All see the older keys."""
        mask, (queries, keys) = given("atten_mask", self.mask, "in sparse_mode 9"), span.sizes
        require(queries <= keys, f"sparse_mode 9 needs a key for each query, but there are {keys} for {queries}")
        if not self.call.packed:
            require_rank("atten_mask", mask, 3)
            tree = self._part_of("atten_mask", mask[:, None], span._replace(keys=span.queries))
        else:
            squares = [other.sizes[0] ** 2 for other in self.spans]
            require(mask.shape == (sum(squares),), f"atten_mask must be [{sum(squares)}], but is {list(mask.shape)}")
            tree = mask.narrow(0, sum(squares[: span.number]), queries**2).view(1, 1, queries, queries)
        return torch.nn.functional.pad(tree.bool(), (keys - queries, 0))

    def scoring_of(self, span: Span, shared: Scoring) -> Scoring:
        call, mode, mask = self.call, self.mode, self.mask
        if call.pse_shift is None and mask is None and mode in (masks.DEFAULT, masks.ALL):
            return shared
        scoring, repair = dataclasses.replace(shared), call.inner_precise >= 2
        if call.pse_shift is not None:
            scoring.bias = self._part_of("pse_shift", call.pse_shift, span)
        if mode == masks.TREE:
            masks.apply_full_mask(scoring, self._tree(span), span.sizes, repair)
        elif mask is not None and not self.sound:
            masks.apply_full_mask(scoring, masks.repeated(mask, *span.sizes), span.sizes, repair)
        elif mode in _COMPRESSED:
            scoring.window = masks.sparse_window(mode, span.sizes, call.pre_tokens, call.next_tokens)
        elif mask is not None:
            if call.query_padding_size is None and call.kv_padding_size is None:
                scoring.window = masks.sparse_window(mode, span.sizes, call.pre_tokens, call.next_tokens)
            masks.apply_full_mask(scoring, self._part_of("atten_mask", mask, span), span.sizes, repair)
        return scoring
