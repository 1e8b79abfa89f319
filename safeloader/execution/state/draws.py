"""Moved."""

from safeloader.rng import load_states as restore  # noqa: F401
from safeloader.rng import saved_states as current  # noqa: F401
