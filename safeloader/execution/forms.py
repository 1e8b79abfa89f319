"""Moved."""

from safeloader.execution.nodes import *  # noqa: F403
