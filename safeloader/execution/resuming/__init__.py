"""Moved."""

from safeloader.execution import marking  # noqa: F401
