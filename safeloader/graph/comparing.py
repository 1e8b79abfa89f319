"""Where in a sharded graph the samples are chosen, and with which other streams those must agree."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safeloader.graph.analysis import is_in_memory
from safeloader.graph.callables import callables_of, data_of
from safeloader.graph.model import Graph, Stage
from safeloader.graph.plan import GROUPS, Axis
from safeloader.graph.spec import Role
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.stages import is_shuffling

_DECIDING = (Role.FILTER, Role.EXPAND, Role.GROUP, Role.DEMUX)  # With a function of the user's, they choose.
_CHOOSE_WHERE_SHARED = (
    "move .sharding_filter() before the function that draws random numbers, or draw them in a flatmap, "
    "a filter or a stage of your own, where all workers and ranks get the same ones"
)


@dataclass(frozen=True)
class Check:
    """What is expected of the items of one stage. A resume always expects those of the saved run."""

    same: Axis = Axis.NONE  # A sharder divides these streams later, so they have to give the same items.
    distinct: Axis = Axis.NONE  # Nothing divides these streams later, so they have to give their own.
    by_counts: bool = False  # It only picks among its inputs' items, so their counts stand for its own.
    by_keys: bool = False  # It regroups items that may be noisy, so only keys that have moved show anything.
    in_any_order: bool = False  # Each stream has shuffled its input in its own way.
    shares_generators: bool = False
    only_for_reader: bool = False  # It chooses nothing, but shows what the next stage was given.
    is_thorough: bool = False  # Other streams are compared with it, so more of its items are sampled.
    fix: str = ""  # Advice for the user, in place of the general one.


def plan_checks(graph: Graph, replicated: Axis, *, has_hooks: bool, ours: type) -> dict[Stage, Check]:
    """For the graph of one stream.

    Args:
        replicated: The axes along which other streams run this graph.
        has_hooks: A hook of the user's may have divided the data.
        ours: The base class of the stages through which another process's items arrive.
    """
    same, shuffled = divided_later(graph), _after_own_shuffle(graph)
    last = _last_undivided(graph, replicated, has_hooks, ours)
    checks: dict[Stage, Check] = {}
    noisy: set[Stage] = set()
    for stage in graph.stages:
        is_users = runs_users_code(stage)
        if is_users or not noisy.isdisjoint(stage.inputs):
            noisy.add(stage)
        if not isinstance(stage.pipe, IterDataPipe) or isinstance(stage.pipe, ours):
            continue
        spec, axes = stage.spec, same[stage] if stage not in shuffled else Axis.NONE
        picks = not spec.opaque and (spec.role is Role.FILTER or spec.mixes_at_random)
        chooses = chooses_samples(stage, graph)
        is_compared = bool(axes) and (chooses or picks or (spec.role is Role.EXPAND and not spec.wraps_items))
        # A resume checks a filter by the counters that each mark holds.
        if not (stage in last or is_compared or (chooses and not picks)):
            if axes and stage in noisy and _regroups(stage):
                checks[stage] = Check(axes, by_keys=True, is_thorough=True, fix=_CHOOSE_WHERE_SHARED)
            continue
        check = checks[stage] = Check(
            axes,
            last.get(stage, Axis.NONE),
            by_counts=picks and stage not in last,
            in_any_order=stage in last and stage in shuffled,
            shares_generators=bool(same[stage]) and is_users,
            is_thorough=is_compared or stage in last,
            fix=vars(stage.pipe).get("fix", "") if "shown_as" in vars(stage.pipe) else "",
        )
        for source in stage.inputs:
            if isinstance(source.pipe, IterDataPipe) and (picks or source in noisy):
                checks.setdefault(source, Check(only_for_reader=True, is_thorough=check.is_thorough))
    return checks


def chooses_samples(stage: Stage, graph: Graph) -> bool:
    """Whether a source or the user's code decides which samples it gives. A plain `map` does not."""
    spec = stage.spec
    if holds_roots(stage, graph) or type(data_of(stage.pipe)) is range:
        return False
    if (table := _table_of(stage)) is not None:
        return not table.inputs
    if spec.opaque or not stage.inputs or spec.name == "Sampler":
        return True
    if spec.function and getattr(type(vars(stage.pipe).get(spec.function)), "looks_up_samples", False):
        return True
    return spec.role in _DECIDING and bool(callables_of(stage.pipe))


def _regroups(stage: Stage) -> bool:
    """Whether the content of its items, which a `map` may have drawn, decides where a sample goes."""
    role = stage.spec.role
    if role is Role.BRANCH:
        return stage.inputs[0].spec.role is Role.DEMUX and not stage.inputs[0].spec.deals_in_turn
    return role is Role.UNBATCH or (role is Role.BATCH and not stage.spec.ignores_content)


def runs_users_code(stage: Stage) -> bool:
    if (table := _table_of(stage)) is not None:
        return table.spec.opaque or bool(table.inputs) or not is_in_memory(data_of(table.pipe))
    if stage.spec.name == "Sampler":  # It runs a sampler of torch's or the user's, which may draw.
        return True
    data = data_of(stage.pipe)
    return stage.spec.opaque or bool(callables_of(stage.pipe)) or not is_in_memory(data)


def divided_later(graph: Graph) -> dict[Stage, Axis]:
    """For each stage, the axes along which a later sharder divides its items."""
    axes = dict.fromkeys(graph.stages, Axis.NONE)
    for stage in reversed(graph.stages):
        for source in _feeds(stage):
            axes[source] |= axes[stage] | division_of(stage)
    return axes


def division_of(stage: Stage) -> Axis:
    """The axes along which the services have told a `sharding_filter` to divide."""
    pipe: Any = stage.pipe
    axes = Axis.NONE
    for axis, group in GROUPS.items() if stage.spec.has_shard_groups else ():
        if pipe.groups.get(group, (1, 0))[0] > 1 and pipe.sharding_group_filter in (None, group):
            axes |= axis
    return axes


def _last_undivided(graph: Graph, replicated: Axis, has_hooks: bool, ours: type) -> dict[Stage, Axis]:
    """On each path that no `sharding_filter` divides, the last stage at which the user's code could."""
    divided: dict[Stage, Axis] = {}
    by_user: set[Stage] = set()
    for stage in graph.stages:
        divided[stage] = replicated if isinstance(stage.pipe, ours) else division_of(stage)
        for source in _feeds(stage):
            divided[stage] |= divided[source]
        is_users = chooses_samples(stage, graph) and runs_users_code(stage)
        if is_users or has_hooks or not by_user.isdisjoint(_feeds(stage)):
            by_user.add(stage)
    found: dict[Stage, Axis] = {}
    lacking, shuffled = {graph.output: replicated}, _after_own_shuffle(graph)
    for stage in reversed(graph.stages):
        axes = lacking.get(stage, Axis.NONE) & ~division_of(stage)
        # Under `shuffle().cycle()`, each stream is meant to draw from all the data.
        if not axes or (stage.cycles_for_ever and stage in shuffled):
            continue
        if chooses_samples(stage, graph) or not stage.inputs or stage.spec.lists_files or _table_of(stage):
            if stage in by_user and axes & ~divided[stage]:
                found[stage] = axes & ~divided[stage]
        else:
            # Beside a divided input, the other side of a zip is a table or a constant.
            axes &= ~divided[stage] if stage.spec.role is Role.ZIP else axes
            for source in _feeds(stage):
                lacking[source] = lacking.get(source, Axis.NONE) | axes
    return found


def _after_own_shuffle(graph: Graph) -> set[Stage]:
    """The services give a shuffle the same seed in every stream only if a `sharding_filter` follows it."""
    shared = graph.before(*(stage for stage in graph.stages if stage.spec.has_shard_groups))
    own = [
        stage
        for stage in graph.stages
        if stage.spec.self_seeding and stage not in shared and is_shuffling(stage.pipe)
    ]
    return {*own, *graph.after(*own)}


def threads_of(graph: Graph) -> Mapping[Stage, Stage | None]:
    """For each stage, the one whose thread runs it. None stands for the stream's own."""
    found: dict[Stage, Stage | None] = {}
    for stage in reversed(graph.stages):
        threads = (each if each.spec.reads_in_thread else found[each] for each in graph.readers[stage])
        found[stage] = next(filter(None, threads), None)
    return found


def _feeds(stage: Stage) -> tuple[Stage, ...]:
    """All inputs but the table of a lookup."""
    return stage.inputs[:1] if stage.spec.role is Role.LOOKUP else stage.inputs


def _table_of(stage: Stage) -> Stage | None:
    """The map-style pipe in which a built-in stage looks up its items."""
    source = stage.inputs[0] if len(stage.inputs) == 1 and not stage.spec.opaque else None
    is_lookup = source and isinstance(stage.pipe, IterDataPipe) and not isinstance(source.pipe, IterDataPipe)
    return source if is_lookup else None


def holds_roots(stage: Stage, graph: Graph) -> bool:
    """Each host may have other ones. The files under them are compared instead."""
    return any(reader.spec.lists_files for reader in graph.readers[stage])
