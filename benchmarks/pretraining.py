"""Tokens per second of mixing and packing beside Grain and Zephon, and what a mix of many sources costs."""

import argparse
import importlib.util
import time
from itertools import islice

import numpy as np
import torch

from safeloader import SafeDataLoader2, from_dataset, mix, pack

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer

from benchmarks.harness import fresh, interleaved, print_table, ratios, seconds, spread

OURS = "safeloader"
WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
LENGTH, BATCH_SIZE, DOCUMENTS = 2048, 8, 10_000


def corpora(kind):
    """Documents of about 400 tokens, none longer than a row, as NumPy arrays or as a tokenizer's lists."""
    generator = np.random.default_rng(0)

    def document():
        size = min(int(generator.lognormal(5.5, 1)) + 1, LENGTH)
        tokens = generator.integers(50_000, size=size, dtype=np.int32)
        return tokens.tolist() if kind == "lists" else tokens

    return {name: [document() for _ in range(DOCUMENTS)] for name in WEIGHTS}


def ours(data, split):
    sources = {name: from_dataset(documents, shuffle=True) for name, documents in data.items()}
    rows = pack(mix(sources, WEIGHTS, size=len), LENGTH, split=split)
    return (batch["input_ids"] for batch in SafeDataLoader2(rows.batch(BATCH_SIZE).collate()))


class Packer(IterDataPipe):
    """The stage that a user writes in place of `pack`. It makes no positions."""

    def __init__(self, documents):
        self.documents = documents

    def __iter__(self):
        tokens = []
        for document in self.documents:
            tokens += document if type(document) is list else document.tolist()
            while len(tokens) >= LENGTH:
                row, tokens = tokens[:LENGTH], tokens[LENGTH:]
                yield torch.tensor(row)


def own_packer(data, split):
    sources = {from_dataset(data[name], shuffle=True).cycle(): weight for name, weight in WEIGHTS.items()}
    return iter(SafeDataLoader2(Packer(SampleMultiplexer(sources, seed=0)).batch(BATCH_SIZE).collate()))


def with_grain(data, split):
    import grain

    sources = [grain.MapDataset.source(data[name]).shuffle(seed=0).repeat() for name in WEIGHTS]
    mixed = grain.MapDataset.mix(sources, list(WEIGHTS.values()))
    documents = mixed.map(lambda tokens: {"input_ids": np.asarray(tokens)})
    # Its manual advises no threads for data in memory.
    documents = documents.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    lengths = {"input_ids": LENGTH}
    if split:
        rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct=lengths)
    else:
        rows = grain.experimental.FirstFitPackIterDataset(
            documents, length_struct=lengths, num_packing_bins=64
        )
    return (batch["input_ids"] for batch in rows.batch(BATCH_SIZE))


def with_zephon(data, split):
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    datasets = [
        Dataset.from_dict(name, {0: InMemoryShard([{"input_ids": tokens} for tokens in documents])})
        for name, documents in data.items()
    ]
    work = StaticMixtureWorkSource(datasets, MixtureSpec(WEIGHTS), seed=0, exhausted_policy="repeat")
    how = {"algorithm": "wrap"} if split else {"num_bins": 64, "pad_token_id": 0}
    pipeline = Pipeline(work).pack_flat(LENGTH, **how).batch(BATCH_SIZE)
    return (batch.to_training()["input_ids"] for batch in pipeline)


LOADERS = {OURS: ours, "Grain": with_grain, "Zephon": with_zephon, "A user's Packer": own_packer}


def tokens_per_second(name, kind, split, duration):
    torch.set_num_threads(1)
    batches = LOADERS[name](corpora(kind), split)
    # The start of an endless run does not count.
    for batch in islice(batches, int(300 * min(duration, 1)) + 1):
        assert tuple(batch.shape) == (BATCH_SIZE, LENGTH)
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration:
        next(batches)
        count += 1
    return count * BATCH_SIZE * LENGTH / elapsed


def packing(options):
    missing = [name for name in ("Grain", "Zephon") if not importlib.util.find_spec(name.lower())]
    peers, rows = [name for name in LOADERS if name not in (OURS, *missing)], []
    for kind, split in ("arrays", True), ("lists", True), ("arrays", False):
        names = [name for name in (OURS, *peers) if split or LOADERS[name] is not own_packer]
        speeds = interleaved(
            options.rounds,
            names,
            lambda name, case=(kind, split): fresh(tokens_per_second, name, *case, options.seconds),
        )
        cells = [spread(ratios(speeds[OURS], speeds[name])) if name in speeds else "" for name in peers]
        rows.append([f"{kind}, split={split}", spread([each / 1e6 for each in speeds[OURS]], ".1f"), *cells])
    print_table(["Documents", "Million tokens a second", *(f"Over {name}" for name in peers)], rows)
    if missing:
        print(f"\nNot installed: {', '.join(missing)}")


def cost_of_sources(count, samples):
    """Microseconds for an item, and seconds from making a loader to the first item of a resume."""

    def loader():
        share = range(samples // count)
        sources = {str(n): IterableWrapper(share).shuffle().sharding_filter() for n in range(count)}
        return SafeDataLoader2(mix(sources, {name: 1 + int(name) % 3 for name in sources}))

    def resume():
        second = loader()
        second.load_state_dict(state)
        assert next(iter(second)) == expected

    first = loader()
    items = iter(first)
    next(items)
    reading = seconds(lambda: sum(islice(items, samples)))
    state, expected = first.state_dict(include_datapipe=False), next(items)
    return reading / samples * 1e6, seconds(resume)


def sources(options):
    samples = int(options.seconds * 300_000)
    found = interleaved(options.rounds, [10, 1000], lambda count: fresh(cost_of_sources, count, samples))
    costs = {count: [cost for cost, _ in results] for count, results in found.items()}
    rows = [
        [f"{count:,}", spread(costs[count]), spread(ratios(costs[count], costs[10])), spread(resumes)]
        for count, results in found.items()
        for resumes in [[resume for _, resume in results]]
    ]
    print_table(["Sources", "µs for an item", "Over 10 sources", "Seconds to resume"], rows)


def main():
    parts = {part.__name__: part for part in (packing, sources)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of each measurement")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="just these tables")
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
