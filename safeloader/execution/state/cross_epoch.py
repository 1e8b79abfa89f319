"""Moved."""

from safeloader.execution.memory import *  # noqa: F403
