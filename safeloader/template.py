"""The loader's checked copy of a pipeline. It never runs: services get working copies that share its data."""

from __future__ import annotations

import contextlib
import zlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from safeloader.checkpoint import formats
from safeloader.checkpoint.contents import Contents
from safeloader.checkpoint.fingerprint import PORTABLE, fingerprint_of
from safeloader.checkpoint.position import Position
from safeloader.checkpoint.state import Adapt, Saved, Setup, check_pipeline
from safeloader.checkpoint.streams import (
    DISTRIBUTED,
    Dealt,
    Streams,
    check_fixed_streams,
    check_resharding,
    streams_of,
)
from safeloader.datasets.changes import LostChanges, warn_of_repeated_order
from safeloader.errors import ConfigError, StateError, warn_user
from safeloader.graph.analysis import endless_steps, unshared_shuffles
from safeloader.graph.model import build_graph, check_depth
from safeloader.graph.placement import Process, Topology, place
from safeloader.graph.plan import Plan
from safeloader.isolation.arrays import is_array
from safeloader.isolation.copying import isolate, unchanging_data
from safeloader.linting import Lint
from safeloader.options import Options
from safeloader.ranks.group import Ranks
from safeloader.ranks.parallel import Start, agree_with_parallel_groups, compare_unshared_seeds
from safeloader.services import arguments
from safeloader.services.length import epoch_length
from safeloader.services.topology import as_streams, has_process_group, members_of, rank_in, topology_of
from safeloader.upstream.api import DataPipe, MapDataPipe

_AFRESH = (
    "stages that carry something from one epoch to the next, such as a mixture's generator, start afresh"
)


class Template:
    def __init__(
        self,
        original: DataPipe,
        adapt: Adapt | None,
        like: Lint,
        share: tuple[object, ...],
        options: Options,
    ) -> None:
        """`like` gives the reading service, the strictness and the rules."""
        check_depth(build_graph(original))
        self.lint = Lint(
            like.reading_service,
            strictness=like.strictness,
            rules=like.rules,
            process_group=options.process_group,
            num_streams=options.num_streams,
        )
        self.lint.inspect_original(original, share)
        copy = isolate(original, share)
        self.lost_changes = LostChanges(original, share)
        pipe = copy.value.to_iter_datapipe() if isinstance(copy.value, MapDataPipe) else copy.value
        self.pipe: DataPipe = adapt(pipe) if adapt else pipe
        self.adapted = adapt is not None
        self._share, self._large_data = share, copy.large_data
        self.options = options
        self._graph = build_graph(self.pipe)
        check_depth(self._graph)
        self._check()
        self._unwarned = self._graph.stages
        self.contents = Contents(self._graph, share)
        self.fingerprint = fingerprint_of(self._graph, PORTABLE, self.contents.file_lists)
        self._exact_digest = fingerprint_of(self._graph).digest
        self._lengths: dict[tuple[int, int, bool], int | str] = {}
        self.cycles_for_ever = any(stage.cycles_for_ever for stage in self._graph.stages)
        placed = place(self._graph, self._as_divided.workers)
        self.shuffles = any(stage.spec.self_seeding for stage in placed)
        self.shuffles_in_main_process = any(
            stage.spec.self_seeding and process is Process.MAIN for stage, process in placed.items()
        )

    def topology(self) -> Topology:
        return topology_of(self.lint.reading_service, group=self.options.process_group)

    def streams(self) -> Streams:
        """Those of an epoch that begins now."""
        return streams_of(self.lint.reading_service, self.options, self.topology().ranks)

    def dealt(self) -> Dealt:
        """How an epoch that begins now is dealt to the ranks."""
        streams, length = self.streams(), self.options.epoch_length
        ranks = self.topology().ranks if streams.in_step else 1
        balanced = self.options.uneven_ranks in ("balance", "keep")
        return Dealt(ranks, balanced, [None] * streams.sequences, end=length and int(length) * ranks)

    @cached_property
    def goes_on(self) -> bool:
        """Whether each epoch takes the next `epoch_length` items of an endless pipeline."""
        if self.options.epoch_length is None or self._topology.custom_services:
            return False
        flow = Plan(self.pipe, self._as_divided).flow
        return flow.output in endless_steps(flow)

    @cached_property
    def shared_data(self) -> tuple[object, ...]:
        """What streams in one process do not copy. A stage may shuffle its own lists and indices in place."""
        large = (
            each
            for stage in self._graph.stages
            for each in self._large_data.get(id(stage.pipe), ())
            if (stage.spec.data and not stage.spec.opaque) or _is_array_of_data(each)
        )
        return *self._share, *large

    def working_copy(self, streams: Streams | None = None) -> DataPipe:
        """`streams` are those of a saved run, if the copy will run as one of them."""
        topology = self._as_divided
        if streams:
            topology = replace(
                topology, workers=streams.workers, shards_ranks=DISTRIBUTED in streams.services
            )
        unchanging = unchanging_data(self._graph, self._large_data, topology)
        return isolate(self.pipe, [*self._share, *unchanging], is_copy=True).value

    def fits_a_worker(self) -> bool:
        """Whether every stage may run in one."""
        return set(place(self._graph, 1).values()) == {Process.WORKER}

    def check_again_if_group_changed(self) -> None:
        if self.topology() != self._topology:
            self._check()

    def refresh_sources(self) -> None:
        """Before an epoch, and so outside `timeout`: index the files that have changed."""
        for stage in self._graph.stages:
            if stage.spec.refresh:
                stage.spec.refresh(stage.pipe, self.options.retries)
                self._lengths.clear()

    def warn_of_repeated_order(self) -> None:
        stages, self._unwarned = self._unwarned, ()
        warn_of_repeated_order(
            (stage.pipe for stage in stages), () if self._topology.workers else self._share
        )

    def agree_on_seeds(self, ranks: Ranks | None, start: Start) -> Any:
        """The epoch's seeds, once they have been compared with those of ranks outside the lockstep."""
        if ranks:
            return agree_with_parallel_groups(ranks, self.fingerprint.shape, start)
        if self._topology.group_size > 1 and unshared_shuffles(Plan(self.pipe, self._topology)):
            compare_unshared_seeds(self.fingerprint.shape, start, self.options.checks)
        return start.seeds

    def setup(self, ranks_alike: bool = True) -> Setup:
        topology = self.topology()
        return Setup(
            self.fingerprint,
            self.adapted,
            int(topology.workers),
            topology.ranks,
            topology.shards_ranks,
            lockstep=topology.ranks > 1 and self.options.uneven_ranks != "keep",
            rank=rank_in(self.options.process_group),
            job_size=len(members_of(None)),
            ranks_digest=self._ranks_digest if topology.ranks > 1 else self._exact_digest,
            ranks_alike=ranks_alike,
        )

    def check_pipeline(self, saved: Saved) -> None:
        assert saved.setup is not None
        rank, epoch = rank_in(self.options.process_group), saved.position.epoch
        style, checks = formats.fingerprint_style(saved.version), self.options.checks
        contents = self.contents.without_added_sources(saved.weights)
        current = (
            self.fingerprint
            if style is PORTABLE and contents is self.contents
            else fingerprint_of(contents.graph, style, contents.file_lists)
        )
        check_pipeline(saved.setup, current, contents.graph, rank, checks)
        in_mid_epoch = bool(
            epoch and epoch.dealt.used(epoch.delivered) and (self.goes_on or not epoch.finished)
        )
        if saved.contents and (saved.setup.rank == rank or saved.setup.ranks_alike):
            contents.check(saved.contents, checks, in_mid_epoch=in_mid_epoch)
        if saved.contents and saved.setup.rank == rank and in_mid_epoch:
            contents.check_arrays(saved.contents, formats.on_other_content(saved.version, checks))

    def check_change_of_weights(self, position: Position) -> None:
        """Each stream changes its weights after a known one of its items, so the user has to get those."""
        workers = position.streams.workers if position.streams else self._as_divided.workers
        placed = place(self._graph, workers)
        first = placed[self._graph.stages[0]]
        obstacles = [f"{name} may make other items" for name in self._topology.custom_services]
        for stage, process in placed.items():
            is_ours = self.options.optimize and stage.spec.node
            if process is Process.DISPATCHER or (process is not first and not stage.spec.only_passes_on):
                obstacles.append(f"{stage.name} does not run in the same process as the rest")
            elif process is first and stage.spec.reads_in_thread and not is_ours:
                obstacles.append(f"{stage.name} had read ahead by an unknown amount")
        if obstacles:
            raise StateError(
                f"The weights of mix cannot change at this resume, because {obstacles[0]}. Resume with the "
                "saved weights, or start afresh without this state."
            )

    def runs_as_begun(self, position: Position) -> bool:
        """Whether this loader makes the streams that the position's epoch began with, on the same ranks."""
        streams, epoch = position.streams, position.epoch
        if not (streams and epoch):
            return True
        seeded = epoch.seeds_stages or epoch.finished
        return streams.matches(self.streams(), seeded=seeded) and not epoch.dealt.has_moved

    def check_move(self, saved: Streams, *, ranks_alike: bool) -> None:
        """Raise a StateError unless this loader can run the saved streams."""
        plan = Plan(self.pipe, self.topology())
        check_resharding(saved, self.streams(), plan, self.lint.reading_service, ranks_alike=ranks_alike)

    def refuse_division_by_rank(self, streams: Streams) -> None:
        """For a dataset that divides itself by rank, and so has to stay on the ranks that it began on."""
        if streams.is_fixed:
            raise ConfigError(
                "num_streams needs copies of the pipeline that can run on any rank, but the dataset of "
                "from_dataset divides itself among the ranks. Give every rank the whole dataset."
            )
        if streams.ranks != self.topology().ranks:
            raise StateError(
                f"The state was saved in mid-epoch on {streams}, and these ranks cannot take over, because a "
                "dataset divides itself among the ranks. Resume as it was saved."
            )

    def warn_of_other_streams(self, saved: Streams, *, carries_over: bool) -> None:
        now = self.streams()
        if saved.is_fixed and saved == now:
            return
        if self.cycles_for_ever:
            later = (
                "An endless pipeline keeps them until it starts again, which may be never. Give a new run "
                "the num_streams that its largest cluster needs"
            )
        else:
            later = f"The next epoch uses the new topology{f', where {_AFRESH}' if carries_over else ''}"
        warn_user(
            f"The state was saved on {saved}, and this loader has {now}. The rest of this epoch keeps the "
            f"saved run's streams, and so its items and their order. {later}."
        )

    def warn_of_fresh_start(self, saved: Streams | None) -> None:
        warn_user(
            f"The state was saved on {saved or 'other streams'}, and this loader has {self.streams()}. "
            f"So {_AFRESH}."
        )

    def has_empty_cycle(self) -> bool:
        """Call it after an empty epoch. Later stages, such as `header` and `drop_last`, may explain that."""
        with contextlib.suppress(TypeError):
            return self.cycles_for_ever and self.length() > 0
        return self.cycles_for_ever

    def length(self, *, drops: bool = False) -> int:
        """`drops`: of an epoch that ends with the shortest rank, whatever `uneven_ranks` says."""
        if self.options.epoch_length is not None:
            return self.options.epoch_length
        if self.options.max_skipped:
            raise TypeError(
                "The loader has no length under max_skipped, because samples may be left out. "
                "Pass epoch_length."
            )
        setup = self.setup()
        if setup.distributed and not has_process_group():
            raise TypeError(
                "The loader has no length until init_process_group has fixed the number of ranks."
            )
        # A `fullsync` that the loader does not replace drops the surplus before it can be dealt out.
        drops |= any(stage.spec.syncs_ranks for stage in self._graph.stages[:-1])
        balanced = self.options.uneven_ranks == "balance" and not drops
        key = (setup.world_size, setup.rank if setup.distributed else 0, balanced)
        if key not in self._lengths:
            topology, fixed = self.topology(), self.options.num_streams
            try:
                if fixed:
                    whole = epoch_length(self._graph, as_streams(topology, fixed), 0, lockstep=False)
                    self._lengths[key] = whole // topology.ranks
                else:
                    self._lengths[key] = epoch_length(
                        self._graph, topology, key[1], lockstep=setup.lockstep, balanced=balanced
                    )
            except TypeError as error:
                self._lengths[key] = str(error)
        length = self._lengths[key]
        if isinstance(length, str):
            raise TypeError(length)
        return length

    @cached_property
    def _ranks_digest(self) -> str:
        return f"{self._exact_digest} {zlib.crc32(repr(self.contents.required).encode())}"

    def _check(self) -> None:
        topology = self.topology()
        arguments.check_options(self.options, topology)
        arguments.check_against_graph(self._graph, self.options, topology)
        divided = as_streams(topology, self.options.num_streams)
        if self.options.num_streams:
            check_fixed_streams(Plan(self.pipe, divided), self.lint.reading_service, self.options)
        self.lint(self.pipe)
        self._topology, self._as_divided = topology, divided


def _is_array_of_data(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim > 1 or value.dtype is not torch.int64
    return is_array(value) and (value.ndim > 1 or value.dtype != "int64")
