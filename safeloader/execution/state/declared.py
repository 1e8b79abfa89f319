"""Moved."""

from safeloader.execution.declared import *  # noqa: F403
