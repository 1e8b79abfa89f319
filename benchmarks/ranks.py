"""What lockstep and the sharing of marks cost at 2, 4 and 8 gloo ranks on this machine."""

import base64
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from safeloader import DistributedReadingService, SafeDataLoader2
from safeloader.ranks.group import ITEMS, MARKS, Ranks
from safeloader.ranks.lockstep import Lockstep

from torchdata.datapipes.iter import IterableWrapper

from benchmarks.harness import in_fresh_processes, print_table, seconds, spread

ROUNDS = 5
ITEMS_PER_RANK = 20_000
MARK_BYTES = 8 * 20_000  # Eight workers, each with the states of all three global generators.
TRAINING_SECONDS = 4


class Marks:
    """Stands for a rank's marks at their largest, and times how long they take to share."""

    def __init__(self):
        self.text = base64.b64encode(os.urandom(MARK_BYTES * 3 // 4)).decode()
        self.costs = []

    def urgent(self):
        return False

    def outgoing(self):
        self.start = time.perf_counter()
        return self.text

    def incoming(self, texts):
        self.costs.append(time.perf_counter() - self.start)


def milliseconds_of_exchange(ranks, activity, content, count):
    dist.barrier()
    return seconds(lambda: [ranks.exchange(activity, content) for _ in range(count)]) / count * 1000


def microseconds_per_item(policy):
    pipe = IterableWrapper(range(ITEMS_PER_RANK))
    service = DistributedReadingService()
    with SafeDataLoader2(pipe, reading_service=service, uneven_ranks=policy, strictness="off") as loader:
        iterator = iter(loader)
        took = seconds(lambda: list(iterator))
        dist.barrier()
    return took / ITEMS_PER_RANK * 1e6


def share_of_time(ranks, duration):
    """The part of a loop's time that goes to sharing marks, once the first share has set the pace."""
    steps = IterableWrapper(range(int(duration * 100))).map(lambda _: time.sleep(0.01))
    lockstep = Lockstep(steps, ranks, "drop")
    marks = lockstep.shared = Marks()
    took = seconds(lambda: list(lockstep))
    return sum(marks.costs[1:-1]) / took, len(marks.costs)


def measure(rank, size, folder, rounds, duration):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    ranks, text = Ranks(range(size), 60), Marks().text
    results = (
        [milliseconds_of_exchange(ranks, ITEMS, [0, 1], 100) for _ in range(rounds)],
        [microseconds_per_item("drop") - microseconds_per_item("keep") for _ in range(rounds)],
        [milliseconds_of_exchange(ranks, MARKS, text, 3) for _ in range(rounds)],
        share_of_time(ranks, duration),
    )
    dist.barrier()
    return results


def main(sizes=(2, 4, 8), rounds=ROUNDS, duration=TRAINING_SECONDS):
    rows = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            calls = [(rank, size, folder, rounds, duration) for rank in range(size)]
            blocks, items, marks, sharing = zip(*in_fresh_processes(measure, *calls), strict=True)
        slowest = (spread(list(map(max, zip(*each, strict=True)))) for each in (blocks, items, marks))
        share = statistics.mean(part for part, _ in sharing)
        rows.append([size, *slowest, f"{share:.2%} ({sharing[0][1]} shares)"])
    print_table(
        [
            "Ranks",
            "Agreeing on a block, ms",
            "Lockstep per item, µs",
            f"Sharing {MARK_BYTES // 1000} KB of marks a rank, ms",
            "Time spent sharing between an epoch's first and last share",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
