"""The time to the first batch of a resume beside StatefulDataLoader and Grain, and what saving costs."""

import argparse
import statistics
import sys

from benchmarks import workloads
from benchmarks.harness import interleaved, print_table, spread
from benchmarks.runner import Runner, peers_python

OURS = "safeloader"
COST, BATCH_SIZE = 0.001, 32  # Seconds of CPU time for each sample, and samples in a batch.
PERCENTAGES = (1, 50, 99)


def position(ours, options):
    batches = round(options.seconds * workloads.WORKERS / COST / BATCH_SIZE)
    work = (batches * BATCH_SIZE, BATCH_SIZE, COST)
    places = [max(1, min(batches * percentage // 100, batches - 2)) for percentage in PERCENTAGES]
    labels = ["A fresh start", *(f"{each}%" for each in PERCENTAGES), f"The start of epoch {options.epoch:,}"]
    with Runner(peers_python(), "benchmarks.peers") as peers:
        runners = {"StatefulDataLoader": peers, "Grain": peers, OURS: ours}
        saved = {
            name: [
                (None, None, None),
                *runner.once("save", name, *work, 0, places),
                *runner.once("save", name, *work, options.epoch, [1]),
            ]
            for name, runner in runners.items()
        }

        def first_batch(name, row):
            state, expected, _ = saved[name][row]
            seconds, batch = runners[name].once("resume", name, *work, state)
            assert state is None or batch == expected, f"{name} resumed at another batch"
            return seconds

        names = [OURS, "StatefulDataLoader", "Grain"]
        times = [
            interleaved(options.rounds, names, lambda name, row=row: first_batch(name, row))
            for row in range(len(labels))
        ]
    rows = [[label, *map(spread, found.values())] for label, found in zip(labels, times, strict=True)]
    print_table(["Seconds to the first batch at", *names], rows)
    last = len(PERCENTAGES)
    reading = saved[OURS][last][2]
    share = statistics.median(times[last][OURS]) / reading
    print(f"\nAt 99% that is {share:.1%} of the {reading:.1f} s that reading took. The goal is under 2%.")


def state(ours, options):
    rows = []
    for paths, workers in (10_000, 0), (10_000, 2), (1_000_000, 2), (10_000, 8):
        job = ours.start("saving_cost", paths, workers)
        microseconds, sizes = zip(*(ours.next(job) for _ in range(options.rounds)), strict=True)
        ours.stop(job)
        rows.append([f"{paths:,}", workers, spread(microseconds, ",.0f"), f"{max(sizes) / 1000:.1f}"])
    print_table(["Paths", "Workers", "`state_dict(include_datapipe=False)`, µs", "Pickled, KB"], rows)


def main():
    parts = {part.__name__: part for part in (position, state)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60, help="of an epoch")
    parser.add_argument("--epoch", type=int, default=1000, help="the late epoch to resume in")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="just these tables")
    options = parser.parse_args()
    with Runner(sys.executable, "benchmarks.loaders") as ours:
        for name in options.only:
            parts[name](ours, options)


if __name__ == "__main__":
    main()
