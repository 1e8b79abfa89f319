"""`from_files` beside DataPipe stages, webdataset, Hugging Face streaming and litData.

    python -m benchmarks.files [local] [http] [scale] [accuracy] [--quick]

A peer that is not installed is left out: `pip install webdataset datasets litdata`.
"""

import argparse
import asyncio
import gzip
import importlib.util
import io
import json
import logging
import os
import random
import resource
import statistics
import tarfile
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from safeloader import MultiProcessingReadingService, SafeDataLoader2, from_files
from safeloader.sources.files import access, index

from torchdata.datapipes.iter import IterableWrapper

from benchmarks.harness import CONTEXT, fresh, interleaved, print_table, ratios, spread
from tests.files.server import serving

OURS, STAGES = "from_files", "DataPipe stages"
PACKAGES = {"webdataset": "webdataset", "Hugging Face": "datasets", "litData": "litdata"}
WORKERS, BATCH, BUFFER, SHARDS = 2, 64, 1000, 64
LATENCY, RATE = 0.05, 40e6  # Seconds, and bytes a second.


def installed(*names):
    return [name for name in names if name not in PACKAGES or importlib.util.find_spec(PACKAGES[name])]


def write_tar(path, samples):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for key, members in samples:
            for extension, content in members.items():
                info = tarfile.TarInfo(f"{key}.{extension}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))


def write_shards(folder, suffix, samples, size):
    folder.mkdir()
    rng, each = random.Random(0), samples // SHARDS
    for shard in range(SHARDS):
        path, keys = folder / f"{shard:02}.{suffix}", range(shard * each, (shard + 1) * each)
        if suffix == "tar":
            write_tar(path, ((key, {"bin": rng.randbytes(size), "cls": b"%d" % shard}) for key in keys))
            continue
        rows = [{"id": key, "label": shard, "text": rng.randbytes(size // 2).hex()} for key in keys]
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=1000)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [path.name for path in sorted(folder.iterdir())]


def member_bytes(stream):
    return stream.read()


def rows_of(path):
    for batch in pq.ParquetFile(path).iter_batches(1000):
        yield from batch.to_pylist()


def stages(urls, suffix):
    pipe = IterableWrapper(urls).shuffle().sharding_filter()
    if suffix == "tar":
        pipe = pipe.open_files("b").load_from_tar().map(member_bytes, input_col=1).webdataset()
    elif suffix == "jsonl":
        pipe = pipe.open_files("b").readlines(return_path=False).map(json.loads)
    else:
        pipe = pipe.flatmap(rows_of)
    return pipe.shuffle(buffer_size=BUFFER)


def teach_litdata_http():
    """It downloads only from cloud stores, so it gets a downloader, through its own interface for that."""
    from litdata.streaming import downloader

    class Http(downloader.Downloader):
        def download_file(self, url, path):
            if not os.path.exists(path):
                self._publish_file(urllib.request.urlretrieve(url, self._temp_download_path(path))[0], path)

        async def adownload_file(self, url, path):
            await asyncio.to_thread(self.download_file, url, path)

    downloader.register_downloader("http://", Http)


def batch_sizes(name, urls, suffix, scratch):
    """Each loader shuffles and batches in its workers. Only the sizes leave them, so this times reading."""
    if name in (OURS, STAGES):
        pipe = from_files(urls, shuffle=True, cache_dir=scratch) if name == OURS else stages(urls, suffix)
        service = MultiProcessingReadingService(WORKERS, "fork")
        return SafeDataLoader2(pipe.batch(BATCH).map(len), reading_service=service)
    options = {
        "batch_size": BATCH,
        "num_workers": WORKERS,
        "collate_fn": len,
        "multiprocessing_context": "fork",
    }
    if name == "webdataset":
        import webdataset

        return DataLoader(webdataset.WebDataset(urls, shardshuffle=100).shuffle(BUFFER), **options)
    if name == "litData":
        import litdata

        teach_litdata_http()
        place = litdata.streaming.resolver.Dir(tempfile.mkdtemp(dir=scratch), urls)
        return litdata.StreamingDataLoader(litdata.StreamingDataset(place, shuffle=True), **options)
    import datasets

    builder = {"tar": "webdataset", "jsonl": "json"}.get(suffix, suffix)
    stream = datasets.load_dataset(builder, data_files=urls, split="train", streaming=True)
    return DataLoader(stream.shuffle(seed=0, buffer_size=BUFFER), **options)


def one_epoch(name, urls, suffix, scratch, samples):
    """The seconds from `iter()` to the end."""
    logging.disable(logging.WARNING)
    os.environ["HF_HOME"] = str(scratch)
    loader = batch_sizes(name, urls, suffix, scratch)
    start = time.perf_counter()
    assert sum(loader) == samples, name
    return time.perf_counter() - start


def local(folder, options):
    names, rows = installed(OURS, STAGES, "webdataset", "Hugging Face"), []
    workloads = [
        ("tar", 1000, 64_000),
        ("tar", 100_000, 5120),
        ("jsonl", 1000, 128_000),
        ("parquet", 1000, 128_000),
    ]
    for suffix, size, samples in workloads:
        samples //= options.divisor
        data = folder / f"{suffix}-{size}"
        urls = [str(data / name) for name in write_shards(data, suffix, samples, size)]
        readers = [name for name in names if suffix == "tar" or name != "webdataset"]
        job = urls, suffix, folder, samples
        times = interleaved(options.rounds, readers, lambda name, job=job: fresh(one_epoch, name, *job))
        speeds = [spread(ratios(times[name], times[OURS])) if name in times else "" for name in names[1:]]
        rows.append(
            [f"{suffix}, {size // 1000} KB", f"{samples / statistics.median(times[OURS]):,.0f}", *speeds]
        )
    print_table(["Local files", "Samples a second", *(f"Over {name}" for name in names[1:])], rows)


def convert_for_litdata(folder, samples, size):
    """It reads only its own format."""
    from litdata.streaming.cache import Cache

    folder.mkdir()
    cache, rng = Cache(str(folder), chunk_size=samples // SHARDS), random.Random(0)
    for key in range(samples):
        cache[key] = {"bin": rng.randbytes(size), "cls": key}
    cache.done()
    cache.merge()


def make_index(urls, scratch):
    from_files(urls, cache_dir=scratch)


def http(folder, options):
    size, samples, rows = 50_000, 5120 // options.divisor, []
    with serving(folder, LATENCY, RATE) as server:
        urls = {
            suffix: [
                f"{server.url}/{suffix}/{name}"
                for name in write_shards(folder / suffix, suffix, samples, size)
            ]
            for suffix in ("tar", "jsonl", "parquet")
        }
        runs = [*((OURS, suffix) for suffix in urls), *((name, "tar") for name in installed("webdataset"))]
        if installed("litData"):
            fresh(convert_for_litdata, folder / "litdata", samples, size)
            urls["litdata"] = f"{server.url}/litdata"
            runs.append(("litData", "litdata"))
        for suffix in "tar", "jsonl", "parquet":
            fresh(make_index, urls[suffix], folder)

        def measure(run):
            server.take_bytes()
            seconds = fresh(one_epoch, run[0], urls[run[1]], run[1], folder, samples)
            stored = sum(path.stat().st_size for path in (folder / run[1]).iterdir())
            return seconds, stored / seconds / RATE, server.take_bytes() / stored

        results = {
            run: list(zip(*found, strict=True))
            for run, found in interleaved(options.rounds, runs, measure).items()
        }
    for run, (seconds, link, fetched) in results.items():
        rows.append(
            [
                ", ".join(run),
                spread(link, ".0%"),
                spread(fetched),
                spread(ratios(seconds, results[runs[0]][0])),
            ]
        )
    title = f"HTTP, {LATENCY * 1000:.0f} ms and {RATE / 1e6:.0f} MB/s"
    print_table(
        [title, "Share of the link", "Times each byte is fetched", "Time over from_files on tar"], rows
    )


def first_batch(pattern, scratch, workers):
    start = time.perf_counter()
    pipe = from_files(pattern, shuffle=True, cache_dir=scratch).batch(BATCH)
    loader = SafeDataLoader2(pipe, reading_service=MultiProcessingReadingService(workers, "fork"))
    assert len(next(iter(loader))) == BATCH
    return time.perf_counter() - start, len(pipe.datapipe)


def peak_memory(pattern, scratch, samples):
    """The megabytes that indexing and one stream's reading add to a process."""
    before = psutil.Process().memory_info().rss
    loader = SafeDataLoader2(from_files(pattern, shuffle=True, cache_dir=scratch))
    assert sum(1 for _ in zip(range(samples), loader, strict=False)) == samples
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def scale(folder, options):
    """The files are links to a few real ones, and the index repeats the entries of those."""
    files, data, rows = 100_000 // options.divisor, folder / "many", []
    data.mkdir()
    entries = []
    for number in range(files):
        path = data / f"{number:06}.jsonl"
        if number % 10_000 == 0:
            path.write_text("".join(json.dumps({"id": n, "text": "x" * 1000}) + "\n" for n in range(10_000)))
            real = index.Index([str(path)], str(folder / "few")).entries[0]
        else:
            os.link(real.file.url, path)
        entries.append(real._replace(file=access.describe(str(path))))
    (data / index.NAME).write_bytes(index._packed(entries, f"{data}/"))
    seconds, samples = fresh(first_batch, f"{data}/*.jsonl", folder, WORKERS)
    memory = fresh(peak_memory, f"{data}/*.jsonl", folder, 500_000 // options.divisor)
    rows.append([f"{files:,} files, {samples:,} samples", f"{seconds:.1f}", f"{memory:.0f}"])

    rng, members = random.Random(0), 100 // options.divisor
    text = "".join(json.dumps({"text": rng.randbytes(2000).hex()}) + "\n" for _ in range(9000))
    member, path = gzip.compress(text.encode(), 1), folder / "large.jsonl.gz"
    with path.open("wb") as file:
        file.writelines([member] * members)
    memory = fresh(peak_memory, path, folder, 9000 * members)
    seconds, _ = fresh(first_batch, path, folder, 0)
    rows.append([f"One .jsonl.gz of {path.stat().st_size / 1e9:.1f} GB", f"{seconds:.1f}", f"{memory:.0f}"])
    print_table(["Indexed data", "Seconds to the first batch", "Peak MB of one stream, with the index"], rows)


CLASSES, FEATURES = 64, 32


def points(count, seed):
    """Overlapping clouds, sorted by class."""
    centres = np.random.RandomState(0).randn(CLASSES, FEATURES)
    labels = np.repeat(np.arange(CLASSES), count)
    noise = np.random.RandomState(seed).randn(len(labels), FEATURES)
    return (centres[labels] + 1.5 * noise).astype(np.float32), labels


def decode(sample):
    return np.frombuffer(sample["bin"], np.float32).copy(), int(sample["cls"])


def train(name, urls, scratch, count, seed):
    """The accuracy after one epoch, and the mean number of classes in a batch."""
    torch.manual_seed(seed)
    if name == OURS:
        pipe = from_files(urls, shuffle=True, cache_dir=scratch).map(decode).batch(BATCH).collate()
        loader = SafeDataLoader2(pipe, reading_service=MultiProcessingReadingService(WORKERS, "fork"))
        loader.seed(seed)
    elif name == "webdataset":
        import webdataset

        dataset = webdataset.WebDataset(urls, shardshuffle=100, seed=seed).shuffle(BUFFER).map(decode)
        loader = DataLoader(dataset, BATCH, num_workers=WORKERS, multiprocessing_context="fork")
    else:
        loader = DataLoader(list(zip(*points(count, 1), strict=True)), BATCH, shuffle=True)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES)
    )
    optimizer, spans = torch.optim.SGD(model.parameters(), 0.1), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, count * CLASSES // BATCH)
    for features, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        schedule.step()
        spans.append(len(labels.unique()))
    features, labels = map(torch.from_numpy, points(200, 2))
    return (model(features).argmax(1) == labels).float().mean().item(), statistics.mean(spans)


def accuracy(folder, options):
    count = 1000 // options.divisor
    features, urls = points(count, 1)[0], [str(folder / f"class-{label:02}.tar") for label in range(CLASSES)]
    for label, url in enumerate(urls):
        keys = range(label * count, (label + 1) * count)
        write_tar(url, ((key, {"bin": features[key].tobytes(), "cls": b"%d" % label}) for key in keys))
    rows = []
    for name in installed("A full shuffle", OURS, "webdataset"):
        results = [fresh(train, name, urls, folder, count, seed) for seed in range(options.rounds)]
        accuracies, spans = zip(*results, strict=True)
        rows.append([name, spread(accuracies, ".1%"), spread(spans, ".1f")])
    print_table(
        [f"{CLASSES} shards, one class each", "Test accuracy", f"Classes in a batch of {BATCH}"], rows
    )


def main():
    parts = {part.__name__: part for part in (local, http, scale, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one round on an eighth of the data")
    options = parser.parse_args()
    options.divisor, options.rounds = (8, 1) if options.quick else (1, options.rounds)
    os.environ.update(TQDM_DISABLE="1", PYTHONWARNINGS="ignore", HF_HUB_OFFLINE="1")
    CONTEXT.set_forkserver_preload(["safeloader.sources.files.pipe", "pyarrow.parquet", "pyarrow.compute"])
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
