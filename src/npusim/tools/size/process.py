"""Starts `npusim size` in one process, and keeps the record that the command reads."""

import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing import util
from typing import NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from npusim.device import absence
from npusim.device.core import bridge, native
from npusim.hccl import dispatch, sparing
from npusim.integration.patches import sizing
from npusim.ops.sparing import calls
from npusim.tools.check import origins
from npusim.tools.check.journals import Journal
from npusim.tools.check.report import Site, current_rank
from npusim.tools.size import Settings, pretrained, report
from npusim.tools.size.clock.recorder import Recorder
from npusim.tools.size.ledger import Ledger
from npusim.tools.size.overhead import HcclBuffers
from npusim.tools.size.reads import Reads
from npusim.tools.size.steps import Steps

_SAVE_SECONDS = 1.0
_ORPHAN_SECONDS = 300
_UNCAPPED = 1 << 50


class Process:
    def __init__(self, journal: Journal, settings: Settings) -> None:
        self._journal, self._settings = journal, settings
        self.steps, self.buffers = Steps(), HcclBuffers()
        self.ledger, self.reads = Ledger(self.steps), Reads(self.need_value)
        self._assumptions: dict[str, None] = {}
        self._stop: report.Stop | None = None
        self._rank: int | None = None
        self._is_keeping = self._is_forked = self._is_stale = False
        self._lock, self._ended = threading.RLock(), threading.Event()
        self.steps.on_end.append(self._after_step)
        self.steps.on_next.append(self._before_step)

    def _save(self) -> None:
        with self._lock:
            self._is_stale, self._rank = False, current_rank() if self._rank is None else self._rank
            contents = [] if self._is_forked else self.ledger.contents()
            fields = self._rank, self.steps.done, contents, self.reads.listed(), [*self._assumptions], self._stop
            path = os.path.join(self._journal.directory, str(os.getpid()))
            if os.path.isdir(self._journal.directory):
                with open(path, "w", encoding="utf-8") as file:
                    json.dump(dataclasses.asdict(report.Record(*fields, self.buffers.total, os.getpid())), file)
                os.replace(path, path + report.SUFFIX)

    def _keep_saving(self) -> None:
        while not self._ended.wait(_SAVE_SECONDS):
            if self._is_stale:
                self._save()

    def _at_exit(self, saver: threading.Thread) -> None:
        self._ended.set()
        saver.join()
        self.ledger.find_weights()
        self._save()

    def changed(self) -> None:
        """A thread saves the record, because a server's workers may be killed while they are idle."""
        self._is_stale = True
        if not self._is_keeping:
            self._is_keeping = True
            (saver := threading.Thread(target=self._keep_saving, name="npusim size", daemon=True)).start()
            util.Finalize(None, self._at_exit, (saver,), exitpriority=0)

    def after_fork(self) -> None:
        self._is_keeping, self._is_forked = False, self._is_forked or torch.npu.is_initialized()  # type: ignore[attr-defined]
        self._lock, self._ended, self._rank = threading.RLock(), threading.Event(), None
        self.steps.done, self.reads = 0, Reads(self.need_value)

    def stop(self, reason: str, message: str = "", ranks: Sequence[int] = ()) -> NoReturn:
        """The command ends the job. An exception could be caught, or set off the saving of a checkpoint."""
        place, via, _ = origins.here()
        self._stop = report.Stop(reason, message, Site.of(place), via and Site.of(via), list(ranks))
        for stream in (sys.stdout, sys.stderr):
            if stream and not stream.closed:
                stream.flush()
        self._save()
        time.sleep(_ORPHAN_SECONDS)
        os._exit(2)

    def need_value(self, message: str) -> None:
        kept = f"{self._settings.keep:,}"
        self.stop(
            report.VALUE, f"{message} Tensors of {kept} elements or more have no values: raise --keep to keep more."
        )

    def assume(self, text: str) -> None:
        self._assumptions[text] = None
        self.changed()

    def on_read(self, given: str) -> None:
        self.reads.on_read(given)
        self.changed()

    def on_missing(self, ranks: Sequence[int]) -> None:
        if self._settings.finds_peers:
            self.stop(report.PEERS, ranks=ranks)
        self.assume("What a rank would have received from one that was not played is a placeholder.")

    def label_allocation(self) -> int:
        self.changed()
        return self.ledger.label_allocation()

    def before_optimiser(self, optimiser: torch.optim.Optimizer, *details: object) -> None:
        self.steps.before_optimiser()
        self.ledger.find_state(optimiser)

    def after_optimiser(self, optimiser: torch.optim.Optimizer, *details: object) -> None:
        self.ledger.find_state(optimiser)
        self.steps.after_optimiser()

    def _after_step(self) -> None:
        self.changed()
        if self._settings.steps:
            self.reads.forgive()
        if self.steps.done == self._settings.steps:
            self._save()

    def _before_step(self) -> None:
        if self.steps.done == self._settings.steps:
            self.stop(report.STEPS)


def start(journal: Journal, settings: Settings) -> None:
    process = Process(journal, settings)
    os.register_at_fork(after_in_child=process.after_fork)
    absence.on_read, absence.on_assumption, absence.on_need = process.on_read, process.assume, process.need_value
    sparing.played, sparing.on_missing = settings.played, process.on_missing
    bridge.callbacks["allocation_label"] = process.label_allocation
    dispatch.observers.extend((process.ledger.on_collective, process.buffers.on_collective))
    recorder = Recorder(journal.create)
    recorder.listen()
    process.steps.on_end.insert(0, recorder.end_step)  # before the job can be stopped
    torch.nn.modules.module.register_module_parameter_registration_hook(process.ledger.meet)
    register_optimizer_step_pre_hook(bridge.hidden_from_dynamo(process.before_optimiser))
    register_optimizer_step_post_hook(bridge.hidden_from_dynamo(process.after_optimiser))

    # Once the card is full, every later line would be blamed too.
    report_full = bridge.callbacks["memory_full"]
    full: set[int] = set()

    def on_full(device: int, size: int) -> None:
        if device not in full:
            full.add(device)
            report_full(device, size)

    bridge.callbacks["memory_full"] = on_full
    native.watch_memory(_UNCAPPED)
    native.itemise_peaks()
    calls.start(settings.keep)
    sizing.apply(has_stand_ins=settings.played is not None)
    pretrained.apply()
