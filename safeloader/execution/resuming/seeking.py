"""Moved."""

from safeloader.execution.reading import *  # noqa: F403
