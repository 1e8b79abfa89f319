"""One rank of a saved run, made again inside a rank of another topology."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from safeloader.execution.resuming.progress import CountedSkip
from safeloader.options import Options
from safeloader.ranks import dealing
from safeloader.ranks.parallel import StageGenerators
from safeloader.ranks.read_ahead import ReadAhead
from safeloader.ranks.service import AsSavedRank
from safeloader.resume.position import Epoch, Phase, Position
from safeloader.resume.progress import RankProgress, known_lengths
from safeloader.resume.setup import Setup
from safeloader.resume.streams import DISTRIBUTED, WORKERS, Streams, hooks_of
from safeloader.runtime.epochs import Epochs
from safeloader.runtime.run import Run
from safeloader.runtime.stats import EpochTimer
from safeloader.services.topology import leaves
from safeloader.upstream.api import (
    DataPipe,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from safeloader.upstream.services import arguments_of


class SavedRank:
    """It has a run and a position of its own, which are sharded and seeded as that rank's were.

    The first four arguments come from `as_saved_rank`. `generators` are for its stages in this process,
    unless they use the script's.
    """

    def __init__(
        self,
        position: Position,
        setup: Setup,
        service: Any,
        options: Options,
        pipe: DataPipe,
        share: Collection[object],
        generators: StageGenerators | None,
    ) -> None:
        self._position, self.taken_before = position, position.delivered
        self._run = _SavedRun(pipe, service, options, share)
        self._run.generators, self._run.was_in_step = generators, setup.lockstep
        self._epochs = Epochs(
            self._run,
            position,
            setup,
            options,
            has_service=service is not None,
            service_restores=False,
            agree_on_seeds=lambda start: start.seeds,
        )

    @property
    def skips(self) -> Sequence[CountedSkip]:
        return self._run.ledger.entries

    def begin(self) -> ReadAhead:
        """Start its workers. They go to their position when the first item is asked for."""
        run, items = self._run, self._start()
        return ReadAhead(run.output if run.lockstep is None else run.lockstep.datapipe, run.as_stages, items)

    def items(self) -> Iterator[Any]:
        """In place of `begin`, in a process that runs nothing else."""
        items = self._start()
        with self._run.as_stages():
            yield from items

    def advance(self, taken: int) -> None:
        """Say that no state will need a mark from before this many items."""
        assert self._position.epoch is not None
        self._position.epoch.delivered = max(taken, self.taken_before)

    def progress(self) -> RankProgress:
        return self._epochs.progress() or RankProgress.from_text("".join(self._position.progress))

    def close(self) -> None:
        self._run.close()

    def _start(self) -> Iterator[Any]:
        self._run.start(None)
        self._epochs.begin(delivered_all=False)
        return self._epochs.read(EpochTimer())


def as_saved_rank(
    number: int, taken: int, position: Position, setup: Setup, service: Any, options: Options
) -> tuple[Position, Setup, Any, Options]:
    """The loader's own four, as saved rank `number` would have them after `taken` items of its stream."""
    streams = position.streams
    assert streams is not None
    in_step = streams.in_step and streams.ranks > 1
    return (
        _position_of(number, taken, position, streams),
        replace(setup, rank=0, world_size=streams.ranks, workers=streams.workers, lockstep=in_step),
        _service_like(streams, number, service),
        replace(options, uneven_ranks="drop", process_group=None, epoch_length=None),
    )


class _SavedRun(Run):
    generators: StageGenerators | None = None
    was_in_step = False

    def as_stages(self) -> AbstractContextManager[object]:
        return self.generators.in_use() if self.generators else contextlib.nullcontext()

    @property
    def reads_ahead(self) -> bool:
        return self.was_in_step or super().reads_ahead


def _position_of(number: int, taken: int, position: Position, streams: Streams) -> Position:
    """The position as that rank would have it, if it counted its own items and were the only one."""
    slot = number if streams.in_step else 0

    def as_own(epoch: Epoch, delivered: int) -> Epoch:
        draws = copy.deepcopy(epoch.draws) if slot else epoch.draws
        return replace(epoch, delivered=delivered, draws=draws, skips=epoch.skips[slot : slot + 1])

    def own_items(past: Epoch) -> int:
        if not (streams.balanced and past.skips):
            return past.delivered
        lengths = known_lengths(past.skips) or [None] * streams.ranks
        return dealing.taken(past.delivered * streams.ranks, lengths)[number]

    assert position.epoch is not None
    return replace(
        position,
        epoch=as_own(position.epoch, taken),
        history=[as_own(past, own_items(past)) for past in position.history],
        progress=position.progress[slot : slot + 1],
        phase=Phase.RESUMING,
        streams=None,
    )


def service_settings(service: Any) -> dict[str, Any]:
    return {name: value for part in leaves(service) for name, value in arguments_of(part).items()}


def _service_like(streams: Streams, number: int, own: Any) -> Any:
    """The saved run's chain of services, with the settings and hooks of the loader's own."""
    settings = service_settings(own)
    hooks, parts = hooks_of(own), []
    for kind in streams.services:
        if kind == DISTRIBUTED:
            parts.append(AsSavedRank(number, streams.ranks))
            continue
        init, reset = hooks.pop("init", None), hooks.pop("reset", None)
        if kind == WORKERS:
            names = ("multiprocessing_context", "worker_prefetch_cnt", "main_prefetch_cnt")
            kept = {name: settings[name] for name in names if name in settings}
            parts.append(
                MultiProcessingReadingService(
                    streams.workers, **kept, worker_init_fn=init, worker_reset_fn=reset
                )
            )
        else:
            parts.append(InProcessReadingService(settings.get("prefetch_cnt", 0), init, reset))
    return SequentialReadingService(*parts) if parts else None
