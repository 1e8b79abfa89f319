"""The loader's settings for running a pipeline, as one value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

UnevenRanks = Literal["drop", "keep", "error", "balance"]
Resume = Literal["auto", "seek", "replay"]


@dataclass(frozen=True)
class Options:
    """The arguments of `SafeDataLoader2` that have the same names. None is part of the fingerprint."""

    timeout: float | None = None
    max_restarts: int = 0
    uneven_ranks: UnevenRanks = "drop"
    optimize: bool = True
    resume: Resume = "auto"
    process_group: Any = None
    max_skipped: int = 0
    retries: int = 0
    epoch_length: int | None = None
