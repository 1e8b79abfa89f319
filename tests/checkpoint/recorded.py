"""Pipelines whose states a release has recorded, with what that release delivered after each.

A state holds the names of stages and functions, their arguments and checksums of the files. So leave the
cases as they are, and add new ones. `python -m tests.checkpoint.recorded` records those that the current
format lacks. Run it only on the code of a release.
"""

import contextlib
import gzip
import io
import os
import random
import struct
import tempfile
import types
import warnings
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from torch.utils.data import RandomSampler

from safeloader import SafeDataLoader2, from_dataset, from_files, mix, pack
from safeloader.channel import chunks

from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe, SampleMultiplexer
from torchdata.datapipes.iter.util import dataframemaker
from torchdata.datapipes.map import SequenceWrapper

from tests.storage.archives import rar_bytes, samples, tar_bytes
from tests.storage.server import serving
from tests.support import DI, FORK, MP, SEQ, W, dispatched, on_ranks

FIXTURES = Path(__file__).parent / "fixtures"
RECORDINGS = [
    (int(path.parts[-3][1:]), path.name.partition(".")[0]) for path in sorted(FIXTURES.glob("v*/recorded/*"))
]
SIZE = 1200
# The lint objects to some of these pipelines. The checks at run time stay on.
RULES = dict.fromkeys(("missing-dependency", "unsynced-randomness", "misaligned-zip"), "off")
CALLS = FORK.Value("q")  # In shared memory, where the loader does not take it for a stage's state.


def counted(item):
    with CALLS.get_lock():
        CALLS.value += 1
    return item


def augmented(item):
    return item, random.random(), torch.rand(()).item(), float(numpy.random.rand())


def pieces(item):
    return [item] * (item % 4)


def is_odd(item):
    return item % 2 == 1


def is_lucky(item):
    return random.random() < 0.8


def fragile(item):
    if item % 97 == 5:
        raise ValueError(item)
    return item


def fragile_pieces(item):
    yield item
    yield fragile(item)


def shuffled_pair(item):
    return random.sample([2 * item, 2 * item + 1], 2)


def second(pair):
    return pair[1]


def read(member):
    return member[0], member[1].read()


def texts(sample):
    return sample[".cls"], sample[".txt"]


def value_of(example):
    return int(example["n"])


def number(row):
    return row["number"]


def entry(item):
    return item, [b"%d" % item]


def content(path):
    return Path(path).read_text()


class Packer(IterDataPipe):
    """Its leftover goes on into the next epoch."""

    def __init__(self, source):
        self.source, self.leftover = source, []

    def __iter__(self):
        for item in self.source:
            self.leftover += [item] * (1 + item % 2)
            if len(self.leftover) >= 7:
                full, self.leftover = self.leftover[:7], self.leftover[7:]
                yield full


class DeclaredPacker(Packer):
    def state_dict(self):
        return {"leftover": list(self.leftover)}

    def load_state_dict(self, state):
        self.leftover = list(state["leftover"])


class Numbering:
    def __init__(self):
        self.count = 0

    def __call__(self, item):
        self.count += 1
        return item, self.count


class DeclaredNumbering(Numbering):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Jitter:
    def __init__(self):
        self.generator = numpy.random.default_rng(1)

    def __call__(self, item):
        return item, int(self.generator.integers(100))


class Doubled(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for item in self.source:
            yield 2 * item


class ByEpoch(IterDataPipe):
    def __init__(self):
        self.epochs = 0

    def __iter__(self):
        self.epochs += 1
        yield from random.Random(self.epochs).sample(range(SIZE), SIZE)


class Drawing(IterDataPipe):
    def __init__(self, library):
        self.library = library

    def __iter__(self):
        if self.library == "random":
            yield from random.sample(range(SIZE), SIZE)
        else:
            yield from {"numpy": numpy.random.permutation, "torch": torch.randperm}[self.library](
                SIZE
            ).tolist()


class Resumable:
    def __init__(self):
        self.index = self.start = 0

    def __iter__(self):
        self.index, self.start = self.start, 0
        while self.index < SIZE:
            self.index += 1
            yield self.index - 1

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.start = state["index"]


class DeclaredSource(Resumable, IterDataPipe):
    def __iter__(self):
        yield from Resumable.__iter__(self)


class DeclaredDataset(Resumable, torch.utils.data.IterableDataset):
    pass


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index * index


class Undivided(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


class DrawingDataset(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


class ByWorker(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, SIZE, info.num_workers) if info else range(SIZE))


def source(size=SIZE):
    return W(size).sharding_filter().map(counted)


def shuffled():
    return W(SIZE).shuffle(buffer_size=10).sharding_filter().map(counted)


def uneven():
    return W(SIZE).sharding_filter().filter(lambda item: item % 2 == 0 or item < 700).map(counted)


def keys_in(part):
    return range(part * SIZE // 3, (part + 1) * SIZE // 3)


def text(part):
    return "".join(["id,text\n", *(f"{key},é{key}\n" for key in keys_in(part))]).encode()


def gzipped(data):
    """Stored, since the bytes of a compressed file depend on zlib's version."""
    stored = gzip.compress(data, 0, mtime=0)
    return stored[:8] + b"\x04\xff" + stored[10:]  # These two bytes of the header depend on Python's.


def tar(part):
    return tar_bytes(samples(keys_in(part)))


def zipped(part):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for key in keys_in(part):
            archive.writestr(zipfile.ZipInfo(f"{key}.txt"), str(key))
    return file.getvalue()


def records(part):
    each = (b"\x0a\x0c\x0a\x0a\x0a\x01n\x12\x05\x1a\x03\x0a\x01%c" % (key % 127) for key in keys_in(part))
    return b"".join(struct.pack("<Q4x", len(record)) + record + bytes(4) for record in each)


def files(place, suffix, data, count=3):
    for part in range(count):
        (place.folder / f"{part:03}.{suffix}").write_bytes(data(part))
    return FileLister(str(place.folder)).sharding_filter()


def members(archives):
    return archives.map(read).map(second).map(counted)


def web_samples(shards):
    return shards.load_from_tar().map(read).webdataset().map(texts).map(counted)


def lines(streams):
    return streams.readlines(return_path=False).map(counted)


def listed_paths(place):
    files(place, "txt", text)
    return IterableWrapper(sorted(map(str, place.folder.iterdir()))).shuffle().sharding_filter()


def served(place, data):
    server = place.stack.enter_context(serving())
    place.stack.enter_context(mock.patch.dict(os.environ, no_proxy="127.0.0.1"))
    server.files = {f"{part}.tar": data(part) for part in range(3)}
    return IterableWrapper(list(map(server.url, server.files))).sharding_filter().read_from_http()


def json_lines(part):
    return "".join(f'{{"number": {key}}}\n' for key in keys_in(part)).encode()


def indexed_files(place, suffix="jsonl", data=json_lines):
    files(place, suffix, data)
    return from_files(f"{place.folder}/*.{suffix}", shuffle=True, cache_dir=place.folder / "cache")


def tokens(item):
    return [item] * (1 + item % 7)


def packed(split):
    sources = {name: of(range(size), shuffle=True).map(tokens) for name, size in (("a", SIZE), ("b", 90))}
    return pack(mix(sources, {"a": 3, "b": 1}, size=len), 16, split=split).map(repr)


def expanded_names(place):
    return IterableWrapper([f"{part}-{{000..399}}" for part in range(3)]).shard_expand().map(counted)


def row_groups(place):
    arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    # torcharrow has no build for a current Python.
    torcharrow = types.SimpleNamespace(from_arrow=lambda table, dtype: table.to_pydict())
    place.stack.enter_context(mock.patch.multiple(dataframemaker, torcharrow=torcharrow, parquet=parquet))
    parquet.write_table(arrow.table({"id": range(300)}), place.folder / "a.parquet", row_group_size=1)
    return FileLister(str(place.folder)).load_parquet_as_df().map(counted)


def rars(place):
    place.stack.enter_context(mock.patch("rarfile.tool_setup"))  # Stored members need no unpacking program.
    archives = files(place, "rar", lambda part: rar_bytes(samples(keys_in(part)[:50])))
    return members(archives.open_files("b").load_from_rar())


def examples(place):
    if not import_module("google.protobuf").__version__.startswith("3."):
        pytest.skip("torchdata's reader needs protobuf 3")
    return files(place, "tfrecord", records).open_files("b").load_from_tfrecord().map(value_of).map(counted)


def cached(place):
    def path_of(item):
        return f"{place.folder}/{item}"

    todo = W(300).sharding_filter().on_disk_cache(filepath_fn=path_of)
    return todo.map(entry).end_caching(same_filepath_fn=True).map(content).map(counted)


def forked():
    left, right = source().fork(2)
    return left.zip(right.map(str))


def rows(shards):
    for shard in shards:
        for each in shard:
            yield {"number": each}


def stream(shards=6):
    parts = [list(range(shard, SIZE, shards)) for shard in range(shards)]
    return import_module("datasets").IterableDataset.from_generator(rows, gen_kwargs={"shards": parts})


class DeclaredWrapper(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


def of_rows(dataset, **options):
    return from_dataset(dataset, **options).map(number).map(counted)


def of(dataset, **options):
    return from_dataset(dataset, **options).map(counted)


@dataclass(frozen=True)
class Case:
    make: Callable  # Takes a place for files, if `has_files`.
    at: int = 700  # The items of each rank before the state.
    epoch: int = 0
    workers: int = 0
    ranks: int = 1
    options: dict = field(default_factory=dict)
    has_files: bool = False
    needs: str | None = None
    epochs: int = 2  # That are compared, from the saved one on.
    begun_on: tuple | None = None  # The ranks, workers and items of a run whose state this one went on from.


def on_files(make, **settings):
    return Case(make, has_files=True, **settings)


def on_two_ranks(make, **settings):
    return Case(make, **{"at": 400, "ranks": 2} | settings)


CASES = {
    "map": Case(lambda: source().map(augmented), workers=2),
    "shuffle": Case(lambda: source().shuffle(buffer_size=10), epoch=1),
    "shuffle-workers": Case(lambda: shuffled().map(augmented).batch(2), at=400, workers=2, epoch=1),
    "draws-then-buffer": Case(lambda: source().map(augmented).shuffle(buffer_size=10), workers=2),
    "lookup": Case(lambda: SequenceWrapper(range(SIZE)).map(counted).to_iter_datapipe().sharding_filter()),
    "shuffled-lookup": Case(lambda: SequenceWrapper(range(SIZE)).map(counted).shuffle().sharding_filter()),
    "flatmap": Case(lambda: source().flatmap(pieces).filter(is_odd).batch(3).unbatch(), at=701),
    "repeat": Case(lambda: source().repeat(3).enumerate().drop(0).set_length(5), at=2000),
    "in-batch-shuffle": Case(lambda: source().batch(2).in_batch_shuffle().map(list), at=400),
    "collate": Case(lambda: source().batch(2).collate().map(torch.Tensor.tolist), at=400),
    "buckets": Case(lambda: source().bucketbatch(2, batch_num=3).map(list), at=400),
    "threads": Case(lambda: source().threadpool_map(str, scheduled_tasks=8).prefetch(8)),
    "cycle": Case(lambda: W(130).shuffle(buffer_size=5).sharding_filter().map(counted).cycle().header(SIZE)),
    "joins": Case(lambda: source(200).concat(source()).zip(W(SIZE)).mux(W(SIZE)), at=1401),
    "mixture": Case(lambda: SampleMultiplexer({source(): 3, source(300).map(str): 1}, seed=1), epoch=2),
    "declared-stage": Case(lambda: DeclaredPacker(source()), at=170, epoch=1, workers=2),
    "declared-source": Case(lambda: DeclaredSource().sharding_filter().map(counted)),
    "declared-function": Case(lambda: source().map(DeclaredNumbering()), epoch=1),
    "replayed-stage": Case(lambda: Doubled(W(SIZE).sharding_filter()).map(counted)),
    "replayed-fork": Case(forked),
    "replayed-dispatch": Case(lambda: dispatched(W(SIZE).shuffle()).map(counted), workers=2),
    "replayed-unoptimized": Case(shuffled, options={"optimize": False}),
    "history-stage": Case(lambda: Packer(source()), at=170, epoch=2, workers=2),
    "history-source": Case(lambda: ByEpoch().sharding_filter().map(counted), epoch=2),
    "history-counter": Case(lambda: source().map(Numbering()), epoch=1),
    "history-generator": Case(lambda: source().map(Jitter()), epoch=1, workers=2),
    "history-cache": Case(lambda: shuffled().in_memory_cache(), epoch=1),
    "history-skips": Case(
        lambda: source().map(fragile).map(Numbering()), epoch=1, options={"max_skipped": 50}
    ),
    "skips": Case(lambda: source().map(fragile), workers=2, options={"max_skipped": 50}),
    "skips-flatmap": Case(lambda: source().flatmap(fragile_pieces), at=1401, options={"max_skipped": 50}),
    "epoch-length": Case(lambda: shuffled().cycle(), at=1400, options={"epoch_length": 1600}),
    "lines": on_files(lambda at: lines(files(at, "txt", text).open_files("b"))),
    "lines-of-list": on_files(lambda at: lines(listed_paths(at).open_files("t", encoding="utf-8"))),
    "gzip": on_files(
        lambda at: lines(files(at, "gz", lambda n: gzipped(text(n))).open_files("b").decompress())
    ),
    "csv": on_files(lambda at: files(at, "csv", text).open_files("b").parse_csv_as_dict().map(counted)),
    "chunks": on_files(
        lambda at: files(at, "bin", text).open_files("b").read_from_stream(9).map(second).map(counted)
    ),
    "json": on_files(
        lambda at: (
            files(at, "json", lambda n: b"%d" % n, 300)
            .open_files("t")
            .parse_json_files()
            .map(second)
            .map(counted)
        ),
        at=200,
    ),
    "fsspec": on_files(lambda at: lines(files(at, "txt", text).open_files_by_fsspec("rb")), needs="fsspec"),
    "http": on_files(lambda at: web_samples(served(at, tar))),
    "shard-expand": on_files(expanded_names),
    "tar": on_files(lambda at: members(files(at, "tar", tar).open_files("b").load_from_tar()), at=1401),
    "tar-gz": on_files(lambda at: web_samples(files(at, "tgz", lambda n: gzipped(tar(n))).open_files("b"))),
    "webdataset": on_files(
        lambda at: web_samples(files(at, "tar", tar).open_files("b")).shuffle(buffer_size=10), workers=2
    ),
    "zip": on_files(lambda at: members(files(at, "zip", zipped).open_files("b").load_from_zip())),
    "rar": on_files(rars, at=221, needs="rarfile"),
    "tfrecord": on_files(examples, needs="google.protobuf"),
    "parquet": on_files(row_groups, at=200, needs="pyarrow"),
    "on-disk-cache": on_files(cached, at=200, needs="portalocker"),
    "dataset-indexed": Case(lambda: of(Squares())),
    "dataset-indexed-shuffled": Case(lambda: of(Squares(), shuffle=True), epoch=1, workers=2),
    "dataset-indexed-ranks": on_two_ranks(lambda: of(Squares(), shuffle=True).batch(2), at=200, workers=2),
    "dataset-iterable": Case(lambda: of(Undivided()), workers=2),
    "dataset-iterable-shuffled": Case(lambda: of(Undivided(), shuffle=True), epoch=1, workers=2),
    "dataset-iterable-drawing": Case(lambda: of(DrawingDataset()), epoch=1, workers=2, epochs=1),
    "dataset-by-worker": on_two_ranks(lambda: of(ByWorker()), workers=2),
    "dataset-declared": Case(lambda: of(DeclaredDataset()), epoch=1),
    "dataset-declared-workers": Case(lambda: of(DeclaredDataset()), workers=2),
    # Each worker drew its own order, so these epochs repeat samples. Later ones no longer do.
    **{
        f"draws-{name}": Case(
            lambda name=name: Drawing(name).sharding_filter().map(counted).map(augmented),
            epoch=1,
            workers=2,
            epochs=1,
        )
        for name in ("random", "numpy", "torch")
    },
    "draws-filter": Case(
        lambda: W(SIZE).filter(is_lucky).sharding_filter().map(counted), workers=2, epochs=1
    ),
    "draws-flatmap": Case(
        lambda: W(SIZE // 2).flatmap(shuffled_pair).sharding_filter().map(counted), workers=2, epochs=1
    ),
    "draws-ranks": on_two_ranks(
        lambda: Drawing("random").sharding_filter().map(counted), workers=1, epochs=1
    ),
    "ranks-drop": on_two_ranks(uneven, at=300, options={"uneven_ranks": "drop"}),
    "ranks-balance": on_two_ranks(uneven, options={"uneven_ranks": "balance"}),
    "ranks-keep": on_two_ranks(uneven, at=300, options={"uneven_ranks": "keep"}),
    "other-workers": Case(lambda: shuffled().map(augmented), at=400, workers=1, begun_on=(1, 3, 400)),
    "fewer-ranks": Case(lambda: shuffled().map(augmented), at=401, workers=1, begun_on=(2, 2, 200)),
    "more-ranks": on_two_ranks(shuffled, at=200, begun_on=(1, 2, 401)),
    # These begin with format 3.
    "files": on_files(lambda at: indexed_files(at).map(number).map(counted), epoch=1, workers=2),
    "files-tar": on_files(lambda at: indexed_files(at, "tar", tar).map(counted)),
    "dataset-batches": Case(lambda: of(Squares(), shuffle=True, batch_size=2), at=400, workers=2),
    "dataset-sampler": on_two_ranks(lambda: of(Squares(), sampler=RandomSampler(range(SIZE))), epoch=1),
    "streams": on_two_ranks(lambda: shuffled().map(augmented), workers=1, options={"num_streams": 5}),
    "streams-moved": Case(shuffled, at=400, options={"num_streams": 4}, begun_on=(2, 1, 200)),
    "mix-pack": Case(lambda: packed(True), epoch=1, options={"epoch_length": 900}),
    "mix-pack-whole": Case(lambda: packed(False), options={"epoch_length": 900, "num_streams": 2}),
}
HUGGING_FACE = {
    # These epochs have their shards in a shuffled order, which nobody asked for. Later ones no longer do.
    "stream": Case(lambda: of_rows(stream()), epoch=1, epochs=1),
    "stream-workers": Case(lambda: of_rows(stream()), epoch=1, workers=2, epochs=1),
    "stream-shuffled": Case(lambda: of_rows(stream(), shuffle=True), epoch=1),
    "stream-shuffled-workers": Case(lambda: of_rows(stream(), shuffle=True), epoch=1, workers=2),
    "stream-own-shuffle": Case(lambda: of_rows(stream().shuffle(seed=0, buffer_size=8)), epoch=1, workers=2),
    "stream-declared-wrapper": Case(
        lambda: of_rows(DeclaredWrapper(stream().shuffle(seed=0, buffer_size=8))), workers=2, epochs=1
    ),
    "stream-ranks": on_two_ranks(lambda: of_rows(stream(), shuffle=True), epoch=1, workers=1),
    "stream-one-shard-ranks": on_two_ranks(lambda: of_rows(stream(1)), epoch=1),
    "table": Case(
        lambda: of_rows(import_module("datasets").Dataset.from_dict({"number": range(SIZE)}), shuffle=True),
        epoch=1,
    ),
}


@contextlib.contextmanager
def pipe_of(case):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        place = types.SimpleNamespace(folder=Path(folder), stack=stack)
        yield case.make(place) if case.has_files else case.make()


def on_topology(pipe, case, function, ranks, workers):
    """`function(loader, rank)` on each rank."""

    def run(rank):
        local = MP(workers, "fork") if workers else None
        service = local if ranks == 1 else SEQ(DI(), local) if local else DI()
        with SafeDataLoader2(pipe, None, service, rules=RULES, **case.options) as loader:
            return function(loader, rank)

    return on_ranks(run, ranks) if ranks > 1 else [run(0)]


def summary(items):
    return {"count": len(items), "first": repr(items[:3]), "checksum": zlib.crc32(repr(items).encode())}


def resumed(pipe, case, states, epochs):
    """A summary of each epoch on each rank, and the calls of `counted` on all ranks."""

    def read_on(loader, rank):
        loader.load_state_dict(states[rank % len(states)])
        return [summary(list(loader)) for _ in range(epochs)]

    CALLS.value = 0
    # What an endless stream reads ahead is counted too, so the clock must not decide how much that is.
    short = {"CHUNK_SECONDS": 0, "_WIDEST": 0} if "epoch_length" in case.options else {}
    with mock.patch.dict(vars(chunks), short):
        return on_topology(pipe, case, read_on, case.ranks, case.workers), CALLS.value


def check(version, name, case):
    """The state resumes as it did, and repeats about as few calls."""
    if case.needs:
        pytest.importorskip(case.needs)
    recording = load(name, version)
    with pipe_of(case) as pipe, warnings.catch_warnings():
        # Marks hold checksums of the items after them, and a mismatch is a warning.
        warnings.filterwarnings("error", ".*(repeat or|other items)")
        epochs, calls = resumed(pipe, case, recording["states"], case.epochs)
    assert epochs == [each[: case.epochs] for each in recording["epochs"]]
    assert calls <= recording["calls"] + 60


def load(name, version):
    path = FIXTURES / f"v{version}" / "recorded" / f"{name}.pt.gz"
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=True)


@contextlib.contextmanager
def frequent_marks():
    # Marks otherwise follow the clock, and would be far from the saved positions.
    with (
        mock.patch("safeloader.engine.marking._EARLY_MARKS", range(10, 3000, 10)),
        mock.patch("safeloader.engine.buffered._CHECKPOINT_COST_FACTOR", 0),
        mock.patch.multiple("safeloader.ranks.lockstep", _SHORTEST_INTERVAL=0, _INTERVAL_IN_COSTS=0),
    ):
        yield


def record(case):
    def save(loader, rank, start=None, at=case.at):
        if start:
            loader.load_state_dict(start)
        else:
            loader.seed(7)
            for _ in range(case.epoch):
                list(loader)
        items = iter(loader)
        assert len(list(islice(items, at))) == at
        state = loader.state_dict(include_datapipe=False)
        return state, [summary(list(items)), *(summary(list(loader)) for _ in range(case.epochs - 1))]

    with pipe_of(case) as pipe:
        with frequent_marks():
            start = None
            if case.begun_on:
                *topology, at = case.begun_on
                start = on_topology(pipe, case, lambda *each: save(*each, at=at), *topology)[0][0]
            saved = on_topology(pipe, case, lambda *each: save(*each, start), case.ranks, case.workers)
        states, epochs = map(list, zip(*saved, strict=True))
        states = states if case.options.get("uneven_ranks") == "keep" else states[:1]
        again, calls = resumed(pipe, case, states, case.epochs)
    assert again == epochs
    return {"states": states, "epochs": epochs, "calls": calls}


def main():
    version = SafeDataLoader2(W(1), strictness="off").state_dict()["safeloader"]["version"]
    (folder := FIXTURES / f"v{version}" / "recorded").mkdir(parents=True, exist_ok=True)
    for name, case in (CASES | HUGGING_FACE).items():
        if not (path := folder / f"{name}.pt.gz").exists():
            torch.save(recording := record(case), file := io.BytesIO())
            path.write_bytes(gzip.compress(file.getvalue(), mtime=0))
            print(name, recording["calls"], "calls for", [each["count"] for each in recording["epochs"][0]])


if __name__ == "__main__":
    main()
