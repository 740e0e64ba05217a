"""The time estimate of `npusim size`.

Each process logs what it issues, in counts (`recorder`). Afterwards the logs are played together, on a clock for each
stream (`schedule`), and one step of that is summed up (`estimate`).
"""

SUFFIX = ".clock"
# A log has a line of JSON for each entry: one of these, or an action of `device/streams.py`, then its fields.
KERNEL = "kernel"  # stream, operator, operations, dtype, bytes of memory, bytes to or from the host
GROUP = "group"  # its ranks. Groups are numbered in this order
TRANSFER = "transfer"  # stream, kind, this process's rank, group, bytes. So are transfers
AWAIT = "await"  # stream, transfer
STEP = "step"  # stream
RANK = "rank"  # the process's, or null
UNCOUNTED = "uncounted"  # an operator whose matrix products have no formula
FULL = "full"  # nothing more was logged
