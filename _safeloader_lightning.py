"""The entry point through which every Lightning `Trainer` gets safeloader's `ExactResume` callback.

Lightning imports this module in every script. It is outside the package so that a script that never imports
safeloader pays nothing and gets no callback.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

_waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # Trainers that were made before safeloader was imported.


def callbacks() -> list[Any]:
    """The callbacks to add to the `Trainer` that is being made."""
    # Lightning passes no arguments. Two frames up is the part of the Trainer that collects its callbacks.
    trainer = getattr(sys._getframe(2).f_locals.get("self"), "trainer", None)
    if "safeloader" in sys.modules:
        return _missing_from(trainer.callbacks if trainer else [])
    if trainer:
        _waiting.add(trainer)
    return []


def serve_waiting_trainers() -> None:
    """Called when a loader is made, which may be in a hook of a `fit` that is already running."""
    while _waiting:
        trainer = _waiting.pop()
        for callback in _missing_from(trainer.callbacks):
            trainer.callbacks = [*trainer.callbacks, callback]
            callback.setup(trainer, trainer.lightning_module, trainer.state.fn)


def _missing_from(present: list[Any]) -> list[Any]:
    from safeloader.integrations.lightning import ExactResume

    return [] if any(isinstance(each, ExactResume) for each in present) else [ExactResume()]
