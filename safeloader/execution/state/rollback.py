"""Moved."""

from safeloader.rng import *  # noqa: F403
