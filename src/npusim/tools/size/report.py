"""What `npusim size` adds to the report of `npusim check`. The fields are those of the JSON, in docs/size.md."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from npusim.tools.check.report import MemoryUse, Report, Run, Site, size_text
from npusim.tools.size.clock.estimate import Timing
from npusim.tools.size.overhead import WORKSPACE

SUFFIX = ".size"
_ALIKE = 0.002  # how far the peaks of one kind of rank may differ

PARAMETERS = "parameters"
GRADIENTS = "gradients"
OPTIMISER = "optimiser state"
ACTIVATIONS = "activations"
TEMPORARIES = "temporaries"
CACHES = "caches"
COMMUNICATION = "communication buffers"
OTHER = "other"
FRAGMENTATION = "fragmentation"
KINDS = (PARAMETERS, GRADIENTS, OPTIMISER, ACTIVATIONS, TEMPORARIES, CACHES, COMMUNICATION, OTHER, FRAGMENTATION)

# Why a program was stopped.
STEPS = "steps"
VALUE = "value"
PEERS = "peers"
LIMIT = "limit"

KEEP_HINT = "The program may have failed because it read a placeholder. Raise --keep to keep more values."
NOT_COUNTED = (
    "Not counted: workspace that grows with a kernel's shapes, and what CANN and the driver keep on the card. "
    "Leave a margin for them."
)


@dataclass
class Line:
    """What one line had allocated at the peak."""

    site: Site
    via: Site | None
    kind: str
    bytes: int


@dataclass
class Contents:
    """What filled one card when most was allocated."""

    device: int
    allocated: int
    reserved: int
    kinds: dict[str, int]  # they add up to `reserved`
    lines: list[Line]
    modules: dict[str, int]  # a `*` stands for every number in a list of layers
    site: Site
    via: Site | None
    phase: str
    step: int

    @property
    def moment(self) -> str:
        return f"in {self.phase} of step {self.step}" if self.phase else "outside any pass"


@dataclass
class Read:
    """A line that read a value which was not there."""

    site: Site
    via: Site | None
    given: str  # the first time
    count: int

    @property
    def summary(self) -> str:
        return f"Got {self.given}, {'once' if self.count == 1 else f'{self.count:,} times'}"


@dataclass
class Stop:
    reason: str
    message: str = ""
    site: Site | None = None
    via: Site | None = None
    ranks: list[int] = field(default_factory=list)  # those that it needs


@dataclass
class Record:
    """All that one process has to say."""

    rank: int | None
    steps: int
    contents: list[Contents]
    reads: list[Read]
    assumptions: list[str]
    stop: Stop | None
    hccl_buffers: int
    pid: int


def _with_sites(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {name: Site(**fields[name]) for name in ("site", "via") if fields.get(name)}


def _read_record(path: Path) -> Record:
    fields = json.loads(path.read_bytes())
    for each in fields["contents"]:
        each["lines"] = [Line(**_with_sites(line)) for line in each["lines"]]
    fields["contents"] = [Contents(**_with_sites(each)) for each in fields["contents"]]
    fields["reads"] = [Read(**_with_sites(each)) for each in fields["reads"]]
    return Record(**fields | {"stop": fields["stop"] and Stop(**_with_sites(fields["stop"]))})


def read_records(directory: str) -> list[Record]:
    return sorted(map(_read_record, Path(directory).glob(f"*{SUFFIX}")), key=lambda record: record.rank or 0)


def ranks_text(ranks: list[int]) -> str:
    """Such as `ranks 0-3, 8`."""
    runs: list[list[int]] = []
    for rank in ranks:
        runs.append([runs.pop()[0] if runs and runs[-1][1] == rank - 1 else rank, rank])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


@dataclass
class Card:
    """One kind of rank: those whose cards fill alike."""

    ranks: list[int]
    device: int  # of the fullest
    capacity: int
    peak_allocated: int
    peak_reserved: int
    fits: bool | None  # None if the program was cut short before the card was full
    spare: int  # negative if it does not fit
    at_peak: Contents | None
    beside: dict[str, int]  # the least that the card also needs, which is in none of the figures above

    @property
    def label(self) -> str:
        return ranks_text(self.ranks) if self.ranks else f"npu:{self.device}"

    @property
    def verdict(self) -> str:
        if self.fits is None:
            return f"had {size_text(self.spare)} to spare when the program ended early"
        if not self.fits:
            return f"does not fit, by {size_text(-self.spare)}"
        if (most := self.capacity - self.peak_allocated) < sum(self.beside.values()):
            return f"may not fit: only {size_text(most)} is left for {' and '.join(self.beside)}"
        more = f", or up to {size_text(most)} without the cache" if most > 1.1 * self.spare else ""
        return f"fits, with {size_text(self.spare)} to spare{more}"

    @property
    def summary(self) -> str:
        allocated, reserved, capacity = map(size_text, (self.peak_allocated, self.peak_reserved, self.capacity))
        beside = " and ".join(f"{size_text(size)} for {name}" for name, size in self.beside.items())
        return f"At most {allocated} allocated and {reserved} reserved, of {capacity}. Add at least {beside}."


def _card(use: MemoryUse, records: list[Record]) -> Card:
    own = [record for record in records if record.rank == use.rank] or records
    found = [each for record in own for each in record.contents if each.device == use.device]
    contents = min(found, key=lambda each: abs(each.allocated - use.peak_allocated), default=None)
    buffers = max((record.hccl_buffers for record in own), default=0)
    beside = {"workspace": WORKSPACE} | ({"HCCL's buffers": buffers} if buffers else {})
    spare, ranks = use.capacity - use.peak_reserved, [] if use.rank is None else [use.rank]
    fits = False if spare < 0 else None if use.peak_is_lower_bound else True
    return Card(ranks, use.device, use.capacity, use.peak_allocated, use.peak_reserved, fits, spare, contents, beside)


def _are_alike(one: Card, other: Card) -> bool:
    pairs = (one.peak_allocated, other.peak_allocated), (one.peak_reserved, other.peak_reserved)
    is_close = all(math.isclose(*pair, rel_tol=_ALIKE) for pair in pairs)
    return bool(one.ranks and other.ranks) and one.fits == other.fits and is_close


def cards_of(uses: list[MemoryUse], records: list[Record]) -> list[Card]:
    """Each has the figures of its fullest rank."""
    ordered = sorted(uses, key=lambda use: (-use.peak_reserved, -use.peak_allocated))
    fullest = {(use.rank, use.device): use for use in reversed(ordered)}
    cards: list[Card] = []
    for card in (_card(use, records) for use in ordered if fullest[use.rank, use.device] is use):
        if kind := next((each for each in cards if _are_alike(each, card)), None):
            kind.ranks = sorted({*kind.ranks, *card.ranks})
        else:
            cards.append(card)
    return sorted(cards, key=lambda card: (card.ranks, card.device))


def merged_reads(records: list[Record]) -> list[Read]:
    merged: dict[tuple[Any, ...], Read] = {}
    for read in (read for record in records for read in record.reads):
        merged.setdefault((read.site, read.via), dataclasses.replace(read, count=0)).count += read.count
    return list(merged.values())


@dataclass
class SizedRun(Run):
    ranks: int | None = None  # in the whole job, if the command started them
    played: list[int] = field(default_factory=list)
    steps: int = 0
    cards: list[Card] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    stop: Stop | None = None
    time: Timing | None = None

    @property
    def may_lack_a_value(self) -> bool:
        return bool(self.exit_status and self.reads and not self.interrupted)

    @property
    def outcome(self) -> str:
        return "was stopped" if self.stop and not self.interrupted else super().outcome


@dataclass
class SizeReport(Report):
    tool: ClassVar[str] = "size"
    runs: list[SizedRun] = field(default_factory=list)  # type: ignore[assignment]
