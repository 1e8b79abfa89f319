"""Moved."""

from safeloader.execution.runner import *  # noqa: F403
