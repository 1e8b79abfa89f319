"""The seeds that come from torch's global generator: an unseeded epoch's, and a shuffler's own."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from safeloader.rng import DRAWING, draw_seed, global_states, restore_global_states, set_state, state_of


class Entropy:
    """Torch's global generator or, after a load, a private continuation of the saved one.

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
