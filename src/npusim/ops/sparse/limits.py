"""Limits that the pages of the indexers and of sparse flash attention all state."""

from collections.abc import Callable

from npusim.numerics import dtypes
from npusim.ops.limits import limit, warn_unread
from npusim.ops.sparse.batches import PAGED, Batch
from npusim.target.errors import require

NO_WINDOW = 2**63 - 1


class CacheLimits:
    def __init__(self, name: str, paged: str, tensors: Callable[..., str]) -> None:
        """For the proofs, `paged` is a sample call with pages, and `tensors` gives it operands of other sizes."""
        self._heads = limit(
            f"{name}.key_heads",
            "takes keys of one head",
            "Share one key head among all queries.",
            proof=f"sample({paged}, {tensors(key_heads='<<2|1>>')})",
        )
        self._pages = limit(
            f"{name}.page_size",
            "takes pages of a multiple of 16 keys, up to 1024",
            "Change the cache's block size.",
            proof=f"sample({paged}, {tensors(page='<<24|32>>')})",
        )
        self._window = limit(
            f"{name}.window",
            "takes only the default `pre_tokens` and `next_tokens`",
            "Leave them out.",
            proof=f"sample({paged}, {tensors()}, pre_tokens=<<8|2**63 - 1>>)",
        )

    def check(self, batch: Batch, pre_tokens: int, next_tokens: int) -> None:
        self._heads.check(batch.key_heads == 1, f"{batch.key_heads} in key")
        if batch.key_layout == PAGED:
            self._pages.check(
                batch.key.shape[1] % 16 == 0 and batch.key.shape[1] <= 1024, f"{batch.key.shape[1]} in key"
            )
        self._window.check(pre_tokens == next_tokens == NO_WINDOW, f"{pre_tokens} and {next_tokens}")


def warn_of_window(pre_tokens: int | None, next_tokens: int | None) -> None:
    unset = None, NO_WINDOW
    warn_unread("in sparse modes 0 and 3", pre_tokens=pre_tokens not in unset, next_tokens=next_tokens not in unset)


def require_hifloat8_or_none(**codes: int | None) -> None:
    for name, code in codes.items():
        require(code in (None, dtypes.HIFLOAT8), f"The {name} is only used to support hifloat8, but is {code}")
