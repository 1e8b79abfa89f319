"""Pipelines over datasets that were written for torch's `DataLoader`, Hugging Face's included."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any, Literal

from torch.utils.data import DataLoader, Dataset, IterableDataset

from safeloader.datasets.hugging_face import is_streaming
from safeloader.datasets.indexed import indexed_pipe
from safeloader.datasets.streams import stream_pipe
from safeloader.errors import ConfigError
from safeloader.upstream.api import IterDataPipe

__all__ = ["from_dataset"]

_SHUFFLE_BUFFER = 1000


def from_dataset(
    dataset: Any,
    *,
    shuffle: bool = False,
    batch_size: int | None = None,
    drop_last: bool = False,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Iterable[Iterable[Any]] | None = None,
    sharded_by: Literal["none", "workers", "ranks", "both"] | None = None,
) -> IterDataPipe[Any]:
    """A pipe that delivers each sample of `dataset` once per epoch, on any workers and ranks.

    It is sharded already, so add no `sharding_filter`:

        pipe = from_dataset(dataset, shuffle=True, batch_size=32).collate()

    Args:
        dataset: A map-style or an iterable dataset. Its `set_epoch`, `state_dict` and `load_state_dict`
            are called if it has them.
        shuffle: A new order in each epoch: a full permutation of a map-style dataset, and a buffer of
            1,000 samples for an iterable one.
        batch_size: Deliver a map-style dataset in lists of this many samples: the DataLoader's batches.
        drop_last: Leave out the last batch if it is short.
        sampler: The indices of each epoch. Its `set_epoch` is called if it has one.
        batch_sampler: The same, for lists of indices.
        sharded_by: How the dataset, or its sampler, divides itself. The loader adds the rest. By default it
            finds that out by reading.
    """
    given = {
        "shuffle": shuffle is True,
        "batch_size": batch_size is not None,
        "drop_last": drop_last is True,
        "sampler": sampler is not None,
        "batch_sampler": batch_sampler is not None,
    }
    is_sampled = given["sampler"] or given["batch_sampler"]
    if why := _why_refused(dataset, is_sampled):
        raise ConfigError(f"from_dataset takes a dataset, not {why}.")
    is_indexed = _is_indexed(dataset, is_sampled)
    for problem in (
        *_bad_values(shuffle, batch_size, drop_last, sampler, batch_sampler, sharded_by),
        *_bad_combinations(given, sharded_by, type(dataset).__name__, is_indexed),
    ):
        raise ConfigError(problem)
    if is_indexed:
        size = None if batch_size is None else int(batch_size)
        pipe = indexed_pipe(dataset, shuffle, size, drop_last, sampler, batch_sampler, sharded_by)
    else:
        pipe = stream_pipe(dataset, shuffle, sharded_by)
        pipe = pipe.shuffle(buffer_size=_SHUFFLE_BUFFER) if shuffle else pipe
    return pipe  # type: ignore[no-any-return]


def _is_indexed(dataset: Any, is_sampled: bool) -> bool:
    """With a sampler, a dataset needs no length."""
    lookup = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    streams = isinstance(dataset, IterableDataset) or is_streaming(dataset)
    return (is_sampled or isinstance(dataset, Sized)) and lookup is not Dataset.__getitem__ and not streams


def _why_refused(dataset: Any, is_sampled: bool) -> str | None:
    kind = type(dataset).__name__
    if isinstance(dataset, type):
        return f"the class {dataset.__name__}. Make an instance: {dataset.__name__}(...)"
    if isinstance(dataset, IterDataPipe):
        return "a DataPipe. Give it to the loader as it is, with .sharding_filter() after its source"
    if isinstance(dataset, DataLoader):
        return "a DataLoader. Pass its .dataset"
    if isinstance(dataset, Mapping) and not (is_sampled or all(isinstance(key, int) for key in dataset)):
        return f"a {kind} with named parts. Pick one, as in dataset[{next(iter(dataset))!r}]"
    if isinstance(dataset, str | bytes):
        return "a name or a path. Load the dataset first"
    if isinstance(dataset, set | frozenset):
        return "a set, whose order may differ between processes. Pass sorted(the_set)"
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        return f"a {kind}, which can be read only once. Make it in the __iter__ of a class"
    if not (_is_indexed(dataset, is_sampled) or isinstance(dataset, Iterable)):
        return f"an object of type {kind}. It needs __len__ and __getitem__, or __iter__"
    return None


def _bad_values(
    shuffle: Any, batch_size: Any, drop_last: Any, sampler: Any, batch_sampler: Any, sharded_by: Any
) -> Iterator[str]:
    for name, flag in ("shuffle", shuffle), ("drop_last", drop_last):
        if not isinstance(flag, bool):
            yield f"{name} must be True or False, not {flag!r}."
    is_count = isinstance(batch_size, Integral) and not isinstance(batch_size, bool) and int(batch_size) > 0
    if batch_size is not None and not is_count:
        yield f"batch_size must be a positive integer or None, not {batch_size!r}."
    for name, value in ("sampler", sampler), ("batch_sampler", batch_sampler):
        if value is not None and (not isinstance(value, Iterable) or isinstance(value, str)):
            yield f"{name} must be a Sampler or a list, not {value!r}."
        if isinstance(value, Iterator) and not hasattr(value, "__dict__"):  # A class may start again.
            yield f"{name} is a {type(value).__name__}, which can be read only once. Pass a Sampler."
    if sharded_by not in (None, "none", "workers", "ranks", "both"):
        yield f'sharded_by must be "none", "workers", "ranks", "both" or None, not {sharded_by!r}.'


def _bad_combinations(given: dict[str, bool], sharded_by: Any, kind: str, is_indexed: bool) -> Iterator[str]:
    names = [name for name, is_given in given.items() if is_given]
    if not is_indexed and (others := [name for name in names if name != "shuffle"]):
        yield (
            f"{others[0]} needs a map-style dataset, and {kind} is iterable. Leave it out, and make batches "
            "with from_dataset(dataset).batch(batch_size, drop_last)."
        )
    if given["batch_sampler"] and len(names) > 1:
        yield f"batch_sampler decides the order and the batches, so leave out {names[0]}."
    if given["sampler"] and given["shuffle"]:
        yield "sampler decides the order, so leave out shuffle."
    if given["drop_last"] and not given["batch_size"]:
        yield "drop_last needs a batch_size."
    if is_indexed and sharded_by in ("workers", "both"):
        yield (
            f"{kind} is map-style, so the loader divides its indices among the workers. Pass "
            'sharded_by="ranks" if each rank has its own samples, and otherwise leave it out.'
        )
