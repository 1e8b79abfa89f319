"""`lint()`, which makes a plan of a DataPipe or a loader and checks it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from safeloader.errors import ConfigError
from safeloader.linting.adapter import Lint
from safeloader.linting.classic import plan_of_classic
from safeloader.linting.findings import Report
from safeloader.linting.strictness import checked_rules
from safeloader.plan.plan import Loader, Plan
from safeloader.services.checks import check_count, check_service
from safeloader.services.groups import size_of
from safeloader.services.topology import topology_of
from safeloader.upstream.api import DATAPIPE_TYPES, DataLoader2
from safeloader.upstream.internals import unsharded_pipe


def lint(
    target: Any,
    reading_service: Any = None,
    *,
    world_size: int | None = None,
    rules: Mapping[str, str] | None = None,
    process_group: Any = None,
) -> Report:
    """Check a pipeline without reading or changing it. Findings are returned, never raised.

    Args:
        target: A DataPipe, any DataLoader2, or a torch DataLoader.
        reading_service: The service that will run it. A DataLoader2's own is the default.
        world_size: The ranks to assume. The default is the process group's size, or 1.
        rules: A severity, or "off", for each rule that should not have its own.
        process_group: The data-parallel ranks, in place of `world_size`. A loader's own is the default.
    """
    world_size = size_of(process_group, world_size)
    return examine(target, reading_service, world_size, rules)[1]


def examine(
    target: Any, reading_service: Any, world_size: int | None, rules: Mapping[str, str] | None
) -> tuple[Plan | None, Report]:
    """The report, and the plan that it is about if there is a graph."""
    overrides = checked_rules(rules)
    check_service(reading_service)
    if world_size is not None:
        check_count("world_size", world_size, least=1)
    own = vars(target).get("_lint") if isinstance(target, DataLoader2) else None
    plan = _plan_of(target, reading_service, world_size, own)
    if isinstance(plan, str):
        return None, Report(note=f"There is no graph to check: {plan}.")
    adapter = own or Lint()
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
    return plan_of_classic(target, world_size)
