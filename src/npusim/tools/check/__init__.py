"""`npusim check`: run a program to its end, and record each thing that the chip would refuse or do badly."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npusim.tools.check.journals import Journal

DIRECTORY = "NPUSIM_CHECK_DIR"  # each process that finds this variable keeps a journal there

journal: "Journal | None" = None


def active() -> bool:
    """Whether a broken rule is recorded and passed over, not raised."""
    return journal is not None


def start_if_asked() -> None:
    global journal
    if os.environ.get(DIRECTORY) and not journal:
        from npusim.tools import size
        from npusim.tools.check import porting, watch
        from npusim.tools.check.journals import Journal

        journal = Journal(os.environ[DIRECTORY])
        watch.start(journal)
        if os.environ.get("TORCH_TRANSFER_TO_NPU") == "1":
            porting.start(journal.directory)
        size.start_if_asked(journal)
