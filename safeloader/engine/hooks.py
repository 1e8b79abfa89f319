"""Calls into the user's hooks and stages that every kind of process makes alike.

It also keeps the stages that run torchdata's own prefetching thread, such as `pin_memory`, from hanging.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from safeloader.errors import ConfigError, WorkerError
from safeloader.graph.model import build_graph
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, IterDataPipe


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

    counts_items = False  # Another process is told how many of its items were used.

    def __iter__(self) -> Any:
        return self.items()

    def items(self) -> Any:
        raise NotImplementedError


def cannot_leave_thread(error: BaseException) -> WorkerError:
    problem = WorkerError(
        f"{error!r} was raised in a prefetching thread, which it cannot leave. To end the epoch, "
        "return from __iter__; to fail it, raise an Exception."
    )
    problem.__cause__ = error
    return problem


class Shield(OwnIteration, IterDataPipe[Any]):
    """torchdata's thread passes on only an `Exception` from `next`. Anything else ends it silently."""

    def __init__(self, datapipe: IterDataPipe[Any]) -> None:
        self.datapipe = datapipe

    def items(self) -> Iterator[Any]:
        try:
            yield from self.datapipe  # In a generator, so that a failure of `iter` comes from `next`.
        except (Exception, GeneratorExit):
            raise
        except BaseException as error:
            raise cannot_leave_thread(error) from error

    def __len__(self) -> int:
        return len(self.datapipe)


def shield(prefetcher: Any) -> None:
    prefetcher.source_datapipe = Shield(prefetcher.source_datapipe)


def stop_thread(prefetcher: Any, seconds: float | None) -> None:
    """Its thread would go on reading an abandoned pass while the next one is seeded."""
    if (thread := prefetcher.thread) is not None:
        prefetcher.thread = None  # So that `shutdown` only tells it to stop, and does not wait for ever.
        prefetcher.shutdown()
        thread.join(seconds)


def unshield(prefetcher: Any) -> None:
    """A stage of ours in the graph would change the order in which upstream hands out seeds."""
    prefetcher.source_datapipe = prefetcher.source_datapipe.datapipe
