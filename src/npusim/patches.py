"""Every change to torch itself, each where torch has no hook, with the reason.

Those that only a process group needs wait for the first one, in `npusim.hccl.patches`.
"""


def apply() -> None:
    pass
