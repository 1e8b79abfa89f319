"""A linter that cries wolf gets turned off."""

import csv
import itertools
import json
import operator
import os

import pytest
import torch

from safeloader import lint

from torchdata.datapipes.iter import HttpReader, IterableWrapper, SampleMultiplexer
from torchdata.datapipes.map import MapDataPipe, SequenceWrapper

from tests.linting.stages import (
    Custom,
    CustomSharder,
    CustomSource,
    S,
    SeededJitter,
    alarms,
    both,
    copy_path,
    decode,
    fetch,
    files,
    findings_of,
    forked,
    is_even,
    members,
    parity,
    read,
    same,
    train,
)
from tests.support import IP, W, dispatched, sharded

first, second = operator.itemgetter(0), operator.itemgetter(1)

KNOWN_SHAPES = {
    "shuffle shard shuffle": lambda: W(24).shuffle().sharding_filter().shuffle(),
    "shuffle shard batch shuffle": lambda: W(24).shuffle().sharding_filter().batch(2).shuffle(),
    "evaluation": lambda: sharded(24),
    "batch unbatch batch": lambda: sharded(24).batch(4).unbatch().batch(2),
    "batch shard": lambda: W(24).batch(2).sharding_filter(),
    "both branches sharded": lambda: sharded(24).zip(sharded(24)).concat(sharded(8).mux(sharded(8))),
    "sharder after the join": lambda: W(24).concat(W(8)).sharding_filter(),
    "zip_with_map": lambda: sharded(24).zip_with_map(S(24), same),
    "zip_with_iter": lambda: W(24).shuffle().sharding_filter().zip_with_iter(W(24), same),
    "zip with a constant": lambda: W(24).shuffle().sharding_filter().zip(IterableWrapper(["label"]).cycle()),
    "fork zip": lambda: forked(sharded(24), lambda a, b: a.zip(b.map(same))),
    "concat with itself": lambda: both(sharded(24), lambda a, b: a.concat(b.map(same))),
    "one map twice": lambda: both(S(24), lambda a, b: a.zip(b)).to_iter_datapipe().sharding_filter(),
    "skipped column": lambda: W(24).enumerate().sharding_filter().unzip(2, columns_to_skip=[0])[0],
    "half of a split": lambda: W(24).random_split({"a": 0.5, "b": 0.5}, 0)[1].shuffle().sharding_filter(),
    "header enumerate": lambda: W(24).header(8).enumerate().sharding_filter(),
    "map shuffle": lambda: S(24).shuffle().sharding_filter(),
    "in_batch_shuffle": lambda: W(24).batch(4).in_batch_shuffle().unbatch().sharding_filter(),
    "seeded multiplexer": lambda: SampleMultiplexer({W(8): 1, W(9): 2}, seed=2**70).sharding_filter(),
    "custom stage with set_seed": lambda: SeededJitter(W(24)).sharding_filter(),
    "cycle shuffle": lambda: W(24).cycle(2).shuffle().sharding_filter(),
    "sharder before dispatch": lambda: dispatched(W(24).shuffle().sharding_filter()).map(same),
    **{
        f"bucketbatch {buckets} {key} {inner}": lambda buckets=buckets, key=key, inner=inner: (
            W(24)
            .shuffle()
            .sharding_filter()
            .shuffle()
            .bucketbatch(2, False, 3, buckets, key, inner)
            .collate()
        )
        for buckets, key, inner in itertools.product((1, 2), (None, sorted), (True, False))
    },
}


def tokens(line):
    return line.split()


def pad(batch):
    return torch.nn.utils.rnn.pad_sequence([torch.ones(len(each)) for each in batch])


def by_length(bucket):
    return sorted(bucket, key=len)


def pack(documents):
    flat = list(itertools.chain.from_iterable(documents))
    return [flat[start : start + 4] for start in range(0, len(flat), 4)]


def stem(item):
    return os.path.splitext(os.path.basename(item[0]))[0]


def is_label(member):
    return member[0].endswith(".cls")


class Packer(Custom):
    def __iter__(self):
        yield from pack(self.source)


class Images(MapDataPipe):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.zeros(3, 8, 8), index


def shards(mask):
    return files(mask).shuffle().sharding_filter()


def lines(paths):
    return paths.open_files().readlines(return_path=False)


def samples(paths):
    return members(paths).webdataset().map(decode)


def downloaded():
    """As torchtext's datasets do it."""
    url = IterableWrapper(["http://localhost/corpus.tar"])
    archive = url.on_disk_cache(filepath_fn=os.path.basename, hash_dict={"corpus.tar": "0"}, hash_type="md5")
    archive = HttpReader(archive).end_caching(mode="wb", same_filepath_fn=True)
    member = members(archive.on_disk_cache(filepath_fn=copy_path)).filter(is_label)
    return member.end_caching(mode="wb", same_filepath_fn=True).open_files(encoding="utf-8")


def images_and_labels():
    images, labels = members(files("*.tar")).demux(2, is_label, buffer_size=-1)
    pairs = images.zip_with_iter(labels.map(read, input_col=1), stem)
    return pairs.shuffle().sharding_filter().map(lambda pair: (pair[0][1].read(), pair[1][1]))


REALISTIC = {
    "tar shards": lambda: samples(shards("*.tar")).batch(32).collate(),
    "tar shards and a sample shuffle": lambda: (
        samples(shards("*.tar")).shuffle(buffer_size=320).batch(32).collate()
    ),
    "tar shards without end": lambda: (
        samples(files("*.tar").cycle().shuffle().sharding_filter()).shuffle().batch(8)
    ),
    "tar shards for evaluation": lambda: samples(files("*.tar").sharding_filter()).batch(32).collate(),
    "tar shards by brace pattern": lambda: samples(
        IterableWrapper(["data/{0..3}.tar"]).shard_expand().shuffle().sharding_filter()
    ),
    "tar members demuxed and paired": images_and_labels,
    "image folder": lambda: shards("*").open_files("b").map(read, input_col=1).batch(8).collate().prefetch(2),
    "map-style images": lambda: (
        Images().shuffle().sharding_filter().map(same).batch(8, drop_last=True).collate()
    ),
    "two views of each image": lambda: (
        forked(Images().shuffle().sharding_filter(), lambda a, b: a.map(first).zip(b.map(first)))
        .batch(8)
        .collate()
    ),
    "csv rows": lambda: (
        files("*.csv").open_files().parse_csv(skip_lines=1).shuffle().sharding_filter().batch(4)
    ),
    "csv dicts": lambda: (
        shards("*.csv")
        .open_files()
        .parse_csv_as_dict(quoting=csv.QUOTE_NONE)
        .map(int, input_col="x")
        .shuffle()
        .batch(4)
        .collate()
    ),
    "csv columns": lambda: shards("*.csv").open_files().parse_csv_as_dict().batch(4).rows2columnar(["x"]),
    "csv split": lambda: (
        train(files("*.csv").open_files().parse_csv(skip_lines=1), total_length=12)
        .shuffle()
        .sharding_filter()
    ),
    "json lines": lambda: lines(shards("*.jsonl")).map(json.loads).filter(bool).shuffle().batch(4).collate(),
    "json files": lambda: shards("*.json").open_files().parse_json_files().flatmap(second).shuffle().batch(4),
    "gzipped text": lambda: (
        shards("*.gz").open_files("b").decompress("gzip").readlines(decode=True).shuffle()
    ),
    "download, cache and extract": lambda: (
        downloaded().parse_csv().shuffle().sharding_filter().batch(8).collate()
    ),
    "the same, shuffled on request": lambda: (
        downloaded().readlines().shuffle().set_shuffle(False).sharding_filter()
    ),
    "parallel corpus": lambda: (
        downloaded().readlines().zip(downloaded().readlines()).shuffle().sharding_filter()
    ),
    "bucketed text": lambda: (
        lines(shards("*.txt")).map(tokens).bucketbatch(4, sort_key=by_length).collate(pad)
    ),
    "token budget": lambda: (
        lines(shards("*.txt")).map(tokens).shuffle().max_token_bucketize(16).shuffle().map(pad)
    ),
    "mixture, then sharded": lambda: (
        SampleMultiplexer({lines(files()): 0.7, lines(files("*.jsonl")): 0.3}, seed=0)
        .shuffle()
        .sharding_filter()
        .batch(4)
    ),
    "mixture of sharded corpora": lambda: (
        SampleMultiplexer({lines(shards("*.txt")).shuffle(): 3, lines(shards("*.jsonl")): 1})
        .shuffle()
        .batch(4)
    ),
    "upsampled corpus": lambda: (
        lines(files()).cycle(3).concat(lines(files("*.jsonl"))).shuffle().sharding_filter()
    ),
    "packing by flatmap": lambda: (
        lines(shards("*.txt")).map(tokens).batch(100).flatmap(pack).shuffle().batch(4)
    ),
    "packing by a custom stage": lambda: (
        Packer(lines(shards("*.txt")).shuffle().map(tokens)).shuffle().batch(4)
    ),
    "packing by unbatch": lambda: (
        lines(shards("*.txt")).map(tokens).unbatch().batch(16).map(same).batch(4).collate()
    ),
    "batched tokenizer": lambda: lines(shards("*.txt")).map_batches(list, 100).batch(4),
    "paired files": lambda: (
        lines(files().sharding_filter()).zip(lines(files("*.jsonl").sharding_filter())).batch(4)
    ),
    "labels from a table": lambda: (
        W(24).shuffle().sharding_filter().zip_with_map(W(24).enumerate().to_map_datapipe(), same)
    ),
    "balanced classes": lambda: (lambda even, odd: even.mux(odd))(
        *W(24).shuffle().demux(2, parity)
    ).sharding_filter(),
    "cached features": lambda: (
        W(24).shuffle().sharding_filter().map(same).in_memory_cache().shuffle().batch(4)
    ),
    "requests in flight": lambda: (
        W(24).shuffle().sharding_filter().async_map_batches(fetch, 4).threadpool_map(same).batch(4)
    ),
    "numbered evaluation": lambda: (
        SequenceWrapper("abcdefgh").to_iter_datapipe().enumerate().sharding_filter().batch(2)
    ),
    "a custom source": lambda: CustomSource().filter(is_even).shuffle().sharding_filter().batch(2).collate(),
}


@pytest.mark.filterwarnings("ignore:Unlimited buffer size")
@pytest.mark.parametrize("name", [*KNOWN_SHAPES, *REALISTIC])
def test_gets_no_error_and_no_warning(name):
    pipe = {**KNOWN_SHAPES, **REALISTIC}[name]()
    for setup in ("serial", "workers", "spawn", "ranks", "both"):
        assert alarms(findings_of(pipe, setup)) == [], setup


@pytest.mark.parametrize(
    "build",
    [
        lambda: dispatched(W(24)),
        lambda: dispatched(W(24)).sharding_filter(),
        lambda: dispatched(SampleMultiplexer({W(8): 1, Custom(W(9).shuffle().cycle(2)): 2})),
        lambda: CustomSharder(W(24)),
    ],
)
def test_is_right_with_only_workers(build):
    assert alarms(findings_of(build())) == []


def test_one_replica_needs_no_sharder():
    assert alarms(lint(W(24)).findings) == alarms(lint(W(24), IP()).findings) == []
