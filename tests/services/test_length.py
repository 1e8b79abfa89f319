import random

import pytest
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import RankError, SafeDataLoader2

from torchdata.datapipes.iter import IterDataPipe, Mapper, SampleMultiplexer, Zipper
from torchdata.datapipes.map import SequenceWrapper

from tests.support import DI, IP, MP, SEQ, InMainProcess, SelfSharding, W, dispatched, on_ranks, sharded, soak

pytestmark = pytest.mark.filterwarnings("ignore")


class Doubled(IterDataPipe):
    def __init__(self, source):
        self.sources = [source]

    def __iter__(self):
        for item in self.sources[0]:
            yield from (item, item)

    def __len__(self):
        return 2 * self._count()

    def _count(self):
        return sum(len(each) for each in self.sources)


def is_truthy(item):
    return bool(item)


def random_pipe(chance, dispatch):
    def source():
        count = chance.randint(0, 30)
        return chance.choice(
            [
                W(count),
                SequenceWrapper(range(count)).batch(2).shuffle(),
                W(count).filter(lambda _: True).set_length(count),
            ]
        )

    def beside():
        return shard(source())

    def shard(pipe):
        groups = [None, None, None, SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING]
        return pipe.sharding_filter(chance.choice(groups))

    plain = [
        lambda pipe: pipe.map(str),
        lambda pipe: pipe.shuffle(),
        lambda pipe: pipe.batch(chance.randint(1, 4), drop_last=chance.random() < 0.5),
        lambda pipe: pipe.batch(3, drop_last=chance.random() < 0.5).in_batch_shuffle().unbatch(),
        lambda pipe: pipe.bucketbatch(2, batch_num=2),
        lambda pipe: pipe.header(chance.randint(0, 12)),
        lambda pipe: pipe.cycle(chance.randint(1, 2)),
        lambda pipe: pipe.repeat(2),
        lambda pipe: pipe.enumerate(),
        lambda pipe: Zipper(*pipe.fork(2)),
        lambda pipe: pipe.zip(W(1).cycle()),
        Doubled,
    ]
    joins = [
        lambda pipe: pipe.concat(beside()),
        lambda pipe: pipe.zip(beside()),
        lambda pipe: pipe.mux(beside()),
        lambda pipe: pipe.mux_longest(beside()),
        lambda pipe: pipe.zip_longest(beside()),
        lambda pipe: SampleMultiplexer({pipe: 1, beside(): 1}, seed=0),
    ]
    pipe = source()
    for step in chance.choices(plain, k=chance.randint(0, 2)):
        pipe = step(pipe)
    pipe = dispatched(shard(pipe)) if dispatch else shard(pipe)
    for step in chance.choices(plain + joins, k=chance.randint(0, 3)):
        pipe = step(pipe)
    return chance.choice(plain[:4])(InMainProcess(pipe)) if chance.random() < 0.25 else pipe


def check_random_pipelines(seeds, distributed):
    known = 0
    for seed in seeds:
        chance = random.Random(seed)
        local = chance.choice([IP, lambda: MP(1), lambda: MP(2), lambda: MP(3)])()
        pipe, policy = random_pipe(chance, chance.random() < 0.25), chance.choice(["drop", "keep"])
        service = SEQ(DI(), local) if distributed else local
        with SafeDataLoader2(pipe, None, service, strictness="off", uneven_ranks=policy) as loader:
            try:
                length = len(loader)
            except TypeError:
                continue
            known += 1
            try:
                assert length == sum(1 for _ in loader), seed
            except RankError:
                assert length == 0, seed
    assert known > 0.8 * len(seeds)


@pytest.mark.parametrize("seeds", [range(50), soak(range(50, 200))], ids=str)
@pytest.mark.soak
def test_len_is_the_counted_number_over_random_pipelines(seeds):
    check_random_pipelines(seeds, distributed=False)


@pytest.mark.parametrize(
    ("world_size", "seeds"),
    [(2, range(200, 215)), soak(2, range(215, 240)), soak(3, range(300, 340))],
    ids=str,
)
@pytest.mark.soak
def test_len_is_the_counted_number_on_every_rank(world_size, seeds):
    on_ranks(lambda rank: check_random_pipelines(seeds, True), world_size, 100)


class Fixed(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source

    def __len__(self):
        return 8


class Dropping(Mapper):
    def __iter__(self):
        yield from filter(None, map(self.fn, self.datapipe))


@pytest.mark.parametrize(
    ("pipe", "service", "culprit"),
    [
        (sharded(8).filter(is_truthy).batch(2), None, "filter"),
        (sharded(8).flatmap(range).header(100), None, "flatmap"),
        (Dropping(sharded(8), abs), None, "Dropping"),
        (sharded(8).filter(is_truthy).set_length(7), MP(2), "set_length"),
        (Fixed(sharded(8)), MP(2), "Fixed"),
        (SelfSharding(), MP(2), "SelfSharding"),
        (sharded(8), MP(2, worker_init_fn=lambda pipe, info: pipe.header(1)), "worker_init_fn"),
    ],
)
def test_an_unknown_length_names_what_hides_it_and_the_loader_still_works(pipe, service, culprit):
    with SafeDataLoader2(pipe, None, service, strictness="off") as loader:
        with pytest.raises(TypeError, match=f"no length: {culprit} "):
            len(loader)
        assert loader
        assert list(loader)


def test_there_is_no_length_for_an_endless_pipe_or_before_the_process_group():
    with pytest.raises(TypeError, match="cycle"):
        len(SafeDataLoader2(W(3).cycle()))
    with pytest.raises(TypeError, match="init_process_group"):
        len(SafeDataLoader2(sharded(3), None, DI()))


def test_an_empty_loader_is_true():
    loader = SafeDataLoader2(W(0), strictness="off")
    assert (len(loader), bool(loader)) == (0, True)
