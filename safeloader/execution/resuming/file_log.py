"""Moved."""

from safeloader.execution.marks import *  # noqa: F403
