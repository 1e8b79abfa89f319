"""One resume contract, for every service and pipeline."""

import dataclasses
import fcntl
import io
import itertools
import os
import pty
import random
import struct
import sys
import termios
import time
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist

from safeloader import LoaderWarning, RankError, SafeDataLoader2, StateError

from torchdata.datapipes.iter import FileLister, IterDataPipe

from tests.pipelines import CARRYING, EPOCH_LIMIT, PIPELINES, CountsEpochs, Jitter, shuffled
from tests.support import DI, IP, LOCAL_SERVICES, MP, SEQ, InMainProcess, W, on_ranks, sharded, under_service

pytestmark = pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")


def augment(item):
    return item, random.random(), torch.rand(()).item(), float(np.random.rand())


def saved(loader):
    """The state as a checkpoint holds it. With ranks it is rank 0's, on all of them."""
    file = io.BytesIO()
    torch.save(state := loader.state_dict(include_datapipe=False), file)
    workers = state["safeloader"]["workers"] * state["safeloader"]["world_size"]
    assert file.tell() < 16 * 1024 * (1 + workers)
    states = [file.getvalue()]
    if dist.is_initialized():
        dist.broadcast_object_list(states)
    return torch.load(io.BytesIO(states[0]), weights_only=True)


def unbroken(loader):
    """Three epochs, with the state at every position of the second, and after it."""
    with loader:
        epochs, states = [list(islice(loader, EPOCH_LIMIT)), []], []
        iterator = islice(loader, EPOCH_LIMIT)
        states.append(saved(loader))
        for item in iterator:
            epochs[1].append(item)
            states.append(saved(loader))
        at_end = saved(loader)
        return [*epochs, list(islice(loader, EPOCH_LIMIT))], states, at_end


def check_contract(make_loader, endless=False):
    (_, second, third), states, at_end = unbroken(make_loader())
    assert second
    for position, state in enumerate(states):
        torch.manual_seed(position)  # A new process has its generator in some other state.
        with make_loader() as loader:
            loader.load_state_dict(state)
            assert (
                list(islice(loader, EPOCH_LIMIT - position + 1))[: EPOCH_LIMIT - position]
                == second[position:]
            )
            assert list(islice(loader, EPOCH_LIMIT)) == third, position
    if not endless:
        with make_loader() as loader:
            loader.load_state_dict(at_end)
            assert list(loader) == third

    items, state = [], states[0]
    while len(items) < len(second):
        with make_loader() as loader:
            loader.load_state_dict(state)
            items += islice(loader, 3)
            state = saved(loader)
    assert items[: len(second)] == second


def maker(pipe, make_service, seed=5, **options):
    def make_loader():
        loader = SafeDataLoader2(pipe, reading_service=make_service(), strictness="off", **options)
        if seed is not None:
            loader.seed(seed)
        return loader

    return make_loader


@pytest.mark.parametrize("service", ["none", "IP", "MP2", "DI", "DI+MP"])
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.one_in(15)
def test_a_resumed_run_gets_the_unbroken_runs_items(name, service):
    # In the main process, draws from the global generators are the script's to restore.
    pipe = PIPELINES[name](augment if "MP" in service else lambda item: item)
    under_service(service, lambda make_service: check_contract(maker(pipe, make_service), name == "endless"))


@pytest.mark.parametrize("service", ["none", "IP", "MP2", "DI+MP"])
@pytest.mark.soak
def test_an_unseeded_run_resumes_too(service):
    pipe = PIPELINES["batches"](str)
    under_service(service, lambda make_service: check_contract(maker(pipe, make_service, seed=None)))


@pytest.mark.parametrize(
    "make_service", [lambda: IP(prefetch_cnt=2), lambda: MP(0), lambda: MP(3, "fork", 0, 0)]
)
@pytest.mark.one_in(3)
def test_other_settings_of_the_services_resume(make_service):
    check_contract(maker(PIPELINES["ragged"](str), make_service))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_state_resumes_under_another_start_method(method):
    pipe = PIPELINES["batches"](augment)
    (_, second, third), states, _ = unbroken(maker(pipe, lambda: MP(1))())
    with maker(pipe, lambda: MP(1, method))() as loader:
        loader.load_state_dict(states[3])
        assert [list(loader), list(loader)] == [second[3:], third]


def test_a_long_endless_epoch_in_the_main_process_keeps_a_small_state():
    make_loader = maker(W(4).shuffle().cycle(), IP)
    iterator = iter(loader := make_loader())
    list(islice(iterator, 20_000))
    state, resumed = saved(loader), make_loader()  # Under torchdata 0.7 a new loader draws a seed.
    resumed.load_state_dict(state)
    assert list(islice(resumed, 50)) == list(islice(iterator, 50))


@pytest.mark.parametrize("make_service", LOCAL_SERVICES.values(), ids=LOCAL_SERVICES)
def test_the_saved_seed_keeps_the_position_and_another_starts_an_epoch(make_service):
    make_loader = maker(shuffled(12), make_service, seed=None)
    with make_loader() as loader:
        epochs = []
        for epoch in range(3):
            loader.seed(epoch)
            iterator = iter(loader)
            epochs.append(list(islice(iterator, 5)))
            if epoch == 1:
                state = loader.state_dict()
            epochs[-1] += iterator
        for first, expected in (1, [epochs[1][5:], epochs[2]]), (2, [epochs[2]]):
            loader.load_state_dict(state)
            assert [loader.seed(epoch) or list(loader) for epoch in range(first, 3)] == expected
        loader.load_state_dict(state)
        loader._restore_checkpoint_beginning_of_epoch()
        assert list(loader) == epochs[1]


@pytest.mark.parametrize("make_service", [lambda: None, IP])
@pytest.mark.parametrize("seed", [None, 3])
def test_a_script_that_restores_its_generators_gets_its_draws_and_a_load_disturbs_nothing(make_service, seed):
    def generators():
        return random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    def train(iterator):
        return [(item, torch.rand(()).item()) for item in iterator]  # The loop draws too, as dropout does.

    make_loader = maker(shuffled(8).map(augment), make_service, seed)
    iterator = iter(loader := make_loader())
    train(islice(iterator, 3))
    state, python, tensor, numpy = (
        loader.state_dict(),
        random.getstate(),
        torch.get_rng_state(),
        np.random.get_state(),
    )
    expected = [train(iterator), train(loader)]

    loader, before = make_loader(), generators()
    loader.load_state_dict(state)
    iterator = iter(loader)
    assert generators() == before
    random.setstate(python), torch.set_rng_state(tensor), np.random.set_state(numpy)
    assert [train(iterator), train(loader)] == expected


class Unwelcome:
    """An item that must not cross into the main process."""

    def __reduce__(self):
        return int, ("skipped items were sent",)


@pytest.mark.parametrize("tail", [lambda pipe: pipe, lambda pipe: pipe.fullsync().prefetch(2)])
def test_skipped_items_stay_in_the_workers(tmp_path, tail):
    flag = tmp_path / "resumed"

    def run(rank):
        pipe = tail(sharded(12).map(lambda item: Unwelcome() if item < 7 and flag.exists() else item))
        with SafeDataLoader2(pipe, None, SEQ(DI(), MP(2)), strictness="off") as loader:
            list(islice(loader, 7))
            flag.touch()
            loader.load_state_dict(loader.state_dict())
            return list(loader)

    assert on_ranks(run, 1) == [[7, 8, 9, 10, 11]]


@pytest.mark.parametrize("tail", [lambda pipe: pipe, InMainProcess])
def test_a_slow_fast_forward_shows_progress_on_a_terminal_and_does_not_time_out(tmp_path, tail, monkeypatch):
    flag = tmp_path / "slow"
    pipe = tail(sharded(40).map(lambda item: time.sleep(0.05 * flag.exists()) or item))
    with SafeDataLoader2(pipe, reading_service=MP(1), timeout=1) as loader:
        list(islice(loader, 38))
        loader.load_state_dict(loader.state_dict())
        flag.touch()
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        with (
            open(terminal, "w") as errors,
            open(screen, "rb", buffering=0) as shown,
            monkeypatch.context() as patch,
        ):
            patch.setattr(sys, "stderr", errors)
            assert list(loader) == [38, 39]
            os.set_blocking(screen, False)
            assert b"Resuming" in shown.read(4096)


@pytest.mark.parametrize("name", PIPELINES)
def test_earlier_epochs_are_read_again_only_where_they_left_something(name, recwarn):
    make_loader = maker(PIPELINES[name](augment), lambda: MP(2))
    with make_loader() as loader:
        for _ in range(4):
            list(islice(loader, EPOCH_LIMIT))
        loader.load_state_dict(loader.state_dict())
        iter(loader)
    said = [str(each.message) for each in recwarn if each.category is LoaderWarning]
    assert len(said) == (name in CARRYING)
    assert name != "cache" or "in_memory_cache.cache carries over" in said[0]
    assert name != "cache" or "1 earlier epoch " in said[0]


def test_a_reset_function_that_counts_epochs_resumes_and_one_that_only_reseeds_needs_no_replay():
    def count(pipe, info, seeds):
        pipe.epoch += 10
        return pipe

    def reseed(pipe, info, seeds):
        pipe.fn.generator = random.Random(seeds.generate_seed())
        return pipe

    check_contract(maker(CountsEpochs(shuffled(4)), lambda: MP(2, worker_reset_fn=count)))
    _, states, _ = unbroken(maker(shuffled(4).map(Jitter()), lambda: MP(2, worker_reset_fn=reseed))())
    assert states[0]["safeloader"]["history"] is None


def test_a_state_saved_after_an_epoch_knows_what_a_worker_that_had_not_ended_carries():
    def read(rank):
        pipe = CountsEpochs(sharded(20_000)).filter(lambda pair: pair[1] < 8 or pair[1] % 2 == 0)
        make_loader = maker(pipe, lambda: SEQ(DI(), MP(1, "fork")), uneven_ranks="drop")
        with make_loader() as loader:
            list(loader)
            state, following = saved(loader), list(loader)
        with make_loader() as loader:
            loader.load_state_dict(state)
            return following, list(loader)

    for rank, (following, resumed) in enumerate(on_ranks(read)):
        assert following == resumed == [(2, item) for item in range(rank, 8, 2)]


def test_what_each_pass_sets_afresh_is_not_carried_but_what_it_only_may_set_is():
    class Afresh(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def reset(self):
            self.count = 0

        def __iter__(self):
            self.seen = []
            for item in self.source:
                self.count += 1
                self.seen.append(item)
                yield self.count

    class Lazy(Afresh):
        def __iter__(self):
            if not hasattr(self, "generator"):
                self.generator = random.Random(0)
            for _ in self.source:
                yield self.generator.random()

    for cls, carried in (Afresh, None), (Lazy, "Lazy.generator"):
        make_loader = maker(cls(shuffled(4)), IP)
        assert unbroken(make_loader())[2]["safeloader"]["carried"] == carried
        check_contract(make_loader)


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0

    def __call__(self, item):
        self.calls += 1
        return item, self.calls


class Holding:
    def __init__(self, held, use):
        self.held, self.use = held, use

    def __call__(self, item):
        return item, self.use(self.held)


def nested(function, depth):
    return nested(Holding([function], lambda inner: inner[0](0)), depth - 1) if depth else function


def closure_over_an_object():
    jitter = Jitter()
    return lambda item: jitter(item)


def closure_over_a_counter():
    calls = 0

    def count(item):
        nonlocal calls
        calls += 1
        return item, calls

    return count


NOISE = random.Random(0)


def draws_in_a_comprehension(item):
    return [(item, NOISE.random()) for _ in range(2)]


def bump(counts):
    counts[-1] += 1
    return int(counts[-1])


@pytest.mark.parametrize(
    "make_function",
    [
        Slotted,
        lambda: Holding(itertools.count(), next),
        lambda: Holding(itertools.cycle("abc"), next),
        lambda: Holding(iter(range(99)), next),
        lambda: Holding(np.zeros(100_000), bump),
        lambda: Holding(torch.zeros(100), bump),
        lambda: nested(Jitter(), 6),
        closure_over_an_object,
        closure_over_a_counter,
        lambda: draws_in_a_comprehension,
    ],
)
@pytest.mark.filterwarnings("ignore:Pickle, copy, and deepcopy support")
@pytest.mark.one_in(3)
def test_carried_state_is_found_wherever_it_is_held(make_function):
    make_loader = maker(shuffled(4).map(make_function()), lambda: MP(2))
    (_, second, third), states, _ = unbroken(make_loader())
    with make_loader() as loader:
        loader.load_state_dict(states[1])
        assert [list(loader), list(loader)] == [second[1:], third]


def test_a_seed_for_each_rank_keeps_rank_0s_position():
    def run(rank):
        iterator = iter(loader := maker(shuffled(12), DI, seed=5 + rank)())
        next(iterator)
        state, expected = saved(loader), [list(iterator), list(loader)]
        loader.load_state_dict(state)
        loader.seed(5 + rank)
        return [list(loader), list(loader)] == expected

    assert on_ranks(run) == [True, True]


def test_data_that_has_shrunk_is_an_error(tmp_path):
    for name in "abcdef":
        (tmp_path / name).touch()
    with SafeDataLoader2(FileLister(str(tmp_path)).sharding_filter(), reading_service=MP(2)) as loader:
        for path in list(islice(loader, 5))[:2]:
            os.remove(path)
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(StateError, match=r"/a, .*/b \(gone\)"):
            list(loader)


def test_a_source_that_now_ends_before_the_position_is_an_error():
    class Source(IterDataPipe):
        size = 6

        def __iter__(self):
            yield from range(self.size)

    with SafeDataLoader2(Source()) as loader:
        list(islice(loader, 5))
        loader.load_state_dict(loader.state_dict(include_datapipe=False))
        Source.size = 4
        with pytest.raises(StateError, match=r"after 5 items.*only 4"):
            list(loader)


def test_ranks_that_are_not_in_lockstep_need_their_own_states():
    def run(rank):
        make_loader = maker(shuffled(9), DI, uneven_ranks="keep")
        iterator = iter(loader := make_loader())
        list(islice(iterator, 1 + rank))
        own, first_ranks, rest = loader.state_dict(), saved(loader), list(iterator)
        if rank:
            with pytest.raises(StateError, match="from rank 0, and this is rank 1"):
                loader.load_state_dict(first_ranks)
        loader.load_state_dict(own)
        return list(loader) == rest

    assert on_ranks(run) == [True, True]


def test_ranks_with_arguments_of_their_own_resume_from_rank_0s_state():
    def run(rank):
        check_contract(maker(W(12).header(100 + rank).shuffle().sharding_filter(), DI))

    on_ranks(run)


def test_ranks_at_different_positions_are_an_error():
    def run(rank):
        loader = maker(shuffled(12), DI)()
        list(islice(loader, 2))
        dist.barrier()
        loader = (
            SafeDataLoader2.from_state(loader.state_dict(), DI()) if rank == 0 else maker(shuffled(12), DI)()
        )
        with pytest.raises(RankError, match="same state on every rank"):
            iter(loader)
        dist.barrier()

    on_ranks(run)
