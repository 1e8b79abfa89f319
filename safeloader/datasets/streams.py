"""Iterable datasets as stages."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterator
from typing import Any

from safeloader.datasets.dividing import Division, Share
from safeloader.datasets.handles import Handle
from safeloader.datasets.hugging_face import is_streaming, view_of
from safeloader.datasets.order import Pass, Place, Reader, Seekable
from safeloader.datasets.ranks import own_ranks
from safeloader.errors import ConfigError

_ALL = Share(1, 0)


class Stream(Reader):
    """This replica's samples of an iterable dataset. A resume reads them again."""

    def __iter__(self) -> Iterator[Any]:
        current = self.new_pass()
        self.announce(current)
        yield from self.begin(current)[1]

    def __len__(self) -> int:
        """Only for a single reader: a dataset that divides itself does not say how large each share is."""
        return len(self.handle.dataset)

    def begin(self, current: Pass) -> tuple[Any, Any]:
        """The dataset to read in this pass, and this replica's samples of it."""
        dataset, place = self.handle.dataset, self._place_left_to_us()
        if not is_streaming(dataset):
            return dataset, Division(dataset, _across_ranks(place), _ALL, current.seed)
        view = view_of(dataset, place.ranks * place.workers)
        # Its epoch is the seed of the order of its shards.
        view.set_epoch(1 + current.seed % 2**31 if self.order.shuffles else current.epoch or dataset.epoch)
        shares = _shares_of_shards(view.num_shards, place)
        if shares is None:
            return view, ()
        division = Division(view, *shares, current.seed)
        division.divides = True
        return view, division

    def _place_left_to_us(self) -> Place:
        place, dataset = self.place, self.handle.dataset
        ranks = own_ranks(dataset) if place.ranks > 1 else 1
        if ranks not in (1, place.ranks):
            raise ConfigError(
                f"{type(dataset).__name__} divides itself among {ranks} ranks, and the loader is reading "
                f"for {place.ranks}. Remove the division by rank from the dataset: from_dataset does it."
            )
        return place if ranks == 1 else Place(1, 0, place.workers, place.worker)


class SeekableStream(Seekable, Stream):
    """The same, for a dataset with `state_dict` and `load_state_dict`, which a resume calls."""

    def __init__(self, share: Any, handle: Handle) -> None:
        super().__init__(share, handle)
        # The dataset's state when a pass began, until it ends. Pickled, it changes only as a whole.
        self.start = b""
        self._reading: tuple[Any, Any] = None, ()
        self._position: dict[str, Any] = {}  # Loaded, and not yet given to the dataset.

    def __iter__(self) -> Iterator[Any]:
        current, loaded = self.open_pass()
        position, self._position = self._position, {}
        try:
            rewound = not loaded and not is_streaming(self.handle.dataset) and self._rewind()
            self.announce(current, again=rewound)
            dataset, division = self._reading = self.begin(current)
            if loaded and position:
                dataset.load_state_dict(position["dataset"])
                division.count, division.divides, division.draws = position["division"]
            yield from division
            if rewound and not division.count:  # It took the state from the end of a pass for a position.
                self._reading = self.begin(current)
                yield from self._reading[1]
            self.start = b""
        finally:
            self.close_pass(current)

    def state_dict(self) -> dict[str, Any]:
        start = [pickle.loads(self.start)] if self.start else []
        state = {**super().state_dict(), "position": self._position, "start": start}
        dataset, division = self._reading
        if self._progress.current and isinstance(division, Division):
            counts = [division.count, division.divides, division.draws]
            state["position"] = {"dataset": dataset.state_dict(), "division": counts}
        elif not self.start and not is_streaming(self.handle.dataset):
            state["start"] = [self.handle.dataset.state_dict()]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._position = copy.deepcopy(state["position"])
        self.start = pickle.dumps(state["start"][0]) if state["start"] else b""

    def _rewind(self) -> bool:
        """Load the state that this pass starts from, if the dataset is elsewhere, as after a `break`."""
        dataset = self.handle.dataset
        if not self.start:
            self.start = pickle.dumps(dataset.state_dict())
            return False
        dataset.load_state_dict(pickle.loads(self.start))
        return True


def _across_ranks(place: Place) -> Share:
    """Neighbouring numbers go to different ranks, so that a few shards are spread over all of them."""
    return Share(place.ranks * place.workers, place.worker * place.ranks + place.rank)


def _shares_of_shards(shards: int, place: Place) -> tuple[Share, Share] | None:
    """This replica's share of the shards, and of the samples in those. None if no shard is left for it."""
    replica = _across_ranks(place)
    if shards >= place.ranks:
        readers = min(shards, replica.count)
        if shards < replica.count:
            readers -= readers % place.ranks  # As many on each rank.
        return (Share(readers, replica.index), _ALL) if replica.index < readers else None
    # A rank with no samples would end the epoch for all, so each rank takes its part of every shard.
    readers = min(shards, place.workers)
    return (Share(readers, place.worker), Share(place.ranks, place.rank)) if place.worker < readers else None
