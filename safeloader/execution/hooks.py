"""Calls into the user's hooks and stages that every kind of process makes alike."""

from __future__ import annotations

from typing import Any

from safeloader.errors import ConfigError
from safeloader.plan.model import build_graph
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe


def call_hook(name: str, hook: Any, pipe: DataPipe, *arguments: object) -> DataPipe:
    if hook is None:
        return pipe
    result = hook(pipe, *arguments)
    if not isinstance(result, DATAPIPE_TYPES):
        returned = "None" if result is None else f"a {type(result).__name__}"
        raise ConfigError(f"{name} returned {returned}, not a DataPipe. End it with `return datapipe`.")
    return result


def tell_stages(pipe: DataPipe, action: str) -> None:
    """Call `pause` or `resume` on the stages that have it: readers pause first and resume last."""
    stages = build_graph(pipe).stages
    for stage in reversed(stages) if action == "pause" else stages:
        # A prefetcher stops when its buffer is full, and its own `pause` can wait for ever.
        if callable(getattr(type(stage.pipe), action, None)) and not stage.spec.reads_in_thread:
            getattr(stage.pipe, action)()


class OwnIteration:
    """Gives our stages an `__iter__` that torch does not wrap, which would slow it and edit its errors."""

    counters: tuple[str, ...] = ()  # The attributes that a thread's reading ahead must not leave changed.

    def __iter__(self) -> Any:
        return self.items()

    def items(self) -> Any:
        raise NotImplementedError
