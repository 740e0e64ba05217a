"""One record a chip. A figure is None where no public log gives it."""

import difflib
from dataclasses import dataclass
from enum import Enum

MIB = 1 << 20
GIB = 1 << 30


class Family(Enum):
    GEN1 = "910A"
    P310 = "310P"
    B310 = "310B"
    A2 = "910B"
    A3 = "910_93"
    A5 = "950"


ALL_CHIPS = tuple(Family)
A2_A3 = (Family.A2, Family.A3)
FROM_A2 = (Family.A2, Family.A3, Family.A5)
ONLY_950 = (Family.A5,)
BEFORE_A2 = (Family.GEN1, Family.P310, Family.B310)
BEFORE_950 = (*BEFORE_A2, *A2_A3)


@dataclass(frozen=True)
class Chip:
    name: str
    soc_version: int
    family: Family
    memory: int | None = None
    cube_cores: int | None = None
    vector_cores: int | None = None
    l2_cache: int | None = None

    @property
    def has_bfloat16(self) -> bool:
        return self.soc_version >= 220

    @property
    def default_jit_compile(self) -> bool:
        return self.soc_version < 220

    @property
    def default_internal_format(self) -> bool:
        return self.family in BEFORE_A2


# name: (memory, cube cores, vector cores, L2 cache), as cards print them in public logs.
_FIGURES: dict[str, tuple[int | None, ...]] = {
    "910B2": (int(60.96 * GIB),),
    "910B2C": (62420 * MIB, 24, 48, 192 * MIB),
    "910B3": (62420 * MIB, 20, 40, 192 * MIB),
    "910B4": (int(29.5 * GIB),),
    "910_9382": (62740 * MIB, 24, 48, 192 * MIB),
    "310P3": (int(44280.3 * MIB), 8, 7, 16 * MIB),
    "950DT_9582": (None, 32, 64),
}

# family: (first SoC id, members in id order, the member that the family's name selects)
_FAMILIES = {
    Family.GEN1: (100, "910PremiumA 910ProA 910A 910ProB", "910A"),
    Family.P310: (200, "310P1 310P2 310P3 310P4 310P5 310P7", "310P3"),
    Family.A2: (220, "910B1 910B2 910B2C 910B3 910B4 910B4-1", "910B3"),
    Family.B310: (240, "310B1 310B2 310B3 310B4", "310B1"),
    Family.A3: (250, "910_9391 910_9392 910_9381 910_9382 910_9372 910_9362 910_9363", "910_9382"),
    Family.A5: (260, "950DT_9582", "950DT_9582"),
}

CHIPS = {
    member.lower(): Chip(f"Ascend{member}", first + position, family, *_FIGURES.get(member, ()))
    for family, (first, members, _) in _FAMILIES.items()
    for position, member in enumerate(members.split())
}
_BY_FAMILY = {family.value.lower(): CHIPS[member.lower()] for family, (_, _, member) in _FAMILIES.items()}
DEFAULT_CHIP = CHIPS["910b3"]


def find_chip(name: str) -> Chip:
    """Look up a chip or a family, in any letter case, with or without the `Ascend` prefix."""
    key = name.strip().lower().removeprefix("ascend")
    known = {**CHIPS, **_BY_FAMILY}
    if key in known:
        return known[key]
    if key.startswith("950") and key.replace("_", "").isalnum():  # every 950 part shares one SoC id
        return Chip(f"Ascend{key.upper()}", 260, Family.A5)
    nearest = difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {known[nearest[0]].name}? " if nearest else ""
    raise ValueError(
        f"Unknown chip {name!r}. {hint}Choose a family ({', '.join(family.value for family in Family)}) "
        f"or one of {', '.join(chip.name for chip in CHIPS.values())}."
    )
