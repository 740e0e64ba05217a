"""Profile a running job on request: by editing the `profiler_config.json` that `init` makes, or by calling `start`."""

import atexit
import json
import os
import warnings
from pathlib import Path
from typing import Any

from torch_npu.profiler import AiCMetrics, _ExperimentalConfig, _output, _settings, profile, schedule
from torch_npu.profiler.profiler import tensorboard_trace_handler
from torch_npu.profiler.profiler_interface import ProfilerActivity

__all__ = ["init", "set_state", "start", "step"]

_SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
_DEFAULTS: dict[str, Any] = {
    "activities": ["CPU", "NPU"],
    "prof_dir": "./",
    "start_step": 0,
    "warmup": 0,
    "active": 1,
    "rank_list": [],
    "experimental_config": {},
    **dict.fromkeys(("analyse", "async_mode", "is_rank", *_SWITCHES), False),
}


def _profiler(request: dict[str, Any]) -> profile:
    extras = dict(request["experimental_config"])
    if "aic_metrics" in extras:
        extras["aic_metrics"] = getattr(AiCMetrics, extras["aic_metrics"], extras["aic_metrics"])
    session = profile(
        activities=[getattr(ProfilerActivity, name.upper()) for name in request["activities"]],
        schedule=schedule(wait=0, warmup=request["warmup"], active=request["active"], repeat=1),
        on_trace_ready=tensorboard_trace_handler(
            os.fspath(request["prof_dir"]), analyse_flag=request["analyse"], async_mode=request["async_mode"]
        ),
        experimental_config=_ExperimentalConfig(**extras),
        **{name: request[name] for name in _SWITCHES},
    )
    session.metadata.update(request.get("metadata", {}))
    return session


class _Job:
    def __init__(self) -> None:
        self.step = 0
        self.watched: Path | None = None
        self.last_seen = b""
        self.waiting: tuple[int, profile] | None = None  # and the step to start at; -1 is the next
        self.running: profile | None = None

    def request(self, path: Path) -> tuple[int, profile] | None:
        try:
            request = _DEFAULTS | json.loads(path.read_bytes())
            if request["is_rank"] and int(_output.rank() or 0) not in request["rank_list"]:
                return None
            return _settings.count("start_step", request["start_step"], least=-1), _profiler(request)
        except (OSError, ValueError, TypeError, AttributeError) as error:  # a bad edit must not stop the job
            warnings.warn(f"Nothing is profiled: {path} is not a valid request ({error}).", stacklevel=4)
            return None

    def look_for_edit(self) -> None:
        if self.watched and self.watched.is_file() and (text := self.watched.read_bytes()) != self.last_seen:
            self.last_seen, self.waiting = text, self.request(self.watched)

    def begin(self, session: profile) -> None:
        self.running, session._first_step = session, self.step
        session.start()

    def end(self) -> None:
        if self.running:
            self.running.stop()
        self.running = None


_job = _Job()
atexit.register(lambda: _job.end())


def init(path: str) -> None:
    """Watch `profiler_config.json` in this folder. If there is none, write one with the defaults."""
    _job.watched = Path(path, "profiler_config.json").absolute()
    if not _job.watched.exists():
        _job.last_seen = json.dumps(_DEFAULTS, indent=4).encode()
        _job.watched.parent.mkdir(parents=True, exist_ok=True)
        _job.watched.write_bytes(_job.last_seen)


def step() -> None:
    _job.step += 1
    _job.look_for_edit()
    if _job.running:
        _job.running.step()
        if _job.running.current_action.name == "NONE":
            _job.end()
    elif _job.waiting and _job.waiting[0] <= _job.step:
        (first, session), _job.waiting = _job.waiting, None
        if first in (-1, _job.step):
            _job.begin(session)
        else:
            warnings.warn(f"Nothing is profiled: start_step is {first}, and this is step {_job.step}.", stacklevel=2)


def start(config_path: str | None = None) -> None:
    """Begin now, with this file's settings or the watched file's."""
    path = Path(config_path) if config_path else _job.watched
    if _job.running or not path:
        warnings.warn("start() does nothing: it needs init() or a config_path, and no profile running.", stacklevel=2)
    elif request := _job.request(path):
        _job.begin(request[1])


def set_state(state_step: dict) -> None:
    """Tell a resumed job its step, as `{"cur_step": N}`."""
    _job.step = _settings.count("cur_step", state_step.get("cur_step", 0) if isinstance(state_step, dict) else None)
