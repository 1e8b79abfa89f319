"""Take a run to the position: leave the last epoch, agree on the next, begin it, and fast-forward into it.

Read `Epochs.begin` and then `Epochs.read` for how an epoch starts.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from tqdm import tqdm

from safeloader.errors import ConfigError, StateError, warn_user
from safeloader.execution.reshuffles import Reshuffles
from safeloader.execution.resuming.seeking import OTHER_ITEMS
from safeloader.execution.runner import Reseeding
from safeloader.execution.skips import Skipped
from safeloader.execution.state import draws
from safeloader.isolation.generators import generators_untouched
from safeloader.options import Options
from safeloader.ranks.parallel import Start
from safeloader.resume import agreement
from safeloader.resume.position import Epoch, Position
from safeloader.resume.progress import EpochStart, RankProgress, known_lengths
from safeloader.resume.setup import Setup
from safeloader.runtime.run import Run
from safeloader.runtime.stats import EpochTimer
from safeloader.upstream.randomness import for_epoch, to_numbers


class Epochs:
    """Drives one run. The position outlives it, so that a later run goes on from there."""

    def __init__(
        self,
        run: Run,
        position: Position,
        setup: Setup,
        options: Options,
        *,
        has_service: bool,
        service_restores: bool,
        agree_on_seeds: Callable[[Start], Any],
    ) -> None:
        self.run = run
        self._position, self._setup, self._options = position, setup, options
        self._has_service = has_service
        self._service_restores = service_restores
        self._agree_on_seeds = agree_on_seeds
        self._slot = setup.rank if setup.lockstep else 0  # This rank's place in `position.progress`.
        self._is_new = True  # The run has yet to be given what earlier epochs left.
        self._entered: Epoch | None = None  # The epoch that the run is in.
        self._to_skip: float | None = None
        self._had_items = False  # The epoch before this one.
        self._has_drawn = False  # In this process, while fast-forwarding.
        self._shared_skips = -1  # How many skips the other ranks know of.

    @property
    def is_usable(self) -> bool:
        return self.run.is_usable

    def begin(self, *, delivered_all: bool) -> None:
        """`delivered_all`: the user has had every item of the last epoch."""
        position, run = self._position, self.run
        position.count_delivered()
        self.save_progress()
        agreement.on_resuming(run.agree, position, is_new_run=self._is_new)
        last, goes_on = position.epoch, position.is_resuming
        if last and not goes_on:
            last.whole = last.finished or delivered_all
        self._had_items = bool(last and not goes_on and last.delivered)
        after_break = bool(last and not goes_on and last.delivered and not last.whole)
        if self._is_new and not self._service_restores:
            self._replay_history()
            if (
                last
                and not goes_on
                and position.carries_over
                and last.number not in (each.number for each in position.history)
            ):
                self._enter(last, self._saved_progress(last), in_mid_epoch=False)
        self._is_new = False
        carried = self._leave(goes_on)
        epoch = position.next_epoch(self._has_service)
        carried = agreement.on_epoch(run.agree, position, epoch, self._setup, carried)
        if carried or (position.remembers and self._setup.may_lack_marks and not goes_on):
            position.note_carried(carried or "", needs_replay=bool(carried))
        own = Start(
            [epoch.generator, epoch.repeat],
            epoch.number,
            epoch.delivered,
            self._setup.ranks_digest,
            goes_on,
            epoch.seed is not None,
            self._has_service,
        )
        epoch.generator, epoch.repeat = self._agree_on_seeds(own)
        last_comparison = run.comparison
        with generators_untouched() if epoch.delivered else contextlib.nullcontext():
            seeds = self._enter(
                epoch, self._saved_progress(epoch) if goes_on else RankProgress(), in_mid_epoch=True
            )
        if keys := agreement.on_generators(run.agree, run.shared_generators(), epoch, last, after_break):
            run.reseed(Reseeding(keys, _reseeding_seed(epoch)))
        run.compare_streams(last_comparison)
        position.begin(epoch, to_numbers(seeds))
        if self._setup.lockstep and not goes_on:
            # A state saved before the first item needs every rank's marks.
            self._take_marks(run.agree(self._own_marks() if run.progress(0).remembers else "0"))

    def read(self, timer: EpochTimer) -> Iterator[Any]:
        """The epoch's items from the position on. Nothing happens until the first is asked for."""
        return timer.read(self._start_reading, self._finish_reading)

    def _start_reading(self) -> Iterator[Any]:
        position, length = self._position, self._options.epoch_length
        position.read()
        with self.run.announcing_errors():
            self._fast_forward()
        items = self.run.timed_items()
        return items if length is None else islice(items, max(length - position.delivered, 0))

    def _finish_reading(self) -> None:
        position, length = self._position, self._options.epoch_length
        if length is not None and position.delivered < length:
            raise ConfigError(
                f"epoch_length={length}, but the pipeline ended after {position.delivered} items. Lower "
                "epoch_length, or add .cycle() to the pipeline."
            )
        if length is not None and self._setup.lockstep:  # The lockstep has not come to its end.
            self.run.comparison.incoming(self.run.agree(self.run.comparison.outgoing()))
        if self._had_items and not position.delivered:
            warn_user(
                "This epoch is empty, and the last one was not. The loader keeps its copy of the pipeline "
                "between epochs, so a source has to go back to its start when its __iter__ ends."
            )
        position.finish(exhausted=length is None and not self._setup.lockstep)
        self.run.end_epoch()

    def skipped(self) -> list[Skipped]:
        epoch = self._position.epoch
        return self.run.skipped(self._position.delivered, epoch.finished) if epoch else []

    def progress(self) -> RankProgress | None:
        """This rank's, unless the run has yet to reach the position."""
        position = self._position
        is_there = self._entered is not None and self._entered is position.epoch and self._to_skip is None
        return self.run.progress(position.delivered) if is_there else None

    def save_progress(self) -> None:
        """Bring this rank's marks in the position up to date."""
        if progress := self.progress():
            self._position.note_progress(self._slot, progress.to_text(), progress.remembers)

    def close(self) -> None:
        try:
            if not sys.is_finalizing():
                self.save_progress()
        finally:
            self._position.stop()
            self.run.close()

    # The lockstep calls these three to share the ranks' marks and samples.

    def urgent(self) -> bool:
        return len(self.run.ledger.entries) != self._shared_skips

    def outgoing(self) -> Any:
        return self._own_marks(), self.run.comparison.outgoing()

    def incoming(self, contents: list[Any]) -> None:
        self._take_marks([marks for marks, _ in contents])
        self.run.comparison.incoming([samples for _, samples in contents])

    def _own_marks(self) -> str:
        self._shared_skips = len(self.run.ledger.entries)
        self.save_progress()
        return f"{self._position.remembers:d}{''.join(self._position.progress[self._slot : self._slot + 1])}"

    def _take_marks(self, texts: list[str]) -> None:
        self._position.remembers |= any(text[:1] == "1" for text in texts)
        self._position.progress = [text[1:] for text in texts]

    def _enter(self, epoch: Epoch, progress: RankProgress, *, in_mid_epoch: bool) -> Any:
        """Begin `epoch` in the run. Returns its seed generator."""
        position, seeds = self._position, for_epoch(epoch.generator, epoch.repeat)
        reseeding = None if epoch.reseeds == [] else Reseeding(epoch.reseeds, _reseeding_seed(epoch))
        reshuffles = partial(
            Reshuffles, epoch.draws, position.entropy.shuffle_seed, derive=self._setup.world_size > 1
        )
        start = EpochStart(
            seeds,
            epoch.seeds_stages,
            epoch.label,
            reseeding,
            reshuffles,
            progress,
            in_mid_epoch and epoch.delivered > 0,
            _reseeding_seed(epoch) if epoch.format >= 3 else None,
        )
        self._entered, self._shared_skips = None, -1
        shared = self if self._setup.lockstep and in_mid_epoch else None
        self.run.begin_epoch(start, lambda: position.delivered if epoch is position.epoch else 0, shared)
        to_skip = math.inf if epoch.exhausted and not progress.marks else epoch.delivered
        self._entered = epoch
        self._to_skip = None if self._service_restores or (in_mid_epoch and not to_skip) else to_skip
        return seeds

    def _fast_forward(self) -> None:
        count, self._to_skip, epoch = self._to_skip, None, self._entered
        if count is None or epoch is None:
            return
        with self._position.entropy.fast_forwarding(), _progress_bar(epoch.delivered) as advance:
            before = draws.current()
            found = self.run.skip(count, advance)
            if epoch.exhausted:
                self.run.skip(math.inf, advance)
            self._has_drawn |= draws.current() != before
        if found is not None and epoch.finished:  # It was read only for what it leaves to the next.
            warn_user(OTHER_ITEMS)
        elif found is not None:
            raise StateError(
                f"The state was saved after {count} items of its epoch, but that epoch now has only {found}. "
                "The data has changed, or the pipeline does not repeat itself for the same seed."
            )

    def _leave(self, goes_on: bool) -> str | None:
        """Leave the epoch that the run is in. Returns the name of something that no mark can hold."""
        epoch = self._entered
        if epoch is None:
            return None
        affects_next = self._position.carries_over or self.run.draws_ahead
        if not goes_on and (affects_next or epoch is not self._position.epoch):
            self._fast_forward()
        was_read, self._entered, self._to_skip = self._to_skip is None, None, None
        surplus = epoch.whole and self._setup.lockstep and self._options.epoch_length is None
        carried = self.run.leave_epoch(
            epoch.delivered if was_read else 0,
            finished=epoch.whole,
            surplus=surplus,
            remembers=self._position.carries_over,
        )
        return None if goes_on else carried

    def _replay_history(self) -> None:
        position = self._position
        epochs = [each for each in position.history if each.needs_replay or not any(position.progress)]
        if not epochs:
            return
        warn_user(
            f"{position.carried or 'A state'} carries over from one epoch to the next, so resuming exactly "
            f"means reading {len(epochs)} earlier epoch{'s' if len(epochs) > 1 else ''} again first. To "
            "resume at once, give that stage or function state_dict() and load_state_dict()."
        )
        with generators_untouched():
            for past in epochs:
                self._enter(past, self._own_progress(past.skips), in_mid_epoch=False)
                self._leave(goes_on=False)
        if self._has_drawn:
            warn_user(
                "The earlier epochs drew from the main process's global random generators, which no seed of "
                "the loader's brings back. What they carried over may differ, so this epoch may repeat or "
                "lose samples. Give the stage that carries it state_dict() and load_state_dict()."
            )

    def _own_progress(self, texts: list[str]) -> RankProgress:
        progress = RankProgress.from_text("".join(texts[self._slot : self._slot + 1]))
        is_balanced = self._options.uneven_ranks == "balance"
        return replace(progress, lengths=known_lengths(texts)) if is_balanced else progress

    def _saved_progress(self, epoch: Epoch) -> RankProgress:
        progress = self._own_progress(self._position.progress)
        delivered = self.run.taken(epoch.delivered, progress.lengths) + epoch.finished
        return replace(progress, skips=tuple(each for each in progress.skips if each.at < delivered))


def _reseeding_seed(epoch: Epoch) -> str:
    return f"{epoch.generator} {epoch.repeat}"


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], object]]:
    if not (sys.stderr and sys.stderr.isatty()):  # Even a disabled bar would start tqdm's monitor thread.
        yield lambda more: None
        return
    with tqdm(total=total, desc="Resuming", unit=" items", delay=1, leave=False) as bar:
        yield bar.update
