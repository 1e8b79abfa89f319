"""The loader's position: which epoch comes next and with what seed, and how far the current one has got.

Only the coordinator moves it. It starts no process and reads no item.
"""

from __future__ import annotations

import copy
import itertools
import operator
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from safeloader.checkpoint.contents import Weights
from safeloader.checkpoint.formats import VERSION
from safeloader.checkpoint.progress import RankProgress
from safeloader.checkpoint.streams import Dealt, Streams
from safeloader.engine.reshuffles import DrawnSeeds
from safeloader.rng import DRAWING, draw_seed, global_states, restore_global_states, set_state, state_of
from safeloader.upstream.states import DRAWING_ADVANCES, numbers_for


class Entropy:
    """Gives the seeds of an unseeded epoch and of shufflers that no service seeds.

    They come from torch's global generator or, after a load, from a private continuation of the saved one.
    The continuation makes later epochs those of the run that was never stopped. It is given up as soon
    as the script shows that it manages the global generator itself, by restoring or reseeding it.
    """

    def __init__(self, saved: bytes | None = None, own_digest: int | None = None) -> None:
        """`own_digest` is of the saving rank's generator, if `saved` is rank 0's from an earlier moment."""
        self.was_restored = False  # The script has put this rank's generator back.
        self._saved = saved
        self._digests = {own_digest, saved and zlib.crc32(saved)}
        self._private = None if saved is None else _generator_from(saved)
        self._last_seen = b""
        self._drawn = 0  # Shufflers' seeds, from the global generator.
        self.look()

    def look(self) -> None:
        if self._private is not None:
            self._last_seen = state_of(torch.default_generator)
            if zlib.crc32(self._last_seen) in self._digests:
                self._private, self.was_restored = None, True

    def give_up(self) -> None:
        self._private = None

    def state(self) -> bytes:
        return state_of(self._private or torch.default_generator)

    def epoch_seed(self) -> int:
        limits = torch.iinfo(torch.int64)
        return int(torch.randint(limits.min, limits.max, (), generator=self._source(), device="cpu")) + 2**63

    def shuffle_seed(self) -> int:
        source = self._source()
        self._drawn += source is None
        return draw_seed(source)

    @contextmanager
    def fast_forwarding(self) -> Iterator[None]:
        """Take back the draws of the block, except the seeds of passes that the saved run had not begun."""
        states, before = global_states(), self._drawn
        try:
            yield
        finally:
            with DRAWING:
                restore_global_states(states)
                for _ in range(self._drawn - before):
                    draw_seed()

    def _source(self) -> torch.Generator | None:
        if self._private is not None:
            now = state_of(torch.default_generator)
            just_seeded = state_of(torch.Generator().manual_seed(torch.initial_seed()))
            if now == self._saved or now == just_seeded != self._last_seen:
                self._private = None
        return self._private


def _generator_from(state: bytes) -> torch.Generator:
    generator = torch.Generator()
    set_state(generator, state)
    return generator


class Phase(Enum):
    """What the next `iter()` does."""

    BETWEEN = auto()  # It begins a new epoch.
    RESUMING = auto()  # It enters the current epoch again, at its position.
    BEGUN = auto()  # Nothing, because no item has been asked for since the last one.
    RESUMED = auto()  # The same, for an epoch that was entered again.
    READING = auto()  # It leaves the current epoch, and begins a new one.


@dataclass
class Epoch:
    """All that it takes to read an epoch again."""

    number: int
    seed: int | None  # The last one given to `loader.seed`.
    generator: list[int]  # Upstream's seed generator as the epoch began.
    repeat: int  # Epochs since that generator was seeded.
    seeds_stages: bool  # False only with no service and no seed, where shufflers seed themselves.
    delivered: int = 0
    finished: bool = False
    draws: DrawnSeeds = field(default_factory=DrawnSeeds)
    # The generators before a sharder that it reseeded. None stands for every mixture.
    reseeds: list[str] | None = field(default_factory=list)
    alike: list[str] = field(default_factory=list)  # Those whose copies agreed as it began.
    label: int = 0  # What stages are told that its number is.
    exhausted: bool = False  # Every stream of this rank was read to its end.
    whole: bool = False  # All its items were delivered, though perhaps without a StopIteration.
    skips: list[str] = field(default_factory=list)  # In the history: each rank's progress, without positions.
    needs_replay: bool = True  # In the history. False if only a rank without marks has to read it again.
    format: int = VERSION  # Of the release that began it, in whose order it has to be finished.
    dealt: Dealt = field(default_factory=Dealt)
    # For each resume that changed the weights of a `mix`: the items delivered by then, and the old weights.
    earlier_weights: list[tuple[int, Weights]] = field(default_factory=list)

    @property
    def is_current(self) -> bool:
        """Otherwise it shares no generators, compares no streams, and keeps its own `uneven_ranks`."""
        return self.format == VERSION


@dataclass
class Leader:
    """What rank 0 said as the epoch began. Its seeds are the ones that count."""

    seed: int | None
    own_seed: int | None  # This rank's, at that moment.
    torch_generator: bytes | None


@dataclass
class Position:
    """The state machine. `seed`, `begin`, `read`, `finish`, `rewind` and `stop` are its transitions."""

    seed: int | None = None
    seed_pending: bool = True
    generator: list[int] = field(default_factory=lambda: numbers_for(0))  # As the last epoch left it.
    epoch: Epoch | None = None
    label: int | None = None  # What a framework calls the epoch.
    history: list[Epoch] = field(default_factory=list)  # The epochs that left something that no mark holds.
    carried: str | None = None  # One thing that they left.
    entropy: Entropy = field(default_factory=Entropy)
    progress: list[str] = field(default_factory=list)  # Of `epoch`: each sequence's `RankProgress` as text.
    remembers: bool = False  # The next epoch depends on `epoch`, on some rank.
    ranks_alike: bool = True  # Every rank has the same pipeline, arguments and all.
    streams: Streams | None = None  # Of `epoch`, if they are known.
    leader: Leader | None = None
    sources: dict[str, list[Any]] = field(default_factory=dict)  # This rank's last known `stats.sources`.
    phase: Phase = Phase.BETWEEN
    loaded: bool = False  # From a state, with nothing read since.

    def __post_init__(self) -> None:
        self.tally: itertools.repeat[bool] | None = None
        self._counted = 0
        self._as_loaded: tuple[int | None, bool, Phase] | None = None

    @property
    def needs_epoch(self) -> bool:
        """Whether `iter()` has an epoch to begin or to enter."""
        return self.phase not in (Phase.BEGUN, Phase.RESUMED)

    @property
    def is_resuming(self) -> bool:
        return self.phase in (Phase.RESUMING, Phase.RESUMED)

    @property
    def delivered(self) -> int:
        """The items of the current epoch that the user has had."""
        if self.epoch is None:
            return 0
        return self.epoch.delivered + self._tallied() - self._counted

    @property
    def carries_over(self) -> bool:
        """Whether the next epoch depends on this one or an earlier one."""
        return self.remembers or bool(self.history)

    @property
    def repeats_seed(self) -> bool:
        """Whether the script has asked for the last epoch's seed again."""
        return (
            self.seed_pending and self.seed is not None and bool(self.epoch and self.seed == self.epoch.seed)
        )

    def set_seed(self, seed: int) -> bool:
        """False if this only repeats the seed of a state that was just loaded."""
        self.undo_reseeding()  # Only the last seed before `iter()` counts.
        if self.loaded and (
            seed == self.seed or (self.is_resuming and self.epoch and seed == self.epoch.seed)
        ):
            return False
        if self.loaded:
            self._as_loaded = (
                self.seed,
                self.seed_pending,
                Phase.RESUMING if self.is_resuming else Phase.BETWEEN,
            )
        self.seed, self.seed_pending = seed, True
        self.loaded, self.phase = False, Phase.BETWEEN
        return True

    def undo_reseeding(self) -> None:
        """Go back to the loaded position, if a seed has left it and no epoch has begun or been read since."""
        if self._as_loaded:
            self.seed, self.seed_pending, self.phase = self._as_loaded
            self.loaded, self._as_loaded = True, None

    def relabel(self, label: int) -> bool:
        """True if a framework, having just loaded a state, has moved on from that state's epoch."""
        last, self.label = self.label, label
        return self.loaded and self.is_resuming and last not in (None, label)

    def next_epoch(self, has_service: bool, dealt: Dealt | None = None) -> Epoch:
        """The epoch to begin. It becomes the current one only through `begin`. `dealt` is for a new one."""
        dealt = dealt or Dealt()
        if self.is_resuming and self.epoch:
            if self.streams is None:  # Such a state resumes only on its own topology.
                self.epoch.dealt = replace(dealt, balanced=dealt.balanced and self.epoch.is_current)
            # A framework may have moved the position back, to before a change of weights.
            used = self.epoch.dealt.used(self.epoch.delivered)
            self.epoch.earlier_weights = [(min(at, used), old) for at, old in self.epoch.earlier_weights]
            return self.epoch
        number = self.epoch.number + 1 if self.epoch else 0
        new = partial(
            Epoch, number, self.seed, label=number if self.label is None else self.label, dealt=dealt
        )
        if self.seed is None:
            # With no service it is the shufflers that draw, and from the generator as upstream leaves it.
            drawn = self.entropy.epoch_seed() if has_service or self._draws_unused_seed() else 0
            return new(numbers_for(drawn), 0, has_service)
        if self.seed_pending:
            return new(numbers_for(self.seed), 0, True)
        return new(self.generator, self.epoch.repeat + 1 if self.epoch else 0, True)

    def go_on(self, epoch_length: int) -> None:
        """Make the next epoch the next items of an endless pipeline, which is not seeded again."""
        epoch = self.epoch
        assert epoch is not None
        self.count_delivered()
        dealt = epoch.dealt
        dealt.start, dealt.offset = dealt.used(epoch.delivered), 0
        dealt.end = dealt.start + epoch_length * dealt.ranks
        epoch.number, epoch.delivered, epoch.seed = epoch.number + 1, 0, self.seed
        epoch.finished = epoch.whole = False
        self.seed_pending, self.phase, self._as_loaded = self.seed is None, Phase.RESUMING, None

    def begin(self, epoch: Epoch, generator: list[int]) -> None:
        """`generator` is upstream's, as seeding the epoch has left it."""
        self.count_delivered()
        self.phase = Phase.RESUMED if epoch is self.epoch else Phase.BEGUN
        if epoch is not self.epoch:
            self.seed_pending, self.progress, self.remembers = self.seed is None, [], False
        self.epoch, self.generator, self._as_loaded = epoch, generator, None
        # The iterator takes one from this for each item, which counts them without running any Python.
        self.tally = self.tally or itertools.repeat(True, sys.maxsize)

    def read(self) -> None:
        """The user has asked for an item."""
        if self.is_resuming:
            self.entropy.look()
        self.phase, self.loaded, self._as_loaded = Phase.READING, False, None

    def finish(self, *, exhausted: bool) -> None:
        assert self.epoch is not None
        self.count_delivered()
        self.epoch.finished, self.epoch.exhausted, self.phase = True, exhausted, Phase.BETWEEN

    def leave(self) -> None:
        """Give up a resumed epoch before its first item."""
        self.phase = Phase.BETWEEN

    def rewind(self) -> None:
        """Go back to the start of the current epoch."""
        if self.epoch:
            self.count_delivered()
            self.history = [past for past in self.history if past.number != self.epoch.number]
            self.epoch.delivered, self.epoch.repeat = 0, max(self.epoch.repeat, 0)
            self.epoch.finished = self.epoch.exhausted = self.epoch.whole = False
            self.phase, self.epoch.dealt.offset = Phase.RESUMING, 0

    def reopen(self) -> None:
        """Enter a finished epoch again, at its end."""
        assert self.epoch is not None
        delivered = self.epoch.delivered
        self.rewind()
        self.epoch.delivered = delivered

    def deal_to(self, now: Dealt, *, has_moved: bool) -> None:
        """Count the epoch's steps as they are for a loader that deals a new epoch as `now`."""
        epoch = self.epoch
        assert epoch is not None
        self.count_delivered()
        dealt = epoch.dealt
        dealt.has_moved |= has_moved or dealt.ranks != now.ranks
        epoch.delivered, dealt.offset = divmod(epoch.delivered * dealt.ranks + dealt.offset, now.ranks)
        dealt.ranks, dealt.balanced = now.ranks, dealt.balanced or (now.balanced and epoch.is_current)
        # An epoch that has moved keeps the number of items that it began with.
        if not dealt.has_moved or dealt.end is None:
            dealt.end = now.end and dealt.start + dealt.offset + now.end

    def change_weights(self, old: Weights) -> None:
        """All that has been delivered was mixed with `old`, or with still earlier weights."""
        for epoch in filter(None, [*self.history, self.epoch]):
            epoch.earlier_weights.append((epoch.dealt.used(epoch.delivered), old))

    def forget_streams(self) -> None:
        """The next epoch has other streams, to which nothing of these can carry over."""
        self.streams, self.progress, self.history, self.carried, self.remembers = None, [], [], None, False

    def stop(self) -> None:
        """The run has ended, so a later `iter()` has to begin one."""
        self.phase = Phase.RESUMING if self.is_resuming else Phase.BETWEEN

    def note_progress(self, slot: int, text: str, remembers: bool) -> None:
        self.progress += [""] * (slot + 1 - len(self.progress))
        self.progress[slot] = text
        self.remembers |= remembers

    def note_carried(self, name: str, *, needs_replay: bool = True) -> None:
        """The current epoch has left something for later ones."""
        if self.epoch and not (self.history and self.history[-1].number == self.epoch.number):
            self.carried = name if needs_replay else self.carried
            # What the epoch before left in marks alone, no replay would bring back.
            replayed = {-1, *(past.number for past in self.history[-1:] if past.needs_replay)}
            with_starts = needs_replay and self.epoch.number - 1 not in replayed
            progress = (
                RankProgress.from_text(each).for_history(with_starts=with_starts) for each in self.progress
            )
            skips = [each.to_text() if each != RankProgress() else "" for each in progress]
            self.history.append(
                replace(
                    copy.deepcopy(self.epoch), needs_replay=needs_replay, skips=skips if any(skips) else []
                )
            )

    def seeds_for_all_ranks(self, needs_generator: bool) -> tuple[int | None, bytes | None, int | None]:
        """Rank 0's seed and torch generator, and a digest of this rank's generator if that is another."""
        seed, leader = self.seed, self.leader
        if leader and seed == leader.own_seed:
            seed = leader.seed
        elif leader and seed is not None and leader.seed is not None and leader.own_seed is not None:
            seed += leader.seed - leader.own_seed  # The script has gone on from `seed(s + rank)`.
        if seed is not None and not needs_generator:
            return seed, None, None
        if leader and leader.torch_generator:
            return seed, leader.torch_generator, zlib.crc32(self.entropy.state())
        return seed, self.entropy.state(), None

    def forget_marks(self) -> None:
        """They are another rank's."""
        self.progress = []
        self.history = [replace(past, skips=[]) for past in self.history]

    def count_delivered(self) -> None:
        if self.epoch:
            self.epoch.delivered, self._counted = self.delivered, self._tallied()

    def _tallied(self) -> int:
        return 0 if self.tally is None else sys.maxsize - operator.length_hint(self.tally)

    def _draws_unused_seed(self) -> bool:
        """Whether to draw a seed that nothing uses, as torchdata 0.7.1 does and 0.9 does not.

        A resumed run does what it did before it was saved. Otherwise its shufflers would draw other seeds.
        """
        if self.epoch is None or self.epoch.seeds_stages:
            return DRAWING_ADVANCES
        return self.epoch.generator != numbers_for(0)
