"""What the lint costs, beside what a loader has to do anyway."""

import copy
import sys
import tempfile
import time
from pathlib import Path

from safeloader import MultiProcessingReadingService, SafeDataLoader2, lint

from torchdata.datapipes.iter import FileLister, IterableWrapper

WORKERS = MultiProcessingReadingService(num_workers=2)


def decode(sample):
    return sample


def milliseconds(action, repeats=7):
    """The best of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def example_pipe(folder):
    for shard in range(7):
        Path(folder, f"{shard}.tar").touch()
    shards = FileLister(folder, "*.tar").shuffle().sharding_filter()
    return shards.open_files("b").load_from_tar().webdataset().map(decode).batch(32).collate()


def worker_start():
    """From iter() to the first item, on a pipe that has no work to do."""
    times = []
    for _ in range(5):
        pipe = IterableWrapper(range(2)).sharding_filter()
        with SafeDataLoader2(pipe, reading_service=WORKERS, strictness="off") as loader:
            times.append(milliseconds(lambda loader=loader: next(iter(loader)), repeats=1))
    return min(times)


def chain(stages):
    pipe = IterableWrapper(range(100)).shuffle().sharding_filter()
    for _ in range(stages - 3):
        pipe = pipe.map(decode)
    return pipe


def diamonds(stages):
    pipe = chain(4)
    for _ in range(stages // 4 - 1):
        left, right = pipe.fork(2)
        pipe = left.zip(right)
    return pipe


def lint_time(pipe):
    return milliseconds(lambda: lint(pipe, WORKERS))


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            ("the example's pipe", lint_time(example_pipe(folder)), "starting 2 workers", worker_start(), 1)
        ]
    # Ten times the stages may take ten times as long, with some room for noise.
    for name, shape in (("chain", chain), ("diamonds", diamonds)):
        rows.append((f"{name}, 200 stages", lint_time(shape(200)), "20 stages", lint_time(shape(20)), 13))
    paths = [f"/data/train/{index:07}.jpg" for index in range(1_000_000)]
    copying = milliseconds(lambda: copy.deepcopy(paths), repeats=3)
    million = IterableWrapper(paths).shuffle().sharding_filter()
    rows.append(("a million paths", lint_time(million), "copy.deepcopy of them", copying, 0.5))

    print("| Lint of | ms | Against | ms | Ratio | At most |\n|---|---|---|---|---|---|")
    for name, own, against, other, limit in rows:
        print(f"| {name} | {own:.1f} | {against} | {other:.1f} | {own / other:.2f} | {limit} |")
    return int(any(own / other > limit for _, own, _, other, limit in rows))


if __name__ == "__main__":
    sys.exit(main())
