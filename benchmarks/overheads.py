"""What marks, `loader.stats` and origins cost, against the same loader with each one taken out."""

import argparse
import math
import statistics
import sys
import tempfile

from benchmarks import workloads
from benchmarks.harness import interleaved, print_table, ratios
from benchmarks.runner import Runner

CONTROL = "Nothing, as a control"
# A feature, the workloads in which it does anything, the turns that are left out, and the most it may cost.
GOALS = [
    ("Marks", ["rows", "tar", "dicts"], 0, "3%"),
    ("Marks", ["tar"], 20, "3%"),
    ("`loader.stats`", ["rows", "dicts"], 0, "2%"),
    ("Origins", ["tar"], 0, "3%"),
    (CONTROL, ["tar"], 0, ""),
]


def cost(runner, feature, name, left_out, folder, options):
    """The share of the speed that is lost, from new pairs of processes, since no two are equally fast."""
    costs = []
    for _ in range(options.pairs):
        jobs = [
            runner.start("speed", name, folder, options.workers, removed, options.seconds)
            for removed in (None, feature)
        ]
        rates = interleaved(left_out + options.turns, jobs, runner.next)
        for job in jobs:
            runner.stop(job)
        costs.append(1 - statistics.median(ratios(*rates.values())[left_out:]))
    error = 2 * statistics.stdev(costs) / math.sqrt(len(costs))
    return f"{statistics.mean(costs):.1%} ± {error:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8, help="of processes")
    parser.add_argument("--turns", type=int, default=10, help="of each process")
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn")
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Runner(sys.executable, "benchmarks.baselines") as runner:
        workloads.write_shards(folder)
        titles = {name: workload.title for name, workload in workloads.workloads(folder).items()}
        rows = [
            [
                f"{feature}, after {left_out} turns" if left_out else feature,
                titles[name],
                cost(runner, feature, name, left_out, folder, options),
                goal,
            ]
            for feature, names, left_out, goal in GOALS
            for name in names
        ]
    print_table(["Cost of", "Workload", "Speed lost", "Goal"], rows)


if __name__ == "__main__":
    main()
