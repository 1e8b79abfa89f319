"""The stages of `from_files`, which are `FileOrder > sharding_filter > FileReader`.

The services seed the first alike in all streams and give the second its share, as in any pipeline. The reader
takes the seed and the share from them, and goes straight to its own samples.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from safeloader.engine.node import NO_ITEM, EpochAware, Node
from safeloader.engine.nodes import register_form
from safeloader.engine.skips import SKIPPED
from safeloader.errors import StateError, explain, raise_if_from_handler
from safeloader.graph import table
from safeloader.graph.model import Stage
from safeloader.graph.spec import Role, Spec, same
from safeloader.rng import derived_seed
from safeloader.sources.files.access import ByteSource, RangeCache, changed, is_remote, public, split
from safeloader.sources.files.formats import Block, Columns, Format, Samples, format_of
from safeloader.sources.files.index import Entry, Index
from safeloader.sources.files.order import WINDOW, Layout, permutation
from safeloader.upstream.api import IterDataPipe

_PRIME = 2**61 - 1
_PIECES_PER_MARK = WINDOW // 2
_THREADS = WINDOW // 2  # If a whole window arrived at once, the link would be idle while it is decoded.
# By process id. A pool's threads end when the last pass that uses it does.
_pools: weakref.WeakValueDictionary[int, ThreadPoolExecutor] = weakref.WeakValueDictionary()


class Catalogue:
    """What follows from one state of the index. It is worked out once in each process."""

    _made: weakref.WeakKeyDictionary[Index, Catalogue] = weakref.WeakKeyDictionary()  # noqa: RUF012

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.samples = sum(entry.samples for entry in entries)
        self.damaged = [entry for entry in entries if entry.damage]
        self.is_remote = any(is_remote(entry.file.url) for entry in entries)
        self.layout = functools.lru_cache(maxsize=2)(functools.partial(Layout, entries))

    @classmethod
    def of(cls, index: Index) -> Catalogue:
        entries = index.current()
        if index not in cls._made or cls._made[index].entries is not entries:
            cls._made[index] = cls(entries)
        return cls._made[index]

    @functools.cached_property
    def descriptions(self) -> list[str]:
        """A line for each file, which is the same under any root."""
        return [
            f"{split(file.url)[1]} ({file.size} bytes{'' if file.has_ranges else ', no ranges'}, "
            f"checksum {checksum:08x})"
            for file, _, checksum, *_ in self.entries
        ]

    @functools.cached_property
    def summary(self) -> tuple[int, int, int]:
        """The second sum is weighted by each file's place. If one file differs, the sums tell which."""
        digests = list(map(derived_seed, self.descriptions))
        weighted = sum(place * digest for place, digest in enumerate(digests))
        return len(digests), sum(digests) % _PRIME, weighted % _PRIME

    def difference(self, saved: tuple[int, int, int]) -> str:
        count, plain, weighted = self.summary
        for entry, description in zip(self.entries, self.descriptions, strict=True):
            if derived_seed(description) % _PRIME == (plain - saved[1]) % _PRIME:
                return f"{public(entry.file.url)} was not there"
        if count != saved[0]:
            like = f" like {public(self.entries[0].file.url)}" if self.entries else ""
            return f"There are {count:,} files{like}, and there were {saved[0]:,}"
        place = (weighted - saved[2]) * pow(plain - saved[1], _PRIME - 2, _PRIME) % _PRIME
        if plain == saved[1]:
            return "The files are in another order than"
        if place < count:
            return f"{public(self.entries[place].file.url)} is not as it was"
        return "Several files are not as they were"


class FileOrder(EpochAware, IterDataPipe[int]):
    """The positions of an epoch's samples. It has the index, and the seed that all streams share."""

    _scope = 0  # The runner sets it. It differs between the sources of a `mix`.

    def __init__(self, index: Index, enabled: bool) -> None:
        self._files = index
        self._enabled = enabled
        self._given: int | None = None
        self._basis: int | None = None
        self._passes = 0

    def set_seed(self, seed: int) -> None:
        self._given, self._basis, self._passes = seed, seed, 0

    def set_shuffle(self, shuffle: bool = True) -> None:
        self._enabled = shuffle

    def set_epoch(self, epoch: int) -> None:
        # With no service and no seed(), nothing calls set_seed.
        self._basis = (
            derived_seed(torch.initial_seed() + self._scope, epoch) if self._given is None else self._given
        )
        self._passes = 0

    def next_seed(self, streams: int) -> int | None:
        """For a new pass. Streams that nobody has seeded must still agree, so they ignore torch's seed."""
        basis = self._basis if self._basis is not None else torch.initial_seed() if streams == 1 else 0
        self._passes += 1
        return derived_seed(basis, self._passes) if self._enabled else None

    def __iter__(self) -> Iterator[int]:
        yield from range(len(self))

    def __len__(self) -> int:
        return Catalogue.of(self._files).samples


class FileReader(EpochAware, IterDataPipe[dict[str, Any]]):
    """Reads one stream's share. This `__iter__` serves other loaders, and ours runs `FileReading`."""

    def __init__(self, share: Any, columns: Columns, cache: RangeCache | None) -> None:
        self.share = share
        self._columns = columns
        self._disk_cache = cache

    def set_epoch(self, epoch: int) -> None:
        """Nothing to do, since it remembers nothing."""

    @property
    def order(self) -> FileOrder:
        return self.share.source_datapipe  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.share.num_of_instances == 1:  # Several streams could each see another version.
            self.order._files.refresh()
        catalogue = Catalogue.of(self.order._files)
        for entry in catalogue.damaged:
            raise entry.error()
        yield from FilePass(self, catalogue, self.order.next_seed(self.share.num_of_instances)).samples()

    def __len__(self) -> int:
        return len(self.share)


class Piece(NamedTuple):
    """A batch in a window, or the error that took its place."""

    file: int
    format: Format
    batch: Samples
    error: Exception | None = None


class FilePass:
    """One stream's way through its share. `done` is its position."""

    def __init__(self, reader: FileReader, catalogue: Catalogue, seed: int | None, retries: int = 0) -> None:
        self.seed, self.done = seed, 0
        self.lost: set[int] = set()  # The files whose remaining samples `max_skipped` has left out.
        self.on_progress: Callable[[], object] = bool  # Called after every `_PIECES_PER_MARK` or so.
        self._reader, self._catalogue, self._retries = reader, catalogue, retries
        self._stream = reader.share.instance_id
        self._layout = catalogue.layout(reader.share.num_of_instances)
        self._share = self._layout.share(seed, self._stream)
        # Its pieces, the position at which it was entered, and the piece and place of each sample from there.
        self._window: tuple[list[Piece], int, Any, Any] | None = None

    def samples(self, guard: Callable[[Any], Any] | None = None) -> Generator[Any, None, None]:
        """`guard` is given an error or anything else, and returns SKIPPED or that thing."""
        samples = itertools.chain.from_iterable(self._windows())
        for self.done, sample in enumerate(samples, self.done + 1):  # noqa: B020
            if guard:
                # The file and the sample are judged apart, so that a resume knows which was skipped.
                piece = self._last()[0]
                if piece.file in self.lost or guard(piece.error) is SKIPPED:
                    self.lost.add(piece.file)
                elif guard(sample) is not SKIPPED:
                    yield sample
            elif type(sample) is dict:
                yield sample
            else:
                raise sample

    @property
    def origin(self) -> tuple[Any, ...] | None:
        if self._window is None:
            return None
        piece, place = self._last()
        form = piece.format
        return (form.name,) if piece.error else (form.name, form.label, piece.batch.labels[place])

    def _last(self) -> tuple[Piece, int]:
        assert self._window is not None
        pieces, start, owners, places = self._window
        return pieces[owners[self.done - start - 1]], places[self.done - start - 1]

    def _windows(self) -> Iterator[Iterator[Any]]:
        share = self._share
        first = int(np.searchsorted(share.positions, self.done, "right")) - 1
        with contextlib.closing(self._fetched(int(share.windows[first]))) as fetched:
            for number in range(first, len(share.windows) - 1):
                self._window = None  # The last window's memory is freed first.
                start, stop = share.windows[number : number + 2]
                if start // _PIECES_PER_MARK != stop // _PIECES_PER_MARK:
                    self.on_progress()
                yield self._permuted([*itertools.chain(*itertools.islice(fetched, stop - start))], number)

    def _permuted(self, pieces: list[Piece], number: int) -> Iterator[Any]:
        """The window's remaining samples. Each batch gives its own in the order in which they are due."""
        sizes = np.array([len(piece.batch.labels) for piece in pieces])
        order = permutation(sizes.sum(), self.seed, self._stream, number)
        order = order[self.done - self._share.positions[number] :]
        owners = np.repeat(np.arange(len(pieces), dtype=np.min_scalar_type(len(pieces))), sizes)[order]
        places = order - (np.cumsum(sizes) - sizes)[owners]
        ends = np.cumsum(np.bincount(owners, minlength=len(pieces)))
        by_piece = np.split(places[np.argsort(owners, kind="stable")], ends[:-1])
        sources = [
            itertools.repeat(error) if error else form.samples(batch, due.data, self._reader._columns)
            for (_, form, batch, error), due in zip(pieces, by_piece, strict=True)
        ]
        self._window = pieces, self.done, owners.data, places.data
        return map(next, map(sources.__getitem__, owners.data))

    def _fetched(self, first: int) -> Generator[list[Piece], None, None]:
        """The share's pieces from this one on. Remote ones are read a window ahead, in threads."""
        if not self._catalogue.is_remote:
            yield from (block.take(start, stop) for block, start, stop in self._reads(first))
            return
        pool = _pools.setdefault(os.getpid(), ThreadPoolExecutor(_THREADS, "safeloader-files"))
        ahead: deque[Future[list[Piece]]] = deque()
        filled, taken = np.cumsum(self._share.costs), first
        try:
            for index, (block, start, stop) in enumerate(self._reads(first), first):
                ahead.append(block.take_later(pool, start, stop))
                while filled[index] - filled[taken] >= 1:
                    yield ahead.popleft().result()
                    taken += 1
            while ahead:
                yield ahead.popleft().result()
        finally:
            for future in reversed(ahead):
                future.cancel()

    def _reads(self, first: int) -> Iterator[tuple[OpenBlock, int, int]]:
        share, reader = self._share, self._reader
        opened: dict[int, OpenBlock] = {}
        for index in range(first, len(share.blocks)):
            number, start, stop = (int(each[index]) for each in (share.blocks, share.starts, share.stops))
            file, block = self._layout.block(number)
            if number not in opened:
                source = ByteSource(self._catalogue.entries[file].file, self._retries, reader._disk_cache)
                opened[number] = OpenBlock(file, source, block, reader._columns, self.lost)
            yield opened.pop(number) if stop == block.samples else opened[number], start, stop


class OpenBlock:
    """A block whose pieces are taken in turn."""

    def __init__(self, file: int, source: ByteSource, block: Block, columns: Columns, lost: set[int]) -> None:
        self._file, self._source, self._lost = file, source, lost
        self._format = format_of(source.file)
        self._open = functools.partial(self._format.batches, source, block, columns)
        self._batches: Iterator[Samples] | None = None
        self._batch, self._end = Samples((), ()), 0  # The last one read, and the sample after it.
        self._error: Exception | None = None
        self._latest: weakref.ref[Future[list[Piece]]] | None = None

    def take(self, start: int, stop: int) -> list[Piece]:
        if self._file in self._lost:
            self._error = OSError()  # Nobody will see it.
        if self._error is None:
            try:
                return [Piece(self._file, self._format, batch) for batch in self._between(start, stop)]
            except Exception as error:
                raise_if_from_handler(error)
                explain(error, self._format.name)
                self._error = error
        return [Piece(self._file, self._format, Samples((), range(start, stop)), self._error)]

    def take_later(self, pool: ThreadPoolExecutor, start: int, stop: int) -> Future[list[Piece]]:
        """It gets a thread once the last piece is done, so that no thread waits for another."""
        future: Future[list[Piece]] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                future.set_result(self.take(start, stop))

        previous, self._latest = self._latest and self._latest(), weakref.ref(future)
        if previous:
            previous.add_done_callback(lambda _: future.cancelled() or pool.submit(run))
        else:
            pool.submit(run)
        return future

    def _between(self, start: int, stop: int) -> Iterator[Samples]:
        self._batches = self._batches or self._open()
        while start < stop:
            while self._end <= start:
                if (batch := next(self._batches, None)) is None:
                    raise changed(self._source.file.url)
                self._batch, self._end = batch, self._end + len(batch.labels)
            before = self._end - len(self._batch.labels)
            yield self._batch.part(start - before, stop - before)
            start = self._end


class Positions(Node):
    """`FileOrder`. It is never read, and only keeps the seed of the next pass."""

    @classmethod
    def reads(cls, stage: Stage) -> bool:
        return True

    def keep(self) -> Any:
        return self.pipe._basis, self.pipe._passes

    def load(self, kept: Any) -> None:
        self.pipe._basis, self.pipe._passes = kept


class FileReading(Node):
    """`FileReader`. Its position is the seed of the pass, a count, and the files that were skipped."""

    sets_origin = is_required = True
    _pass: FilePass | None = None
    _damaged: Entry | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._catalogue = Catalogue.of(self.pipe.order._files)  # It stays the same for the whole epoch.

    @property
    def origin(self) -> Any:
        return (public(self._damaged.file.url),) if self._damaged else self._pass and self._pass.origin

    def position(self) -> Any:
        assert self._pass is not None
        return self._pass.seed, self._pass.done, sorted(self._pass.lost)

    def counted(self) -> tuple[tuple[Any, Any], ...]:
        return ((self.key, self._pass.done),) if self._pass else ()

    def evidence(self) -> Any:
        return self._catalogue.summary

    def check(self, evidence: Any) -> None:
        if tuple(evidence) != self._catalogue.summary:
            raise StateError(
                f"{self._catalogue.difference(evidence)} when this state was saved, and the order of "
                "from_files has changed with that. Give it the files that it had, for example as a list. New "
                "files can join as another source of a mix, or between two epochs of a pipeline that ends."
            )

    def items(self) -> Generator[Any, Any, None]:
        position, share, skips = self.start(), self.pipe.share, self.executor.skips
        seed, done, lost = position or (self.pipe.order.next_seed(share.num_of_instances), 0, ())
        guard = skips.calling(self, _raise_if_error)
        # Each damaged file is one skip in the whole job. Without `max_skipped`, every stream raises at once.
        damaged = self._catalogue.damaged
        if skips.are_possible:
            damaged = damaged[share.instance_id :: share.num_of_instances]
        for self._damaged in () if position else damaged:
            guard(self._damaged.error())
        self._damaged = None
        self._pass = reading = FilePass(self.pipe, self._catalogue, seed, self.executor.options.retries)
        reading.done, reading.on_progress = done, self._ask_for_mark
        reading.lost.update(lost)
        try:
            yield from reading.samples(guard if skips.are_possible else None)
        except Exception as error:
            self.blame(error, NO_ITEM)
            raise

    def _ask_for_mark(self) -> None:
        """A resume starts at the last mark, and should not fetch an earlier window."""
        self.executor.wants_mark = True


def _raise_if_error(value: Any) -> Any:
    if isinstance(value, Exception):
        raise value
    return value


register_form("file_order", Positions)
register_form("file_reader", FileReading)
table.register(
    Spec(
        FileOrder,
        "from_files",
        Role.SOURCE,
        node="file_order",
        listed=lambda pipe: Catalogue.of(pipe._files).descriptions,
        refresh=lambda pipe, retries: pipe._files.refresh(retries),
    ),
    Spec(
        FileReader,
        "from_files",
        Role.TRANSFORM,
        same,
        node="file_reader",
        reads_share=True,
        renamed_arguments=lambda pipe: {"shuffle": pipe.order._enabled},
    ),
)
