"""Finish an epoch that was saved on another topology.

The saved ranks are shared out among the ranks that exist now, and their global sequence is dealt to these.
The next epoch gets a run of its own, on the new topology.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any

from safeloader.errors import ConfigError, RankError, StateError, warn_user
from safeloader.execution.skips import Skipped
from safeloader.options import Options
from safeloader.plan.model import build_graph
from safeloader.plan.placement import is_replicable
from safeloader.ranks import dealing
from safeloader.ranks.dealer import Dealer
from safeloader.ranks.group import EPOCH, Ranks
from safeloader.ranks.parallel import StageGenerators, Start, compared_with_peers
from safeloader.ranks.read_ahead import ReadAhead
from safeloader.ranks.service import connect_ranks
from safeloader.ranks.sharing import Sharing
from safeloader.resume import agreement
from safeloader.resume.position import Position
from safeloader.resume.progress import RankProgress
from safeloader.resume.setup import Setup
from safeloader.resume.streams import Streams
from safeloader.runtime.rank_in_worker import RankInWorker
from safeloader.runtime.saved_rank import SavedRank, as_saved_rank, service_settings
from safeloader.runtime.stats import EpochTimer
from safeloader.services.topology import leaves
from safeloader.upstream.api import DataPipe, DistributedReadingService

_AFRESH = (
    "stages that carry something from one epoch to the next, such as a mixture's generator, start afresh"
)


class Resharding:
    """Stands in for `Epochs` until that epoch is over. Making it waits for the other ranks.

    `pipe` is the loader's template, and `new_pipe` makes a copy of it to run.
    """

    def __init__(
        self,
        position: Position,
        setup: Setup,
        now: Streams,
        pipe: DataPipe,
        new_pipe: Callable[[], DataPipe],
        service: Any,
        options: Options,
        share: Collection[object],
        agree_on_seeds: Callable[[Ranks | None, Start], Any],
    ) -> None:
        assert position.streams is not None
        self._position, self._setup, self._now = position, setup, now
        self._new_pipe, self._service, self._options, self._share = new_pipe, service, options, share
        self._agree_on_seeds = agree_on_seeds
        self._hosted: dict[int, SavedRank | RankInWorker] = {}
        self._sources: dict[int, ReadAhead] = {}
        self._is_replicable = all(map(is_replicable, build_graph(pipe).stages))
        self._shared_skips = -1
        self._pid = os.getpid()
        distributed = next(
            (part for part in leaves(service) if isinstance(part, DistributedReadingService)), None
        )
        self.ranks = (
            connect_ranks(distributed, options, pipe, has_workers=now.workers > 0)
            if distributed
            else Ranks(None)
        )
        # Ranks that each read to their own end pass nothing to one another.
        self._dealt_to = self.ranks if position.streams.in_step else Ranks(None)

    @property
    def is_usable(self) -> bool:
        return self._pid == os.getpid() and not self.ranks.is_outdated

    def begin(self) -> bool:
        """Enter the saved epoch. False if it is over or has been given up, and a new one is due."""
        position, streams = self._position, self._streams
        position.count_delivered()
        self.save_progress()
        agreement.on_resuming(self._agree, position, is_new_run=not self._sources)
        epoch = position.epoch
        if epoch is None or not position.is_resuming:
            if position.carries_over and not self._sources:
                warn_user(f"The state was saved on {streams}, and this loader has {self._now}. So {_AFRESH}.")
            return False
        self._close_hosted()
        position.streams = streams  # The agreement may have rewound the epoch, to go back to its end.
        agreement.on_epoch(self._agree, position, epoch, self._setup, None)
        if not position.ranks_alike and streams.ranks != self._now.ranks:
            raise StateError(
                f"The state was saved in mid-epoch on {streams}, and these ranks cannot take over, because "
                "their pipelines or data differ. Give every rank the same arguments, with the same paths."
            )
        digest, seeded = self._setup.ranks_digest, epoch.seed is not None
        start = Start(
            [epoch.generator, epoch.repeat], epoch.number, epoch.delivered, digest, True, seeded, True
        )
        self._agree_on_seeds(self.ranks, start)
        self._warn()
        with self._dealt_to.announcing_errors():
            self._host()
        position.begin(epoch, position.generator)
        return True

    def read(self, timer: EpochTimer) -> Iterator[Any]:
        """The epoch's items from the position on. Nothing happens until the first is asked for."""
        streams, start = self._streams, self._count(self._position.delivered)
        dealer = Dealer(self._dealt_to, self._sources, streams.lengths, start, balanced=streams.balanced)
        return timer.read(partial(self._start_reading, dealer), partial(self._finish_reading, dealer))

    def _start_reading(self, dealer: Dealer) -> Iterator[Any]:
        self._position.read()
        items = compared_with_peers(dealer.items(Sharing(self._dealt_to), self), self.ranks)
        steps = self._steps_in_epoch()
        return items if steps is None else islice(items, max(steps - self._position.delivered, 0))

    def _finish_reading(self, dealer: Dealer) -> None:
        position, streams, steps = self._position, self._streams, self._steps_in_epoch()
        if steps is not None and position.delivered < steps:
            raise ConfigError(
                "The pipeline ended before the epoch_length that this epoch began with. Lower epoch_length, "
                "or add .cycle() to the pipeline."
            )
        read = dealing.taken(dealer.position, streams.lengths)
        uneven = len({used + more for used, more in zip(read, dealer.surplus, strict=False)}) > 1
        if uneven and self._options.uneven_ranks == "error":
            raise RankError(
                'One of the saved ranks ran out while others had more, and uneven_ranks="error". Even out '
                'the shards, or pass "balance" or "drop".'
            )
        position.finish(exhausted=False)

    def skipped(self) -> list[Skipped]:
        epoch, taken = self._position.epoch, self._taken(self._position.delivered)
        is_over = bool(epoch and epoch.finished)
        return [
            each.skip.shown
            for number, rank in self._hosted.items()
            for each in rank.skips
            if each.at < taken[number] + is_over
        ]

    def save_progress(self) -> None:
        for entry in self._own_progress():
            self._position.note_progress(*entry)

    def close(self) -> None:
        if self._pid == os.getpid():
            with contextlib.ExitStack() as stack:
                for step in self.ranks.close, self._close_hosted, self._position.stop:
                    stack.callback(step)
                self.save_progress()

    # The dealer calls these three to share the saved ranks' marks.
    def urgent(self) -> bool:
        self._advance()
        return self._skips() != self._shared_skips

    def outgoing(self) -> str:
        self._shared_skips = self._skips()
        return json.dumps(self._own_progress())

    def incoming(self, texts: list[str]) -> None:
        for text in texts:
            for entry in json.loads(text):
                self._position.note_progress(*entry)

    @property
    def _streams(self) -> Streams:
        assert self._position.streams is not None
        return self._position.streams

    def _agree(self, content: Any) -> list[Any]:
        return self.ranks.exchange(EPOCH, content)

    def _host(self) -> None:
        position, streams, ranks = self._position, self._streams, self._dealt_to
        assert position.epoch is not None
        # Several streams must not draw from one generator, nor may peers draw from their scripts'.
        are_private = max(len(streams.lengths), ranks.size) > 1 or self.ranks.has_outsiders
        for number, taken in enumerate(self._taken(position.delivered)):
            if dealing.host_of(number, len(streams.lengths), ranks.size) != ranks.rank:
                continue
            rank = number if streams.in_step else self.ranks.rank
            generators = StageGenerators(f"{position.epoch.generator} {rank}") if are_private else None
            saved = as_saved_rank(rank, taken, position, self._setup, self._service, self._options)
            new_rank = partial(SavedRank, *saved, self._new_pipe(), self._share, generators)
            if self._hosts_in_workers:
                progress = RankProgress.from_text("".join(saved[0].progress))
                context = service_settings(self._service)["multiprocessing_context"]
                self._hosted[number] = RankInWorker(new_rank, progress, context, self._options)
            else:
                self._hosted[number] = new_rank()
            self._sources[number] = self._hosted[number].begin()

    @property
    def _most_hosted(self) -> int:
        return math.ceil(len(self._streams.lengths) / self._dealt_to.size)

    @property
    def _hosts_unevenly(self) -> bool:
        return self._most_hosted > 1 and bool(len(self._streams.lengths) % self._dealt_to.size)

    @property
    def _hosts_in_workers(self) -> bool:
        """Saved ranks without workers would otherwise take turns in this one process."""
        is_worth_it = self._most_hosted > 1 and self._now.workers > 0
        return is_worth_it and not self._streams.workers and self._is_replicable

    def _warn(self) -> None:
        saved, now = self._streams, self._now
        most = self._most_hosted * (saved.workers or self._hosts_in_workers)
        more = f", for which a rank starts up to {most} workers" if most > now.workers else ""
        if not (most or now.workers) and self._is_replicable and self._hosts_unevenly:
            more = ". Some ranks read more than others, which is slower unless you give the loader a worker"
        warn_user(
            f"The state was saved on {saved}, and this loader has {now}. The rest of this epoch keeps the "
            f"saved run's items and their order{more}. The next epoch uses the new topology"
            f"{f', where {_AFRESH}' if self._position.carries_over else ''}."
        )

    def _count(self, steps: int) -> int:
        """The items of the global sequence that so many steps use."""
        return max(steps * self._dealt_to.size + self._streams.offset, 0)

    def _taken(self, steps: int) -> list[int]:
        streams = self._streams
        return dealing.taken(self._count(steps), streams.lengths)

    def _steps_in_epoch(self) -> int | None:
        streams = self._streams
        if streams.epoch_length is None:
            return self._options.epoch_length
        return (streams.epoch_length * len(streams.lengths) - streams.offset) // self._dealt_to.size

    def _advance(self) -> None:
        if self._hosted:  # A framework that reads one item ahead lowers a state's `delivered` by one.
            taken = self._taken(self._position.delivered - 1)
            for number, rank in self._hosted.items():
                rank.advance(taken[number])

    def _own_progress(self) -> list[tuple[int, str, bool]]:
        self._advance()
        found = {number: rank.progress() for number, rank in self._hosted.items()}
        return [(number, each.to_text(), each.remembers) for number, each in found.items()]

    def _skips(self) -> int:
        return sum(len(rank.skips) for rank in self._hosted.values())

    def _close_hosted(self) -> None:
        hosted, self._hosted, self._sources = self._hosted, {}, {}
        with contextlib.ExitStack() as stack:
            for rank in hosted.values():
                stack.callback(rank.close)
