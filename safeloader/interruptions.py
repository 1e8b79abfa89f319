"""Tell an operation's own failure from an exception that a signal handler raised in the middle of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def raise_if_from_handler(error: Exception) -> None:
    """Raise `error` again if a signal handler raised it. A handler is given the frame that it interrupts."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        for value in list(entry.tb_next.tb_frame.f_locals.values()):
            if value is entry.tb_frame or (
                type(value) is tuple and any(each is entry.tb_frame for each in value)
            ):
                raise error
        entry = entry.tb_next


@contextlib.contextmanager
def ignoring_failure() -> Iterator[None]:
    """Like `suppress(Exception)`, but a signal handler's exception gets through."""
    try:
        yield
    except Exception as error:
        raise_if_from_handler(error)


def raise_if_interruption(error: Exception, operation: Callable[[], object]) -> None:
    """`operation` has raised `error`. Return only if that is its own failure, which happens again."""
    raise_if_from_handler(error)
    second = _failure_of(operation)
    if type(second) is type(error):
        return
    if second is not None and type(_failure_of(operation)) is type(error):
        raise second from None  # It was the second attempt that was interrupted.
    raise error


def result_or_none(operation: Callable[[], T]) -> T | None:
    """None if the operation fails by itself."""
    try:
        return operation()
    except Exception as error:
        raise_if_interruption(error, operation)
        return None


def _failure_of(operation: Callable[[], object]) -> Exception | None:
    try:
        operation()
    except Exception as error:
        return error
    return None
