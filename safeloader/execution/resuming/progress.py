"""Moved."""

from safeloader.execution.marks import *  # noqa: F403
from safeloader.execution.skips import *  # noqa: F403
