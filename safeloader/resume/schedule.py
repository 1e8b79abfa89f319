"""Which epoch comes next and with what seed, and how far the current one has been delivered."""

from __future__ import annotations

import itertools
import operator
import sys
from dataclasses import dataclass, field, replace

from safeloader.resume.draws import Entropy
from safeloader.upstream.randomness import DRAWING_ADVANCES, numbers_for


@dataclass
class Epoch:
    number: int
    seed: int | None  # The last one given to `loader.seed`.
    generator: list[int]  # Upstream's seed generator as the epoch began.
    repeat: int  # Epochs since that generator was seeded.
    seeds_stages: bool  # False only with no service and no seed, where shufflers seed themselves.
    delivered: int = 0
    finished: bool = False
    draws: list[int] = field(default_factory=list)  # Seeds that shufflers in the main process drew.
    reseeds_mixtures: bool = False  # The last epoch left their copies out of step.


@dataclass
class Schedule:
    seed: int | None = None
    seed_pending: bool = True
    generator: list[int] = field(default_factory=lambda: numbers_for(0))  # As the last epoch left it.
    epoch: Epoch | None = None
    label: int | None = None  # What a framework calls the epoch.
    history: list[Epoch] = field(default_factory=list)  # The epochs that left something for later ones.
    carried: str | None = None  # One thing that they left.
    entropy: Entropy = field(default_factory=Entropy)
    loaded: bool = False  # From a state, with nothing read since.
    resuming: bool = False  # The next epoch to begin is `epoch` itself.

    def __post_init__(self) -> None:
        self.tally: itertools.repeat[bool] | None = None
        self._counted = 0
        self._as_loaded: tuple[int | None, bool, bool] | None = None

    def set_seed(self, seed: int) -> bool:
        """False if this only repeats the seed of a state that was just loaded."""
        if self.loaded and (seed == self.seed or (self.resuming and self.epoch and seed == self.epoch.seed)):
            return False
        if self.loaded:
            self._as_loaded = self.seed, self.seed_pending, self.resuming
        self.seed, self.seed_pending = seed, True
        self.loaded = self.resuming = False
        return True

    def undo_reseeding(self) -> None:
        if self._as_loaded:
            (self.seed, self.seed_pending, self.resuming), self.loaded = self._as_loaded, True

    def relabel(self, label: int) -> bool:
        """True if a framework, having just loaded a state, has moved on from that state's epoch."""
        last, self.label = self.label, label
        return self.loaded and self.resuming and last not in (None, label)

    def plan(self, has_service: bool) -> Epoch:
        """The epoch to begin. It becomes the current one only through `commit`."""
        if self.resuming and self.epoch:
            return self.epoch
        number = self.epoch.number + 1 if self.epoch else 0
        if self.seed is None:
            # With no service it is the shufflers that draw, and from the generator as upstream leaves it.
            drawn = self.entropy.epoch_seed() if has_service or self._draws_in_vain() else 0
            return Epoch(number, None, numbers_for(drawn), 0, has_service)
        if self.seed_pending:
            return Epoch(number, self.seed, numbers_for(self.seed), 0, True)
        return Epoch(number, self.seed, self.generator, self.epoch.repeat + 1 if self.epoch else 0, True)

    def _draws_in_vain(self) -> bool:
        """Whether upstream draws a seed that nothing uses. A run keeps its habit under another torchdata."""
        if self.epoch is None or self.epoch.seeds_stages:
            return DRAWING_ADVANCES
        return self.epoch.generator != numbers_for(0)

    def commit(self, epoch: Epoch, generator: list[int]) -> None:
        if epoch is not self.epoch:
            self.seed_pending = self.seed is None
        self.epoch, self.generator = epoch, generator
        # The iterator takes one from this for each item, which counts them without running any Python.
        self.tally = self.tally or itertools.repeat(True, sys.maxsize)

    def count_delivered(self) -> None:
        if self.tally is not None and self.epoch:
            total = sys.maxsize - operator.length_hint(self.tally)
            self.epoch.delivered += total - self._counted
            self._counted = total

    def note_carried(self, leftover: tuple[str, bool] | None) -> None:
        """The current epoch has left this, in a process that did or did not read the epoch to its end."""
        if leftover and self.epoch and not (self.history and self.history[-1].number == self.epoch.number):
            self.carried, ended = leftover
            self.history.append(replace(self.epoch, finished=self.epoch.finished or ended))

    def rewind(self) -> None:
        """Go back to the start of the current epoch."""
        if self.epoch:
            self.count_delivered()
            self.history = [past for past in self.history if past.number != self.epoch.number]
            self.epoch.delivered, self.epoch.finished = 0, False
            self.epoch.repeat = max(self.epoch.repeat, 0)
            self.resuming = True
