"""Which steps to record."""

from enum import Enum

from npusim.target.errors import Code, suffix
from torch_npu.profiler import _settings


class ProfilerAction(Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


class Schedule:
    """After `skip_first` steps come `repeat` cycles (0 for no end) of `wait`, `warmup` and `active` steps."""

    def __init__(
        self, wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
    ) -> None:
        self.wait = _settings.count("wait", wait)
        self.active = _settings.count("active", active, least=1)
        self.warmup = _settings.count("warmup", warmup)
        self.repeat = _settings.count("repeat", repeat)
        self.skip_first = _settings.count("skip_first", skip_first)
        self.skip_first_wait = _settings.count("skip_first_wait", skip_first_wait)

    def __call__(self, step: int) -> ProfilerAction:
        if step < 0:
            raise ValueError(f"step must not be negative, but is {step}." + suffix(Code.VALUE, "PROF"))
        length = self.wait + self.warmup + self.active
        cycle, position = divmod(step - self.skip_first + (self.wait if self.skip_first_wait else 0), length)
        if step < self.skip_first or position < self.wait or 0 < self.repeat <= cycle:
            return ProfilerAction.NONE
        if position < self.wait + self.warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD_AND_SAVE if position == length - 1 else ProfilerAction.RECORD
