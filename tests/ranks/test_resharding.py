"""A state is saved on one topology, and its epoch is finished on another."""

import os
import random
import warnings
from functools import partial
from itertools import islice, zip_longest

import pytest
import torch
import torch.distributed as dist

from safeloader import LoaderWarning, SafeDataLoader2, StateError, from_dataset

from torchdata.datapipes.iter import IterDataPipe

from tests.pipelines import EPOCH_LIMIT, PIPELINES
from tests.support import DI, FORK, IP, MP, SEQ, InMainProcess, W, dispatched, in_processes, on_ranks, soak


def service_for(ranks, workers, **hooks):
    """0 ranks is a process without a group, and None workers is no local service."""
    local = [] if workers is None else [MP(workers, "fork", **hooks) if workers else IP()]
    parts = [DI(), *local] if ranks else local
    return SEQ(*parts) if len(parts) > 1 else next(iter(parts), None)


def run(topology, make_pipe, state=None, steps=None, lower=0, epoch=0, **arguments):
    """Rank 0's state after `steps`, the items in their global order, and the warnings that rank 0 got."""

    def read(rank):
        service = service_for(*topology)
        loader = SafeDataLoader2(make_pipe(), None, service, strictness="off", **arguments)
        with loader, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader.load_state_dict(state) if state else loader.seed(3)
            for _ in range(epoch):
                list(islice(loader, EPOCH_LIMIT))
            items = list(islice(loader, steps))
            saved = loader.state_dict(include_datapipe=False)
            if topology[0]:
                dist.barrier()
        saved["safeloader"]["delivered"] -= lower
        said = [str(each.message) for each in caught if each.category is LoaderWarning]
        return saved, items[: len(items) - lower], said

    results = on_ranks(read, topology[0]) if topology[0] else in_processes(lambda: read(0))
    states, items, said = zip(*results, strict=True)
    assert len(set(map(len, items))) == 1
    return states[0], [item for step in zip_longest(*items) for item in step], said[0]


def assert_finishes(whole, done, rest, ranks):
    left = whole[len(done) :]
    assert done + rest == whole[: len(whole) - len(left) % max(ranks, 1)]


class Shards(IterDataPipe):
    """Gives each item with the number of shards."""

    def __init__(self, sharder):
        self.sharder = sharder

    def __iter__(self):
        return ((item, self.sharder.num_of_instances) for item in self.sharder)


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(120))


class OwnShare(Numbers):
    def __iter__(self):
        return iter(range(dist.get_rank(), 120, dist.get_world_size()))


def shuffled():
    return W(240).shuffle().sharding_filter().shuffle(buffer_size=5).batch(2).map(tuple)


def augmented():
    return shuffled().map(lambda batch: (batch, random.random(), torch.rand(()).item()))


def uneven():
    return (
        W(240).sharding_filter().filter(lambda item: item < (240, 27, 120)[item % 3]).shuffle(buffer_size=4)
    )


@pytest.mark.parametrize(
    ("make_pipe", "saved", "now"),
    [
        (augmented, (2, 2), (2, 1)),
        soak(augmented, (3, 1), (2, 2)),
        soak(augmented, (2, 2), (0, None)),
        (augmented, (0, 2), (3, 0)),
        (shuffled, (3, None), (2, 1)),
        (shuffled, (2, 0), (2, None)),
        (shuffled, (3, 0), (2, 2)),
        (shuffled, (0, None), (0, 2)),
        soak(lambda: from_dataset(list(range(120)), shuffle=True), (2, 2), (3, 0)),
        soak(lambda: from_dataset(Numbers()), (2, 2), (3, 0)),
        soak(lambda: dispatched(shuffled()).map(list), (2, 2), (3, 1)),
        soak(lambda: InMainProcess(shuffled()).shuffle(buffer_size=3), (3, 1), (1, 0)),
    ],
)
@pytest.mark.one_in(5)
def test_the_rest_of_the_epoch_keeps_the_global_order_and_one_warning_names_both(make_pipe, saved, now):
    _, whole, _ = run(saved, make_pipe)
    state, done, _ = run(saved, make_pipe, steps=19)
    _, rest, (warning,) = run(now, make_pipe, state)
    assert_finishes(whole, done, rest, now[0])
    for ranks, workers in saved, now:
        assert f"{max(ranks, 1)} rank{'s' * (ranks > 1)} with {workers or 0} worker" in warning


@pytest.mark.parametrize(
    ("make_pipe", "policy"), [soak(augmented, "drop"), (uneven, "balance"), soak(uneven, "drop")]
)
def test_a_later_state_resumes_on_a_third_topology_and_on_the_first(make_pipe, policy):
    _, whole, _ = run((3, 1), make_pipe, uneven_ranks=policy)
    state, done = None, []
    for topology, steps in ((3, 1), 3), ((2, 0), 4), ((0, 2), 5), ((5, None), 2):
        state, items, _ = run(topology, make_pipe, state, steps, lower=1, uneven_ranks=policy)
        done += items
    assert_finishes(whole, done, run((3, 1), make_pipe, state, uneven_ranks=policy)[1], 3)


def with_reader(who):
    """The reader stands as a folder, which a resume's check of its items leaves out."""
    return shuffled().map(lambda batch: (batch, f"{who()}/"))


def test_no_item_passes_between_ranks_if_the_saved_ones_divide_evenly():
    make_pipe = partial(with_reader, dist.get_rank)
    _, whole, _ = run((4, None), make_pipe)
    state, done, _ = run((4, None), make_pipe, steps=5)
    _, rest, (warning,) = run((2, None), make_pipe, state)
    assert rest == [(batch, f"{index % 2}/") for index, (batch, _) in enumerate(whole[len(done) :])]
    assert "slower" not in warning


@pytest.mark.soak
def test_evenly_divided_ranks_pass_items_once_a_saved_one_has_run_out():
    def make_pipe():
        return W(240).sharding_filter().filter(lambda item: item < (240, 27, 120, 66)[item % 4])

    _, whole, _ = run((4, None), make_pipe, uneven_ranks="balance")
    state, done, _ = run((4, None), make_pipe, steps=3, uneven_ranks="balance")
    rest = run((2, None), make_pipe, state, uneven_ranks="balance")[1]
    assert (done + rest)[: len(whole)] == whole
    assert len(set(done + rest)) == len(done + rest) == 60 + 7 + 30 + 16 - 1


@pytest.mark.parametrize(("saved", "workers"), [((3, None), 2), soak((3, 0), 2), soak((3, 0), 0)])
def test_saved_ranks_without_workers_use_the_workers_that_there_are_now(saved, workers):
    make_pipe = partial(with_reader, os.getpid)
    _, whole, _ = run(saved, make_pipe)
    state, done, _ = run(saved, make_pipe, steps=5)
    _, rest, (warning,) = run((2, workers), make_pipe, state)
    assert_finishes(*([batch for batch, _ in each] for each in (whole, done, rest)), 2)
    assert len({reader for _, reader in rest}) == (3 if workers else 2)
    assert "keeps the saved run's streams" in warning


def test_saved_ranks_without_workers_keep_their_draws_as_they_move_into_workers_and_back():
    def make_pipe():
        return W(300).sharding_filter().filter(lambda _: random.random() < 0.7).shuffle(buffer_size=4)

    state, done, _ = run((3, 0), make_pipe, steps=7)
    _, expected, _ = run((0, None), make_pipe, state)
    state, more, _ = run((0, 2), make_pipe, state, steps=100)
    _, rest, (_,) = run((0, None), make_pipe, state)
    assert more + rest == expected
    assert len({*done, *expected}) == len(done + expected) > 150


def test_saved_ranks_without_workers_resume_with_marks_and_skips():
    def decode(batch):
        assert sum(batch) % 11
        return batch

    def make_pipe():
        return shuffled().map(decode)

    _, whole, _ = run((3, None), make_pipe, max_skipped=20)
    state, done, _ = run((3, None), make_pipe, steps=5, max_skipped=20)
    state, more, said = run((0, 3), make_pipe, state, steps=50, lower=1, max_skipped=20)
    assert any(text.startswith("Skipped") for text in said)
    _, rest, (_, *said) = run((0, None), make_pipe, state, max_skipped=20)
    assert_finishes(done + more + rest, [], whole, 3)
    assert not any("repeat or" in text for text in said)


@pytest.mark.parametrize("workers", [None, soak(2)])
def test_balance_resumes_from_rank_0s_state_after_ranks_have_run_out(workers):
    _, whole, _ = run((3, workers), uneven, uneven_ranks="balance")
    state, done, _ = run((3, workers), uneven, steps=36, uneven_ranks="balance")
    _, rest, said = run((3, workers), uneven, state, uneven_ranks="balance")
    assert (done + rest, said) == (whole, [])
    assert done + run((3, workers), uneven, state, uneven_ranks="drop")[1] == whole  # It stays balanced.
    assert_finishes(whole, done, run((2, 1), uneven, state, uneven_ranks="balance")[1], 2)


@pytest.mark.soak
@pytest.mark.parametrize(("saved", "now"), [((2, 2), (0, None)), ((2, 0), (1, 1)), ((0, 2), (2, 0))])
@pytest.mark.parametrize("name", PIPELINES)
def test_every_pipeline_that_resumes_exactly_does_so_in_a_later_epoch(name, saved, now):
    def make_pipe():
        return PIPELINES[name](lambda item: (item, random.random()) if saved[1] else item)

    whole = run(saved, make_pipe, steps=EPOCH_LIMIT, epoch=2)[1]
    state, done, _ = run(saved, make_pipe, steps=2, epoch=2)
    _, rest, said = run(now, make_pipe, state, steps=(len(whole) - len(done)) // max(now[0], 1))
    assert_finishes(whole, done, rest, now[0])
    assert not [each for each in said if "may repeat" in each]


def test_tensor_parallel_peers_take_over_alike():
    state, done, _ = run((3, None), augmented, steps=5)

    def read(rank):
        group = [dist.new_group([first, first + 2]) for first in range(2)][rank % 2]
        with (
            SafeDataLoader2(augmented(), None, DI(), process_group=group) as loader,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            loader.load_state_dict(state)
            epochs = [[item for item in loader if random.random() < 2] for _ in range(2)]
            dist.barrier()
        return epochs

    first, peer, second, its_peer = on_ranks(read, 4)
    assert (first, second) == (peer, its_peer)
    samples = [sample for batch, *_ in done + first[0] + second[0] for sample in batch]
    assert len(samples) == len(set(samples)) == 238


def test_skips_restarts_and_limits_work_while_the_saved_ranks_are_read(tmp_path, leaves_nothing):
    def work(item):
        if item == 40 and tmp_path.joinpath("armed").exists():
            tmp_path.joinpath("armed").unlink()
            os._exit(1)
        return item // (item not in (1, 30))

    def make_pipe():
        return W(60).sharding_filter().map(work)

    whole = run((2, 2), make_pipe, max_skipped=1)[1]
    state, done, _ = run((2, 2), make_pipe, steps=5, max_skipped=1)
    tmp_path.joinpath("armed").touch()
    loader = SafeDataLoader2(make_pipe(), None, MP(1, "fork"), max_skipped=1, max_restarts=1)
    with loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader.load_state_dict(state)
        iterator = iter(loader)
        iterator.limit(3)
        assert list(iterator) == whole[10:13]
        iterator.limit(None)
        iterator.resume()
        assert list(iterator) == whole[13:]
        assert (len(loader.skipped), loader.stats.items) == (2, len(whole) - 10)
    assert done == whole[:10]
    assert any("Replacing" in str(each.message) for each in caught)


@pytest.mark.soak
def test_the_next_epoch_has_the_new_topology_whether_or_not_the_saved_one_was_over():
    def make_pipe():
        return Shards(W(24).sharding_filter())

    def read(rank, state):
        with SafeDataLoader2(make_pipe(), None, service_for(2, 1)) as loader, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loader.load_state_dict(state)
            epochs = [list(loader) for _ in range(2)]
            dist.barrier()
        return epochs

    new = [[(item, 2) for item in range(rank, 24, 2)] for rank in range(2)]
    unfinished, finished = (run((3, 2), make_pipe, steps=steps)[0] for steps in (2, None))
    for rank, (rest, following) in enumerate(on_ranks(lambda rank: read(rank, unfinished))):
        assert (len(rest), {shards for _, shards in rest}, following) == (9, {6}, new[rank])
    assert on_ranks(lambda rank: read(rank, finished)) == [[each, each] for each in new]


def test_it_seeks_and_keeps_the_saved_epoch_length():
    calls = FORK.Array("q", 1, lock=False)

    def make_pipe():
        return W(10**9).sharding_filter().map(count)

    def count(item):
        calls[0] += item < 400
        return item

    state, done, _ = run((0, 2), make_pipe, steps=12, epoch_length=6060, resume="seek")
    state, more, _ = run((0, None), make_pipe, state, steps=5988, resume="seek")
    calls[0] = 0
    _, rest, _ = run((3, 0), make_pipe, state, epoch_length=2020, resume="seek")
    assert done + more + rest == list(range(6060))
    assert calls[0] == 0


def test_ranks_that_keep_their_own_items_can_change_their_workers():
    def read(rank):
        def loader(workers):
            return SafeDataLoader2(
                uneven(), None, service_for(3, workers), uneven_ranks="keep", strictness="off"
            )

        with loader(2) as first, loader(0) as second:
            iterator = iter(first)
            next(iterator)
            second.load_state_dict(first.state_dict())
            with pytest.warns(LoaderWarning, match="3 ranks with 2 workers"):
                assert list(second) == list(iterator)
            dist.barrier()

    on_ranks(read, 3)


def shards_by_hand(pipe, info):
    return pipe.filter(lambda item: item % info.num_workers == info.worker_id)


def test_a_hook_that_does_not_shard_runs_as_it_did():
    def loader(workers):
        service = MP(
            workers, "fork", worker_init_fn=lambda pipe, info: pipe.map(lambda x: (x, info.worker_id))
        )
        return SafeDataLoader2(shuffled(), None, service)

    with loader(3) as first, loader(2) as second:
        iterator = iter(first)
        next(iterator)
        second.load_state_dict(first.state_dict())
        with pytest.warns(LoaderWarning, match="saved on 1 rank with 3 workers"):
            assert list(second) == list(iterator)


def test_what_cannot_be_done_is_a_state_error():
    def refused(why, pipe, saved, now):
        with SafeDataLoader2(pipe, None, saved, strictness="off") as first:
            next(iter(first))
            with pytest.raises(StateError, match=why):
                SafeDataLoader2(pipe, None, now, strictness="off").load_state_dict(first.state_dict())

    class Own(MP):
        def initialize(self, datapipe):
            return super().initialize(datapipe)

    refused("shard by hand", W(9), *(MP(count, "fork", worker_init_fn=shards_by_hand) for count in (1, 2)))
    refused("same init and reset hooks", W(9), MP(1, "fork", worker_init_fn=lambda pipe, _: pipe), None)
    refused("service of your own", W(9), Own(1, "fork"), Own(2, "fork"))

    state = run((1, None), lambda: from_dataset(OwnShare()), steps=2)[0]
    with pytest.raises(AssertionError, match=r"StateError: .* divides itself"):
        run((2, None), lambda: from_dataset(OwnShare()), state)

    def by_rank():
        return W(40).filter(lambda item: item % 2 == (dist.get_rank() if dist.is_initialized() else 0))

    def own_data():
        return W(40 + dist.get_rank() if dist.is_initialized() else 40)

    for why, make_pipe, policy in (
        ("looks up its rank", by_rank, "drop"),
        ("arguments of its own", own_data, "drop"),
        ('uneven_ranks="keep"', shuffled, "keep"),
    ):
        state = run((2, None), make_pipe, steps=2, uneven_ranks=policy)[0]
        with pytest.raises(StateError, match=why):
            SafeDataLoader2(make_pipe(), strictness="off").load_state_dict(state)
