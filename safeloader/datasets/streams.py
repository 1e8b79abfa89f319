"""Iterable datasets: each stream reads its own copy, and adds only the division that the dataset lacks."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset

from safeloader.datasets import hugging_face
from safeloader.datasets.handles import Handle, has_state, parts
from safeloader.datasets.hugging_face import is_streaming
from safeloader.datasets.order import Order, Pass, Place, Progress, Reader, Seekable
from safeloader.engine.digests import quick_digest
from safeloader.engine.node import Context
from safeloader.engine.taps import Sampler, SamplesItself
from safeloader.errors import ConfigError, StateError
from safeloader.graph.comparing import Check
from safeloader.graph.model import Stage
from safeloader.graph.plan import Axis
from safeloader.rng import SharedGenerators, derived_seed
from safeloader.upstream.loading import answering, worker_info

_END = object()
_ONE_ORDER = (
    "have it draw from the global generators, or from one that set_epoch seeds, so that it has one order "
    'everywhere. If it divides itself, pass sharded_by="workers", "ranks" or "both" to from_dataset'
)
_OWN_SHARES = (
    'tell from_dataset how the dataset divides itself: sharded_by="none" if it does not, or else "workers" '
    'or "ranks"'
)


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


def _is_open_file(value: Any) -> bool:
    return isinstance(value, io.IOBase) and not value.closed and value.readable()


class Fraction(NamedTuple):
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


class Stream(SamplesItself, Reader):
    """This stream's samples of an iterable dataset. A resume reads them again."""

    _sampler: Sampler | None = None  # Reports the dataset's samples, for comparing the streams.

    @property
    def division(self) -> Division:
        return vars(self).setdefault("_division", Division())  # type: ignore[no-any-return]

    def use_executor(self, executor: Context, stage: Stage) -> None:
        epoch, passes = self._progress.epoch, self._progress.passes
        self._progress = Progress(epoch)  # The epoch may be starting again, as after a seek that failed.
        if epoch is not None and passes > 1:
            self.handle.set_dataset_epoch(epoch, is_old=self._is_old)
        if executor.options.shares_process and any(
            _is_open_file(each) for _, each in parts(self.handle.dataset)
        ):
            raise ConfigError(
                f"{self.shown_as} holds an open file, and several streams run in this process, so each would "
                "move the position of the others. Open the file in __iter__, or use a worker for each stream."
            )
        if executor.peers and executor.peers.replicated:
            self._sampler = Sampler(executor, stage, type(self.handle.dataset).__name__, Check())
            executor.on_release(partial(setattr, self, "_sampler", None))

    def __iter__(self) -> Iterator[Any]:
        current = self.new_pass()
        self.announce(current)
        yield from self.read(self.begin(current))

    def __len__(self) -> int:
        """Only for a single reader: a dataset that divides itself does not say how large each share is."""
        return len(self.handle.dataset)

    def begin(self, current: Pass) -> DatasetReading:
        dataset, place = self.handle.dataset, self.place
        left = Place(1, 0, place.workers, place.worker) if self.division.by_ranks else place
        told, kept = Fraction(left.streams, left.stream), Fraction()
        if is_streaming(dataset):
            dataset = self._stream_for(current, left.streams)
            told, kept = _shares_of_shards(dataset.num_shards, left)
        reading = DatasetReading(
            dataset if told.part < told.parts else (), told, kept, current.seed, self.division
        )
        if is_streaming(dataset):
            reading.divides = True
        is_alone = told.parts == place.workers == 1 and not (self._in_worker or self._is_old)
        if is_alone and streams_in(dataset):  # Such a stream shuffles in another way in a worker.
            reading.as_worker = contextlib.nullcontext()
        return reading

    def read(self, reading: DatasetReading) -> Iterator[Any]:
        """The samples that this stream keeps."""
        done = reading.count
        if (samples := reading.start()) is None:
            return iter(())
        count, index = reading.kept if reading.divides else reading.told
        if self._sampler:
            self._sampler.check = self._check_for(reading)
            if not done:
                self._sampler.begin_pass()
            samples = self._sampler.watch(samples)
        return islice(samples, (index - done) % count, None, count)

    def _check_for(self, reading: DatasetReading) -> Check:
        """Streams that we divide by position need the same samples. All others need their own."""
        ranks = Axis.RANKS if self.place.ranks > 1 else Axis.NONE
        workers = Axis.WORKERS if self.place.workers > 1 else Axis.NONE
        if reading.divides:
            same = ranks if reading.kept.parts > 1 else Axis.NONE
        else:
            same = workers if self.division.by_ranks else workers | ranks
        return Check(
            same, (ranks | workers) & ~same, is_thorough=True, fix=_ONE_ORDER if same else _OWN_SHARES
        )

    def _stream_for(self, current: Pass, readers: int) -> Any:
        """A Hugging Face stream for one pass, in smaller shards if there are too few."""
        dataset, is_old = self.handle.dataset, self._is_old
        split, ranks = hugging_face.split_among(dataset), self.place.ranks
        if split > 1 and ranks not in (1, split):
            raise ConfigError(
                f"The stream is split among {split} ranks, and the loader is reading for {ranks}. Leave out "
                "split_dataset_by_node, since from_dataset divides the stream by itself."
            )
        # The ranks of a split stream may have unequal numbers of shards, and must not decide this apart.
        may_reshard = hasattr(dataset, "reshard") and (is_old or split == 1)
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

    # Checksums of a first sample and the dataset's state after it: in this pass, and after a load.
    _began_at: tuple[int, int] | None = None
    _resumed_at: tuple[int, int] | None = None

    def __init__(self, share: Any, handle: Handle) -> None:
        super().__init__(share, handle)
        # The dataset's state when a pass began, until it ends. Pickled, it changes only as a whole.
        self.start = b""
        self._reading: DatasetReading | None = None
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
            samples = self.read(reading)
            self._check_start(reading, is_resumed=bool(loaded and position))
            yield from samples
            if rewound and not reading.count:  # It took the state from the end of a pass for a position.
                self._reading = self.begin(current)
                yield from self.read(self._reading)
            self.start = b""
        finally:
            self.close_pass(current)

    def state_dict(self) -> dict[str, Any]:
        start = [pickle.loads(self.start)] if self.start else []
        state = {**super().state_dict(), "position": self._position, "start": start}
        state |= {"sampled": self._sampler and self._sampler.state_dict(), "began_at": self._began_at}
        if self._progress.current and self._reading and self._reading.told.part < self._reading.told.parts:
            state["position"] = self._reading.state_dict()
        elif not self.start and not is_streaming(self.handle.dataset):
            state["start"] = [self.handle.dataset.state_dict()]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._position, self._began_at = copy.deepcopy(state["position"]), state.get("began_at")
        if self._sampler and state.get("sampled") and state["epoch"] == self._progress.epoch:
            self._sampler.load_state_dict(state["sampled"])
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

    def _check_start(self, reading: DatasetReading, *, is_resumed: bool) -> None:
        """A dataset that keeps a loaded state would leave out its first samples in every later epoch."""
        dataset, resumed_at, self._resumed_at = self.handle.dataset, self._resumed_at, None
        if is_streaming(dataset) or reading.first is _END:
            return
        here = quick_digest(reading.first), quick_digest(dataset.state_dict())
        if is_resumed:  # An endless dataset may be back at its start.
            self._resumed_at = here if self._began_at not in (None, here) else None
            return
        self._began_at = here
        if here == resumed_at:
            raise StateError(
                f"{type(dataset).__name__} begins a new epoch where the resumed one went on, so its "
                "first samples would be lost. Have its __iter__ use a loaded state once, and then forget it."
            )


class DatasetReading:
    """One stream's samples in one pass.

    A dataset that reads `get_worker_info().num_workers` on the way to its first sample divides itself. Of
    any other, every stream reads all and keeps every n-th sample, so all get the same random draws.
    """

    def __init__(self, dataset: Any, told: Fraction, kept: Fraction, seed: int, division: Division) -> None:
        """The dataset is `told` one share. If it divides itself, this stream has `kept` the other of that."""
        self.dataset, self.told, self.kept = dataset, told, kept
        self.count = 0  # The samples that the dataset has yielded.
        self.divides: bool | None = None
        self.first: Any = _END  # Until it has been delivered.
        self._draws: bool | None = None  # From the global generators.
        self._seed, self._division = seed, division
        self.as_worker: Any = answering(worker_info(*told, seed + told.part, dataset), self._note_asking)
        self._has_asked = False
        self._generators = SharedGenerators()
        self._samples: Iterator[Any] | None = None

    def start(self) -> Iterator[Any] | None:
        """All the dataset's samples, or None if it has none. Reading the first settles `divides`."""
        self.first = self._first() if self.divides is None else self._next()
        return None if self.first is _END else self._counted()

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

    def _counted(self) -> Iterator[Any]:
        sample, self.first = self.first, _END
        while sample is not _END:
            self.count += 1
            yield sample
            sample = self._next()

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
        with self.as_worker:
            if self._samples is None:
                self._samples = iter(self.dataset)
            return next(self._samples, _END)

    def _pull_alike(self) -> Any:
        """The seed follows from the count, so a resume needs no state of a generator."""
        self._generators.begin_pass(derived_seed(self._seed, self.count))
        sample = self._generators.call(self._pull)
        self._draws = self._draws or self._generators.has_drawn
        return sample

    def _note_asking(self) -> None:
        """A dataset that divides itself draws from the stream's own generators from here on."""
        division, has_asked, self._has_asked = self._division, self._has_asked, True
        if self.divides is None and not has_asked and (division.by_workers or not division.is_stated):
            division.draws_first = self._generators.release()


def _shares_of_shards(shards: int, place: Place) -> tuple[Fraction, Fraction]:
    """This stream's share of the shards, and of the samples in those. A part past the last one is empty."""
    if shards >= place.ranks:
        readers = min(shards, place.streams)
        return Fraction(readers - readers % place.ranks, place.stream), Fraction()  # As many on each rank.
    # A rank with no samples would end the epoch for all, so each rank takes its part of every shard.
    return Fraction(min(shards, place.workers), place.worker), Fraction(place.ranks, place.rank)
