"""Tell an operation's own failure from an exception that a signal handler raised in the middle of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def raise_if_interruption(error: Exception, operation: Callable[[], object]) -> None:
    """`operation` has raised `error`. Return only if that is its own failure, which happens again."""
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
