"""The base of the classes that the loader slips in between upstream's services and a user's subclass."""

from __future__ import annotations

import os
import sys
from typing import Any

from safeloader.options import Options
from safeloader.upstream.services import ServiceAttributes


class Layer(ServiceAttributes):
    """Its names start with `safe_`, to stay clear of those that a subclass has chosen."""

    safe_base: Any
    safe_options: Options
    safe_pid: int
    safe_has_workers = False  # Whether any service in its chain starts some.
    safe_is_finalizing = staticmethod(sys.is_finalizing)

    def __del__(self) -> None:
        # A forked process must not stop its parent's workers or group. At exit, modules may be empty.
        if not self.safe_is_finalizing() and self.safe_pid == os.getpid():
            self.safe_base.__del__(self)
