"""Moved: import from safeloader.plan.analysis.order. This file goes once nothing imports it."""

from safeloader.plan.analysis.order import *  # noqa: F403
