"""Iterable datasets: each stream reads its own copy, and adds only the division that the dataset lacks."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset

from safeloader.datasets import hugging_face
from safeloader.datasets.handles import Handle, has_state, parts
from safeloader.datasets.hugging_face import is_streaming
from safeloader.datasets.order import Order, Pass, Place, Reader, Seeded, Seekable, derived_seed
from safeloader.datasets.ranks import own_ranks
from safeloader.errors import ConfigError, StateError
from safeloader.execution.digests import quick_digest
from safeloader.upstream.worker_info import answering, worker_info

_END = object()


def stream_pipe(dataset: Any, shuffle: bool, sharded_by: str | None) -> Any:
    if type(dataset) is ChainDataset and isinstance(dataset.datasets, list | tuple) and dataset.datasets:
        # Some parts may divide themselves, and others not.
        first, *rest = (stream_pipe(part, shuffle, sharded_by) for part in dataset.datasets)
        return first.concat(*rest) if rest else first
    seeks = has_state(dataset) and not any(map(hugging_face.is_shuffled, streams_in(dataset)))
    share: Any = Order(None, shuffle).sharding_filter()
    pipe: Any = (SeekableStream if seeks else Stream)(share, Handle(dataset))
    pipe.shown_as = name = type(dataset).__name__
    pipe.order.shown_as = f"from_dataset({name})"
    if sharded_by:
        pipe.division.is_stated = True
        pipe.division.by_workers = sharded_by in ("workers", "both")
        pipe.division.by_ranks = sharded_by in ("ranks", "both")
    if pipe.division.by_ranks or (is_streaming(dataset) and hugging_face.split_among(dataset) > 1):
        pipe.division.by_ranks, share.own_data = True, "unequal"
    return pipe


def streams_in(dataset: Any) -> list[Any]:
    """The Hugging Face streams that it is or holds."""
    return [each for _, each in parts(dataset) if is_streaming(each)]


class Share(NamedTuple):
    """Part `part` of `parts`."""

    parts: int = 1
    part: int = 0


@dataclass
class Division:
    """How a dataset divides itself. Once it is known, it holds for every later pass."""

    by_ranks: bool | None = None  # None until the ranks have compared their datasets.
    by_workers: bool = False
    is_stated: bool = False
    draws_first: bool = True  # It may use a global generator before it asks for the number of workers.


class Stream(Reader):
    """This stream's samples of an iterable dataset. A resume reads them again."""

    @property
    def division(self) -> Division:
        return vars(self).setdefault("_division", Division())  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        current = self.new_pass()
        self.announce(current)
        yield from self.begin(current)

    def __len__(self) -> int:
        """Only for a single reader: a dataset that divides itself does not say how large each share is."""
        return len(self.handle.dataset)

    def begin(self, current: Pass) -> Reading:
        dataset, place = self.handle.dataset, self.place
        if self.division.by_ranks is None and place.ranks > 1:
            self.division.by_ranks = own_ranks(dataset) > 1
        left = Place(1, 0, place.workers, place.worker) if self.division.by_ranks else place
        if not is_streaming(dataset):
            return Reading(dataset, Share(left.streams, left.stream), Share(), current.seed, self.division)
        split = hugging_face.split_among(dataset)
        if split > 1 and place.ranks not in (1, split):
            raise ConfigError(
                f"The stream is split among {split} ranks, and the loader is reading for {place.ranks}. "
                "Leave out split_dataset_by_node, since from_dataset divides the stream by itself."
            )
        stream = self._stream_for(current, left.streams)
        told, kept = _shares_of_shards(stream.num_shards, left)
        reading = Reading(stream if told.part < told.parts else (), told, kept, current.seed, self.division)
        reading.divides = True
        return reading

    def _stream_for(self, current: Pass, readers: int) -> Any:
        """A Hugging Face stream for one pass, in smaller shards if there are too few."""
        dataset, is_old = self.handle.dataset, self._format < 3
        # The ranks of a split stream may have unequal numbers of shards, and must not decide this apart.
        may_reshard = hasattr(dataset, "reshard") and (is_old or hugging_face.split_among(dataset) == 1)
        stream = dataset.reshard() if may_reshard and dataset.num_shards < readers else dataset
        stream, epoch = hugging_face.copy_of(stream), dataset.epoch
        # Any epoch but 0 is the seed of a new order of its shards, and of its own shuffle.
        if is_old or hugging_face.keeps_its_rows(dataset):
            if self.order.shuffles:
                epoch = 1 + current.seed % 2**31
            elif is_old or hugging_face.is_shuffled(dataset):
                epoch = current.epoch or epoch
        stream.set_epoch(epoch)
        return stream


class SeekableStream(Seekable, Stream):
    """The same, for a dataset with `state_dict` and `load_state_dict`, which a resume calls."""

    _resumed_at: tuple[int, bytes] | None = None  # The first sample after a load, and the state after it.

    def __init__(self, share: Any, handle: Handle) -> None:
        super().__init__(share, handle)
        # The dataset's state when a pass began, until it ends. Pickled, it changes only as a whole.
        self.start = b""
        self._reading: Reading | None = None
        self._position: dict[str, Any] = {}  # Loaded, and not yet given to the dataset.

    def __iter__(self) -> Iterator[Any]:
        current, loaded = self.open_pass()
        position, self._position = self._position, {}
        try:
            rewound = not loaded and not is_streaming(self.handle.dataset) and self._rewind()
            self.announce(current, again=rewound)
            reading = self._reading = self.begin(current)
            if loaded and position:
                reading.load_state_dict(position)
            reading.on_first = partial(self._check_start, is_resumed=bool(loaded and position))
            yield from reading
            if rewound and not reading.count:  # It took the state from the end of a pass for a position.
                self._reading = self.begin(current)
                yield from self._reading
            self.start = b""
        finally:
            self.close_pass(current)

    def state_dict(self) -> dict[str, Any]:
        start = [pickle.loads(self.start)] if self.start else []
        state = {**super().state_dict(), "position": self._position, "start": start}
        if self._progress.current and self._reading and self._reading.told.part < self._reading.told.parts:
            state["position"] = self._reading.state_dict()
        elif not self.start and not is_streaming(self.handle.dataset):
            state["start"] = [self.handle.dataset.state_dict()]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._position = copy.deepcopy(state["position"])
        self.start = pickle.dumps(state["start"][0]) if state["start"] else b""

    def _rewind(self) -> bool:
        """Load the state that this pass starts from, if the dataset is elsewhere, as after a `break`."""
        dataset, is_elsewhere = self.handle.dataset, bool(self.start)
        if is_elsewhere:
            dataset.load_state_dict(pickle.loads(self.start))
        else:
            self.start = pickle.dumps(dataset.state_dict())
        for stream in streams_in(dataset):
            hugging_face.forget_state(stream)
        return is_elsewhere

    def _check_start(self, sample: Any, *, is_resumed: bool) -> None:
        """A dataset that keeps a loaded state would leave out its first samples in every later epoch."""
        dataset, resumed_at, self._resumed_at = self.handle.dataset, self._resumed_at, None
        if is_streaming(dataset) or not (is_resumed or resumed_at):
            return
        here = quick_digest(sample), pickle.dumps(dataset.state_dict())
        if is_resumed:
            self._resumed_at = here
        elif here == resumed_at:
            raise StateError(
                f"{type(dataset).__name__} begins a new epoch where the resumed one went on, so its "
                "first samples would be lost. Have its __iter__ use a loaded state once, and then forget it."
            )


class Reading:
    """One stream's samples in one pass.

    A dataset that reads `get_worker_info().num_workers` on the way to its first sample divides itself. Of
    any other, every stream reads all and keeps every n-th sample, so all get the same random draws.
    """

    def __init__(self, dataset: Any, told: Share, kept: Share, seed: int, division: Division) -> None:
        """The dataset is `told` one share. If it divides itself, this stream has `kept` the other of that."""
        self.dataset, self.told = dataset, told
        self.count = 0  # The samples that the dataset has yielded.
        self.divides: bool | None = None
        self.on_first: Callable[[Any], object] = lambda sample: None
        self._draws: bool | None = None  # From the global generators.
        self._kept, self._seed, self._division = kept, seed, division
        self._as_worker = answering(worker_info(*told, seed + told.part, dataset), self._note_asking)
        self._has_asked = False
        self._seeded: Seeded | None = None
        self._samples: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        sample = self._first() if self.divides is None else self._next()
        if sample is not _END:
            self.on_first(sample)
        count, index = self._kept if self.divides else self.told
        while sample is not _END:
            self.count += 1
            if (self.count - 1) % count == index:
                yield sample
            sample = self._next()

    def state_dict(self) -> dict[str, Any]:
        division = [self.count, self.divides, self._draws]
        return {
            "dataset": self.dataset.state_dict(),
            "division": division,
            "draws_first": self._division.draws_first,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state["dataset"])
        self.count, self.divides, self._draws = state["division"]
        self._division.draws_first = state.get("draws_first", True)
        self._division.by_workers |= bool(self.divides) and self.told.parts > 1
        for stream in streams_in(self.dataset):
            hugging_face.use_state_once(stream)

    def _first(self) -> Any:
        division = self._division
        if self.told.parts == 1 or (division.by_workers and not division.draws_first):
            self.divides, self._draws = True, False
            return self._pull()
        sample = self._pull_alike()
        division.by_workers |= self._has_asked and not division.is_stated
        self.divides = division.by_workers
        return sample

    def _next(self) -> Any:
        if self.divides:
            return self._pull()
        # Watching the generators is slow, so a dataset that has not drawn yet is watched ever less often.
        is_watched = self._draws or not self.count & (self.count - 1)
        sample = self._pull_alike() if is_watched else self._pull()
        if self._has_asked and not self._division.is_stated:
            raise ConfigError(
                f"{type(self.dataset).__name__} read get_worker_info().num_workers only after its first "
                "sample, when from_dataset had begun to divide it. Read it at the top of __iter__, or pass "
                'sharded_by="none" if the dataset does not divide itself.'
            )
        return sample

    def _pull(self) -> Any:
        with self._as_worker:
            if self._samples is None:
                self._samples = iter(self.dataset)
            return next(self._samples, _END)

    def _pull_alike(self) -> Any:
        """The seed follows from the count, so a resume needs no state of a generator."""
        seeded = self._seeded = Seeded(derived_seed(self._seed, self.count))
        try:
            return self._pull()
        finally:
            self._seeded = None
            self._draws = seeded.end() or bool(self._draws)

    def _note_asking(self) -> None:
        self._has_asked = True
        division, seeded = self._division, self._seeded
        if seeded and (division.by_workers or not division.is_stated):
            # From here its draws are the stream's own, except from a generator that it may just have seeded.
            self._seeded = None
            division.draws_first = seeded.end(keep_used=True)


def _shares_of_shards(shards: int, place: Place) -> tuple[Share, Share]:
    """This stream's share of the shards, and of the samples in those. A part past the last one is empty."""
    if shards >= place.ranks:
        readers = min(shards, place.streams)
        return Share(readers - readers % place.ranks, place.stream), Share()  # As many on each rank.
    # A rank with no samples would end the epoch for all, so each rank takes its part of every shard.
    return Share(min(shards, place.workers), place.worker), Share(place.ranks, place.rank)
