"""Moved."""

from safeloader.execution.nodes.control import *  # noqa: F403
