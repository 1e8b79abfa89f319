"""Moved."""

from safeloader.execution.nodes.own_code import *  # noqa: F403
from safeloader.execution.nodes.own_code import _openers  # noqa: F401
