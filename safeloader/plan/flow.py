"""The pipeline as the user wrote it: one step for each call, with its role, process and length."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from safeloader.plan.callables import callables_of, name_of_callable
from safeloader.plan.calls import Call, calls_in
from safeloader.plan.lengths import Hidden, Length, whole_lengths
from safeloader.plan.model import Graph, Stage
from safeloader.plan.parts import Part, walk
from safeloader.plan.placement import Process
from safeloader.stages import Role, Spec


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
