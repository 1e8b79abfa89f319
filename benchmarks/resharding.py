"""The speed for the rest of an epoch that was saved on another topology, over that of the smaller one."""

import itertools
import os
import statistics
import sys
import tempfile
import time
import warnings

import torch.distributed as dist

from safeloader import (
    DistributedReadingService,
    MultiProcessingReadingService,
    SafeDataLoader2,
    SequentialReadingService,
)

from torchdata.datapipes.iter import IterableWrapper

from benchmarks.harness import in_fresh_processes, interleaved, print_table, ratios, spread
from benchmarks.workloads import ENDLESS, wait_and_read

ROUNDS, BATCH_SIZE = 3, 2
WARM_UP, TIMED = 48, 96  # Batches of all ranks together.
# The saved topology and the new one, each as ranks and workers per rank.
MOVES = [
    ((2, 2), (1, 2)),
    ((1, 2), (2, 2)),
    ((2, 1), (2, 3)),
    ((3, 2), (2, 2)),
    ((4, 0), (1, 2)),
    ((4, 0), (2, 0)),
    ((3, 0), (2, 1)),
    ((3, 0), (2, 0)),
]


def read(rank, topology, folder, state):
    """Batches per second of all ranks, and a state from the middle of the epoch."""
    ranks, workers = topology
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    pipe = IterableWrapper(range(ENDLESS)).sharding_filter().map(wait_and_read).batch(BATCH_SIZE).collate()
    service = SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(workers, "fork")
    )
    with SafeDataLoader2(pipe, reading_service=service) as loader:
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        list(itertools.islice(batches, WARM_UP // ranks))
        start = time.perf_counter()
        list(itertools.islice(batches, TIMED // ranks))
        rate = TIMED / (time.perf_counter() - start)
        state = loader.state_dict(include_datapipe=False)
        dist.barrier()
    return rate, state


def run(topology, state=None):
    with tempfile.TemporaryDirectory() as folder:
        results = in_fresh_processes(read, *((rank, topology, folder, state) for rank in range(topology[0])))
    return min(rate for rate, _ in results), results[0][1]


def main():
    rows = []
    for saved, new in MOVES:
        smaller = min(saved, new, key=lambda topology: topology[0] * max(topology[1], 1))
        runs = {"resumed": (new, run(saved)[1]), "smaller": (smaller,)}
        rates = interleaved(ROUNDS, list(runs), lambda name, runs=runs: run(*runs[name])[0])
        speeds = (f"{statistics.median(each):.0f}" for each in rates.values())
        rows.append(
            [
                *(f"{ranks} x {workers}" for ranks, workers in (saved, new)),
                *speeds,
                spread(ratios(*rates.values())),
            ]
        )
    print_table(["Saved on", "Resumed on", "Batches per second", "On the smaller one", "Ratio"], rows)


if __name__ == "__main__":
    main()
