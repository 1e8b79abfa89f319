import os
import random
import signal
import socket
import warnings
from itertools import islice

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from safeloader import ConfigError, LintError, RankError, SafeDataLoader2, audit, lint
from safeloader.ranks.group import RING_RANKS

from tests.support import DI, FORK, MP, RANK_SERVICES, SEQ, W, in_processes, on_ranks, sharded, within


def mesh_2x2():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def augment(item):
    return item, random.random(), torch.rand(()).item(), numpy.random.random()


def augmented():
    return W(40).shuffle().sharding_filter().map(augment).shuffle(buffer_size=4)


def seed_script(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    numpy.random.seed(seed)


@pytest.mark.parametrize("make_service", RANK_SERVICES.values(), ids=RANK_SERVICES)
def test_tensor_parallel_peers_get_the_same_batches_whatever_their_scripts_draw(make_service):
    def read(rank):
        seed_script(100 + rank)
        epochs = []
        with SafeDataLoader2(augmented(), None, make_service(), process_group=mesh_2x2()["dp"]) as loader:
            assert len(loader) == 20
            for _ in range(2):
                epochs.append([item for item in loader if [augment(0) for _ in range(rank + 1)]])
        return epochs

    first, peer, second, its_peer = on_ranks(read, 4)
    assert (first, second) == (peer, its_peer)
    for ours, theirs in zip(first, second, strict=True):
        assert sorted(item[0] for item in ours + theirs) == list(range(40))
    assert len({item[1:] for epoch in first + second for item in epoch}) == 80


def test_a_group_resumes_its_augmentations_without_workers_whatever_the_script_has_drawn():
    def read(rank):
        group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
        with SafeDataLoader2(augmented(), None, DI(), process_group=group) as loader:
            iterator = iter(loader)
            list(islice(iterator, 17))
            state, rest = loader.state_dict(), list(iterator)
        seed_script(rank)
        with SafeDataLoader2.from_state(state, DI(), process_group=group) as loader:
            assert list(loader) == rest
            dist.barrier()

    on_ranks(read, 3)


def test_parallel_groups_with_other_seeds_agree_and_with_other_states_are_refused():
    def read(rank):
        group = [dist.new_group([each]) for each in range(2)][rank]
        with SafeDataLoader2(augmented(), None, DI(), process_group=group) as loader:
            loader.seed(7 + rank)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if rank:
                    dist.barrier()
                items = list(loader)
                if not rank:
                    dist.barrier()
            assert ["same number" in str(each.message) for each in caught] == [True] * rank
            iterator = iter(loader)
            for _ in range(3 + rank):
                next(iterator)
            state = loader.state_dict()
        with SafeDataLoader2.from_state(state, DI(), process_group=group) as loader:
            if rank:
                dist.barrier()
                with pytest.raises(RankError, match="Load the same state"):
                    iter(loader)
            else:
                iter(loader)
                dist.barrier()
        return items

    first, second = on_ranks(read)
    assert first == second


def test_a_loader_that_only_one_of_the_parallel_groups_reads_leaves_their_agreement_alone():
    def read(rank):
        seed_script(rank)
        group = [dist.new_group([each]) for each in range(2)][rank]
        train, validate = (
            SafeDataLoader2(W(size).shuffle(), None, DI(), process_group=group) for size in (30, 9)
        )
        validate.seed(1)
        epochs = []
        for _ in range(3):
            assert rank or len(list(validate)) == 9
            epochs.append(list(train))
        dist.barrier()
        return epochs

    first, second = on_ranks(read)
    assert first == second


def test_peers_whose_items_differ_in_spite_of_their_seeds_get_a_warning():
    def read(rank):
        group = [dist.new_group([each]) for each in range(2)][rank]
        pipe = W(9).map(lambda item: random.SystemRandom().random() if item == 2 else item)
        with SafeDataLoader2(pipe, None, DI(), process_group=group) as loader:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert len(list(loader)) == 9
            dist.barrier()
        return sum("item 2 of this epoch differs" in str(each.message) for each in caught)

    assert sorted(on_ranks(read)) == [0, 1]


def test_ranks_outside_the_group_take_no_part_and_can_still_make_groups():
    def run(rank):
        stage, alone = dist.new_group([1, 2]), dist.new_group([0])
        group = stage if rank else alone
        with pytest.raises(ConfigError, match="not in process_group"):
            SafeDataLoader2(sharded(8), None, DI(), process_group=alone if rank else stage)
        with SafeDataLoader2(sharded(8), None, SEQ(DI(), MP(1)), process_group=group) as loader:
            epochs = [list(loader) for _ in range(1 if rank else 3)]
            assert len(loader) == len(epochs[0])
        dist.barrier(dist.new_group())
        return epochs[-1]

    assert on_ranks(run, 3) == [list(range(8)), [0, 2, 4, 6], [1, 3, 5, 7]]


def test_the_lint_knows_the_group_and_what_cannot_work_is_refused():
    def check(rank):
        mesh = mesh_2x2()
        pipe = W(3).shuffle().sharding_filter()
        assert "too-few-shards" in {each.rule for each in lint(pipe, DI()).findings}
        assert "too-few-shards" not in {
            each.rule for each in lint(pipe, DI(), process_group=mesh["dp"]).findings
        }
        loader = SafeDataLoader2(pipe, None, DI(), process_group=mesh["dp"].get_group())
        assert "too-few-shards" not in {
            each.rule for each in (*loader.report.findings, *lint(loader).findings)
        }
        for message, pipe, service, group in (
            ("data-parallel one", sharded(8), DI(), mesh),
            ("ProcessGroup or", sharded(8), DI(), [0, 1]),
            ("has none", sharded(8), MP(1), mesh["dp"]),
            ("fullsync", sharded(8).fullsync().map(abs), DI(), mesh["dp"]),
        ):
            with pytest.raises(ConfigError, match=message):
                SafeDataLoader2(pipe, None, service, process_group=group)

    on_ranks(check, 4)


def test_the_audit_starts_as_many_ranks_as_the_group_has():
    def check(rank):
        group = dist.new_group([0, 2])
        report = audit(W(12).shuffle().sharding_filter(), DI(), process_group=group) if rank == 0 else None
        dist.barrier()
        return report and (report.ok, [share.samples for share in report.epochs[0].shares])

    assert on_ranks(check, 3)[0] == (True, [6, 6])


def test_sharding_by_hand_after_a_shuffle_raises_only_if_the_seeds_differ():
    def read(rank):
        pipe = W(20).shuffle().sharding_filter()
        pipe.apply_sharding(2, rank)
        raised = []
        for script_seed, loader_seed in (rank, None), (5, None), (rank, 5), (5, rank):
            torch.manual_seed(script_seed)
            with SafeDataLoader2(pipe) as loader:
                if loader_seed is not None:
                    loader.seed(loader_seed)
                try:
                    assert len(list(loader)) == 10
                    raised.append(False)
                except LintError as error:
                    raised.append("shuffle with different seeds" in str(error))
        return raised

    assert list(map(any, zip(*on_ranks(read), strict=True))) == [True, False, False, True]


@pytest.mark.parametrize(("absent", "arguments"), [(0, {"timeout": 0.5}), (2, {})])
def test_ranks_that_never_come_are_named_within_the_timeout_and_a_later_try_works(absent, arguments):
    def read(rank):
        loader = SafeDataLoader2(sharded(9), None, SEQ(DI(1800 if arguments else 0.5), MP(1)), **arguments)
        dist.barrier()
        if rank != absent:
            with within(3), pytest.raises(RankError, match=f"and rank {absent} did not call iter"):
                iter(loader)
        dist.barrier()
        with SafeDataLoader2(sharded(9), None, DI()) as loader:
            return list(loader)

    assert on_ranks(read, 3) == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]


def test_a_rank_that_does_not_come_to_a_later_epoch_is_named():
    def read(rank):
        dist.barrier()
        with SafeDataLoader2(sharded(9), None, DI(), timeout=1.5) as loader:
            list(loader)
            dist.barrier()
            if rank != 1:
                with within(4), pytest.raises(RankError, match="no answer from rank 1 within"):
                    iter(loader)
            dist.barrier()

    on_ranks(read, 3)


def test_a_death_in_a_large_group_reaches_the_ranks_that_have_no_connection_to_it_in_use():
    noticed = FORK.Barrier(RING_RANKS + 1)

    def read(rank):
        loader = SafeDataLoader2(W(9).cycle().sharding_filter(), None, DI())
        iterator = iter(loader)
        next(iterator)
        if rank == RING_RANKS + 1:
            os._exit(1)
        with within(10), pytest.raises(RankError, match="died"):
            all(True for _ in iterator)
        noticed.wait(20)
        loader.shutdown()

    on_ranks(read, RING_RANKS + 2)


def test_ctrl_c_ends_the_wait_for_ranks_that_never_come():
    def read(rank):
        with SafeDataLoader2(sharded(4), None, DI()) as loader:
            if rank == 0:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                with within(2), pytest.raises(KeyboardInterrupt):
                    iter(loader)
            dist.barrier()
            return list(loader)

    assert on_ranks(read) == [[0, 2], [1, 3]]


def test_a_loader_follows_a_group_that_is_made_again_on_the_same_port_with_fewer_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    destroyed = FORK.Barrier(3)

    def run(rank):
        loader, epochs = SafeDataLoader2(sharded(6), None, DI()), []
        for size in 3, 3, 2:
            if rank < size:
                dist.init_process_group("gloo", address, rank=size - 1 - rank, world_size=size)
                epochs.append((len(loader), list(loader)))
                dist.barrier()
                dist.destroy_process_group()
            destroyed.wait(30)
        with pytest.raises(ConfigError, match="init_process_group"):
            iter(loader)
        return epochs

    first, second, _ = in_processes(*(lambda rank=rank: run(rank) for rank in range(3)))
    assert first == [(2, [2, 5]), (2, [2, 5]), (3, [1, 3, 5])]
    assert second == [(2, [1, 4]), (2, [1, 4]), (3, [0, 2, 4])]


def test_new_processes_connect_and_agree_afresh_on_a_store_that_a_killed_job_has_used(tmp_path):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (a backend that uses no addresses)

    def attempt(rank, seed):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("fake", store=store, rank=rank, world_size=4)
        group = [dist.new_group([first, first + 2]) for first in range(2)][rank % 2]
        loader = SafeDataLoader2(W(40).shuffle().sharding_filter(), None, DI(20), process_group=group)
        torch.manual_seed(seed + rank)
        items = list(loader)
        done.wait(30)
        return items

    orders = []
    for seed in 10, 20:
        done = FORK.Barrier(4)
        first, peer, second, its_peer = in_processes(*(lambda r=r, s=seed: attempt(r, s) for r in range(4)))
        assert (first, second) == (peer, its_peer)
        assert sorted(first + second) == list(range(40))
        orders.append(first)
    assert orders[0] != orders[1]
