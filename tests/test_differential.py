"""A script that was right under upstream gets the same items, in the same order, with the same draws."""

import random

import numpy as np
import pytest
import torch

from safeloader import SafeDataLoader2

from torchdata.dataloader2 import DataLoader2, reading_service
from torchdata.datapipes.iter import FullSync, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper

from tests.support import DI, IP, MP, SEQ, InMainProcess, W, dispatched, in_processes, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def augment(item):
    return item, random.random(), torch.rand(()).item(), np.random.rand()


def negate(item):
    return -item


def is_even(item):
    return item % 2 == 0


def forked_and_zipped():
    left, right = W(24).shuffle().sharding_filter().fork(2)
    return left.zip(right.map(negate))


def demuxed():
    even, odd = W(24).demux(2, is_even)
    return even.mux(odd).shuffle().sharding_filter()


SHAPES = {
    "plain": lambda: W(24).sharding_filter(),
    "shuffled twice": lambda: W(24).shuffle().sharding_filter().shuffle(buffer_size=4),
    "map-style": lambda: SequenceWrapper(list(range(24))).map(negate).shuffle().sharding_filter(),
    "fork and zip": forked_and_zipped,
    "demux": demuxed,
    "mux": lambda: W(24).shuffle().sharding_filter().mux(W(24).map(negate).shuffle().sharding_filter()),
    "concat": lambda: W(12).shuffle().concat(W(12).map(negate).shuffle()).sharding_filter(),
    "batches": lambda: W(48).shuffle().sharding_filter().batch(3).in_batch_shuffle(),
    "buckets": lambda: W(48).shuffle().sharding_filter().bucketbatch(3, batch_num=2, sort_key=sorted),
    "mixture": lambda: SampleMultiplexer({W(12): 1, W(12).map(negate): 2}, seed=3).sharding_filter(),
    "cycle": lambda: W(8).cycle(3).shuffle().sharding_filter(),
    "reshuffled": lambda: W(24).sharding_filter().shuffle().cycle(2),
    "dispatch": lambda: dispatched(W(24).shuffle().sharding_filter()).shuffle(buffer_size=3),
    "dispatch beside a shard": lambda: dispatched(W(24).sharding_filter().shuffle()).zip(
        W(24).shuffle().sharding_filter()
    ),
    "tail": lambda: InMainProcess(W(24).shuffle().sharding_filter().map(augment)).shuffle(buffer_size=4),
}


def workers(method="fork", upstream=False):
    # Upstream's prefetching threads race with its seeding.
    return MP(2, method, worker_prefetch_cnt=0, main_prefetch_cnt=0) if upstream else MP(2, method)


SERVICES = {
    "none": lambda upstream: None,
    "IP": lambda upstream: IP(),
    "MP0": lambda upstream: MP(0),
    "MP": lambda upstream: workers(upstream=upstream),
    "DI": lambda upstream: DI(),
    "DI+IP": lambda upstream: SEQ(DI(), IP()),
    "DI+MP": lambda upstream: SEQ(DI(), workers(upstream=upstream)),
}


def epochs(cls, shape, service, seeds):
    """A seed of None is an epoch before which the script does not call `seed`."""
    pipe = SHAPES[shape]()
    if shape != "tail":
        pipe = pipe.map(augment)
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    options = {"strictness": "off"} if cls is SafeDataLoader2 else {}
    result = []
    with cls(pipe, reading_service=service, **options) as loader:
        for seed in seeds:
            if seed is not None:
                loader.seed(seed)
            result.append(list(iter(loader)))
    return result


def calm_upstream():
    """In upstream's own process: no thread in `fullsync`, whose races hang it, and no long joins."""
    FullSync.__iter__ = lambda self: iter(self.datapipe)
    # torch keeps the group then. Freeing it joins gloo's thread, which may be waiting for the GIL.
    DI.finalize = lambda self: None
    reading_service.default_dl2_worker_join_timeout_in_s = 0.05


def compare(service, shapes, seeds, keep=lambda item: item):
    def run(cls):
        def each_shape(rank=None):
            if cls is DataLoader2:
                calm_upstream()
            return {
                shape: epochs(cls, shape, SERVICES[service](cls is DataLoader2), seeds) for shape in shapes
            }

        return on_ranks(each_shape) if "DI" in service else in_processes(each_shape)

    for theirs, ours in zip(run(DataLoader2), run(SafeDataLoader2), strict=True):
        for shape in shapes:
            assert all(theirs[shape]), shape
            assert [list(map(keep, each)) for each in ours[shape]] == [
                list(map(keep, each)) for each in theirs[shape]
            ], shape


@pytest.mark.parametrize("service", ["IP", "MP0", "MP", "DI", "DI+IP", "DI+MP"])
@pytest.mark.one_in(6)
def test_seeding_each_epoch_gives_upstreams_items_and_draws(service):
    # With ranks and no workers, a second pass's shuffle is seeded from the first: see docs/differences.md.
    shapes = [shape for shape in SHAPES if shape != "reshuffled" or service not in ("DI", "DI+IP")]
    compare(service, shapes, [5, 6])


@pytest.mark.parametrize("service", ["none", "MP", "DI+MP"])
@pytest.mark.one_in(3)
def test_an_unseeded_first_epoch_is_upstreams(service):
    compare(service, ["shuffled twice", "map-style", "concat", "reshuffled", "dispatch"], [None])


@pytest.mark.parametrize("service", ["IP", "DI"])
def test_an_unseeded_first_epoch_has_upstreams_order_in_the_main_process(service):
    # The draws differ: the epoch's seed has advanced the generator that they come from.
    compare(service, ["shuffled twice", "mux"], [None], keep=lambda item: item[0])


@pytest.mark.parametrize("service", ["IP", "DI", "DI+MP"])
@pytest.mark.one_in(3)
def test_one_seed_keeps_upstreams_later_epochs_where_they_varied(service):
    compare(service, ["shuffled twice", "mux", "dispatch"], [7, None, None])


@pytest.mark.parametrize(
    ("method", "shape"), [("spawn", "fork and zip"), ("forkserver", "dispatch"), ("forkserver", "tail")]
)
@pytest.mark.soak
def test_start_methods_give_upstreams_items(method, shape):
    (theirs,) = in_processes(
        lambda: calm_upstream() or epochs(DataLoader2, shape, workers(upstream=True), [5, 6])
    )
    assert epochs(SafeDataLoader2, shape, workers(method), [5, 6]) == theirs
