"""What the quantised modules share."""

from typing import Any

import torch
from torch import nn


class QuantisedModule(nn.Module):
    """Its parameters are placeholders with no gradient: the user assigns each one's `.data`."""

    def _placeholder(self, name: str, *shape: int, wanted: bool = True, **options: Any) -> None:
        self.register_parameter(name, nn.Parameter(torch.empty(shape, **options), False) if wanted else None)
