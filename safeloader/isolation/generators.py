"""Moved to safeloader/rng.py."""

from safeloader.rng import *  # noqa: F403
