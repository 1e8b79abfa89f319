"""The loader's checked copy of a pipeline. It never runs: services get working copies that share its data."""

from __future__ import annotations

import zlib
from dataclasses import replace
from functools import cached_property
from typing import Any

from safeloader.datasets.changes import LostChanges, warn_of_repeated_order
from safeloader.errors import warn_user
from safeloader.isolation.copying import isolate
from safeloader.isolation.sharing import unchanging_data
from safeloader.linting import Lint
from safeloader.options import Options
from safeloader.plan.analysis.order import unshared_shuffles
from safeloader.plan.depth import check_depth
from safeloader.plan.model import build_graph
from safeloader.plan.placement import Process, place
from safeloader.plan.plan import Plan
from safeloader.plan.topology import Topology
from safeloader.ranks.group import Ranks
from safeloader.ranks.parallel import Start, agree_with_parallel_groups, compare_unshared_seeds
from safeloader.resume import formats
from safeloader.resume.contents import Contents
from safeloader.resume.fingerprint import PORTABLE, fingerprint_of
from safeloader.resume.pipes import Adapt
from safeloader.resume.position import Position
from safeloader.resume.setup import Setup, check_own_state, check_pipeline, check_topology
from safeloader.resume.state import Saved
from safeloader.resume.streams import DISTRIBUTED, Streams, check_resharding, streams_of
from safeloader.services import arguments
from safeloader.services.groups import has_process_group, members_of, rank_in
from safeloader.services.length import epoch_length
from safeloader.services.topology import restores_itself, topology_of
from safeloader.stages import Role
from safeloader.upstream.api import DataPipe, MapDataPipe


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
        )
        self.lint.inspect_original(original, share)
        copy = isolate(original, share)
        self.lost_changes = LostChanges(original, share)
        pipe = copy.value.to_iter_datapipe() if isinstance(copy.value, MapDataPipe) else copy.value
        self.pipe: DataPipe = adapt(pipe) if adapt else pipe
        self.adapted = adapt is not None
        self._share, self._large_data = share, copy.large_data
        self._options = options
        self._graph = build_graph(self.pipe)
        check_depth(self._graph)
        self._check()
        self._unwarned = self._graph.stages
        self.contents = Contents(self._graph, share)
        self.fingerprint = fingerprint_of(self._graph, PORTABLE, self.contents.file_lists)
        self._exact_digest = fingerprint_of(self._graph).digest
        self._lengths: dict[tuple[int, int, bool], int | str] = {}
        self.cycles_for_ever = any(
            stage.spec.role is Role.CYCLE and vars(stage.pipe).get("count", 0) is None
            for stage in self._graph.stages
        )
        placed = place(self._graph, self._topology.workers)
        self._shuffles = any(stage.spec.self_seeding for stage in placed)
        self.shuffles_in_main_process = any(
            stage.spec.self_seeding and process is Process.MAIN for stage, process in placed.items()
        )

    def topology(self) -> Topology:
        return topology_of(self.lint.reading_service, group=self._options.process_group)

    def streams(self) -> Streams:
        """Those of an epoch that begins now."""
        return streams_of(self.lint.reading_service, self._options, self.topology().ranks)

    def working_copy(self, streams: Streams | None = None) -> DataPipe:
        """`streams` are those of a saved run, if the copy will run as one of them."""
        topology = self._topology
        if streams:
            topology = replace(
                topology, workers=streams.workers, shards_ranks=DISTRIBUTED in streams.services
            )
        unchanging = unchanging_data(self._graph, self._large_data, topology)
        return isolate(self.pipe, [*self._share, *unchanging]).value

    def check_again_if_group_changed(self) -> None:
        if self.topology() != self._topology:
            self._check()

    def refresh_sources(self) -> None:
        """Before an epoch, and so outside `timeout`: index the files that have changed."""
        for stage in self._graph.stages:
            if stage.spec.refresh:
                stage.spec.refresh(stage.pipe, self._options.retries)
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
            compare_unshared_seeds(self.fingerprint.shape, start)
        return start.seeds

    def setup(self, ranks_alike: bool = True) -> Setup:
        topology = self.topology()
        return Setup(
            self.fingerprint,
            self.adapted,
            int(topology.workers),
            topology.ranks,
            topology.shards_ranks,
            lockstep=topology.ranks > 1 and self._options.uneven_ranks != "keep",
            rank=rank_in(self._options.process_group),
            job_size=len(members_of(None)),
            ranks_digest=self._ranks_digest if topology.ranks > 1 else self._exact_digest,
            ranks_alike=ranks_alike,
        )

    def check_pipeline(self, saved: Saved) -> None:
        assert saved.setup is not None
        rank, epoch = rank_in(self._options.process_group), saved.position.epoch
        style, checks = formats.fingerprint_style(saved.version), self._options.checks
        current = (
            self.fingerprint
            if style is PORTABLE
            else fingerprint_of(self._graph, style, self.contents.file_lists)
        )
        check_pipeline(saved.setup, current, self._graph, rank, checks)
        in_mid_epoch = bool(epoch and epoch.delivered and not epoch.finished)
        if saved.contents and (saved.setup.rank == rank or saved.setup.ranks_alike):
            self.contents.check(saved.contents, checks, in_mid_epoch=in_mid_epoch)
        if saved.contents and saved.setup.rank == rank and in_mid_epoch:
            self.contents.check_arrays(saved.contents, formats.on_other_content(saved.version, checks))

    def check_topology(self, saved: Saved) -> None:
        setup, position = self.setup(), saved.position
        group_known = has_process_group() or not setup.distributed
        if saved.setup and position.streams and not (group_known and self.runs_as_begun(position)):
            position.ranks_alike = saved.setup.ranks_alike or saved.setup.job_size == 1
            if group_known:
                self.reshard(position)
                check_own_state(saved.setup, setup, position)
            return
        check_topology(
            saved.setup,
            saved.position.epoch,
            setup,
            has_service=self.lint.reading_service is not None,
            group_known=group_known,
        )

    def runs_as_begun(self, position: Position) -> bool:
        """Whether this loader's own services make the streams that the position's epoch began with."""
        streams, epoch = position.streams, position.epoch
        return not (streams and epoch) or streams.runs_as(
            self.streams(), seeded=epoch.seeds_stages or epoch.finished
        )

    def reshard(self, position: Position) -> None:
        """Count the position in this loader's steps. A StateError if it cannot finish that epoch."""
        assert position.streams is not None
        now, service = self.streams(), self.lint.reading_service
        if position.is_resuming or restores_itself(service):
            plan = Plan(self.pipe, self.topology())
            check_resharding(position.streams, now, plan, service, ranks_alike=position.ranks_alike)
        position.deal_to(now.ranks, balanced=self._options.uneven_ranks in ("balance", "keep"))

    def take_over(self, saved: Saved, own_seed: int | None) -> None:
        """Outside the lockstep, another rank's state gives this one its count and seeds, but no marks."""
        setup, position = self.setup(), saved.position
        if saved.setup is None or saved.setup.rank == setup.rank or setup.lockstep:
            return
        if position.streams and position.streams.in_step and position.streams.ranks > 1:
            return
        position.forget_marks()
        epoch = position.epoch
        same_seed = epoch and epoch.seed is not None and own_seed in (None, epoch.seed)
        if (
            position.is_resuming
            and position.delivered
            and self._shuffles
            and not (same_seed or setup.distributed)
        ):
            warn_user(
                f"Rank {setup.rank} resumes in mid-epoch from rank {saved.setup.rank}'s state, with that "
                "rank's seed. If the ranks had different seeds or none, the rest of this epoch may repeat or "
                "miss samples. Give every rank the same loader.seed(), or its own state.",
            )

    def length(self, *, drops: bool = False) -> int:
        """`drops`: of an epoch that ends with the shortest rank, whatever `uneven_ranks` says."""
        if self._options.epoch_length is not None:
            return self._options.epoch_length
        if self._options.max_skipped:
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
        balanced = self._options.uneven_ranks == "balance" and not drops
        key = (setup.world_size, setup.rank if setup.distributed else 0, balanced)
        if key not in self._lengths:
            topology = self.topology()
            try:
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
        arguments.check_options(self._options, topology)
        arguments.check_against_graph(self._graph, self._options, topology)
        self.lint(self.pipe)
        self._topology = topology
