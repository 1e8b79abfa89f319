"""Set a pipeline and its service up for one pass. This edits them, so only a forked process may call it."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from safeloader.auditing.running import batches, draws
from safeloader.auditing.running.digests import Digester
from safeloader.auditing.running.records import Parallelism, PassConfig, Pipeline
from safeloader.auditing.running.taps import insert_tap
from safeloader.plan.analysis.sources import is_ordered_by_salted_hash
from safeloader.plan.flow import Flow, Step, has_role
from safeloader.plan.plan import Plan
from safeloader.services.topology import leaves, workers_of
from safeloader.stages import Role, has_method
from safeloader.upstream.api import DataPipe, IterDataPipe, iter_pipes
from safeloader.upstream.forks import set_workers

INDIFFERENT_TO_ORDER = {
    *(Role.PASS, Role.TRANSFORM, Role.SHUFFLE, Role.SHARD, Role.DISPATCH, Role.CYCLE, Role.CACHE),
    *(Role.BATCH, Role.UNBATCH, Role.COLLATE, Role.CONCAT),
}


class PassThrough(IterDataPipe[Any]):
    """Keeps the place of a `fullsync` or `pin_memory` in the main process, and hands on every item."""

    source_datapipe: IterDataPipe[Any]

    def is_replicable(self) -> bool:
        return False

    def __iter__(self) -> Iterator[Any]:
        yield from self.source_datapipe


def prepare_pipe(pipeline: Pipeline, config: PassConfig, rank: int, tap_folder: Path) -> None:
    flow = pipeline.flow
    shared = shared_steps(flow)
    for generator in draws.generators_of(shared).values():
        draws.advance(generator, config.shared_noise)
    for generator in draws.generators_of(step for step in flow.steps if step not in shared).values():
        draws.advance(generator, config.noise)
    if rank or config.unedited:
        _as_if_built_again(flow, random.Random(f"{config.seed} {rank} {config.rebuilt}"))
    for step in batches.unreadable_batches(flow) if config.single_batches else ():
        step.pipe.batch_size = 1
    digesters = {
        step: digester_for(pipeline, config, step) for step in flow.steps if step.index in config.taps
    }
    after_taps = flow.nearest_before(digesters.__contains__)
    dropping = [step for step in dropping_steps(flow) if config.whole_batches and step not in after_taps]
    for step in dropping:
        step.pipe.drop_last = False
    if not config.unedited:
        # A batch that is skipped would take other samples with it than in a serial pass.
        skips_batches = bool(pipeline.options.max_skipped) and not config.lockstep
        batches.keep_samples(flow, forgiving=config.whole_batches or skips_batches)
    for step in flow.steps:
        # CUDA does not survive a fork, and pinning changes no sample.
        if step.is_a(iter_pipes.PinMemory) or (step.spec.syncs_ranks and not config.lockstep):
            step.pipe.__dict__ = {"source_datapipe": step.inputs[0].members[-1].pipe}
            step.pipe.__class__ = PassThrough
    for step, digester in digesters.items():
        full_size = step.setting("batch_size") if step in dropping else 0
        insert_tap(step.members[-1].pipe, digester, tap_folder, full_size or 0)


def digester_for(pipeline: Pipeline, config: PassConfig, step: Step) -> Digester:
    if config.unedited:
        return Digester(batches.Splitter(batched=False, plain_lists=False), None, False, set())
    key_may_fail = bool(config.taps or batches.unreadable_batches(pipeline.flow))
    return Digester(batches.splitter_for(pipeline.flow, step), pipeline.key, key_may_fail, {*config.wanted})


def prepare_service(pipeline: Pipeline, config: PassConfig, rank: int, folder: Path) -> Any:
    topology = pipeline.topology
    # Hooks and custom services may add stages, without which the samples would be other ones.
    if config.parallelism is Parallelism.SERIAL and not (topology.hooks or topology.custom_services):
        return None
    for part in filter(workers_of, leaves(pipeline.service)):
        if config.parallelism is not Parallelism.FULL:
            set_workers(part, int(config.parallelism is Parallelism.ONE_WORKER))
        elif config.observed:
            part.worker_reset_fn = draws.Observer(part.worker_reset_fn, folder, rank)
    return pipeline.service


def seed_globals(config: PassConfig, rank: int) -> None:
    """Differently on each rank, as in a real job, and alike each time."""
    random.seed(f"{config.seed} {config.noise} {rank}")
    torch.default_generator.manual_seed(random.getrandbits(63))
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(random.getrandbits(32))


def reseed_unshared(pipe: DataPipe, noise: int) -> None:
    """Give other seeds to the stages that each worker would seed in its own way."""
    flow, seeds = Plan(pipe).flow, random.Random(noise)
    shared = shared_steps(flow)
    for step in flow.steps:
        for member in () if step in shared else step.members:
            if has_method(member.pipe, "set_seed"):
                member.pipe.set_seed(seeds.getrandbits(32))


def shared_steps(flow: Flow) -> set[Step]:
    """The steps whose randomness is meant to be the same in every worker and rank."""
    if flow.with_role(Role.SHARD, Role.DISPATCH):
        sources = (step for step in flow.steps if step.is_sharded_source)
        return {*flow.nearest_after(has_role(Role.SHARD, Role.DISPATCH)), *sources}
    return {step for step in flow.steps if not step.opaque and step.role in (Role.SHUFFLE, Role.INTERLEAVE)}


def chance_may_pick(flow: Flow) -> bool:
    """Whether a seeded stage or a stage's own generator may decide which samples come, and not just when."""
    seeded = {step for step in flow.steps if any(has_method(each.pipe, "set_seed") for each in step.members)}
    behind = flow.nearest_before(seeded.__contains__)
    return bool(draws.generators_of(flow.steps)) or any(
        step.opaque or step.role not in INDIFFERENT_TO_ORDER for step in (*seeded, *behind)
    )


def dropping_steps(flow: Flow) -> list[Step]:
    return [step for step in flow.with_role(Role.BATCH) if step.setting("drop_last") is True]


def _as_if_built_again(flow: Flow, entropy: random.Random) -> None:
    """A real rank builds the pipe in an interpreter of its own, where these would have come out otherwise."""
    for step in flow.steps:
        settings = vars(step.members[0].pipe)
        if is_ordered_by_salted_hash(settings.get("iterable")):
            settings["iterable"] = entropy.sample(list(settings["iterable"]), len(settings["iterable"]))
