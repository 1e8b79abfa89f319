"""Many streams on few workers, a resume on another cluster, and reads that are now and then slow."""

import argparse
import itertools
import os
import pickle
import random
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from safeloader import (
    DistributedReadingService,
    MultiProcessingReadingService,
    SafeDataLoader2,
    SequentialReadingService,
    from_dataset,
)

from torchdata.datapipes.iter import IterableWrapper

from benchmarks import workloads
from benchmarks.harness import fresh, in_fresh_processes, interleaved, keep, print_table, ratios, spread
from benchmarks.loaders import make_pipe

ROUNDS = 5
MANY = 64
WARM_UP, TIMED = 48, 96  # Batches of all ranks together, after a resume.
# The saved topology and the new one, each as ranks and workers per rank, and `num_streams`.
MOVES = [((2, 2), (1, 2), None), ((3, 2), (2, 2), None), ((2, 1), (2, 3), None), ((2, 1), (2, 3), 6)]


def with_streams(pipe, streams, workers=workloads.WORKERS):
    service = MultiProcessingReadingService(workers, "fork")
    return SafeDataLoader2(pipe, reading_service=service, num_streams=streams)


def rate(name, folder, streams):
    """Over whole rounds of the streams, whose items arrive in bursts."""
    keep(loader := with_streams(make_pipe(name, folder), streams))
    items, count = iter(loader), MANY * (4 if name == "jpegs" else 256)
    list(itertools.islice(items, count // 2))
    start = time.perf_counter()
    for _ in itertools.islice(items, count):
        pass
    return count / (time.perf_counter() - start)


SOURCES = {
    "A million paths": lambda: IterableWrapper([f"/data/{n}.jpg" for n in range(10**6)]).sharding_filter(),
    "An array of 200 MB": lambda: IterableWrapper(np.ones((50_000, 1000), "float32")).sharding_filter(),
    "A dataset of 200 MB": lambda: from_dataset(torch.utils.data.TensorDataset(torch.ones(50_000, 1000))),
}


def megabytes(source, streams):
    keep(loader := with_streams(SOURCES[source]().header(8), streams))
    list(itertools.islice(loader, 2 * streams))
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(each.memory_full_info().pss for each in processes) / 1e6


def with_draws(index):
    return index, random.random(), np.random.rand(), torch.rand(()).item()


def state_bytes(function):
    pipe = IterableWrapper(range(workloads.ENDLESS)).shuffle(buffer_size=100).sharding_filter().map(function)
    with with_streams(pipe, MANY) as loader:
        list(itertools.islice(loader, MANY * 300))
        return len(pickle.dumps(loader.state_dict(include_datapipe=False)))


def many_streams():
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_jpegs(folder)
        rows = []
        for name in "rows", "jpegs":
            rates = interleaved(ROUNDS, [MANY, 2], partial(fresh, rate, name, folder))
            speeds = (f"{statistics.median(each):,.0f}" for each in rates.values())
            rows.append([workloads.workloads(folder)[name].title, *speeds, spread(ratios(*rates.values()))])
    print_table(["Batches per second", f"{MANY} streams", "2 streams", "Ratio"], rows)
    sizes = {source: [fresh(megabytes, source, streams) for streams in (4, MANY)] for source in SOURCES}
    rows = [[source, f"{(many - few) / (MANY - 4):.2f}"] for source, (few, many) in sizes.items()]
    print_table(["Source", "MB for each further stream"], rows)
    functions = {"No draws": str, "Draws from all three global generators": with_draws}
    rows = [[name, f"{fresh(state_bytes, each) / MANY / 1000:.1f}"] for name, each in functions.items()]
    print_table(["Map", "KB of the state for each stream"], rows)


def read_on(rank, topology, streams, folder, state):
    """Batches per second of all ranks, and a state from the middle of the epoch."""
    ranks, workers = topology
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    pipe = IterableWrapper(range(workloads.ENDLESS)).sharding_filter().map(workloads.wait_and_read)
    service = SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(workers, "fork")
    )
    with SafeDataLoader2(pipe.batch(2).collate(), reading_service=service, num_streams=streams) as loader:
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        list(itertools.islice(batches, WARM_UP // ranks))
        start = time.perf_counter()
        list(itertools.islice(batches, TIMED // ranks))
        speed = TIMED / (time.perf_counter() - start)
        state = loader.state_dict(include_datapipe=False)
        dist.barrier()
    return speed, state


def run_on(topology, streams, state=None):
    with tempfile.TemporaryDirectory() as folder:
        calls = ((rank, topology, streams, folder, state) for rank in range(topology[0]))
        results = in_fresh_processes(read_on, *calls)
    return min(speed for speed, _ in results), results[0][1]


def moves():
    rows = []
    for saved, new, streams in MOVES:
        runs = {"resumed": (new, streams, run_on(saved, streams)[1]), "fresh": (new, None)}
        rates = interleaved(3, list(runs), lambda name, runs=runs: run_on(*runs[name])[0])
        topologies = (f"{ranks} x {workers}" for ranks, workers in (saved, new))
        rows.append([*topologies, streams or "", spread(ratios(*rates.values()))])
    print_table(["Saved on", "Resumed on", "`num_streams`", "Speed over a new run there"], rows)


class SometimesSlow(Dataset):
    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        time.sleep(0.5 if random.Random(index).random() < 1 / 200 else 0.0005)
        return index


def with_slow_reads(name):
    warnings.simplefilter("ignore")  # torch says that 8 workers are too many for 2 cores.
    if name == "safeloader":
        loader = with_streams(from_dataset(SometimesSlow(), batch_size=16).collate(), None, workers=8)
    else:
        loader = DataLoader(SometimesSlow(), 16, num_workers=8, in_order=name == "in order")
    keep(items := iter(loader), loader)
    workloads.rate_of(items, 5)
    return workloads.rate_of(items, 20)


def slow_reads():
    rates = interleaved(1, ["safeloader", "in order", "in any order"], partial(fresh, with_slow_reads))
    rows = [
        [f"`DataLoader`, {name}", f"{rates['safeloader'][0] / rates[name][0]:.2f}"]
        for name in list(rates)[1:]
    ]
    print_table([f"Our {rates['safeloader'][0]:.0f} batches per second, over", "Ratio"], rows)


PARTS = {"many": many_streams, "moves": moves, "slow-reads": slow_reads}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    for part in [only] if only else PARTS:
        PARTS[part]()
