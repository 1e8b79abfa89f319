"""Keep the stages that run torchdata's own prefetching thread, such as `pin_memory`, from hanging."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from safeloader.errors import WorkerError
from safeloader.execution.hooks import OwnIteration
from safeloader.upstream.api import IterDataPipe


def cannot_leave_thread(error: BaseException) -> WorkerError:
    problem = WorkerError(
        f"{error!r} was raised in a prefetching thread, which it cannot leave. To end the epoch, "
        "return from __iter__; to fail it, raise an Exception."
    )
    problem.__cause__ = error
    return problem


class Shield(OwnIteration, IterDataPipe[Any]):
    """Their thread passes on only an `Exception` from `next`. Anything else ends it, and is waited for."""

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


def stop(prefetcher: Any, seconds: float | None) -> None:
    """Its thread would go on reading an abandoned pass while the next one is seeded."""
    if (thread := prefetcher.thread) is not None:
        prefetcher.thread = None  # So that `shutdown` only tells it to stop, and does not wait for ever.
        prefetcher.shutdown()
        thread.join(seconds)


def unshield(prefetcher: Any) -> None:
    """A stage of ours in the graph would change the order in which upstream hands out seeds."""
    prefetcher.source_datapipe = prefetcher.source_datapipe.datapipe
