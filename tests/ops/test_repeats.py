"""A call that the core repeats gives what the body would have, for every sample of the operators that allow it."""

import re

import pytest
import torch
from sample_calls import PUBLIC, on_chip, valid_cases

from npusim.device.calls import tensors
from npusim.device.core import native
from npusim.ops import repeats, samples
from npusim.ops.gradients import call_operator
from npusim.rules.rule import muted

SOURCES = samples.load()

pytestmark = pytest.mark.filterwarnings("ignore")


def with_other_values(arguments):
    """Moves the values along, which keeps most indices valid and makes some lengths wrong."""
    for tensor in tensors(arguments):
        if tensor.is_contiguous() and tensor.numel() > 1:
            octets = tensor.view(-1).view(torch.uint8)
            with muted():
                octets.copy_(octets.cpu().roll(tensor.itemsize))
    return arguments


def outcome(declared, arguments):
    torch.npu.manual_seed(0)
    try:
        returned = call_operator(declared, arguments)
    except RuntimeError as error:
        return re.sub(r"\n\[ERROR\].*", "", str(error))
    touched = tensors((returned, [arguments[name] for name in declared.written]))
    with muted():
        return [
            (each.shape, each.dtype, each.cpu().flatten().contiguous().view(torch.uint8).tolist()) for each in touched
        ]


@pytest.mark.parametrize("family", repeats.FAMILIES)
def test_a_repeated_call_is_as_the_first(family):
    sources = [source for name in SOURCES if PUBLIC[name].family == family for source in SOURCES[name]]
    assert sources
    for chip in {source.chip for source in sources}:
        with on_chip(chip):
            for source in sources:
                if source.chip != chip or source.ranks or not source.has_defined_values:
                    continue
                for case in valid_cases(source):
                    native.forget_recipes()
                    expected = outcome(source.operator, with_other_values(case.arguments()))
                    native.forget_recipes()
                    first, *later = (outcome(source.operator, case.arguments()) for _ in range(3))
                    assert later == [first, first], str(case)
                    assert outcome(source.operator, with_other_values(case.arguments())) == expected, str(case)
