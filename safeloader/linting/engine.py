"""`lint()` and the `Lint` adapter: make a plan of a pipe or a loader, and run the rules over it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from safeloader.errors import ConfigError, LintError, LintWarning, warn_user
from safeloader.graph.callables import location_of, name_of_callable
from safeloader.graph.flow import Step
from safeloader.graph.placement import Topology
from safeloader.graph.plan import Loader, Plan
from safeloader.graph.spec import Role
from safeloader.linting.catalogue import RULES, Rule
from safeloader.linting.findings import SEVERITIES, Finding, Problem, Report, Severity
from safeloader.linting.strictness import (
    Strictness,
    check_strictness,
    checked_rules,
    refuses,
    run_time_checks,
    shown,
)
from safeloader.services.arguments import check_count, check_service
from safeloader.services.topology import as_streams, checked_group, default_start_method, size_of, topology_of
from safeloader.upstream.api import DATAPIPE_TYPES, Adapter, DataLoader2, DataPipe, MapDataPipe, iter_pipes
from safeloader.upstream.internals import unsharded_pipe, unwrapped_dataset

_NEEDS_ORIGINAL = RULES["partially-consumed"]
_CONTEXT_STEPS = 8  # Shown on each side of the culprit.
_SHOWN_BY_CHILD = (Role.FORK, Role.DEMUX, Role.SPLIT)


def lint(
    target: Any,
    reading_service: Any = None,
    *,
    world_size: int | None = None,
    rules: Mapping[str, str] | None = None,
    process_group: Any = None,
    num_streams: int | None = None,
) -> Report:
    """Check a pipeline without reading or changing it. Findings are returned, never raised.

    Args:
        target: A DataPipe, any DataLoader2, or a torch DataLoader.
        reading_service: The service that will run it. A DataLoader2's own is the default.
        world_size: The ranks to assume. The default is the process group's size, or 1.
        rules: A severity, or "off", for each rule that should not have its own.
        process_group: The data-parallel ranks, in place of `world_size`. A loader's own is the default.
        num_streams: As SafeDataLoader2 will be given it. A loader's own is the default.
    """
    world_size = size_of(process_group, world_size)
    return examine(target, reading_service, world_size, rules, num_streams)[1]


def examine(
    target: Any,
    reading_service: Any,
    world_size: int | None,
    rules: Mapping[str, str] | None,
    num_streams: int | None,
) -> tuple[Plan | None, Report]:
    """The report, and the plan that it is about if there is a graph."""
    overrides = checked_rules(rules)
    check_service(reading_service)
    if world_size is not None:
        check_count("world_size", world_size, least=1)
    if num_streams is not None:
        check_count("num_streams", num_streams, least=1, example=64)
    own = vars(target).get("_lint") if isinstance(target, DataLoader2) else None
    plan = _plan_of(target, reading_service, world_size, own)
    if isinstance(plan, str):
        return None, Report(note=f"There is no graph to check: {plan}.")
    adapter = own or Lint()
    if num_streams := num_streams or adapter.num_streams:
        if plan.loader is not Loader.SAFE:
            raise ConfigError("Only SafeDataLoader2 has num_streams. Leave it out, or lint the DataPipe.")
        plan = replace(plan, topology=as_streams(plan.topology, num_streams))
    return plan, adapter.examine(plan, {**adapter.rules, **overrides})


def _plan_of(target: Any, service: Any, world_size: int | None, own: Lint | None) -> Plan | str:
    if isinstance(target, DATAPIPE_TYPES):
        return Plan(target, topology_of(service, world_size))
    if isinstance(target, DataLoader2):
        pipe = unsharded_pipe(target)
        if pipe is None:
            return "this loader has no DataPipe until a state is loaded"
        service = target.reading_service if service is None else service
        topology = topology_of(service, world_size, own.process_group if own else None)
        return Plan(pipe, topology, Loader.SAFE, own.share) if own else Plan(pipe, topology, Loader.UPSTREAM)
    if not isinstance(target, DataLoader):
        raise ConfigError(
            f"lint() takes a DataPipe, a DataLoader2 or a torch DataLoader, not a {type(target).__name__}. "
            "Wrap an iterable as IterableWrapper(...), or a Dataset as SequenceWrapper(...)."
        )
    if service is not None:
        raise ConfigError("A torch DataLoader takes no reading service. Set its num_workers instead.")
    return _plan_of_classic(target, world_size)


def _plan_of_classic(loader: DataLoader[Any], world_size: int | None) -> Plan | str:
    """A DataLoader's arguments become stages after the user's own. A string says why there is no plan."""
    pipe: Any = unwrapped_dataset(loader.dataset)
    if not isinstance(pipe, DATAPIPE_TYPES):
        return f"this DataLoader reads a {type(pipe).__name__}, which is a plain Dataset and not a DataPipe"
    labels: dict[int, str] = {}

    def added(stage: Any, argument: str) -> Any:
        labels[id(stage)] = f"DataLoader({argument})"
        return stage

    # A sampler draws a MapDataPipe's indices in the main process, and the batches are dealt to the workers.
    sampled = isinstance(pipe, MapDataPipe)
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", batches)
    if sampled and not isinstance(sampler, SequentialSampler) and getattr(sampler, "shuffle", True):
        pipe = added(iter_pipes.Shuffler(pipe), "shuffle=True")
    if loader.batch_sampler is not None:
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        argument = f"batch_size={size}" if loader.batch_size else "batch_sampler"
        pipe = added(iter_pipes.Batcher(pipe, size or 1, loader.drop_last), argument)
    if sampled:
        pipe = added(iter_pipes.ShardingFilter(pipe), "sampler")
    if loader.collate_fn is not default_convert:
        # The real function stays out: building a stage with it would inspect and warn about it.
        stage = iter_pipes.Collator(pipe, collate_fn=default_collate)
        stage.fn = loader.collate_fn
        pipe = added(stage, f"collate_fn={name_of_callable(loader.collate_fn)}")

    context = loader.multiprocessing_context
    start_method = context.get_start_method() if context else default_start_method()
    topology = Topology(
        workers=loader.num_workers,
        group_size=topology_of(None, world_size).group_size,
        shards_ranks=not sampled or isinstance(sampler, DistributedSampler),
        shards_workers=True,
        start_method=start_method if loader.num_workers else None,
        hooks=("worker_init_fn",) if loader.worker_init_fn and loader.num_workers else (),
    )
    return Plan(pipe, topology, Loader.CLASSIC, loader_stages=labels)


class Lint(Adapter):  # type: ignore[misc]
    """Refuses a pipeline that is wrong for `reading_service`. Put it last among the adapters.

    Args:
        reading_service: The service that the loader is given.
        strictness: "strict", "standard", "lenient" or "off".
        rules: A severity, or "off", for each rule that should not have its own.
        process_group: The data-parallel ranks, if they are not the whole job.
        num_streams: The argument of that name of a SafeDataLoader2.
    """

    def __init__(
        self,
        reading_service: Any = None,
        *,
        strictness: Strictness = "standard",
        rules: Mapping[str, str] | None = None,
        process_group: Any = None,
        num_streams: int | None = None,
    ) -> None:
        check_service(reading_service)
        check_strictness(strictness)
        self.reading_service = reading_service
        self.strictness = strictness
        self.rules = checked_rules(rules)
        self.checks = run_time_checks(strictness, self.rules)
        self.process_group = checked_group(process_group)
        self.num_streams = num_streams
        self.report = Report()
        self.share: tuple[object, ...] = ()
        self._of_original: list[Finding] | None = None
        self._warned: set[tuple[str, int | None, str]] = set()

    def inspect_original(self, datapipe: DataPipe, share: Iterable[object] = ()) -> None:
        """Check whether `datapipe` has been read. SafeDataLoader2's copy of it will not show that."""
        self.share = tuple(share)
        rules = [] if self.strictness == "off" else [_NEEDS_ORIGINAL]
        self._of_original = _run_rules(Plan(datapipe), rules, self.rules)

    def __call__(self, datapipe: DataPipe) -> DataPipe:
        if not isinstance(datapipe, DATAPIPE_TYPES):
            raise ConfigError(f"Lint needs a DataPipe, not a {type(datapipe).__name__}.")
        if self.strictness == "off":
            return datapipe
        loader = Loader.UPSTREAM if self._of_original is None else Loader.SAFE
        topology = as_streams(topology_of(self.reading_service, group=self.process_group), self.num_streams)
        plan = Plan(datapipe, topology, loader, self.share)
        self.report = self.examine(plan, self.rules)
        findings = shown(self.strictness, self.report)
        if refuses(self.strictness, self.report):
            raise LintError(f"This pipeline was refused.\n\n{Report(findings)}", self.report)
        for finding in findings:
            if (key := (finding.rule, finding.step, finding.severity)) not in self._warned:
                warn_user(str(finding), LintWarning)
                self._warned.add(key)
        return datapipe

    def examine(self, plan: Plan, rules: Mapping[str, str]) -> Report:
        """Run every rule, and add the findings of `inspect_original`. Nothing is raised."""
        if self._of_original is None:
            return _report_of(_run_rules(plan, RULES.values(), rules))
        others = [rule for rule in RULES.values() if rule is not _NEEDS_ORIGINAL]
        level = rules.get(_NEEDS_ORIGINAL.name)
        noted = [
            replace(each, severity=cast(Severity, level or each.severity))
            for each in self._of_original
            if level != "off"
        ]
        return _report_of([*noted, *_run_rules(plan, others, rules)])


def _run_rules(plan: Plan, rules: Iterable[Rule], overrides: Mapping[str, str]) -> list[Finding]:
    findings: list[Finding] = []
    for rule in rules:
        level = overrides.get(rule.name)
        if level == "off":
            continue
        try:
            for problem in rule.check(plan):
                findings.append(_finding(rule, problem, cast("Severity | None", level)))
        except Exception as error:
            findings.append(_crash(rule, error))
            if "flow" not in vars(plan):  # Without a graph, every other rule would say the same.
                break
    return findings


def _report_of(findings: Iterable[Finding]) -> Report:
    return Report(tuple(sorted(dict.fromkeys(findings), key=lambda each: SEVERITIES.index(each.severity))))


def _finding(rule: Rule, problem: Problem, level: Severity | None) -> Finding:
    doubtful = problem.unless is not None and rule.severity == "error"
    step = problem.step
    before = [f"{label} > " for label in _labels(step, "inputs")]
    after = [f" > {label}" for label in _labels(step, "readers")]
    return Finding(
        rule=rule.name,
        severity=level or ("warning" if doubtful else rule.severity),
        stage=step.label,
        message=f"{problem.message}, unless {problem.unless}" if problem.unless else problem.message,
        hint=problem.hint,
        location=problem.location or location_of(step.pipe),
        context=("".join(reversed(before)), "".join(after)),
        step=step.index,
    )


def _labels(start: Step, direction: str) -> Iterator[str]:
    """Along one path from `start`. A fork and its child are one call, so only one of them is shown."""
    step = start
    for _ in range(_CONTEXT_STEPS):
        if not (neighbours := getattr(step, direction)):
            return
        previous, step = step, neighbours[0]
        if step.role not in _SHOWN_BY_CHILD and not (previous is start and _is_child(step, of=start)):
            yield step.label
    if getattr(step, direction):
        yield "..."


def _is_child(step: Step, of: Step) -> bool:
    return step.role is Role.BRANCH and of in step.inputs


def _crash(rule: Rule, error: Exception) -> Finding:
    return Finding(
        rule=rule.name,
        severity="warning",
        stage="",
        message="this rule could not finish, so it may have missed something: "
        f"{type(error).__name__}: {error}",
        hint="let a stage's __len__ raise only TypeError, and its __getattr__ only AttributeError",
    )
