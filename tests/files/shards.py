"""Write numbered samples in each format, and read their numbers back."""

import gzip
import io
import json
import random
import sys
import tarfile

from safeloader import SafeDataLoader2

from tests.support import MP

SUFFIXES = ["tar", "tar.gz", "tar.zst", "jsonl", "jsonl.gz", "jsonl.zst", "parquet"]
MAIN_SUFFIXES = ["tar", "jsonl", "jsonl.gz", "parquet"]


def tar_of(members, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def compressed(data, name):
    if name.endswith(".zst"):
        zstd = __import__("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd").zstd
        return zstd.compress(data)
    return gzip.compress(data, 1, mtime=0) if name.endswith("gz") else data


def write(path, numbers, padding=10, group=25):
    rows = [{"id": number, "text": random.Random(number).randbytes(padding // 2).hex()} for number in numbers]
    name = path.name.lower()
    if name.endswith(".parquet"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=group)
    elif ".json" in name:
        path.write_bytes(compressed("".join(json.dumps(row) + "\n" for row in rows).encode(), name))
    else:
        members = [
            (f"{row['id']:06}.{key}", str(value).encode()) for row in rows for key, value in row.items()
        ]
        path.write_bytes(compressed(tar_of(members), name))


def write_all(folder, suffix, sizes, **options):
    """Shards with so many samples each, which are numbered from 0. Returns their pattern."""
    for shard, size in enumerate(sizes):
        start = sum(sizes[:shard])
        write(folder / f"{shard:03}.{suffix}", range(start, start + size), **options)
    return f"{folder}/*.{suffix}"


def number(sample):
    return int(sample["id"])


def numbers(samples):
    return list(map(number, samples))


def share_of(pipe, streams, stream, seed=0):
    """What one stream delivers, without a loader."""
    pipe.share.apply_sharding(streams, stream)
    pipe.order.set_seed(seed)
    return pipe


def loader_of(pipe, workers=0, seed=0, **options):
    loader = SafeDataLoader2(pipe, reading_service=MP(workers, "fork") if workers else None, **options)
    if seed is not None:
        loader.seed(seed)
    return loader


def epoch_of(pipe, workers=0, **options):
    with loader_of(pipe, workers, **options) as loader:
        return numbers(loader)
