"""Every change to torch itself, each where torch has no hook, with the reason."""


def apply() -> None:
    pass
