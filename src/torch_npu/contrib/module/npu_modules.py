"""Dropout whose mask takes a byte an element."""

from torch import Tensor, nn

from torch_npu.contrib._checks import expect_probability
from torch_npu.contrib.function import dropout_with_byte_mask


class DropoutWithByteMask(nn.Module):
    """As upstream, `max_seed` has no effect."""

    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 1023) -> None:
        super().__init__()
        expect_probability(p)
        self.p, self.inplace = p, inplace

    def forward(self, input1: Tensor) -> Tensor:
        return dropout_with_byte_mask(input1, self.p, self.training, self.inplace)
