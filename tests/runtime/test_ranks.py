import random
import signal
import time
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist

from safeloader import ConfigError, LoaderTimeoutError, LoaderWarning, RankError, SafeDataLoader2

from tests.runtime.test_faults import failing, read_until, send_self, stalled_here
from tests.support import (
    DI,
    FORK,
    IP,
    MP,
    RANK_SERVICES,
    SEQ,
    Crashed,
    Resources,
    W,
    on_ranks,
    sharded,
    within,
)

rank_services = pytest.mark.parametrize("make_service", RANK_SERVICES.values(), ids=RANK_SERVICES)


def uneven():
    """Rank 0 of 2 has 10 items, and rank 1 has 4."""
    return sharded(20).filter(lambda item: item < 8 or dist.get_rank() == 0)


@rank_services
@pytest.mark.one_in(3)
def test_drop_gives_equal_counts_and_one_warning_that_names_the_longer_ranks(make_service):
    def read(rank):
        with (
            SafeDataLoader2(uneven(), reading_service=make_service(), uneven_ranks="drop") as loader,
            pytest.warns(LoaderWarning) as caught,
        ):
            counts = [len(list(loader)) for _ in range(2)]
        return counts, [str(each.message) for each in caught if each.category is LoaderWarning]

    for counts, (message,) in on_ranks(read):
        assert counts == [4, 4]
        assert "rank 0 had more" in message


@rank_services
@pytest.mark.one_in(3)
def test_keep_gives_every_item_and_error_raises(make_service):
    def read(rank):
        with SafeDataLoader2(uneven(), reading_service=make_service(), uneven_ranks="error") as loader:
            assert len(read_until(RankError, loader, "rank 1 ran out while rank 0 had more")[0]) == 4
        with SafeDataLoader2(uneven(), reading_service=make_service(), uneven_ranks="keep") as loader:
            return [len(list(loader)) for _ in range(2)]

    assert on_ranks(read) == [[10, 10], [4, 4]]


@rank_services
@pytest.mark.one_in(3)
def test_a_rank_with_nothing_is_an_error_unless_all_have_nothing(make_service):
    def read(rank):
        with SafeDataLoader2(
            sharded(8).filter(lambda _: rank != 1), reading_service=make_service(), uneven_ranks="drop"
        ) as loader:
            read_until(RankError, loader, "no data for rank 1, though there is for ranks 0, 2")
        with SafeDataLoader2(sharded(8).filter(lambda _: False), reading_service=make_service()) as loader:
            return list(loader)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert on_ranks(read, 3) == [[], [], []]


@rank_services
def test_one_rank_raises_and_the_others_name_it_and_then_all_go_on(make_service):
    def read(rank):
        pipe = sharded(40)
        if rank == 1:
            pipe = pipe.enumerate().map(lambda pair: 1 // (pair[0] - 3) and pair[1])
        results = []
        with SafeDataLoader2(pipe, reading_service=make_service(), strictness="off") as loader:
            for _ in range(2):
                expected = (
                    (ZeroDivisionError, None)
                    if rank
                    else (RankError, "(?s)rank 1 raised ZeroDivisionError.*by zero")
                )
                results.append(len(read_until(expected[0], loader, expected[1])[0]))
        return results

    first, second = on_ranks(read)
    assert first == second
    assert first[0] == first[1] > 0


def test_a_hook_that_fails_on_one_rank_is_named_on_the_others():
    def read(rank):
        service = SEQ(DI(), MP(1, worker_init_fn=lambda pipe, info: [pipe][rank]))
        with SafeDataLoader2(sharded(8), reading_service=service) as loader:
            read_until(IndexError if rank else RankError, loader, "list index out of range")
            dist.barrier()

    on_ranks(read)


def test_a_stalled_worker_times_out_on_its_rank_and_is_named_on_the_others():
    def read(rank):
        pipe = failing(sharded(40), 9, stalled_here)
        with SafeDataLoader2(pipe, reading_service=SEQ(DI(), MP(1)), timeout=1) as loader, within(4):
            return read_until(LoaderTimeoutError if rank else RankError, loader, "timeout=1")[0]

    assert on_ranks(read) == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.one_in(2)
def test_a_rank_that_dies_is_an_error_on_the_others(method):
    def read(rank):
        loader = SafeDataLoader2(W(9).cycle().sharding_filter(), reading_service=SEQ(DI(), MP(1, method)))
        iterator = iter(loader)
        next(iterator)
        if rank:
            send_self(signal.SIGKILL)()
        with within(5), pytest.raises(RankError, match="died"):
            all(True for _ in iterator)
        loader.shutdown()

    survivor, dead = on_ranks(read)
    assert (survivor, type(dead)) == (None, Crashed)


@pytest.mark.parametrize(
    ("then", "message"),
    [("stall", "timeout of 2 seconds|[Tt]imed out"), ("iter", "out of step"), ("shutdown", "lost touch")],
)
def test_a_rank_that_leaves_the_loop_alone_is_an_error_within_the_timeout(then, message):
    noticed = FORK.Event()

    def read(rank):
        dist.barrier()
        loader = SafeDataLoader2(W(9).cycle().sharding_filter(), reading_service=DI(timeout=2))
        if rank == 0:
            with within(5):
                read_until(RankError, loader, message)
                loader.shutdown()
            noticed.set()
            return
        next(iter(loader))
        if then == "iter":
            read_until(RankError, loader, message)
        if then == "shutdown":
            loader.shutdown()
        assert noticed.wait(30)

    on_ranks(read)


def test_ctrl_c_interrupts_the_wait_for_another_rank():
    done = FORK.Event()

    def read(rank):
        loader = SafeDataLoader2(W(9).cycle().sharding_filter(), reading_service=DI())
        iterator = iter(loader)
        if rank:
            return done.wait(30)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with within(3):
            with pytest.raises(KeyboardInterrupt):
                next(iterator)
            loader.shutdown()
        done.set()
        return True

    assert on_ranks(read) == [True, True]


@pytest.mark.parametrize("make_service", [*RANK_SERVICES.values(), lambda: SEQ(DI(), IP(prefetch_cnt=3))])
@pytest.mark.parametrize("finish", [lambda pipe: pipe, lambda pipe: pipe.fullsync()])
@pytest.mark.one_in(3)
def test_agreement_does_not_mix_with_the_training_loops_collectives(make_service, finish):
    def train(rank):
        pipe = finish(
            sharded(120).map(lambda item: time.sleep(random.Random(item).random() * rank / 500) or item)
        )
        total = 0
        with SafeDataLoader2(pipe, reading_service=make_service()) as loader:
            for stop in 7, None:
                for step, item in enumerate(loader):
                    if step == stop:
                        break
                    summed = torch.tensor(item)
                    dist.all_reduce(summed)
                    total += summed.item() if stop is None else 0
        return total

    assert on_ranks(train) == [sum(range(120))] * 2


def test_ranks_agree_on_blocks_of_items_not_on_each():
    def count_exchanges(rank):
        with SafeDataLoader2(sharded(20_000), reading_service=SEQ(DI(), MP(1))) as loader:
            assert len(list(loader)) == 10_000
            return loader.reading_service.reading_services[
                0
            ].safe_ranks.group._get_sequence_number_for_group()

    assert all(0 < exchanges < 1000 for exchanges in on_ranks(count_exchanges))


def test_stages_and_the_loop_draw_from_the_global_generator_in_strict_turns():
    def draws(rank):
        random.seed(rank)
        with SafeDataLoader2(sharded(40).map(lambda _: random.random()), reading_service=DI()) as loader:
            got = [draw for item in loader for draw in (item, random.random())]
        random.seed(rank)
        return got == [random.random() for _ in range(40)]

    assert on_ranks(draws) == [True, True]


@pytest.mark.parametrize("finish", [lambda pipe: pipe, lambda pipe: pipe.fullsync().map(abs)])
def test_many_loaders_leak_no_group_and_shutdown_may_follow_destroy_process_group(finish):
    def run(rank):
        me, counts = psutil.Process(), []
        for _ in range(5):
            with SafeDataLoader2(finish(sharded(8)), reading_service=SEQ(DI(), MP(1))) as loader:
                assert len(list(loader)) == 4
            dist.barrier()
            counts.append((len(dist.distributed_c10d._world.pg_map), me.num_fds(), len(me.children())))
        assert counts[1:] == [(1, counts[1][1], 0)] * 4
        loader = SafeDataLoader2(sharded(8), reading_service=DI())
        list(loader)
        dist.barrier()
        dist.destroy_process_group()
        loader.shutdown()

    on_ranks(run)


def test_without_a_process_group_the_first_iter_says_so_and_starts_nothing():
    before = Resources.now()
    loader = SafeDataLoader2(sharded(8), reading_service=SEQ(DI(), MP(2)))
    for _ in range(2):
        with pytest.raises(ConfigError, match="init_process_group"):
            iter(loader)
    before.assert_restored()


def test_arguments_that_contradict_the_ranks_are_refused():
    def check(rank):
        with pytest.raises(ConfigError, match="fullsync"):
            SafeDataLoader2(sharded(8).fullsync(), reading_service=DI(), uneven_ranks="keep")
        with pytest.raises(ConfigError, match="DistributedReadingService"):
            SafeDataLoader2(sharded(8), uneven_ranks="error")

    on_ranks(check)


@pytest.mark.parametrize("policy", ["drop", "balance", "keep", "error"])
def test_one_rank_meets_any_policy(policy):
    assert list(SafeDataLoader2(sharded(3), uneven_ranks=policy, max_restarts=1)) == [0, 1, 2]
    assert on_ranks(lambda rank: list(SafeDataLoader2(sharded(3), None, DI(), uneven_ranks=policy)), 1) == [
        [0, 1, 2]
    ]
