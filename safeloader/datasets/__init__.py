"""Pipelines over datasets that were written for torch's `DataLoader`, Hugging Face's included."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import ChainDataset, DataLoader, Dataset, IterableDataset

from safeloader.datasets.handles import Handle, has_state
from safeloader.datasets.hugging_face import is_streaming, saves_its_position
from safeloader.datasets.indexed import Indices, Lookup, StatefulLookup
from safeloader.datasets.order import Order
from safeloader.datasets.streams import SeekableStream, Stream
from safeloader.errors import ConfigError
from safeloader.upstream.api import IterDataPipe

__all__ = ["from_dataset"]

_SHUFFLE_BUFFER = 1000


def from_dataset(dataset: Any, *, shuffle: bool = False) -> IterDataPipe[Any]:
    """A pipe that delivers each sample of `dataset` once per epoch, on any workers and ranks.

    It is sharded already, so add no `sharding_filter`:

        pipe = from_dataset(dataset, shuffle=True).batch(32).collate()

    Args:
        dataset: A map-style or an iterable dataset. Its `set_epoch`, `state_dict` and `load_state_dict`
            are called if it has them.
        shuffle: A new order in each epoch: a full permutation of a map-style dataset, and a buffer of
            1,000 samples for an iterable one.
    """
    if not isinstance(shuffle, bool):
        raise ConfigError(f"shuffle must be True or False, not {shuffle!r}.")
    if why := _why_refused(dataset):
        raise ConfigError(f"from_dataset takes a dataset, not {why}.")
    if _is_indexed(dataset):
        lookup = (StatefulLookup if has_state(dataset) else Lookup)(dataset)
        pipe: Any = Indices(Order(len(dataset), shuffle).sharding_filter(), lookup)
        pipe = pipe.map(lookup)
    else:
        pipe = _stream(dataset, shuffle)
        pipe = pipe.shuffle(buffer_size=_SHUFFLE_BUFFER) if shuffle else pipe
    return pipe  # type: ignore[no-any-return]


def _stream(dataset: Any, shuffle: bool) -> Any:
    if type(dataset) is ChainDataset and isinstance(dataset.datasets, list | tuple) and dataset.datasets:
        # Some parts may divide themselves among the workers, and others not.
        first, *rest = (_stream(part, shuffle) for part in dataset.datasets)
        return first.concat(*rest) if rest else first
    seeks = saves_its_position(dataset) if is_streaming(dataset) else has_state(dataset)
    return (SeekableStream if seeks else Stream)(Order(None, shuffle).sharding_filter(), Handle(dataset))


def _is_indexed(dataset: Any) -> bool:
    lookup = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    streams = isinstance(dataset, IterableDataset) or is_streaming(dataset)
    return isinstance(dataset, Sized) and lookup is not Dataset.__getitem__ and not streams


def _why_refused(dataset: Any) -> str | None:
    kind = type(dataset).__name__
    if isinstance(dataset, type):
        return f"the class {dataset.__name__}. Make an instance: {dataset.__name__}(...)"
    if isinstance(dataset, IterDataPipe):
        return "a DataPipe. Give it to the loader as it is, with .sharding_filter() after its source"
    if isinstance(dataset, DataLoader):
        return "a DataLoader. Pass its .dataset"
    if isinstance(dataset, Mapping) and not all(isinstance(key, int) for key in dataset):
        return f"a {kind} with named parts. Pick one, as in dataset[{next(iter(dataset))!r}]"
    if isinstance(dataset, str | bytes):
        return "a name or a path. Load the dataset first"
    if isinstance(dataset, set | frozenset):
        return "a set, whose order may differ between processes. Pass sorted(the_set)"
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        return f"a {kind}, which can be read only once. Make it in the __iter__ of a class"
    if not (_is_indexed(dataset) or isinstance(dataset, Iterable)):
        return f"an object of type {kind}. It needs __len__ and __getitem__, or __iter__"
    return None
