"""What a check found. The fields are those of the JSON report, which docs/check.md describes."""

import dataclasses
import json
import linecache
import os
import re
import shlex
import signal
import sys
from dataclasses import dataclass, field
from typing import Any, ClassVar

import npusim
from npusim.rules.places import Place

FORMAT_VERSION = 1
SEVERITIES = ("error", "warning")
PORTING_TITLES = {"add": "To run on a card", "changed": "Silently changed", "redirected": "Redirected"}
_LONGEST_SOURCE = 400


@dataclass(frozen=True, order=True)
class Site:
    file: str
    line: int
    source: str = field(compare=False)

    @classmethod
    def of(cls, place: Place) -> "Site":
        file, line = place
        source = linecache.getline(file, line).strip()[:_LONGEST_SOURCE]
        return cls(file if file.startswith("<") else os.path.abspath(file), line, source)

    def __str__(self) -> str:
        """`file:line`, as short as it can be while an editor can still open it."""
        return f"{self.file.removeprefix(os.path.join(os.getcwd(), ''))}:{self.line}"


@dataclass
class Finding:
    rule: str
    severity: str
    site: Site
    message: str
    cure: str
    subject: str = ""
    via: Site | None = None  # the line of a library that `site` led to
    backward: Site | None = None  # the line that began the backward pass in which it happened
    other: Site | None = None  # the earlier access of a race
    count: int = 1
    ranks: list[int] = field(default_factory=list)
    chips: dict[str, int] = field(default_factory=dict)

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.rule, self.site, self.subject, self.via, self.backward is None, self.other

    @property
    def related(self) -> list[tuple[str, Site]]:
        labelled = (("earlier access", self.other), ("inside", self.via), ("in backward from", self.backward))
        return [(label, site) for label, site in labelled if site]

    def tally(self, chips: int = 0) -> str:
        """How often and where, as in `12 times, ranks 0, 1`. `chips` is how many the program ran on."""
        only = f", only on {' and '.join(self.chips)}" if len(self.chips) < chips else ""
        ranks = f", rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))}" if self.ranks else ""
        return ("once" if self.count == 1 else f"{self.count:,} times") + ranks + only

    def fails(self, threshold: str) -> bool:
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(threshold)


@dataclass(frozen=True)
class PortingNote:
    kind: str  # a key of PORTING_TITLES
    site: Site
    message: str
    advice: str


@dataclass
class MemoryUse:
    """One process's use of one card."""

    device: int
    rank: int | None
    capacity: int
    peak_allocated: int
    peak_reserved: int
    peak_site: Site
    timeline: list[tuple[float, int, int]]  # seconds, allocated, reserved
    peak_is_lower_bound: bool = False  # an allocation was refused, or the program did not reach its end

    @property
    def label(self) -> str:
        return f"npu:{self.device}" + ("" if self.rank is None else f", rank {self.rank}")

    @property
    def summary(self) -> str:
        share = self.peak_reserved / self.capacity
        figures = (
            f"{size_text(self.peak_allocated)} in tensors, {size_text(self.peak_reserved)} reserved, "
            f"{'under 1%' if share < 0.01 else f'{share:.0%}'} of {size_text(self.capacity)}"
        )
        return f"{figures}. This is a lower bound: the program may need more." if self.peak_is_lower_bound else figures


@dataclass
class Run:
    """The program's run on one chip."""

    chip: str
    exit_status: int  # negative for a signal
    interrupted: bool
    seconds: float
    memory: list[MemoryUse]
    left_running: int = 0  # processes
    adapters: list[str] = field(default_factory=list)  # those that ran
    porting: list[PortingNote] = field(default_factory=list)  # under --from-cuda

    def __post_init__(self) -> None:
        for use in self.memory:
            use.peak_is_lower_bound |= self.failed

    @property
    def failed(self) -> bool:
        return self.interrupted or self.exit_status != 0

    @property
    def outcome(self) -> str:
        if self.interrupted:
            return "was interrupted"
        if self.exit_status < 0:
            return f"was ended by signal {-self.exit_status} ({signal.strsignal(-self.exit_status)})"
        return f"failed with exit status {self.exit_status}" if self.exit_status else "ran to its end"

    @property
    def fullest(self) -> list[MemoryUse]:
        """For each card, the process that took most of it. Another that was cut short might have taken more."""
        ordered = sorted(self.memory, key=lambda use: (use.device, use.peak_reserved, use.peak_allocated))
        cut_short = {use.device for use in ordered if use.peak_is_lower_bound}
        fullest = {use.device: use for use in ordered}.values()
        return [dataclasses.replace(use, peak_is_lower_bound=use.device in cut_short) for use in fullest]


@dataclass
class Report:
    tool: ClassVar[str] = "check"
    command: list[str]
    disabled: list[str]
    runs: list[Run] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"npusim {self.tool} {shlex.join(self.command)}"

    def add(self, run: Run, findings: list[Finding]) -> None:
        self.runs.append(run)
        known = {finding.identity: finding for finding in self.findings}
        for finding in findings:
            merged = known.setdefault(finding.identity, finding)
            merged.chips[run.chip] = finding.count
            merged.count = max(merged.count, finding.count)
            merged.ranks = sorted({*merged.ranks, *finding.ranks})
        self.findings = sorted(known.values(), key=reading_order)

    def exit_status(self, threshold: str) -> int:
        if any(run.failed for run in self.runs):
            return 2
        return int(any(finding.fails(threshold) for finding in self.findings))

    def verdict(self, chip: str | None = None) -> str:
        severities = [finding.severity for finding in self.findings if chip is None or chip in finding.chips]
        counts = [(severities.count(severity), severity) for severity in SEVERITIES]
        return ", ".join(f"{count} {word}{'s' * (count > 1)}" for count, word in counts if count) or "no findings"

    @property
    def caveats(self) -> list[str]:
        """Why the findings may not be the whole story."""
        notes = []
        for run in self.runs:
            program = f"On {run.chip} the program" if len(self.runs) > 1 else "The program"
            if run.failed:
                notes.append(f"{program} {run.outcome}, so this is the report up to that point.")
            elif not run.memory and not any(run.chip in finding.chips for finding in self.findings):
                notes.append(f"{program} put no tensor on the NPU. If it is written for CUDA, add --from-cuda.")
            if count := run.left_running:
                notes.append(f"{program} left {count} process{'es' * (count > 1)} running, no longer checked.")
        if adapters := sorted({name for run in self.runs for name in run.adapters}):
            notes.append(adapters_note(adapters))
        return notes + [f"Turned off: {', '.join(self.disabled)}."] * bool(self.disabled)

    @property
    def porting(self) -> dict[str, dict[tuple[str, str], list[Site]]]:
        """Under each title that has any, each message and its advice, with its lines on any chip."""
        notes = sorted({note for run in self.runs for note in run.porting}, key=lambda note: (note.site, note.message))
        titled: dict[str, dict[tuple[str, str], list[Site]]] = {title: {} for title in PORTING_TITLES.values()}
        for note in notes:
            titled[PORTING_TITLES[note.kind]].setdefault((note.message, note.advice), []).append(note.site)
        return {title: grouped for title, grouped in titled.items() if grouped}

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        fields["findings"] = [{"rule": found["rule"], **found.pop("site"), **found} for found in fields["findings"]]
        return json.dumps({"version": FORMAT_VERSION, "npusim": npusim.__version__, **fields}, indent=1) + "\n"


def reading_order(finding: Finding) -> tuple[Any, ...]:
    return finding.site, SEVERITIES.index(finding.severity), finding.rule, finding.subject


def adapters_note(names: list[str]) -> str:
    return f"Adapters ran in place of these kernels, which were therefore not tested: {', '.join(names)}."


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{1 if unit != 'B' and size % 1 else 0}f} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, which would act on a terminal or fail to print."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in re.sub("[\t\xa0\u3000]", " ", text))


def current_rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None
