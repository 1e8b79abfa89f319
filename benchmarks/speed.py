"""Items per second, beside upstream's DataLoader2, torch's DataLoader and the pipe alone."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from benchmarks import workloads
from benchmarks.harness import fresh, in_fresh_processes, interleaved, keep, print_table, ratios, spread
from benchmarks.workloads import ALONE, JPEGS, OURS, TORCH, UPSTREAM, WORKLOADS, make_loader

CHECKED_ITEMS = 64  # For the JPEGs, one whole pass.


class Result(NamedTuple):
    rate: float
    cpu_per_item: float
    checksum: int


def cpu_seconds():
    """Of this process and its workers."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [me, *me.children(recursive=True)])


def read(items, duration, count):
    """Items read and seconds taken, over `count` items or else `duration` seconds."""
    done, step, start = 0, 8, time.perf_counter()
    while (done < count) if count else (time.perf_counter() - start < duration):
        for _ in itertools.islice(items, step):
            pass
        done += step
        step = max(step, done // 20)
    return done, time.perf_counter() - start


def timed(loader, duration=0, count=0):
    items = iter(loader)
    keep(loader, items)
    checksum = workloads.checksum(items, CHECKED_ITEMS)
    read(items, duration / 4, count // 4)  # Uses up what was prefetched meanwhile, which would come for free.
    cpu = cpu_seconds()
    done, elapsed = read(items, duration, count)
    return Result(done / elapsed, (cpu_seconds() - cpu) / done, checksum)


def measure(name, workload, folder, duration):
    torch.set_num_threads(1)
    make_pipe = WORKLOADS[workload][0]
    loader = make_loader(name, make_pipe(folder) if workload == JPEGS else make_pipe())
    return timed(loader, duration * (3 if workload == JPEGS else 1))  # It has few items a second.


def measure_without_workers(workload, duration):
    """Both in one process, in turns of 10 ms: a machine's speed drifts by more than they differ."""
    readers = {name: iter(make_loader(name, WORKLOADS[workload][0](), 0)) for name in (OURS, ALONE)}
    assert len({workloads.checksum(items, CHECKED_ITEMS) for items in readers.values()}) == 1
    turns = interleaved(int(duration * 50), list(readers), lambda name: read(readers[name], 0.01, 0))
    return [sum(done for done, _ in each) / sum(elapsed for _, elapsed in each) for each in turns.values()]


def measure_rank(name, rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    loader = make_loader(name, workloads.mapped(workloads.text_and_ints, 10**9), 1, distributed=True)
    result = timed(loader, count=100_000 if name == OURS else 1_000)
    dist.barrier()
    return result


def compare(contenders, rounds, measure_one):
    results = interleaved(rounds, contenders, measure_one)
    checksums = {name: {result.checksum for result in each} for name, each in results.items()}
    assert len(set.union(*checksums.values())) == 1, f"the loaders' items differ: {checksums}"
    return results


def rates(results):
    return [result.rate for result in results]


def with_workers(options, folder):
    contenders, measured = [OURS, TORCH, UPSTREAM, ALONE], {}
    for workload in options.only or WORKLOADS:
        measured[workload] = compare(
            contenders,
            options.rounds,
            lambda name, workload=workload: fresh(measure, name, workload, folder, options.seconds),
        )
    rows = [
        [
            workload,
            *(spread(rates(results[name]), ",.0f") for name in contenders),
            spread(ratios(rates(results[OURS]), rates(results[TORCH]))),
            WORKLOADS[workload][1],
            spread(ratios(*([result.cpu_per_item for result in results[name]] for name in (OURS, TORCH)))),
        ]
        for workload, results in measured.items()
    ]
    print_table(["Each item", *contenders, "Speed over torch's", "Goal", "CPU time over torch's"], rows)
    return measured


def without_workers_and_with_ranks(options):
    def on_two_ranks(name):
        with tempfile.TemporaryDirectory() as store:
            return in_fresh_processes(measure_rank, *((name, rank, store) for rank in range(2)))[0]

    def row(label, peer, goal, ours, theirs):
        return [label, spread(ours, ",.0f"), peer, spread(theirs, ",.0f"), spread(ratios(ours, theirs)), goal]

    rows = []
    for workload in list(WORKLOADS)[:2]:
        pairs = [fresh(measure_without_workers, workload, options.seconds) for _ in range(options.rounds)]
        rows.append(row(f"No workers, {workload}", ALONE, 0.9, *zip(*pairs, strict=True)))
    on_ranks = map(rates, compare([OURS, UPSTREAM], options.rounds, on_two_ranks).values())
    rows.append(row("2 ranks of 1 worker, a string and 64 ints", UPSTREAM, 5, *on_ranks))
    print_table(["Case", OURS, "Peer", "Peer's speed", "Ratio", "Goal"], rows)


def plot(measured, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    colours = {OURS: "#1b6ca8", TORCH: "#e08a1e", UPSTREAM: "#b23a48", ALONE: "#b0b0b0"}
    for place, (name, colour) in enumerate(colours.items()):
        values = [rates(results[name]) for results in measured.values()]
        medians = [statistics.median(each) for each in values]
        errors = [[abs(extreme(each) - statistics.median(each)) for each in values] for extreme in (min, max)]
        positions = [row + (place - 1.5) * 0.2 for row in range(len(values))]
        axes.barh(positions, medians, 0.2, xerr=errors, color=colour, label=name, error_kw={"linewidth": 0.8})
    axes.set_yticks(range(len(measured)), list(measured))
    axes.set(xscale="log", xlabel="items per second (median, lowest and highest)", title="2 workers")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each measurement")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="just these, with workers")
    parser.add_argument("--plot", default="speed.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_jpeg_shards(folder)
        plot(with_workers(options, folder), options.plot)
        if not options.only:
            without_workers_and_with_ranks(options)


if __name__ == "__main__":
    main()
