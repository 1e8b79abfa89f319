"""Diamonds: where two paths from one step come together again, and what lies on each."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from safeloader.plan.analysis.order import is_filled_cache, may_unpack, reads_again
from safeloader.plan.flow import Flow, Step
from safeloader.stages import Role
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.internals import is_loaded_map
from safeloader.upstream.stages import is_shuffling

_MAX_OPEN = 16  # Origins that are followed along one path at a time. The limit keeps the search linear.


@dataclass(frozen=True)
class Path:
    """One way from a step with several readers to a later step."""

    references: frozenset[tuple[Step, int]]  # How it leaves the origin: the reader, and which of its inputs.
    lead: float = 1  # How many items it may take from the origin before it yields one.
    unit: int = 1  # How many of those are in each item that it yields.
    opaque: Step | None = None
    thread: Step | None = None  # A prefetch on it.
    cycle: Step | None = None  # A step on it that starts the origin again.
    cached: bool = False


@dataclass(frozen=True)
class Diamond:
    """Two paths that leave `origin` and come together at `join`."""

    origin: Step
    join: Step
    first: Path  # The one that the join reads first.
    second: Path

    @property
    def at_once(self) -> bool:
        return self.join.role in (Role.ZIP, Role.INTERLEAVE, Role.LOOKUP)


def diamonds_in(flow: Flow) -> list[Diamond]:
    """An origin is followed only until all its readers have met, which keeps stacked diamonds linear."""
    diamonds = []
    leaving: dict[Step, dict[Step, Path]] = {}
    for step in flow.steps:
        paths: dict[Step, Path] = {}
        for place, source in enumerate(step.inputs):
            arriving = dict(leaving[source])
            if len(source.readers) > 1 and source.is_a(IterDataPipe):
                arriving[source] = Path(frozenset({(step, place)}))
            for origin, path in arriving.items():
                earlier = paths.setdefault(origin, path)
                if earlier.references != path.references:
                    diamonds.append(Diamond(origin, step, earlier, path))
                    paths[origin] = replace(earlier, references=earlier.references | path.references)
        replays = is_filled_cache(step) or (step.role is Role.INDEX and is_loaded_map(step.pipe))
        leaving[step] = {
            origin: _extended(path, step)
            for origin, path in list(paths.items())[-_MAX_OPEN:]
            if len(path.references) < len(origin.readers) and not replays
        }
    return diamonds


def _extended(path: Path, step: Step) -> Path:
    lead, unit = path.lead, path.unit
    if step.role is Role.INDEX:
        lead = math.inf
    elif step.role is Role.BATCH:
        settings = [vars(stage.pipe) for stage in step.members]
        lead += unit * (max(each.get("batch_size") or each.get("buffer_size") or 1 for each in settings) - 1)
        unit *= step.setting("batch_size") or 1
    elif step.spec.read_ahead and is_shuffling(step.pipe):
        size = step.setting(step.spec.read_ahead) or 0
        lead += unit * (size - 1 if step.spec.read_ahead == "batch_size" else size)
    return Path(
        path.references,
        lead,
        1 if may_unpack(step) else unit,
        path.opaque or (step if step.opaque else None),
        path.thread or (step if step.spec.reads_in_thread else None),
        path.cycle or (step if reads_again(step) and lead < math.inf and not path.cached else None),
        path.cached or step.role is Role.CACHE,
    )
