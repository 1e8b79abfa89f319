"""Everything that safeloader raises or warns of its own accord."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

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
