"""`profile` and the functions that write its results. Like upstream's, it has no `key_averages` or `events`."""

import json
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

import npusim
from npusim.rules.notices import warn_once
from npusim.target import machine
from torch_npu.profiler import _output, _settings
from torch_npu.profiler.experimental_config import _ExperimentalConfig, _export_types
from torch_npu.profiler.profiler_interface import Recording, supported_activities
from torch_npu.profiler.scheduler import ProfilerAction

__all__ = ["analyse", "profile", "supported_activities", "tensorboard_trace_handler"]

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


class profile:
    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        supported = supported_activities()
        chosen, config = set(activities or supported), experimental_config or _ExperimentalConfig()
        self.activities = _settings.setting("activities", chosen, chosen <= supported, "CPU or NPU", supported)
        self.experimental_config = _settings.setting(
            "experimental_config", config, isinstance(config, _ExperimentalConfig), "torch_npu's", _ExperimentalConfig()
        )
        self.schedule, self.on_trace_ready, self._trace_id_callback = (
            _settings.setting(name, function, function is None or callable(function), "a function", None)
            for name, function in (
                ("schedule", schedule),
                ("on_trace_ready", on_trace_ready),
                ("custom_trace_id_callback", custom_trace_id_callback),
            )
        )
        self._options = {
            "record_shapes": _settings.switch("record_shapes", record_shapes),
            "with_stack": _settings.switch("with_stack", with_stack),
            "with_flops": _settings.switch("with_flops", with_flops),
            "with_modules": _settings.switch("with_modules", with_modules),
        }
        self._profile_memory = _settings.switch("profile_memory", profile_memory)
        _settings.setting("use_cuda", use_cuda, use_cuda is None, "no CUDA setting on an NPU", None)
        self.metadata: dict[str, Any] = {}
        self.step_num = self._first_step = 0
        self.current_action = self._scheduled()
        self.stopped = False
        self._trace_id = ""
        self._running: Recording | None = None
        self._finished: Recording | None = None
        self._step_range: torch.profiler.record_function | None = None

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        self.stopped = False
        self._begin_step()

    def step(self) -> None:
        if self.stopped:
            warnings.warn("The profiler is stopped, so step() does nothing.", stacklevel=2)
            return
        self.step_num += 1
        previous, self.current_action = self.current_action, self._scheduled()
        self._end_step(previous == ProfilerAction.RECORD_AND_SAVE or self.current_action not in _RECORDING)
        self._begin_step()

    def stop(self) -> None:
        self.stopped = True
        self._end_step(True)

    def _scheduled(self) -> ProfilerAction:
        return ProfilerAction[self.schedule(self.step_num).name] if self.schedule else ProfilerAction.RECORD

    def _begin_step(self) -> None:
        if self.current_action in _RECORDING and not self._running:
            self._trace_id = self._trace_id_callback() if self._trace_id_callback else uuid.uuid4().hex.upper()
            self._running = Recording(self.experimental_config, self._options)
        if self._running and self.schedule and not self._step_range:
            self._step_range = torch.profiler.record_function(
                f"ProfilerStep#{self._first_step + self.step_num}"
            ).__enter__()

    def _end_step(self, ends_recording: bool) -> None:
        if self._step_range:
            self._step_range.__exit__(None, None, None)
            self._step_range = None
        if self._running and ends_recording:
            self._finished, self._running = self._running, None
            self._finished.stop()
            if self._profile_memory:
                warn_once("npusim's profiler does not record memory; use torch.npu.memory._record_memory_history.")
            if self.on_trace_ready:
                self.on_trace_ready(self)

    def get_trace_id(self) -> str:
        return self._trace_id

    def set_custom_trace_id_callback(self, callback: Callable[[], str]) -> None:
        self._trace_id_callback = callback

    def add_metadata(self, key: str, value: str) -> None:
        self.add_metadata_json(key, json.dumps(value) if isinstance(value, str) else "")

    def add_metadata_json(self, key: str, value: str) -> None:
        try:
            self.metadata[str(key)] = json.loads(value)
        except (TypeError, ValueError):
            warnings.warn(f"Metadata {key!r} is skipped: its value must be text, or JSON text.", stacklevel=2)

    def _result(self) -> Recording | None:
        if not self._finished:
            warnings.warn("Nothing is exported: the profiler has not finished a recording.", stacklevel=3)
        return self._finished

    def export_chrome_trace(self, output_path: str) -> None:
        if result := self._result():
            _output.write_json(Path(output_path), result.trace)

    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        """The chip's time is not known, so the only metric is the host's."""
        metric = _settings.choice("metric", metric, {"self_cpu_time_total"}, "self_cpu_time_total")
        if not self._options["with_stack"]:
            warnings.warn("Nothing is exported: export_stacks needs with_stack=True.", stacklevel=2)
        elif result := self._result():
            result.host.export_stacks(str(output_path), metric)

    def _save(self, folder: Path, result: Recording) -> None:
        rank = _output.rank()
        common = {
            "activities": sorted(map(str, self.activities)),
            "schedule": getattr(self.schedule, "__dict__", None),
            "profile_memory": self._profile_memory,
            **self._options,
        }
        info = {
            "config": {"common_config": common, "experimental_config": vars(self.experimental_config)},
            "cann_version": machine.cann(),
            "simulated_by": f"npusim {npusim.__version__}; all times are the host's",
        }
        if rank is None:
            _output.write_json(folder / "profiler_info.json", info)
        else:
            _output.write_json(folder / f"profiler_info_{rank}.json", info | {"rank_id": rank})
        _output.write_json(folder / "profiler_metadata.json", self.metadata | {"trace_id": self._trace_id})
        _output.write_json(folder / _output.RAW_TRACE, result.trace)


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes one folder a recording. Analysis is quick, so it is never asynchronous."""
    analyse_flag = _settings.switch("analyse_flag", analyse_flag, True)
    _settings.switch("async_mode", async_mode)

    def write(profiler: profile) -> None:
        if result := profiler._result():
            folder = _output.new_folder(dir_name, worker_name)
            profiler._save(folder, result)
            if analyse_flag:
                _output.analyse(folder, profiler.experimental_config.export_type)

    return write


def analyse(profiler_path: str, max_process_number: int = 320, export_type: str | list | None = None) -> None:
    """Analyse a recording made with `analyse_flag=False`, or every recording in a folder. One process is enough."""
    _settings.count("max_process_number", max_process_number, least=1)
    path = Path(profiler_path)
    folders = [folder for folder in (path, *path.glob("*_ascend_pt")) if (folder / _output.RAW_TRACE).exists()]
    if not folders:
        warnings.warn(f"Nothing is analysed: {profiler_path!r} holds no recording made by npusim.", stacklevel=2)
    for folder in folders:
        _output.analyse(folder, _export_types(export_type))
