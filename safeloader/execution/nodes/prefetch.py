"""Moved."""

from safeloader.execution.nodes.threads import *  # noqa: F403
