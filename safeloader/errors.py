"""Everything that safeloader raises or warns of its own accord."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, TypeVar

Action = Literal["raise", "warn", "ignore"]


class SafeLoaderError(Exception):
    """The base of safeloader's errors. An exception from the user's own code keeps its type."""


class LintError(SafeLoaderError, ValueError):
    """The pipeline was refused. `report` holds every finding."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class ConfigError(SafeLoaderError, ValueError):
    """An argument that can never work."""


class IsolationError(SafeLoaderError, TypeError):
    """Something in the pipeline cannot be copied."""


class WorkerError(SafeLoaderError, RuntimeError):
    """A worker process died, or could not hand over what it made."""


class LoaderTimeoutError(SafeLoaderError, TimeoutError):
    """The workers took longer than `timeout`."""


class RankError(SafeLoaderError, RuntimeError):
    """Another rank failed, left, or fell out of step."""


class StateError(SafeLoaderError, ValueError):
    """A saved state does not fit this loader, or is damaged."""


class UnfinishedEpochError(SafeLoaderError, RuntimeError):
    """The script asked for more of an epoch that an error has ended."""


class LintWarning(UserWarning):
    """A finding that the strictness does not raise."""


class LoaderWarning(UserWarning):
    """The loader carried on past something worth knowing, such as a replaced worker."""


@dataclass(frozen=True)
class Checks:
    """What `strictness=` and `rules=` make of each rule that is checked while the loader runs."""

    actions: Mapping[str, Action] = field(default_factory=dict)

    def action(self, rule: str) -> Action:
        return self.actions.get(rule, "raise")

    def resume_differs(self, message: str, warn: Callable[[str], object] | None = None) -> None:
        """Raise a StateError that shows how to go on, unless the user has chosen to."""
        action = self.action("resume-differs")
        if action == "raise":
            raise StateError(f'{message} To go on all the same, pass rules={{"resume-differs": "off"}}.')
        if action == "warn":
            (warn or warn_user)(message)


_LIBRARIES = ("safeloader", "torch", "torchdata", "tqdm", "contextlib")


def warn_user(message: str, category: type[Warning] = LoaderWarning) -> None:
    """Warn at the nearest line that is the user's own."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def explain(error: BaseException, text: str) -> None:
    """Put `text` in the error's message, or in a note where its class makes the message by itself."""
    if text in str(error):
        return
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        error.strerror = f"{error.strerror} ({text})"
    elif not error.args:
        error.args = (text,)
    elif isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]} ({text})", *error.args[1:])
    elif isinstance(error.args[0], BaseException) and len(error.args) == 1:  # As requests wraps urllib3's.
        explain(error.args[0], text)
    if text not in str(error):
        vars(error).setdefault("__notes__", []).append(text)


# Tell an operation's own failure from an exception that a signal handler raised in the middle of it.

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
