"""Samples per second of `from_dataset(batch_size=...)`, against `.batch()` and against torch's DataLoader."""

import argparse
import tempfile
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

from safeloader import MultiProcessingReadingService, SafeDataLoader2, from_dataset

from benchmarks.harness import fresh, interleaved, print_table, ratios, spread

BATCH = 64
DATASETS = ["A list of integers", "A `TensorDataset`", "A Hugging Face `Dataset`"]
CONTENDERS = ["`batch_size=`", "`.batch()`", "`DataLoader`"]


def write_table(folder, rows):
    import datasets

    datasets.disable_progress_bars()
    columns = {"text": [f"row number {index}" for index in range(rows)], "label": range(rows)}
    datasets.Dataset.from_dict(columns).save_to_disk(folder)


def dataset_of(name, folder, rows):
    if name == DATASETS[0]:
        return list(range(2 * rows))
    if name == DATASETS[1]:
        return TensorDataset(torch.randn(rows, 32), torch.arange(rows))
    import datasets

    return datasets.load_from_disk(folder)


def loader_of(contender, dataset, workers):
    if contender == CONTENDERS[2]:
        forked = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
        return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, **forked)
    if contender == CONTENDERS[0]:
        pipe = from_dataset(dataset, shuffle=True, batch_size=BATCH)
    else:
        pipe = from_dataset(dataset, shuffle=True).batch(BATCH)
    return SafeDataLoader2(
        pipe.collate(), None, MultiProcessingReadingService(workers, "fork") if workers else None
    )


def rates(name, workers, folder, options):
    """Each loader keeps its workers, and has read an epoch before it is timed."""
    dataset = dataset_of(name, folder, options.rows)
    loaders = {contender: loader_of(contender, dataset, workers) for contender in CONTENDERS}

    def epoch(contender):
        start = time.perf_counter()
        for _ in loaders[contender]:
            pass
        return len(dataset) / (time.perf_counter() - start)

    return {name: each[1:] for name, each in interleaved(1 + options.rounds, CONTENDERS, epoch).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=150_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    if options.quick:
        options.rows, options.rounds = 1000, 1
    table = []
    with tempfile.TemporaryDirectory() as folder:
        write_table(folder, options.rows)
        for name in DATASETS:
            for workers in 0, 2:
                ours, *others = fresh(rates, name, workers, folder, options).values()
                table.append(
                    [name, workers, spread(ours, ",.0f"), *(spread(ratios(ours, each)) for each in others)]
                )
    print_table(["Dataset", "Workers", CONTENDERS[0], *(f"Over {each}" for each in CONTENDERS[1:])], table)


if __name__ == "__main__":
    main()
