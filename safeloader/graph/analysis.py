"""Facts about a plan that the lint, the audit and the loader all ask for: its order, sources and replays."""

from __future__ import annotations

import dis
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from io import IOBase
from itertools import islice
from types import GeneratorType
from typing import Any

import torch
from torch.utils.data.datapipes.utils.common import match_masks

from safeloader.graph.callables import callables_of, entry_functions, iterable_of
from safeloader.graph.flow import Flow, Step, has_role
from safeloader.graph.model import Graph, Stage
from safeloader.graph.plan import Axis, Plan, asks_about
from safeloader.graph.spec import ENDLESS, Role
from safeloader.graph.table import spec_of
from safeloader.upstream.api import DataPipe, IterDataPipe, MapDataPipe, iter_pipes
from safeloader.upstream.stages import is_shuffling, is_upstream


def is_shuffle(step: Step) -> bool:
    """A shuffle of whole items that is turned on."""
    return step.role is Role.SHUFFLE and not step.spec.within_batches and is_shuffling(step.pipe)


def reordering_steps(flow: Flow) -> set[Step]:
    """Shuffles, calls with a shuffle inside, and `in_batch_shuffle` where its batches are taken apart."""
    unbatched = flow.nearest_after(
        has_role(Role.UNBATCH, Role.EXPAND), through=has_role(Role.PASS, Role.TRANSFORM, Role.FILTER)
    )
    return {
        step
        for step in flow.steps
        if (is_shuffle(step) or shuffles_inside(step))
        and (step in unbatched or not step.spec.within_batches)
        and (step.length is None or step.length > 1 or step.spec.within_batches)
    }


def may_shuffle(step: Step) -> bool:
    """Whether code that the lint cannot see into decides the order, as a sampler or a custom source does."""
    if step.is_a(MapDataPipe):
        return False
    expands = step.role is Role.EXPAND and (bool(callables_of(step.pipe)) or step.name == "Sampler")
    return step.opaque or expands or not is_in_memory(iterable_of(step.pipe))


def shuffles_inside(step: Step) -> bool:
    if step.is_sharded_source:
        return is_shuffling(step.members[0].pipe)
    return any(each.spec.self_seeding and is_shuffling(each.pipe) for each in step.members)


def may_unpack(step: Step) -> bool:
    """Whether the step can make several items of one, as `flatmap` and `unbatch` do."""
    return step.opaque or step.role in (Role.EXPAND, Role.UNBATCH)


def reads_again(step: Step) -> bool:
    return step.role is Role.CYCLE and step.setting("count") not in (0, 1)


def is_filled_cache(step: Step) -> bool:
    return step.role is Role.CACHE and bool(step.setting("cache"))


def keeps_order(step: Step) -> bool:
    """Whether the order in which items reach a step shows in what it yields."""
    return step.role is not Role.INDEX and not is_filled_cache(step)


def constant_steps(flow: Flow) -> set[Step]:
    """Steps that yield one item over and over, such as a constant that is zipped with the samples."""
    single: set[Step] = set()
    constant: set[Step] = set()
    for step in flow.steps:
        feed = step.feeds[0] if len(step.feeds) == 1 else None
        repeats = step.role is Role.CYCLE or (step.role is Role.EXPAND and step.spec.wraps_items)
        keeps = step.role.passes_items or step.role in (Role.TRANSFORM, Role.BATCH, Role.COLLATE)
        if step.length == 1:
            single.add(step)
        endless_source = type(step.setting("iterable")) is itertools.repeat
        if endless_source or (repeats and feed in single) or ((repeats or keeps) and feed in constant):
            constant.add(step)
    return constant


def is_endless(step: Step) -> bool:
    return (
        step.length == ENDLESS
        or (step.role is Role.CYCLE and step.setting("count") is None)
        or type(step.setting("iterable")) in (itertools.count, itertools.cycle)
    )


def endless_steps(flow: Flow) -> set[Step]:
    endless: set[Step] = set()
    for step in flow.steps:
        inputs = [each in endless for each in step.inputs]
        goes_on = any(inputs) and (all(inputs) or step.role not in (Role.ZIP, Role.INTERLEAVE))
        if is_endless(step) or (goes_on and step.role not in (Role.LIMIT, Role.UNKNOWN)):
            endless.add(step)
    return endless


def sharders_after(plan: Plan) -> dict[Axis, dict[Step, Step]]:
    """Along each axis, the sharder that each step's order reaches."""
    divides = plan.sharding.divides
    return {
        axis: plan.flow.nearest_after(
            lambda step, axis=axis: step.role is Role.SHARD and axis in divides.get(step, Axis.NONE),  # type: ignore[misc]
            through=keeps_order,
        )
        for axis in (Axis.WORKERS, Axis.RANKS)
    }


def sharded_mixtures(plan: Plan) -> dict[Step, dict[Axis, Step]]:
    """Each SampleMultiplexer whose copies must agree, with its sharder along each axis where they must."""
    found: dict[Step, dict[Axis, Step]] = {}
    for axis, sharders in sharders_after(plan).items():
        for step, sharder in sharders.items():
            mixes = step.spec.mixes_at_random and len(step.inputs) > 1
            if mixes and axis in plan.sharding.replicated[step]:
                found.setdefault(step, {})[axis] = sharder
    return found


def shards_by_hand(step: Step) -> bool:
    """Whether the user has given a step this rank's share, or it looks its rank up."""
    has_share = step.spec.has_shard_groups and step.setting("num_of_instances") != 1
    return has_share or Axis.RANKS in asks_about(step)


def unshared_shuffles(plan: Plan) -> dict[Step, Step]:
    """The shuffles that each rank seeds for itself, and the step that then takes the rank's share by hand."""
    if plan.topology.group_size < 2 or plan.topology.shards_ranks:
        return {}
    by_hand = plan.flow.nearest_after(shards_by_hand, through=keeps_order)
    divided = plan.flow.nearest_before(shards_by_hand)
    shuffles = reordering_steps(plan.flow)
    return {
        step: sharder
        for step, sharder in by_hand.items()
        if step in shuffles and step not in divided and not sharder.setting("own_data")
    }


_MAX_ROOTS = 64


def local_roots(lister: DataPipe) -> list[str] | None:
    """The folders of a FileLister, if they are a short, plain list."""
    if not isinstance(lister, iter_pipes.FileLister) or spec_of(lister).opaque:
        return None
    roots = None if spec_of(lister.datapipe).opaque else iterable_of(lister.datapipe)
    if not isinstance(roots, list | tuple) or len(roots) > _MAX_ROOTS:
        return None
    return list(map(os.fspath, roots)) if all(isinstance(root, str | os.PathLike) for root in roots) else None


def count_files(lister: Any, at_most: int) -> int | None:
    """How many files a local FileLister matches. The search stops at `at_most`."""
    roots = local_roots(lister)
    if roots is None:
        return None
    names = (name for root in roots for name in _file_names(root, lister.recursive))
    try:
        return sum(1 for _ in islice((name for name in names if match_masks(name, lister.masks)), at_most))
    except OSError:
        return None


def _file_names(root: str, recursive: bool) -> Iterator[str]:
    """Unlike `os.walk`, this does not list the whole of a huge folder before its first answer."""
    if os.path.isfile(root):
        yield os.path.basename(root)
        return
    folders = [root]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield entry.name
                elif recursive and not entry.is_symlink():
                    folders.append(entry.path)


def is_in_memory(items: object) -> bool:
    """Whether reading this collection, tensor or array runs no code of the user's."""
    kind = type(items)
    if kind.__module__ == "builtins":
        return kind is not GeneratorType
    is_array = any(f"{base.__module__}.{base.__name__}" == "numpy.ndarray" for base in kind.__mro__)
    return is_array or issubclass(kind, (list, tuple, str, bytes, dict, set, frozenset, torch.Tensor))


def is_ours(step: Step) -> bool:
    """Whether `from_dataset`, `from_files`, `mix` or `pack` made the step."""
    return type(step.members[-1].pipe).__module__.startswith("safeloader.")


def is_one_shot(pipe: DataPipe) -> bool:
    """Whether a second pass would carry on where the first stopped."""
    if (items := iterable_of(pipe)) is not None and not spec_of(pipe).opaque:
        kind = type(items)
        uncopied = not vars(pipe)["deepcopy"] or issubclass(kind, GeneratorType | IOBase)
        return uncopied and hasattr(kind, "__next__") and not _rewinds(pipe)
    own = {name for base in type(pipe).__mro__ if not is_upstream(base) for name in vars(base)}
    return "__next__" in own and not _has_reset(type(pipe)) and not _rewinds(pipe)


def _has_reset(cls: Any) -> bool:
    return not inspect.unwrap(cls.reset).__module__.startswith("torch.")


def _rewinds(pipe: DataPipe) -> bool:
    """Whether `__iter__` does more than `return self`."""
    return any(
        instruction.opname.startswith(("STORE_ATTR", "CALL", "YIELD"))
        for function in entry_functions(pipe)
        if function.__name__ == "__iter__"
        for instruction in dis.get_instructions(function)
    )


def known_count(step: Step, at_most: int) -> float | None:
    """A step's length, with the files of a local FileLister counted up to `at_most`."""
    while step.length is None and step.role.one_for_one and not step.opaque and step.inputs:
        if step.name == "end_caching":  # One archive may become many files.
            return None
        step = step.inputs[0]
    return count_files(step.pipe, at_most) if step.length is None else step.length


def is_ordered_by_salted_hash(items: Any) -> bool:
    """Whether `items` is a set of strings or paths, which each new interpreter orders differently."""
    if (
        type(items) not in (set, frozenset)
        or len(items) < 2
        or os.environ.get("PYTHONHASHSEED", "").isdigit()
    ):
        return False
    parts = (part for item in islice(items, 64) for part in (item if type(item) is tuple else (item,)))
    return any(issubclass(type(part), str | bytes | os.PathLike) for part in parts)


def reasons_to_replay(graph: Graph, has_position: Callable[[Stage], bool]) -> dict[Stage, str]:
    """The stages that a resume has to read again, with all before them, and why they have no position."""
    return {stage: reason for stage, (_, reason) in causes_of_replay(graph, has_position).items()}


def causes_of_replay(graph: Graph, has_position: Callable[[Stage], bool]) -> dict[Stage, tuple[Stage, str]]:
    """The same, with the stage that is to blame beside each reason."""
    causes: dict[Stage, tuple[Stage, str]] = {}
    joins = _joins(graph)
    # A stage before it that has several readers, whose paths have not joined yet.
    shared: dict[Stage, Stage] = {}
    tables: dict[Stage, Stage] = {}  # For a map-style pipe, the one that has read an iterable pipe for it.
    for stage in graph.stages:
        origins = [shared[each] for each in stage.inputs if each in shared]
        origins += [each for each in stage.inputs if len(graph.readers[each]) > 1 and _is_iterable(each)]
        origin = max(origins, key=lambda each: joins[each].index, default=None)
        table = next((tables[each] for each in stage.inputs if each in tables), None)
        if not _is_iterable(stage) and (table or any(map(_is_iterable, stage.inputs))):
            tables[stage] = table or stage
        if origin:
            causes[stage] = origin, f"{origin.name} is read along several paths"
            if joins[origin] is not stage:
                shared[stage] = origin
        elif _is_iterable(stage) and not has_position(stage):
            causes[stage] = stage, f"{stage.name} has no state_dict() and load_state_dict()"
        elif stage.inputs and not _is_iterable(stage.inputs[0]) and table:
            causes[stage] = table, f"all of {table.inputs[0].name} is read into a table"
    return causes


def _joins(graph: Graph) -> dict[Stage, Stage]:
    """For each stage but the output, the first stage that all its paths to the output go through."""
    joins: dict[Stage, Stage] = {}
    for stage in reversed(graph.stages[:-1]):
        join, *others = graph.readers[stage]
        for other in others:
            while join is not other:
                join, other = (joins[join], other) if join.index < other.index else (join, joins[other])
        joins[stage] = join
    return joins


def _is_iterable(stage: Stage) -> bool:
    return isinstance(stage.pipe, IterDataPipe)
