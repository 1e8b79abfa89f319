"""Map-style datasets: this replica's indices, and then one lookup for each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from safeloader.datasets.handles import Handle
from safeloader.datasets.order import Permutation, Seekable
from safeloader.errors import ConfigError

_CHUNK = 2048


class Indices(Seekable):
    """The indices that this replica looks up."""

    def __iter__(self) -> Iterator[int]:
        current, _ = self.open_pass()
        try:
            self.announce(current)
            size = self._size()
            positions = range(self.share.instance_id, size, self.share.num_of_instances)
            permutation = Permutation(size, current.seed) if self.order.shuffles else None
            while chunk := positions[current.position : current.position + _CHUNK]:
                for index in permutation.at(chunk) if permutation else chunk:
                    current.position += 1
                    yield index
        finally:
            self.close_pass(current)

    def __len__(self) -> int:
        return len(self.share)

    def _size(self) -> int:
        size, dataset = self.order.size, self.handle.dataset
        if len(dataset) != size:
            raise ConfigError(
                f"{type(dataset).__name__} had {size} samples when from_dataset was called, and has "
                f"{len(dataset)} now. Build a new pipe and loader when its length changes."
            )
        return len(dataset)


class Lookup(Handle):
    """The function of a `map`, so that a bad sample can be skipped or tried again like any other."""

    def __call__(self, index: int) -> Any:
        return self.dataset[index]


class StatefulLookup(Lookup):
    """The same, for a dataset that saves something of its own, such as an augmentation's generator."""

    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)
