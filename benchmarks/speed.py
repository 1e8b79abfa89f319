"""Items per second beside DataLoader, webdataset, torchdata.nodes, Grain, SPDL and DataLoader2.

The peers are installed in .venv/peers. The workloads, by their names for --only:

- rows, rows-1024: four light maps make a dict of four numbers. Batches of 256 or 1,024 are collated.
- tar: shards of 1,000 samples, each a text of 209 bytes and a label. They are decoded, shuffled in a buffer
  of 1,000, and collated in batches of 64.
- dicts: a string and 64 ints, not batched.
- jpegs: files with 256x256 windows of scikit-learn's two photographs are decoded, cropped and collated in
  batches of 32.
- waiting: each read sleeps for 10 ms. A loader may have 64 reads open, so 200 batches of 32 a second is the
  ceiling.
- large: a uint8 tensor of 32x3x224x224 for each item.
- one-of-16: the rows, from one shard of a shuffled range, with no workers.

The set-ups that are tried:

- safeloader: 2 forked workers, or none. `threadpool_map` for the waiting, and without workers also for the
  JPEGs and the large tensors. DataLoader2 gets the same pipe with 2 workers.
- Plain loop: the functions and `default_collate`, called in one thread.
- Bare workers: 2 processes that only make each item and copy it into shared memory.
- DataLoader: a map-style dataset and 2 persistent workers. For the waiting, 16 workers, or threads in
  `__getitems__`.
- webdataset: batches are made in the 2 workers of a DataLoader.
- torchdata.nodes: `ParallelMapper` over whole batches or shards, or with `prebatch=256`, in 1 or 2 threads or
  2 processes. Snapshots are off. For the waiting, 64 threads.
- Grain: a `MapDataset`, with `mp_prefetch` in 2 workers or without. It has reading threads only where the
  work releases the GIL. Its batches stay NumPy arrays, except the large ones. It has no tar reader.
- SPDL: a pipeline over whole batches, shards or 256 items, in 1 or 2 threads, with its own tar parser. For
  the waiting, 64 threads.

Peers get the four maps as one function. nodes and SPDL have no shuffle buffer, so they shuffle each shard.

Each set-up runs in a process of its own, and its first 8 items are checked. One trial picks each loader's
fastest set-up. The loaders then take turns, while the others' processes are stopped. A turn first uses up
what was prefetched, and is then timed for --seconds, or twice that for the JPEGs. The loop does nothing with
the items. glibc is told to keep freed memory, because whether it does so otherwise changes the speed of large
items severalfold, by chance.
"""

import argparse
import statistics
import sys
import tempfile

from benchmarks import workloads
from benchmarks.harness import interleaved, print_table, ratios, spread
from benchmarks.runner import Runner, peers_python

OURS, NO_WORKERS = "safeloader", "safeloader, no workers"
PEERS = ["DataLoader", "webdataset", "nodes, threads", "nodes, processes", "Grain", "SPDL"]
COLUMNS = [OURS, NO_WORKERS, "Plain loop", "Bare workers", *PEERS, "DataLoader2"]
EITHER = [OURS, NO_WORKERS]
# A workload, our set-ups, those to beat, and the ratio to reach. The fastest of each list counts.
GOALS = [
    ("rows", EITHER, ["DataLoader"], 2),
    ("rows", EITHER, PEERS, 1),
    ("rows-1024", EITHER, ["DataLoader"], 1.5),
    ("rows-1024", EITHER, PEERS, 1),
    ("rows", [NO_WORKERS], ["Plain loop"], 0.7),
    ("tar", EITHER, ["webdataset"], 1.5),
    ("tar", EITHER, PEERS, 1),
    ("one-of-16", [OURS], ["`optimize=False`"], 8),
    ("dicts", EITHER, PEERS, 1),
    ("jpegs", EITHER, PEERS, 0.97),
    ("jpegs", [OURS], ["Bare workers"], 0.9),
    ("waiting", EITHER, PEERS, 1),
    ("large", EITHER, PEERS, 1),
    ("large", [OURS], ["nodes, threads"], 1),
    ("large", [OURS], ["Bare workers"], 0.9),
]


def measure(name, folder, runners, options):
    """Each loader's fastest set-up, and its rate in each round. The trial that picks it is not counted."""
    seconds = options.seconds * (2 if name == "jpegs" else 1)  # It has few items a second.
    trials = {}
    for runner in runners:
        for loader, setup in runner.once("list_setups", name, folder):
            print(f"{name}: {loader} ({setup})", file=sys.stderr)
            job = runner.start("speed", name, folder, (loader, setup), seconds)
            trials.setdefault(loader, []).append((runner.next(job), job, runner, setup))
    best = {loader: max(tried)[1:] for loader, tried in trials.items()}
    rates = interleaved(options.rounds, list(best), lambda loader: best[loader][1].next(best[loader][0]))
    for tried in trials.values():
        for _, job, runner, _ in tried:
            runner.stop(job)
    return rates, {loader: best[loader][2] for loader, tried in trials.items() if len(tried) > 1}


def fastest(rates, loaders):
    return max((each for each in loaders if each in rates), key=lambda each: statistics.median(rates[each]))


def print_results(measured, chosen, titles):
    def cell(rates, loader):
        return f"{statistics.median(rates[loader]):,.0f}" if loader in rates else ""

    def over_upstream(rates):
        return spread(ratios(rates[OURS], rates["DataLoader2"]), ",.1f")

    rows = [
        [titles[name], *(cell(rates, loader) for loader in COLUMNS), over_upstream(rates)]
        for name, rates in measured.items()
        if "DataLoader2" in rates
    ]
    print_table(["Items per second", *COLUMNS, "Over DataLoader2"], rows)
    rows = []
    for name, ours, theirs, goal in (each for each in GOALS if each[0] in measured):
        rates = measured[name]
        mine, other = fastest(rates, ours), fastest(rates, theirs)
        found = ratios(rates[mine], rates[other])
        against = f"The best peer: {other}" if theirs is PEERS else other
        met = "Yes" if round(statistics.median(found), 2) >= goal else "No"
        rows.append([titles[name], mine, against, spread(found), goal, met])
    print_table(["Workload", "Ours", "Against", "Ratio", "Goal", "Met"], rows)
    rows = [
        [titles[name], "; ".join(f"{loader}: {setup}" for loader, setup in setups.items())]
        for name, setups in chosen.items()
        if setups
    ]
    print_table(["Workload", "Fastest set-ups, where several were tried"], rows)


def main():
    titles = {name: workload.title for name, workload in workloads.workloads("").items()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7, help="of each measurement")
    parser.add_argument(
        "--only", nargs="+", choices=titles, default=list(titles), help="just these workloads"
    )
    options = parser.parse_args()
    measured, chosen = {}, {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Runner(peers_python(), "benchmarks.peers") as peers,
        Runner(sys.executable, "benchmarks.loaders") as ours,
    ):
        if "tar" in options.only:
            workloads.write_shards(folder)
        if "jpegs" in options.only:
            workloads.write_jpegs(folder)
        ours.once("list_setups", "rows", folder)  # Waits for its imports, which would slow the first trial.
        for name in options.only:
            measured[name], chosen[name] = measure(name, folder, [peers, ours], options)
    print_results(measured, chosen, titles)


if __name__ == "__main__":
    main()
