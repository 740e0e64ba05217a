"""The releases of CANN that upstream's code tells apart."""

import re

ALL_RELEASES = ("8.1.RC1", "8.2.RC1", "8.3.RC1", "8.5.0", "8.5.1", "9.0.0", "9.1.0", "9.2.0")
DEFAULT_RELEASE = "9.0.0"


def order(version: str) -> tuple[int, ...]:
    """A key that sorts versions. 8.1.RC1 and 8.1.T2 both come before 8.1.0."""
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+)|\.?[A-Za-z]+\d*)?", version)
    if not match:
        raise ValueError(f"{version!r} is not a CANN version such as 8.5.0 or 8.1.RC1.")
    return int(match[1]), int(match[2]), int(match[3] or -1)


def before(release: str) -> tuple[str, ...]:
    return ALL_RELEASES[: ALL_RELEASES.index(release)]


def since(release: str) -> tuple[str, ...]:
    """That release and the later ones."""
    return ALL_RELEASES[ALL_RELEASES.index(release) :]


def describe(releases: tuple[str, ...]) -> str:
    """Of neighbouring releases, as in `CANN before 9.0.0`."""
    if releases == ALL_RELEASES:
        return "every CANN release"
    if releases[0] == ALL_RELEASES[0]:
        return f"CANN before {ALL_RELEASES[len(releases)]}"
    if releases[-1] == ALL_RELEASES[-1]:
        return f"CANN {releases[0]} and later"
    return f"CANN {' to '.join(dict.fromkeys((releases[0], releases[-1])))}"


def find_release(name: str) -> str:
    release = name.strip().upper()
    if release in ALL_RELEASES:
        return release
    earlier = [known for known in ALL_RELEASES if order(known) <= order(release)]
    hint = f"The nearest before it is {earlier[-1]}. " if earlier else ""
    raise ValueError(f"Unknown CANN release {name!r}. {hint}Choose one of {', '.join(ALL_RELEASES)}.")
