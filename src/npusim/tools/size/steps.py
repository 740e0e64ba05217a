"""Counts optimiser steps. Several optimisers that step after one pass of the model make one step together."""

from collections.abc import Callable


class Steps:
    def __init__(self) -> None:
        self.done = 0
        self.on_end: list[Callable[[], None]] = []
        self.on_next: list[Callable[[], None]] = []  # when the model first runs after a step
        self._depth = 0
        self._model_has_run = False

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0

    @property
    def current(self) -> int:
        """From 1."""
        return self.done + (self._model_has_run or not self.done)

    def on_pass(self) -> None:
        """A module, or a backward pass, is running."""
        if not self._model_has_run:
            self._model_has_run = True
            for listener in self.on_next:
                listener()

    def before_optimiser(self) -> None:
        self._depth += 1

    def after_optimiser(self) -> None:
        self._depth -= 1
        if not self._depth and self._model_has_run:
            self._model_has_run = False
            self.done += 1
            for listener in self.on_end:
                listener()
