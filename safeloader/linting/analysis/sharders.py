"""Moved: import from safeloader.plan.analysis.sharders. This file goes once nothing imports it."""

from safeloader.plan.analysis.sharders import *  # noqa: F403
