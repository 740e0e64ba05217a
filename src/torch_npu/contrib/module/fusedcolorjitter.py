"""Colour jitter as one affine map of the channels."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from torch_npu.contrib._checks import deprecated, expect

Spread = float | Sequence[float]

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_NEUTRAL = {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 0}


def _interval(name: str, spread: Spread) -> Sequence[float] | None:
    """The interval that a factor is drawn from, or None if it changes nothing."""
    neutral, (least, most) = _NEUTRAL[name], (-0.5, 0.5) if name == "hue" else (0, math.inf)
    if isinstance(spread, (int, float)):
        expect(spread >= 0, f"{name} must not be negative, but is {spread}")
        spread = [max(neutral - float(spread), float(least)), min(neutral + float(spread), most)]
    is_pair = isinstance(spread, (tuple, list)) and len(spread) == 2
    expect(is_pair, f"{name} must be a number or a pair, but is {spread!r}", TypeError)
    expect(least <= spread[0] <= spread[1] <= most, f"{name} must lie between {least} and {most}, but is {spread}")
    return None if list(spread) == [neutral] * 2 else spread


class FusedColorJitter(nn.Module):
    """Takes a PIL image, or an array of (height, width, channels) with values up to 255, and returns the same kind."""

    def __init__(self, brightness: Spread = 0, contrast: Spread = 0, saturation: Spread = 0, hue: Spread = 0) -> None:
        super().__init__()
        deprecated("module.FusedColorJitter", "torchvision.transforms.ColorJitter")
        for name, spread in zip(_NEUTRAL, (brightness, contrast, saturation, hue)):
            setattr(self, name, _interval(name, spread))

    def forward(self, img: Any) -> Any:
        if not isinstance(img, np.ndarray):
            from PIL import Image  # whoever passes an image has it installed

            return Image.fromarray(self.forward(np.asarray(img.convert("RGB"))))
        expect(img.ndim == 3 and img.shape[2] in (1, 3, 4), f"img must have 1, 3 or 4 channels last: {img.shape}")
        brightness, contrast, saturation, hue = (
            random.uniform(*(getattr(self, name) or [neutral] * 2)) for name, neutral in _NEUTRAL.items()
        )
        cos, sin = saturation * math.cos(math.tau * hue), saturation * math.sin(math.tau * hue)
        mix = np.linalg.solve(_RGB_TO_YIQ, np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ _RGB_TO_YIQ)
        pixels = np.broadcast_to(img[..., :3], (*img.shape[:2], 3)) @ mix.T
        pixels = (brightness * (contrast * (pixels - 127.5) + 127.5)).clip(0, 255)
        return (pixels if img.dtype.kind == "f" else pixels.round()).astype(img.dtype)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _NEUTRAL)
