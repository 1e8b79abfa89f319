"""Run a pipeline for a few seconds, and show where the time goes."""

from safeloader.profiling.engine import profile
from safeloader.profiling.report import Profile, StageTime

__all__ = ["Profile", "StageTime", "profile"]
