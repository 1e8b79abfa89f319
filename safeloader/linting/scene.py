"""Moved: import from safeloader.plan.plan. This file goes once nothing imports it."""

from safeloader.plan.plan import Plan as Scene  # noqa: F401
