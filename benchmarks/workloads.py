"""The work that every loader is given, and how it is timed. Both environments import this module."""

import io
import itertools
import tarfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

WORKERS = 2
ENDLESS = 10**9
READS_AT_ONCE = 64  # That each loader may have open in the workload that waits.
JPEG_FILES, SHARDS, SHARD_SIZE = 1024, 16, 1000
SHUFFLE_BUFFER = 1000
CHECKED_ITEMS = 8


def make_row(index):
    return {"id": index, "text": f"row number {index}"}


def add_length(row):
    return {**row, "length": len(row["text"].split())}


def add_score(row):
    return {**row, "score": row["id"] % 1000 / 1000 - 0.5}


def add_label(row):
    return {"id": row["id"], "length": row["length"], "score": row["score"], "label": row["id"] % 10}


def load_row(index):
    return add_label(add_score(add_length(make_row(index))))


def text_and_ints(index):
    return {"id": index, "text": f"sample number {index}", "tokens": list(range(index, index + 64))}


def large_array(index):
    return {"id": index, "images": np.full((32, 3, 224, 224), index % 256, dtype=np.uint8)}


def wait_and_read(index):
    time.sleep(0.01)
    return {"id": index, "label": index % 10}


def decode_jpeg(folder, index):
    image = Image.open(f"{folder}/{index % JPEG_FILES}.jpg").convert("RGB").crop((16, 16, 240, 240))
    return {"id": index, "image": np.array(image)}


def decode_record(text, label):
    """One sample of a tar shard, from the contents of its two members."""
    return {"id": int(text[:8]), "length": len(text.decode()), "label": int(label)}


def keep_busy(seconds, index):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
    return index


@dataclass(frozen=True)
class Workload:
    title: str
    load: Callable | None  # From an index to a sample. None for the tar shards.
    batch_size: int | None = None
    threads: int = 0  # That can work at once in one process, because the function releases the GIL.
    prebatch: int = 1  # Unbatched items that a peer may hand over together.
    maps: tuple = ()  # The same work as `load`, in the steps that a DataPipe would have.


def workloads(folder):
    rows = partial(Workload, load=load_row, maps=(make_row, add_length, add_score, add_label))
    return {
        "rows": rows("Rows, `batch(256)`", batch_size=256),
        "rows-1024": rows("Rows, `batch(1024)`", batch_size=1024),
        "tar": Workload("Tar shards, `batch(64)`", None, 64),
        "dicts": Workload("Small dicts, unbatched", text_and_ints, prebatch=256),
        "jpegs": Workload("JPEGs, `batch(32)`", partial(decode_jpeg, folder), 32, threads=WORKERS),
        "waiting": Workload("10 ms for each read, `batch(32)`", wait_and_read, 32, threads=READS_AT_ONCE),
        "large": Workload("Tensors of 4.8 MB, unbatched", large_array),
        "one-of-16": rows("Rows, one of 16 shards of a shuffled range", batch_size=256),
    }


def shard_paths(folder):
    """The same shards over and over."""
    return [f"{folder}/{shard}.tar" for shard in range(SHARDS)] * 2000


def write_shards(folder):
    for shard, path in enumerate(shard_paths(folder)[:SHARDS]):
        with tarfile.open(path, "w") as archive:
            for index in range(shard * SHARD_SIZE, (shard + 1) * SHARD_SIZE):
                for extension, text in ("txt", f"{index:08} " + "word " * 40), ("cls", str(index % 10)):
                    member = tarfile.TarInfo(f"{index:08}.{extension}")
                    member.size = len(text)
                    archive.addfile(member, io.BytesIO(text.encode()))


def write_jpegs(folder):
    """Windows of 256x256 from the two photographs that scikit-learn ships."""
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images().images
    for index in range(JPEG_FILES):
        top, left = index % 170, index % 380
        window = photographs[index % 2][top : top + 256, left : left + 256]
        Image.fromarray(window).save(Path(folder, f"{index}.jpg"), quality=90)


def check(items, workload):
    """The first items have the right size, no sample twice, and the content that their ids call for."""
    seen = []
    for item in itertools.islice(items, CHECKED_ITEMS):
        ids = np.atleast_1d(np.asarray(item["id"])).tolist()
        assert len(ids) == (workload.batch_size or 1), ids
        expected = workload.load(ids[0]) if workload.load else {"length": 209, "label": ids[0] % 10}
        for name, value in expected.items():
            assert np.array_equal(np.asarray(item[name][0] if workload.batch_size else item[name]), value), (
                name
            )
        seen += ids
    assert len(set(seen)) == CHECKED_ITEMS * (workload.batch_size or 1)


def rates(loader, workload, seconds):
    """Items per second, in one turn after another."""
    items = iter(loader)
    check(items, workload)
    while True:
        rate_of(items, seconds / 4)  # Uses up what was prefetched, which would come for free.
        yield rate_of(items, seconds)


def rate_of(items, seconds):
    done, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        step = max(1, done // 20)
        for _ in itertools.islice(items, step - 1):
            pass
        next(items)  # Fails if the loader has run out.
        done += step
    return done / (time.perf_counter() - start)
