"""Which lines to blame for what is happening now. In backward, those are the lines of the forward pass."""

import sys
from types import FrameType

import torch

from npusim.rules.places import NOWHERE, Owner, Place, locate, owner_of

# The user's line, the library line that it went through, and the line that began the backward pass.
Origin = tuple[Place, Place | None, Place | None]

_REMEMBERED_NODES = 1 << 16

_running_node = torch._C._current_autograd_node
_next_node_number = torch._C._autograd._get_sequence_nr
_forward: dict[int, tuple[int, Origin]] = {}  # a ring, by autograd's number for each node
_shared: dict[Origin, Origin] = {}


def _is_called_by_engine(frame: FrameType | None) -> bool:
    """False inside a hook, a custom Function or a recomputation, which have lines of their own to blame."""
    while frame and frame.f_code.co_name != "_engine_run_backward":
        if owner_of(frame.f_code.co_filename) is not Owner.PLUMBING:
            return False
        frame = frame.f_back
    return True


def here() -> Origin:
    frame = sys._getframe(1)
    place, library = locate(frame)
    node = _running_node()
    if node is None or not _is_called_by_engine(frame):
        return place, library, None
    wanted = node._sequence_nr()
    number, forward = _forward.get(wanted % _REMEMBERED_NODES, (None, None))
    if forward and number == wanted:
        return forward[0], forward[1], forward[0] if place is NOWHERE else place
    return place, library, place


def of_kernel() -> Origin:
    """`here`, remembered for the kernel's backward. Autograd makes a node just before the kernel runs."""
    origin = here()
    origin = _shared.setdefault(origin, origin)
    number = _next_node_number() - 1
    known = _forward.get(number % _REMEMBERED_NODES)
    if not known or known[0] != number:
        _forward[number % _REMEMBERED_NODES] = number, origin
    return origin
