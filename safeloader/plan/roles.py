"""Moved: import from safeloader.stages. This file goes once nothing imports it."""

from safeloader.stages import Role, has_method  # noqa: F401
