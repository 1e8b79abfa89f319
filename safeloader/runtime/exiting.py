"""Shut down the loaders that are still alive when the program ends.

Their `__del__` would do it too late, when the modules that it needs may have been emptied.
"""

from __future__ import annotations

import atexit
import contextlib
import weakref
from typing import Any

_loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def shut_down_at_exit(loader: Any) -> None:
    _loaders[id(loader)] = loader


@atexit.register
def _shut_down_all() -> None:
    with contextlib.ExitStack() as stack:  # One that raises does not keep the others alive.
        for loader in list(_loaders.values()):
            stack.callback(loader.shutdown)
