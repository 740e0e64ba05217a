"""Where in the user's own code something happened."""

import functools
import os
import site
import sys
import sysconfig
from enum import Enum
from pathlib import Path
from types import FrameType

Place = tuple[str, int]  # file, line

NOWHERE: Place = ("<unknown>", 0)


class Owner(Enum):
    PLUMBING = 0  # torch, npusim and the standard library
    LIBRARY = 1  # any other installed package
    USER = 2


@functools.cache
def _folders() -> list[tuple[tuple[str, ...], Owner]]:
    """In the order to try them: site-packages may lie inside the standard library's folder."""
    source = Path(__file__).parents[2]
    ours = [str(source / "npusim"), str(source / "torch_npu"), *sys.modules["torch"].__path__]
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("scripts")]
    groups = ((ours, Owner.PLUMBING), (installed, Owner.LIBRARY), ([sysconfig.get_path("stdlib")], Owner.PLUMBING))
    return [(tuple(os.path.join(folder, "") for folder in folders), owner) for folders, owner in groups]


@functools.lru_cache(4096)
def owner_of(file: str) -> Owner:
    if file.startswith("<"):  # generated code, unless it is the user's `python -c` or standard input
        is_typed = file in ("<string>", "<stdin>") and "--multiprocessing-fork" not in sys.orig_argv
        return Owner.USER if is_typed else Owner.PLUMBING
    return next((owner for folders, owner in _folders() if file.startswith(folders)), Owner.USER)


def locate(frame: FrameType | None) -> tuple[Place, Place | None]:
    """The innermost line of the user's code, and the line of a library that it went through, if there is one."""
    library = None
    while frame:
        file = frame.f_code.co_filename
        owner = owner_of(file)
        # What `exec` runs has the file name of `python -c`, but no line that anyone could open.
        if owner is Owner.USER and (file != "<string>" or frame.f_globals.get("__name__") == "__main__"):
            return (file, frame.f_lineno), library
        if owner is Owner.LIBRARY and not library:
            library = (file, frame.f_lineno)
        frame = frame.f_back
    return library or NOWHERE, None
