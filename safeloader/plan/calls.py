"""Find the calls that the user wrote, where upstream expands one call into several stages."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from safeloader.plan.model import Graph, Stage
from safeloader.stages import Role
from safeloader.stages.expansions import EXPANSIONS
from safeloader.upstream import internals, stages
from safeloader.upstream.api import iter_pipes


class Call(NamedTuple):
    """The stages that one call made."""

    name: str
    role: Role
    principal: Stage  # The stage that holds the call's arguments.
    members: tuple[Stage, ...]  # The first takes the call's inputs, and the last gives its output.


def calls_in(graph: Graph) -> list[Call]:
    """Every stage is in one call, and every call comes after those that it reads."""
    taken: set[Stage] = set()
    calls = []
    for stage in reversed(graph.stages):
        if stage not in taken:
            call = _sharded_source(stage) or _expansion(stage, graph)
            call = call or _on_disk_cache(stage) or _end_caching(stage)
            calls.append(call or Call(stage.name, stage.spec.role, stage, (stage,)))
            taken.update(calls[-1].members)
    return calls[::-1]


def _sharded_source(last: Stage) -> Call | None:
    """Such as `from_files`. Its sharder stands for it, since that decides what each stream gets."""
    line = _line_from(last, 3)[::-1] if last.spec.reads_share else []
    return Call(last.name, Role.SHARD, line[1], tuple(line)) if len(line) == 3 else None


def _expansion(last: Stage, graph: Graph) -> Call | None:
    """The call whose row of stages ends at `last`, if nothing else reads the inner ones."""
    for name, role, classes, principal, function in EXPANSIONS:
        row = tuple(reversed(_line_from(last, len(classes)))) if type(last.pipe) is classes[-1] else ()
        if (
            tuple(type(stage.pipe) for stage in row) == classes
            and all(len(graph.readers[stage]) == 1 for stage in row[:-1])
            and (function is None or any(_function_of(stage) is function for stage in row))
        ):
            return Call(name, role, row[principal], row)
    return None


def _line_from(stage: Stage, count: int) -> list[Stage]:
    line = [stage]
    while len(line) < count and line[-1].inputs:
        line.append(line[-1].inputs[0])
    return line


def _function_of(stage: Stage) -> Any:
    function = vars(stage.pipe).get("fn")
    return function.func if type(function) is partial else function


def _on_disk_cache(last: Stage) -> Call | None:
    line = _line_from(last, 4) if type(last.pipe) is iter_pipes.OnDiskCacheHolder else []
    if len(line) == 4 and stages.is_disk_cache_demux(line[3].pipe):
        return Call(last.name, Role.PASS, last, tuple(reversed(line)))
    return None


def _end_caching(last: Stage) -> Call | None:
    """end_caching gives `saved.concat(cached).concat(extracted)`."""
    if last.spec.role is not Role.CONCAT or len(last.inputs) != 2 or len(last.inputs[0].inputs) != 2:
        return None
    inner, extracted = last.inputs
    fulfiller, cached = inner.inputs
    if type(fulfiller.pipe) is not internals.CacheFulfiller:
        return None
    saving = _line_from(fulfiller, 2)
    for added in _line_from(saving[-1], 4)[1:]:
        reads = any(_function_of(added) is reader for reader in internals.CACHE_READERS)
        renames = added.name == "map" and vars(added.pipe).get("input_col") == 0
        if not (reads or renames or added.name == "check_hash"):
            break
        saving.append(added)
        if reads:
            break
    members = (*saving[::-1], *_line_from(cached, 3), *_line_from(extracted, 5), inner, last)
    return Call("end_caching", Role.TRANSFORM, fulfiller, members)
