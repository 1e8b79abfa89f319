"""What one rank does in one pass: set the pipeline up, read it, and digest what arrives.

The set-up edits the pipe and the service, so this runs only in forked processes.
"""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch.utils.data import DataLoader

from safeloader.auditing import samples, taps
from safeloader.auditing.samples import MAIN_PROCESS, Delivery, Digester, Splitter
from safeloader.graph.analysis import is_ordered_by_salted_hash, is_ours
from safeloader.graph.flow import Flow, Step, has_role
from safeloader.graph.model import build_graph
from safeloader.graph.placement import Topology
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.graph.table import has_method
from safeloader.linting.catalogue import RULES, RUN_TIME
from safeloader.loader import SafeDataLoader2
from safeloader.options import Options
from safeloader.ranks.lockstep import Lockstep
from safeloader.rng import drawn_since, global_states, restore_global_states, seeded_states
from safeloader.services.topology import as_streams, leaves, topology_of, workers_of
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, IterDataPipe, WorkerInfo, iter_pipes
from safeloader.upstream.operations import provide_worker_info
from safeloader.upstream.stages import set_workers
from safeloader.workers.pool import Merge

INDIFFERENT_TO_ORDER = {
    *(Role.PASS, Role.TRANSFORM, Role.SHUFFLE, Role.SHARD, Role.DISPATCH, Role.CYCLE, Role.CACHE),
    *(Role.BATCH, Role.UNBATCH, Role.COLLATE, Role.CONCAT),
}
is_sharder = has_role(Role.SHARD, Role.DISPATCH)
_REPORT_SECONDS = 0.1


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A pipe, how it will be run, and how its samples are told apart."""

    pipe: DataPipe
    service: Any
    world_size: int
    key: Callable[[Any], Any] | None
    timeout: float
    options: Options = field(default_factory=Options)  # As the loader will be given them.
    share: tuple[object, ...] = ()
    rules: Mapping[str, str] = field(default_factory=dict)
    classic_workers: int | None = None  # If set, torch's DataLoader runs the pipe.

    @cached_property
    def topology(self) -> Topology:
        return topology_of(self.service, self.world_size)

    @cached_property
    def streams(self) -> Topology:
        """The topology as it divides the data. Under `num_streams`, each stream counts as a worker."""
        return as_streams(self.topology, self.options.num_streams)

    @property
    def replicas(self) -> int:
        """How many copies of a stage run."""
        return max(self.classic_workers or self.streams.workers, 1) * self.streams.group_size

    @cached_property
    def flow(self) -> Flow:
        return Plan(self.pipe, self.topology).flow


class Parallelism(Enum):
    """How many processes read in a pass."""

    SERIAL = auto()  # One process reads everything.
    ONE_WORKER = auto()  # One rank and at most one worker, which get the shared seeds that many would.
    FULL = auto()


@dataclass(frozen=True)
class PassConfig:
    """One way of reading the pipeline. Equal values give equal results, so each is run once."""

    parallelism: Parallelism
    seed: int
    limit: int  # Samples in an epoch, on all ranks together.
    epochs: int = 1
    noise: int = 0  # Varies the randomness that workers and ranks do not share.
    shared_noise: int = 0  # Varies the randomness that they do share.
    same_shuffles: bool = False  # `noise` leaves alone the stages that the loader seeds.
    lockstep: bool = False  # Uneven ranks are treated as in training, and `fullsync` runs.
    checked: bool = False  # The loader's run-time rules may stop it.
    whole_batches: bool = False  # No batch drops its last samples.
    single_batches: bool = False  # The batches whose samples cannot be followed hold one sample.
    tapped: bool = False  # What every step gives is recorded too.
    at: frozenset[int] = frozenset()  # The steps whose recordings stand for the result. It is the same pass.
    as_worker: bool = False  # `get_worker_info()` answers in a serial pass.
    observed: bool = False  # The workers write down the states of their generators.
    unedited: bool = False  # Every stage runs as the user wrote it, and whole items are compared.
    rebuilt: bool = False  # A set of strings has another order, as in a script that is started again.
    save_at: int = 0  # Save a state after this many items of the last epoch.
    states: tuple[bytes, ...] = ()  # One for each rank to resume from.
    wanted: frozenset[int] = frozenset()  # Describe these samples, and stop once all have been seen.


class PassReader:
    """Reads the epochs of one pass on one rank."""

    def __init__(self, pipeline: Pipeline, config: PassConfig, rank: int, folder: Path) -> None:
        flow = pipeline.flow
        self._pipeline, self._config, self._rank, self._folder = pipeline, config, rank, folder
        self._ranks = ranks_in(pipeline, config)
        fixed = pipeline.options.num_streams
        self._num_streams = {Parallelism.FULL: fixed, Parallelism.ONE_WORKER: fixed and 1}.get(
            config.parallelism
        )
        self._taps = taps.TapFiles(folder / f"taps-{rank}", by_stream=bool(self._num_streams))
        self._random = _chance_may_pick(flow)
        self._digester = self._digester_for(flow.output)
        self._vary_randomness()
        pipe = self._edited_pipe()
        if config.as_worker:
            provide_worker_info(WorkerInfo(1, 0), config.seed + config.noise, pipeline.pipe)
        self._loader = self._make_loader(pipe)
        if config.states:
            state, generators = pickle.loads(config.states[rank])
            self._loader.load_state_dict(state)
            restore_global_states(generators)  # As a training script does.

    def parts(self) -> Iterator[tuple[int, Delivery]]:
        """Each epoch's number and its delivery, a part at a time, which shows that the pipeline is alive."""
        config = self._config
        for epoch in range(config.epochs):
            self._taps.begin_epoch(epoch)
            self._digester.count = 0
            items = iter(self._loader)
            reshuffles = config.noise and not config.same_shuffles
            if reshuffles and isinstance(self._loader.datapipe, DATAPIPE_TYPES):
                _reseed_unshared(self._loader.datapipe, config.noise)
            save_at = config.save_at if epoch == config.epochs - 1 else 0
            yield from ((epoch, part) for part in self._digested(items, save_at))

    def close(self) -> None:
        if isinstance(self._loader, SafeDataLoader2):
            self._loader.shutdown()

    def _digester_for(self, step: Step) -> Digester:
        flow, config = self._pipeline.flow, self._config
        if config.unedited:
            return Digester(Splitter(batched=False, plain_lists=False), None, False, set())
        key_may_fail = bool(config.tapped or samples.unreadable_batches(flow) or packs_in(flow))
        return Digester(samples.splitter_for(flow, step), self._pipeline.key, key_may_fail, {*config.wanted})

    def _vary_randomness(self) -> None:
        flow, config = self._pipeline.flow, self._config
        shared = _shared_steps(flow)
        for steps, draws in (shared, config.shared_noise), ({*flow.steps} - shared, config.noise):
            for generator in list(taps.generators_of(steps).values()) * draws:
                if isinstance(generator, torch.Generator):
                    torch.rand(1, generator=generator, device=generator.device)
                else:
                    generator.random()
        # A real rank has an interpreter of its own, which orders a set of strings in its own way.
        order = random.Random(f"{config.seed} {self._rank} {config.rebuilt}")
        for settings in (vars(step.members[0].pipe) for step in flow.steps):
            if (self._rank or config.unedited) and is_ordered_by_salted_hash(settings.get("iterable")):
                settings["iterable"] = order.sample(list(settings["iterable"]), len(settings["iterable"]))
        # Each rank gets other seeds, as in a real job.
        restore_global_states(seeded_states(f"{config.seed} {config.noise} {self._rank}"))

    def _edited_pipe(self) -> DataPipe:
        flow, config = self._pipeline.flow, self._config
        hidden = samples.unreadable_batches(flow)
        digesters = {step: self._digester_for(step) for step in flow.steps if config.tapped and can_tap(step)}
        for step in hidden if config.single_batches else ():
            step.pipe.batch_size = 1
        # The stage that reads a hidden batch may need full ones, so its tap drops the short one instead.
        as_written = flow.nearest_before(hidden.__contains__) if config.tapped else {}
        dropping = [step for step in dropping_steps(flow) if config.whole_batches and step not in as_written]
        for step in dropping:
            step.pipe.drop_last = False
        if not config.unedited:
            # A batch that is skipped would take other samples with it than in a serial pass.
            skips_batches = bool(self._pipeline.options.max_skipped) and not config.lockstep
            samples.keep_samples(flow, forgiving=config.whole_batches or skips_batches)
        for step in flow.steps:
            # CUDA does not survive a fork, and pinning changes no sample.
            if step.is_a(iter_pipes.PinMemory) or (step.spec.syncs_ranks and not config.lockstep):
                step.pipe.__dict__ = {"source_datapipe": step.inputs[0].members[-1].pipe}
                step.pipe.__class__ = _PassThrough
        pipe = self._pipeline.pipe
        for step, digester in digesters.items():
            full_size = step.setting("batch_size") if step in dropping and step in hidden else 0
            tap = self._taps.insert(step, digester, full_size)
            pipe = tap if step is flow.output else pipe
        return pipe

    def _service(self) -> Any:
        pipeline, config = self._pipeline, self._config
        # Hooks and custom services may add stages, so a serial pass needs those too.
        has_editors = pipeline.topology.hooks or pipeline.topology.custom_services
        if config.parallelism is Parallelism.SERIAL and not has_editors:
            return None
        for part in filter(workers_of, leaves(pipeline.service)):
            if config.parallelism is not Parallelism.FULL:
                set_workers(part, int(config.parallelism is Parallelism.ONE_WORKER))
            elif config.observed:
                part.worker_reset_fn = taps.Observer(part.worker_reset_fn, self._folder, self._rank)
        return pipeline.service

    def _make_loader(self, pipe: DataPipe) -> Any:
        pipeline, config, options = self._pipeline, self._config, self._pipeline.options
        if (workers := pipeline.classic_workers) is not None and config.parallelism is Parallelism.FULL:
            return DataLoader(
                pipe,
                batch_size=None,
                collate_fn=lambda item: item,
                num_workers=workers,
                multiprocessing_context="fork" if workers else None,
            )
        has_workers = pipeline.topology.workers and config.parallelism is not Parallelism.SERIAL
        loader: SafeDataLoader2[Any] = SafeDataLoader2(
            pipe,
            reading_service=self._service(),
            strictness="standard" if config.checked else "off",
            rules=_run_time_rules(pipeline.rules),
            share=pipeline.share,
            timeout=pipeline.timeout if has_workers else None,
            uneven_ranks=options.uneven_ranks if config.lockstep or self._num_streams else "keep",
            optimize=options.optimize,
            resume=options.resume,
            max_skipped=options.max_skipped * (pipeline.world_size // self._ranks),
            retries=options.retries,
            num_streams=self._num_streams,
        )
        loader.seed((config.seed + config.shared_noise) % 2**64)
        return loader

    def _digested(self, items: Iterable[Any], save_at: int) -> Iterator[Delivery]:
        config, supplier, generators = self._config, self._supplier(), global_states()
        part, count, report_at = Delivery(), 0, monotonic() + _REPORT_SECONDS
        limit, limited = -(-config.limit // self._ranks), False
        for item in items:
            has_all_wanted = bool(config.wanted) and not (self._digester.wanted or config.tapped)
            if limited := count >= limit or has_all_wanted:
                break
            part.add(*self._digester(item), supplier())
            count += part.sizes[-1]
            if count == save_at > 0:
                part.state = pickle.dumps((self._loader.state_dict(include_datapipe=False), global_states()))
            if monotonic() > report_at:
                yield part
                part, report_at = Delivery(), monotonic() + _REPORT_SECONDS
        undivided = {step.index for step in self._pipeline.flow.nearest_after(is_sharder)}
        self._taps.add_to(part, undivided, self._rank, self._ranks)
        part.limited, part.random = limited, self._random or drawn_since(generators)
        part.skipped = tuple(getattr(self._loader, "skipped", ()))
        yield part

    def _supplier(self) -> Callable[[], int]:
        """Tells who made the last item, unless a stage in this process may have mixed the workers' items."""
        loader: Any = self._loader
        if self._config.lockstep or isinstance(loader, DataLoader):
            return lambda: MAIN_PROCESS
        output = loader._coordinator.local.runs[0].output
        if isinstance(output, DATAPIPE_TYPES):
            first, *later = (stage.pipe for stage in build_graph(output).stages)
            if isinstance(first, Merge) and all(isinstance(each, Lockstep | _PassThrough) for each in later):
                return first.pool.last_supplier
        return lambda: MAIN_PROCESS


class _PassThrough(IterDataPipe[Any]):
    """Keeps the place of a `fullsync` or `pin_memory` in the main process, and hands on every item."""

    source_datapipe: IterDataPipe[Any]

    def is_replicable(self) -> bool:
        return False

    def __iter__(self) -> Iterator[Any]:
        yield from self.source_datapipe


def ranks_in(pipeline: Pipeline, config: PassConfig) -> int:
    """Under `num_streams` one rank gives the whole sequence, so only a pass in lockstep needs them all."""
    if config.parallelism is not Parallelism.FULL:
        return 1
    return pipeline.world_size if config.lockstep else pipeline.streams.group_size


def dropping_steps(flow: Flow) -> list[Step]:
    return [step for step in flow.with_role(Role.BATCH) if step.setting("drop_last") is True]


def packs_in(flow: Flow) -> list[Step]:
    """The calls of our own `pack` that no sharder follows, so that each stream makes its own rows."""
    undivided = flow.nearest_after(is_sharder)
    return [step for step in flow.with_role(Role.GROUP) if step.name == "pack" and step not in undivided]


def can_tap(step: Step) -> bool:
    """False for a fork, which is read through its children, and for the insides of our own stages."""
    is_container = step.role in (Role.FORK, Role.DEMUX, Role.SPLIT)
    is_internal = any(
        (is_ours(reader) and reader.name != "pack") or (is_ours(step) and reader.role is Role.SHARD)
        for reader in step.readers
    )
    is_replaced = step.spec.syncs_ranks or step.is_a(iter_pipes.PinMemory)
    return isinstance(step.members[-1].pipe, IterDataPipe) and not (
        is_container or is_internal or is_replaced
    )


def _run_time_rules(given: Mapping[str, str]) -> dict[str, str]:
    """The user's `rules=`, with every rule of the lint turned off."""
    levels = {name: "off" for name, rule in RULES.items() if rule.topic != RUN_TIME}
    # The loader would turn `streams-identical` off along with `missing-sharding`.
    identical = "off" if given.get("missing-sharding") == "off" else "error"
    return {"streams-identical": identical, **given, **levels}


def _reseed_unshared(pipe: DataPipe, noise: int) -> None:
    """Give other seeds to the stages that each worker would seed in its own way."""
    flow, seeds = Plan(pipe).flow, random.Random(noise)
    shared = _shared_steps(flow)
    for step in flow.steps:
        for member in () if step in shared else step.members:
            if has_method(member.pipe, "set_seed"):
                member.pipe.set_seed(seeds.getrandbits(32))


def _shared_steps(flow: Flow) -> set[Step]:
    """The steps whose randomness is meant to be the same in every worker and rank."""
    if any(map(is_sharder, flow.steps)):
        return {*flow.nearest_after(is_sharder), *(step for step in flow.steps if step.is_sharded_source)}
    return {step for step in flow.steps if not step.opaque and step.role in (Role.SHUFFLE, Role.INTERLEAVE)}


def _chance_may_pick(flow: Flow) -> bool:
    """Whether a seeded stage or a stage's own generator may decide which samples come, and not just when."""
    seeded = {step for step in flow.steps if any(has_method(each.pipe, "set_seed") for each in step.members)}
    behind = flow.nearest_before(seeded.__contains__)
    return bool(taps.generators_of(flow.steps)) or any(
        step.opaque or step.role not in INDIFFERENT_TO_ORDER for step in (*seeded, *behind)
    )
