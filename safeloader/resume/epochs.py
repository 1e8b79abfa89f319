"""Take a running pipeline to the schedule's position: begin an epoch, and fast-forward into it."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from tqdm import tqdm

from safeloader.errors import RankError, StateError, warn_user
from safeloader.isolation.generators import generators_untouched
from safeloader.ranks.parallel import Start
from safeloader.resume.draws import Reshuffles
from safeloader.resume.schedule import Epoch, Schedule
from safeloader.upstream.randomness import for_epoch, to_numbers


class Running(Protocol):
    local_stages: Sequence[Any]

    def agree(self, content: Any) -> list[Any]: ...
    def begin_epoch(self, seeds: Any, seed_stages: bool) -> tuple[str, bool] | None: ...
    def compare_mixtures(self) -> tuple[bool, int]: ...
    def reseed_mixtures(self, seed: str) -> None: ...
    def skip(self, count: int, on_progress: Callable[[int], object]) -> int: ...
    def timed_items(self) -> Iterator[Any]: ...
    def end_epoch(self) -> tuple[str, bool] | None: ...


class Epochs:
    def __init__(
        self,
        run: Running,
        *,
        has_service: bool,
        lockstep: bool,
        service_restores: bool,
        has_mixtures: bool,
        agree_on_seeds: Callable[[Start], Any],
    ) -> None:
        self.reshuffles = Reshuffles()
        self.reshuffles.attach(run.local_stages)
        self.ranks_alike = True  # Every rank has the same pipeline, arguments and all.
        self.has_read = False
        self._run = run
        self._agree_on_seeds = agree_on_seeds
        self._has_service = has_service
        self._lockstep = lockstep
        self._service_restores = service_restores
        self._has_mixtures = has_mixtures  # Whose copies must keep in step.
        self._compares_mixtures = False  # In this epoch, on all ranks.
        self._has_begun = False
        self._to_skip = 0
        self._ranks = 1

    def begin(self, schedule: Schedule, digest: str, *, after_break: bool) -> None:
        schedule.count_delivered()
        if not self._has_begun:  # A load always starts a new run.
            self._resume_together(schedule)
            self._has_begun = True
        if schedule.resuming:
            schedule.entropy.look()
        epoch = schedule.plan(self._has_service)
        replay = [] if self.has_read or self._service_restores else list(schedule.history)
        self._agree(epoch, len(replay), digest)
        seeded, own = epoch.seed is not None, [epoch.generator, epoch.repeat]
        start = Start(
            own, epoch.number, epoch.delivered, digest, schedule.resuming, seeded, self._has_service
        )
        epoch.generator, epoch.repeat = self._agree_on_seeds(start)
        if replay:
            self._replay(schedule, replay, epoch)
        self._to_skip = 0 if self._service_restores else epoch.delivered
        seeds = for_epoch(epoch.generator, epoch.repeat)
        with generators_untouched() if self._to_skip else contextlib.nullcontext():
            carried = self._enter(schedule, epoch, seeds)
        if self._compares_mixtures:
            self._bring_mixtures_in_step(epoch, after_break)
        if epoch is not schedule.epoch and not replay:
            schedule.note_carried(carried)
        schedule.commit(epoch, to_numbers(seeds))

    def read(self, schedule: Schedule) -> Iterator[Any]:
        """The epoch's items from the position on. Called for the first of them."""
        self.has_read = True
        if schedule.resuming:
            schedule.entropy.look()
        schedule.loaded = schedule.resuming = False
        count, self._to_skip = self._to_skip, 0
        if count:
            with generators_untouched(), _progress(count) as advance:
                self._skip(count, advance)
        return self._run.timed_items()

    def leave(self, schedule: Schedule) -> None:
        """Give up a resumed epoch before its first item. It is read only if it may leave something behind."""
        if schedule.history or (schedule.epoch and schedule.epoch.number == 0):
            self.read(schedule)
        schedule.resuming = False

    def end(self, schedule: Schedule) -> None:
        assert schedule.epoch is not None
        schedule.count_delivered()
        schedule.epoch.finished = True
        schedule.note_carried(self._run.end_epoch())

    def _resume_together(self, schedule: Schedule) -> None:
        epoch = schedule.epoch
        answers = self._run.agree([schedule.loaded, epoch.number if epoch and schedule.resuming else None])
        if answers[0][0]:  # Only rank 0's seed counts, so `seed(s + rank)` keeps the position on all.
            schedule.undo_reseeding()
        # A rank that had run out when the states were saved resumes that same epoch, at its end.
        if (
            epoch
            and epoch.finished
            and schedule.loaded
            and any(epoch.number == number for _, number in answers)
        ):
            delivered = epoch.delivered
            schedule.rewind()
            epoch.delivered = delivered

    def _agree(self, epoch: Epoch, replayed: int, digest: str) -> None:
        """All ranks take rank 0's generator, which makes its state theirs too."""
        position = [epoch.delivered if self._lockstep else 0, replayed]
        compares = self._has_mixtures and (epoch.number > 0 or self.has_read)
        answers = self._run.agree([epoch.generator, epoch.repeat, position, digest, compares])
        epoch.generator, epoch.repeat, (delivered, earlier), *_ = answers[0]
        self._compares_mixtures = any(answer[4] for answer in answers)
        self._ranks = len(answers)
        self.ranks_alike = all(answer[3] == digest for answer in answers)
        for rank, answer in enumerate(answers):
            if answer[2] != answers[0][2]:
                raise RankError(
                    f"Rank 0 starts this epoch at item {delivered} (replaying {earlier} epochs) but "
                    f"rank {rank} at item {answer[2][0]} (replaying {answer[2][1]}). "
                    "Load the same state on every rank."
                )

    def _enter(self, schedule: Schedule, epoch: Epoch, seeds: Any) -> tuple[str, bool] | None:
        self.reshuffles.begin_epoch(epoch.draws, schedule.entropy, derive=self._ranks > 1)
        return self._run.begin_epoch(seeds, epoch.seeds_stages)

    def _bring_mixtures_in_step(self, epoch: Epoch, after_break: bool) -> None:
        """Copies that are in step keep upstream's order, except after a `break`, where that is only luck."""
        workers_differ, digest = self._run.compare_mixtures()
        answers = self._run.agree([epoch.reseeds_mixtures or after_break or workers_differ, digest])
        if not any(reseeds or theirs != digest for reseeds, theirs in answers):
            return
        if epoch.delivered and not epoch.reseeds_mixtures:
            warn_user(
                "Reading the earlier epochs again did not bring a SampleMultiplexer back to where it was, so "
                "the rest of this epoch may repeat or miss samples. For an exact resume, shard each source "
                "before the SampleMultiplexer."
            )
        epoch.reseeds_mixtures = True
        self._reseed_mixtures(epoch)

    def _reseed_mixtures(self, epoch: Epoch) -> None:
        self._run.reseed_mixtures(f"{epoch.generator} {epoch.repeat}")

    def _replay(self, schedule: Schedule, epochs: list[Epoch], current: Epoch) -> None:
        warn_user(
            f"{schedule.carried} carries over from one epoch to the next, so resuming exactly means reading "
            f"{len(epochs)} earlier epoch{'s' if len(epochs) > 1 else ''} again first."
        )
        self.has_read = True
        with generators_untouched(), _progress(sum(past.delivered for past in epochs)) as advance:
            for past, following in zip(epochs, [*epochs[1:], current], strict=True):
                self._enter(schedule, past, for_epoch(past.generator, past.repeat))
                if past.reseeds_mixtures:
                    self._reseed_mixtures(past)
                # Before a `break`, the workers of only some ranks may have reached the end.
                finished = any(self._run.agree(past.finished)) if self._lockstep else past.finished
                # Mixtures that were left in step had made all their draws, even for items that were dropped.
                drawn_out = self._has_mixtures and self.ranks_alike and not following.reseeds_mixtures
                if finished and (drawn_out or not self._lockstep):
                    self._run.skip(sys.maxsize, advance)  # The count may be another rank's.
                else:
                    self._skip(past.delivered, advance)
                if finished:
                    deque(self._run.timed_items(), maxlen=0)
                    self._run.end_epoch()

    def _skip(self, count: int, advance: Callable[[int], object]) -> None:
        found = self._run.skip(count, advance)
        if found < count:
            raise StateError(
                f"The state was saved after {count} items of its epoch, but that epoch now has only {found}. "
                "The data has changed, or the pipeline does not repeat itself for the same seed."
            )


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    if not (sys.stderr and sys.stderr.isatty()):  # Even a disabled bar would start tqdm's monitor thread.
        yield lambda more: None
        return
    with tqdm(total=total, desc="Resuming", unit=" items", delay=1, leave=False) as bar:
        yield bar.update
