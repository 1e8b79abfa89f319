"""Moved: import from safeloader.plan.sharding. This file goes once nothing imports it."""

from safeloader.plan.sharding import *  # noqa: F403
