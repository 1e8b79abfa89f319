"""The pipeline as the user wrote it: one step for each call, with its role, process and length."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from safeloader.graph.callables import callables_of, name_of_callable
from safeloader.graph.lengths import Hidden, Length, whole_lengths
from safeloader.graph.model import Graph, Stage
from safeloader.graph.parts import Part, walk
from safeloader.graph.placement import Process
from safeloader.graph.spec import Role, Spec
from safeloader.graph.table import EXPANSIONS
from safeloader.upstream import internals, stages
from safeloader.upstream.api import iter_pipes


class Call(NamedTuple):
    """The stages that one call of the user's made. Upstream expands some calls into several."""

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


@dataclass(frozen=True, eq=False)
class Step:
    """One call in the user's code, such as `.batch(32)`. It made one stage or several."""

    index: int
    name: str  # "batch"
    label: str  # "batch(32)"
    role: Role
    spec: Spec = field(repr=False)  # Of `pipe`.
    process: Process
    length: float | None  # Of a plain serial pass, where that is known.
    pipe: Any = field(repr=False)  # The stage that holds the call's arguments.
    members: tuple[Stage, ...] = field(repr=False)
    inputs: tuple[Step, ...] = field(repr=False)  # One entry for each reference, as in `readers`.
    readers: list[Step] = field(repr=False, default_factory=list)

    @property
    def opaque(self) -> bool:
        return self.spec.opaque

    @property
    def is_sharded_source(self) -> bool:
        """Such as `from_files`, which has a sharder inside and takes `shuffle=`."""
        return self.members[-1].spec.reads_share

    @property
    def feeds(self) -> tuple[Step, ...]:
        """The inputs that decide which samples come out: all but the table of a lookup."""
        return self.inputs[:1] if self.role is Role.LOOKUP else self.inputs

    @property
    def consumers(self) -> list[Step]:
        """The readers that this step feeds."""
        return [each for each in self.readers if each.role is not Role.LOOKUP or each.inputs[0] is self]

    def parts(self, *, into_functions: bool, skip: Collection[int] = ()) -> Iterator[Part]:
        """A bounded sample of what its stages hold. See `parts.walk`."""
        roots = (Part(name, value) for each in self.members for name, value in vars(each.pipe).items())
        return walk(roots, into_functions=into_functions, skip=skip)

    def is_a(self, *classes: type) -> bool:
        """For code about one particular stage. Other code asks `spec` or `role`."""
        return issubclass(type(self.pipe), classes)

    def setting(self, name: str) -> Any:
        return vars(self.pipe).get(name)


Test = Callable[[Step], object]


def has_role(*roles: Role) -> Test:
    return lambda step: step.role in roles


def passing_or(*roles: Role) -> Test:
    """Matches the steps that pass items through, and those with one of `roles`."""
    return lambda step: step.role.passes_items or step.role in roles


@dataclass(frozen=True, eq=False)
class Flow:
    """The steps of a pipeline, and linear-time searches along them."""

    steps: tuple[Step, ...]  # Every step comes after its inputs.
    graph: Graph
    lengths: Mapping[Stage, Length]
    step_of: Mapping[Stage, Step]

    @property
    def output(self) -> Step:
        return self.steps[-1]

    def with_role(self, *roles: Role) -> list[Step]:
        return [step for step in self.steps if step.role in roles]

    def nearest_before(self, match: Test, through: Test | None = None) -> dict[Step, Step]:
        """Maps each step to the nearest earlier step that matches, with only `through` steps in between."""
        return _nearest(self.steps, lambda step: step.feeds, match, through)

    def nearest_after(self, match: Test, through: Test | None = None) -> dict[Step, Step]:
        """Maps each step to the nearest later step that matches, with only `through` steps in between."""
        return _nearest(reversed(self.steps), lambda step: step.consumers, match, through)


def build_flow(graph: Graph, processes: Mapping[Stage, Process], labels: Mapping[int, str]) -> Flow:
    """`labels` replaces the labels of some stages, by `id`, as for the arguments of torch's DataLoader."""
    lengths = whole_lengths(graph)
    steps: list[Step] = []
    step_of: dict[Stage, Step] = {}
    for call in calls_in(graph):
        pipe, last = call.principal.pipe, call.members[-1]
        inputs = tuple(step_of[each] for each in call.members[0].inputs)
        if call.role is Role.EXPAND:
            inputs = tuple(dict.fromkeys(inputs))  # A Sampler holds its one input twice.
        length = lengths[last]
        step = Step(
            index=len(steps),
            name=call.name,
            label=labels.get(id(pipe)) or _label(call),
            role=call.role,
            spec=call.principal.spec,
            process=processes[last],
            length=None if isinstance(length, Hidden) else length,
            pipe=pipe,
            members=call.members,
            inputs=inputs,
        )
        for feeder in step.inputs:
            feeder.readers.append(step)
        step_of.update(dict.fromkeys(call.members, step))
        steps.append(step)
    return Flow(tuple(steps), graph, lengths, step_of)


def _label(call: Call) -> str:
    pipe = call.principal.pipe
    settings = vars(pipe)
    if "shown_as" in settings:  # A stage that we made for the user's dataset goes by that dataset's name.
        return str(settings["shown_as"])
    if call.principal.spec.opaque or call.name == "end_caching":
        return call.name
    if call.role is Role.BRANCH:
        return f"{call.name}[{settings.get('target', settings.get('instance_id'))}]"
    if call.role in (Role.BATCH, Role.LIMIT, Role.CYCLE):
        counts = (settings.get(name) for name in ("batch_size", "max_token_count", "limit", "count"))
        argument = next((str(count) for count in counts if count is not None), None)
    else:
        argument = next(map(name_of_callable, callables_of(pipe)), None)
    return f"{call.name}({argument})" if argument else call.name


def _nearest(
    steps: Iterable[Step], neighbours: Callable[[Step], Iterable[Step]], match: Test, through: Test | None
) -> dict[Step, Step]:
    found: dict[Step, Step] = {}
    offered: dict[Step, Step] = {}
    for step in steps:
        if nearest := next((offered[each] for each in neighbours(step) if each in offered), None):
            found[step] = nearest
        if match(step):
            offered[step] = step
        elif nearest and (through is None or through(step)):
            offered[step] = nearest
    return found
