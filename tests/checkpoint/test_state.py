import copy
import pickle
import threading
from functools import partial
from itertools import islice

import pytest
import torch

from safeloader import (
    CheckpointableReadingServiceInterface,
    LintError,
    LoaderWarning,
    SafeDataLoader2,
    Shuffle,
    StateError,
)

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper

from tests.support import DI, IP, LOCAL_SERVICES, MP, SEQ, W, on_ranks, sharded


def add(amount, item):
    return item + amount


def add_one(pipe):
    return pipe.map(partial(add, 1))


def pipeline(count=12, amount=0, batch=2):
    return W(count).shuffle().sharding_filter().map(partial(add, amount)).batch(batch)


def in_mid_epoch(pipe=None, adapters=None, service=None):
    """A state after two items, and the rest of that epoch."""
    with SafeDataLoader2(pipeline() if pipe is None else pipe, adapters, service) as loader:
        loader.seed(1)
        iterator = iter(loader)
        list(islice(iterator, 2))
        return loader.state_dict(), list(iterator)


@pytest.mark.parametrize("make_service", [*LOCAL_SERVICES.values(), lambda: SEQ(MP(2))])
def test_a_state_brings_its_pipe_with_adapters_applied_once(make_service):
    class Mine(SafeDataLoader2):
        def __init__(self, datapipe, datapipe_adapter_fn=None, reading_service=None):
            super().__init__(datapipe, datapipe_adapter_fn, reading_service)

    state, rest = in_mid_epoch(
        W(9).shuffle().sharding_filter().map(lambda item: -item), add_one, make_service()
    )
    with Mine.from_state(state, make_service()) as loader:
        assert type(loader) is Mine
        assert loader.state_dict() == state
        assert list(loader) == rest
    with SafeDataLoader2(None, add_one, make_service()) as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest


def test_a_restored_pipe_is_linted():
    state = SafeDataLoader2(W(4)).state_dict()
    with pytest.raises(LintError, match="missing-sharding"):
        SafeDataLoader2.from_state(state, MP(2))
    with SafeDataLoader2.from_state(state, MP(2), strictness="off") as loader:
        assert list(loader) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_loader_with_its_own_pipe_unpickles_nothing():
    state, rest = in_mid_epoch()
    state |= {"serialized_datapipe": b"not a pickle", "randomness_state": (1, False, b"nor", b"this")}
    loader = SafeDataLoader2(pipeline())
    loader.load_state_dict(state)
    assert list(loader) == rest


def test_a_pipe_that_cannot_be_pickled_is_left_out_with_a_warning():
    lock = threading.Lock()
    loader = SafeDataLoader2(W(3).map(lambda item: lock and item))
    with pytest.warns(LoaderWarning, match=r"map\.fn\.lock, a lock"):
        state = loader.state_dict()
    loader.load_state_dict(state)
    with pytest.raises(StateError, match="holds no pipe"):
        SafeDataLoader2.from_state(state)


def test_the_state_stays_small_for_a_long_pipeline_over_many_paths():
    pipe = IterableWrapper([f"/data/{index}.jpg" for index in range(100_000)]).shuffle()
    for _ in range(200):
        pipe = pipe.map(partial(add, "x" * 500))
    assert len(pickle.dumps(SafeDataLoader2(pipe).state_dict(include_datapipe=False))) < 16 * 1024


def edited(**changes):
    return lambda state: state | {"safeloader": state["safeloader"] | changes}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edited(version=4), "version 4.*up to version 3"),
        (edited(version="1"), "version is '1'"),
        (edited(delivered=-1), "'delivered' is -1"),
        (edited(delivered="3"), "'delivered' is '3'"),
        (edited(generator=[1, 2]), "'generator' is"),
        (edited(pipeline="{"), "damaged"),
        (edited(history=b"junk"), "damaged"),
        (edited(torch_generator=b"junk"), "damaged"),
        (lambda state: state | {"safeloader": None}, "damaged"),
        (lambda state: {"safeloader": state["safeloader"]}, "no 'serialized_datapipe'"),
        (lambda state: {}, "no 'serialized_datapipe'"),
        (lambda state: [state], "not a list"),
        (lambda state: in_mid_epoch(pipeline(count=13))[0], r"(?s)saved: .* of 13.*current: .* of 12"),
        (
            lambda state: in_mid_epoch(pipeline(batch=3))[0],
            r"(?s)saved: .*batch_size=3.*current: .*batch_size=2",
        ),
        (lambda state: in_mid_epoch(pipeline(amount=5))[0], r"(?s)saved: .*\[5\].*current: .*\[0\]"),
        (lambda state: in_mid_epoch(pipeline().collate())[0], r"(?s)saved: +collate.*current: \(no stage\)"),
        (lambda state: in_mid_epoch(adapters=Shuffle(False))[0], "enabled=False"),
        (
            lambda state: in_mid_epoch(service=MP(2, worker_init_fn=lambda pipe, _: pipe))[0],
            "on 1 rank with 2 workers, and this loader has 1 rank with 0 workers.*hooks",
        ),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_leaves_the_loader_as_it_was(damage, message):
    state, rest = in_mid_epoch()
    loader = SafeDataLoader2(pipeline())
    loader.seed(1)
    iterator = iter(loader)
    list(islice(iterator, 2))
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(damage(state))
    assert list(iterator) == rest


def test_every_missing_field_is_named():
    state, _ = in_mid_epoch()
    for name in state["safeloader"]:
        damaged = copy.deepcopy(state)
        del damaged["safeloader"][name]
        with pytest.raises(StateError, match=name):
            SafeDataLoader2(pipeline()).load_state_dict(damaged)


def test_a_state_loaded_before_the_process_group_is_checked_at_the_first_iter():
    loader = SafeDataLoader2(pipeline(), reading_service=DI())
    state, rest = on_ranks(lambda rank: in_mid_epoch(service=DI()))[0]
    loader.load_state_dict(state)
    assert on_ranks(lambda rank: list(loader))[0] == rest

    def alone(rank):
        with pytest.warns(LoaderWarning, match="saved on 2 ranks .* has 1 rank"):
            return list(loader)

    assert on_ranks(alone, 1)[0][::2] == rest


@pytest.mark.parametrize("rewind", [False, True])
@pytest.mark.parametrize("own_pipe", [None, W(12).shuffle()])
def test_a_state_that_upstream_wrote_behaves_as_it_did_there(own_pipe, rewind):
    theirs = DataLoader2(W(12).shuffle(), add_one, IP())
    theirs.seed(4)
    next(iter(theirs))
    state = theirs.state_dict()
    theirs, ours = DataLoader2.from_state(state, IP()), SafeDataLoader2(own_pipe, add_one, IP())
    ours.load_state_dict(state)
    assert (ours.state_dict() == state) == (own_pipe is None)
    if rewind:
        theirs._restore_checkpoint_beginning_of_epoch()
        ours._restore_checkpoint_beginning_of_epoch()
    assert [list(ours), list(ours)] == [list(theirs), list(theirs)]


def test_adapters_apply_to_a_saved_pipe_that_has_not_had_them():
    for state in DataLoader2(W(3)).state_dict(), SafeDataLoader2(W(3)).state_dict():
        loader = SafeDataLoader2(None, add_one)
        loader.load_state_dict(state)
        assert list(loader) == [1, 2, 3]


def test_upstream_can_load_our_state():
    state, _ = in_mid_epoch(service=IP())
    assert sorted(item for batch in DataLoader2.from_state(state, IP()) for item in batch) == list(range(12))


class Bookmarking(CheckpointableReadingServiceInterface):
    def __init__(self):
        self.position = 0

    def initialize(self, datapipe):
        self.pipe = datapipe
        return self

    def __iter__(self):
        for item in islice(self.pipe, self.position, None):
            self.position += 1
            yield item
        self.position = 0

    def checkpoint(self):
        return str(self.position).encode()

    def restore(self, datapipe, serialized_state):
        self.position = int(serialized_state)
        return self.initialize(datapipe)


@pytest.mark.parametrize("make_service", [Bookmarking, lambda: SEQ(IP(), Bookmarking())])
def test_a_checkpointable_service_restores_its_own_position(make_service, tmp_path):
    state, rest = in_mid_epoch(sharded(6), service=make_service())
    torch.save(state, tmp_path / "state")
    loader = SafeDataLoader2.from_state(torch.load(tmp_path / "state", weights_only=True), make_service())
    assert [list(loader), list(loader)] == [rest, list(range(6))]
