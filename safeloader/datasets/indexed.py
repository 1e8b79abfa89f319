"""Map-style datasets: an epoch's indices, this stream's share of them, and then the lookups.

    Order > sharding_filter > Indices > map(Lookup)
    SamplerPasses > SamplerIndices > sharding_filter > Indices > map(Lookup)      with a sampler

If the indices are batched, they are before the sharder, and `Batches` takes the place of the `map`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from operator import getitem
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from safeloader.datasets.handles import Handle, has_state, parts, with_epochs
from safeloader.datasets.order import Order, Pass, Permutation, Progress, Seekable
from safeloader.engine.node import EpochAware, Node
from safeloader.engine.nodes import register_form
from safeloader.engine.nodes.maps import called_on_each
from safeloader.errors import ConfigError, raise_if_from_handler
from safeloader.graph.spec import Role, Spec, same
from safeloader.graph.table import register
from safeloader.rng import SharedGenerators, derived_seed
from safeloader.upstream.api import SHARDING_PRIORITIES, IterDataPipe
from safeloader.upstream.loading import WorkerInfo, answering, worker_info

# Indices that are worked out at a time. After a `break`, all workers have then nearly always run a sampler
# equally far, which matters if it remembers anything.
_CHUNK = 16384
_FIRST_CHUNK = 256  # Without a sampler. Each of the many sources of a `mix` may be read only a little.
_SAME_INDICES = (
    "have the sampler draw from the global generators, or from one with the same seed on every rank. If it "
    'gives each rank indices of its own, pass sharded_by="ranks" to from_dataset'
)


def indexed_pipe(
    dataset: Any,
    shuffle: bool,
    batch_size: int | None,
    drop_last: bool,
    sampler: Any,
    batch_sampler: Any,
    sharded_by: str | None,
) -> Any:
    lookup = (StatefulLookup if has_state(dataset) else Lookup)(dataset)
    is_batched = batch_size is not None or batch_sampler is not None
    name, sampler_name = (
        type(each).__name__ for each in (dataset, batch_sampler if sampler is None else sampler)
    )
    if sampler is not None and batch_size:
        batch_sampler = BatchSampler(sampler, batch_size, drop_last)
    sampler = sampler if batch_sampler is None else batch_sampler
    own_ranks = next(
        (each.num_replicas for _, each in parts(sampler) if isinstance(each, DistributedSampler)), 0
    )
    by_rank = bool(own_ranks) or sharded_by == "ranks"

    source: Any
    if sampler is not None:
        source = SamplerIndices(SamplerPasses(None, False), SamplerHandle(sampler), is_batched)
        source.shown_as, source.fix = sampler_name, _SAME_INDICES
    else:
        source = Order(
            len(BatchSampler(dataset, batch_size, drop_last)) if batch_size else len(dataset), shuffle
        )
    share = source.sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING if by_rank else None)
    if by_rank:
        share.own_data = "unequal" if sharded_by == "ranks" else "equal"
    elif is_batched or sampler is not None:
        share.ranks_first = True
    indices: Any = Indices(share, lookup)
    indices.sharded_by, indices.own_ranks = sharded_by, own_ranks
    if batch_size and sampler is None:
        indices.batching = len(dataset), batch_size
    pipe: Any = Batches(indices, lookup, batch_size) if is_batched else indices.map(lookup)
    indices.order.shown_as, indices.shown_as, pipe.shown_as = (
        f"from_dataset({name})",
        "indices",
        f"{name}[...]",
    )
    pipe.fix = 'leave out sharded_by="ranks", since every rank has the same samples'
    return pipe


class Indices(Seekable):
    """The indices that this stream looks up, or the lists of them."""

    sharded_by: str | None = None
    own_ranks = 0  # Those of a DistributedSampler.
    batching: tuple[int, int] | None = None  # The dataset's length and the batch size.
    handle: Lookup

    def set_epoch(self, epoch: int) -> None:
        place, dataset = self.place, self.handle.dataset
        if self.own_ranks and place.ranks not in (1, self.own_ranks):
            raise ConfigError(
                f"The DistributedSampler has num_replicas={self.own_ranks}, and the loader is reading for "
                f"{place.ranks} ranks. Leave it out, since from_dataset divides the dataset by itself."
            )
        super().set_epoch(epoch)
        if self._in_worker or place.workers > 1:
            seed = derived_seed(self.order.seeds.get("shared"), place.rank) + place.worker
            self.handle.info = worker_info(place.workers, place.worker, seed, dataset)

    @property
    def order(self) -> Order:
        source = self.share.source_datapipe
        return source.passes if isinstance(source, SamplerIndices) else source

    def __iter__(self) -> Iterator[Any]:
        current, _ = self.open_pass()
        try:
            self.announce(current)
            if vars(self.share).get("ranks_first"):
                self.share.instance_id = self.place.stream
            if self.order.size is None:
                yield from self.share
                return
            for chunk in self._chunks(current):
                for item in chunk:
                    current.position += 1
                    yield item
        finally:
            self.close_pass(current)

    def __len__(self) -> int:
        return len(self.share)

    def _chunks(self, current: Pass) -> Iterator[Sequence[Any]]:
        """Goes straight to this stream's positions, so it spends no time on those of the others."""
        items, dataset = len(self.order), self.handle.dataset
        size, batch_size = self.batching or (items, 0)
        if len(dataset) != size:
            raise ConfigError(
                f"{type(dataset).__name__} had {size} samples when from_dataset was called, and has "
                f"{len(dataset)} now. Build a new pipe and loader when its length changes."
            )
        indices_at = Permutation(size, current.seed).at if self.order.shuffles else list
        positions = range(self.share.instance_id, items, self.share.num_of_instances)
        count = _FIRST_CHUNK
        while chunk := positions[current.position : current.position + (count // (batch_size or 1) or 1)]:
            count = min(4 * count, _CHUNK)
            if not batch_size:
                yield indices_at(chunk)
                continue
            batches = (range(each * batch_size, min((each + 1) * batch_size, size)) for each in chunk)
            indices = indices_at(list(chain.from_iterable(batches)))
            yield [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


class SamplerPasses(Order):
    """Gives each of a sampler's passes its number and seed, also after a load."""

    def __init__(self, size: None, shuffles: bool) -> None:
        super().__init__(size, shuffles)
        self._progress = Progress()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._progress = Progress(epoch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"epoch": self._progress.epoch, "passes": self._progress.passes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["epoch"] == self._progress.epoch:
            self._progress.passes = state["passes"]

    def __iter__(self) -> Iterator[Any]:
        current = self._progress.new_pass(self)
        yield current.number, current.epoch, current.seed


class SamplerHandle(Handle):
    """A sampler inside a stage."""

    def with_epochs(self, is_old: bool = False) -> list[Any]:
        """Not the dataset that it holds, which is called once already."""

        def is_sampler(value: Any) -> bool:
            return type(value) in (list, tuple, dict) or not hasattr(type(value), "__getitem__")

        return [each for each in with_epochs(self.dataset, is_sampler) if is_sampler(each)]


class SamplerIndices(EpochAware, IterDataPipe[Any]):
    """All that a sampler yields. It declares no state, so a resume restores what the sampler remembers."""

    def __init__(self, passes: SamplerPasses, handle: SamplerHandle, is_batched: bool) -> None:
        self.passes, self.handle, self.is_batched = passes, handle, is_batched
        self._begun: list[int] = []

    def set_epoch(self, epoch: int) -> None:
        if not self._begun:
            self.handle.catch_up(epoch)
        self._begun = [epoch]
        self.handle.apply_changes()
        self.handle.set_dataset_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        for number, epoch, seed in self.passes:
            if number and epoch is not None:
                self.handle.set_dataset_epoch(epoch)
            # Even for a single stream, so that the order follows from the loader's seed.
            generators = SharedGenerators()
            generators.begin_pass(seed)
            items = generators.call(iter, self.handle.dataset)
            while chunk := generators.call(self._take, items):
                yield from chunk

    def _take(self, items: Iterator[Any]) -> list[Any]:
        if not self.is_batched:
            return list(islice(items, _CHUNK))
        batches, count = [], 0
        for batch in items:
            batches.append(list(batch))  # A batch sampler may refill one list.
            if (count := count + len(batches[-1]) + 1) >= _CHUNK:
                break
        return batches

    def __len__(self) -> int:
        return len(self.handle.dataset)


class Lookup(Handle):
    """The function of a `map`, so that a bad sample can be skipped or tried again like any other."""

    looks_up_samples = True  # So a resume compares what it returns.
    info: WorkerInfo | None = None  # In a worker.

    def __call__(self, index: Any) -> Any:
        if self.info is None:
            return self.dataset[index]
        with answering(self.info):
            return self.dataset[index]

    def as_worker(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.info is None else answering(self.info)


class StatefulLookup(Lookup):
    """The same, for a dataset that saves something of its own, such as an augmentation's generator."""

    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)


class Batches(IterDataPipe[Any]):
    """Looks up the samples of each list of indices."""

    def __init__(self, indices: Indices, fn: Lookup, batch_size: int | None) -> None:
        self.indices, self.fn, self.batch_size = indices, fn, batch_size

    def __iter__(self) -> Iterator[Any]:
        dataset = self.fn.dataset
        get_all = getattr(dataset, "__getitems__", None)
        for indices in self.indices:
            with self.fn.as_worker():
                batch = get_all(indices) if get_all else [dataset[index] for index in indices]
            yield batch

    def __len__(self) -> int:
        return len(self.indices)


class BatchesNode(Node):
    """Runs `Batches`. An error, a retry and a skip concern one sample, and not its whole batch."""

    indices: list[Any]  # Of the last batch, without those that were skipped.

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        lookup = self.pipe.fn
        get_all, get = getattr(lookup.dataset, "__getitems__", None), partial(getitem, lookup.dataset)
        for indices in self.inputs[0].open():
            self.indices = indices
            with lookup.as_worker():
                batch = self._together(get_all, indices) if get_all else self._one_by_one(get, indices)
            if self.indices or not indices:  # Otherwise every sample of it was skipped.
                yield batch

    @staticmethod
    def sampled_part(batch: Any) -> Any:
        """Where runs are compared, a batch's first sample stands for it. All would take too long."""
        return batch[0] if type(batch) is list and batch else batch

    def origin_of(self, item: Any) -> str:
        return f"index {item!r}"

    def _one_by_one(self, get: Any, indices: list[Any]) -> list[Any]:
        if not self.executor.skips.are_possible:
            return list(called_on_each(self, get, indices))
        found = list(called_on_each(self, lambda index: (index, get(index)), indices))
        self.indices = [index for index, _ in found]
        return [sample for _, sample in found]

    def _together(self, get_all: Any, indices: list[Any]) -> Any:
        batch, failure = None, None
        try:
            batch = get_all(indices)
        except Exception as error:
            raise_if_from_handler(error)
            if not (self.executor.skips.are_possible or self.executor.options.retries):
                self.blame(error, indices, f"the indices {indices}")
                raise
            failure = error
        if failure is None and not self.executor.skips.are_possible:
            return batch

        def tried(index: Any) -> Any:
            if failure is not None:
                get_all([index])
            return index

        # Also after a success, since a resume leaves out what the saved run left out.
        good = self.indices = list(called_on_each(self, tried, indices))
        return batch if failure is None and len(good) == len(indices) else good and get_all(good)


register(Spec(Batches, "from_dataset", Role.BATCH, same, function="fn", node="dataset_batches"))
register_form("dataset_batches", BatchesNode)
