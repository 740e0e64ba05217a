"""YOLOv5's first layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

Size = int | Sequence[int]


def autopad(k: Size, p: Size | None = None) -> Any:
    """`p`, or else the padding that keeps an image's size under a kernel of size `k`."""
    if p is not None:
        return p
    return k // 2 if isinstance(k, int) else list(map(autopad, k))


def fast_slice(x: Tensor) -> list[Tensor]:
    """The four corners of every 2 by 2 patch, by columns."""
    return [x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]


class Conv(nn.Module):
    """`c1` channels to `c2`, with kernel `k`, stride `s`, padding `p` and `g` groups, normalised and activated."""

    def __init__(self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c1, c2, kernel_size=k, stride=s, padding=autopad(k, p), groups=g, bias=False)
        self.bn = nn.BatchNorm2d(c2)
        self.act = nn.LeakyReLU(0.1) if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def fuseforward(self, x: Tensor) -> Tensor:
        """For after the normalisation has been folded into `conv`."""
        return self.act(self.conv(x))


class Focus(nn.Module):
    """Move each 2 by 2 patch into the channels, then apply `Conv`."""

    def __init__(self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: bool = True) -> None:
        super().__init__()
        self.conv = Conv(4 * c1, c2, k, s, p, g, act)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat(fast_slice(x), dim=1))
