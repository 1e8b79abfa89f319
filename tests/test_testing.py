import threading

import pytest
import torch

from safeloader import ConfigError
from safeloader.testing import assert_loadable

from tests.auditing.stages import ByHand, Custom, GlobalShuffle, UnseededShuffle, Unseen
from tests.support import W, dispatched, sharded, within


class Holds(Custom):
    def __init__(self, source, held):
        super().__init__(source)
        self.held = held

    def __iter__(self):
        yield from self.source


class CopiesButDoesNotPickle:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        raise TypeError("a connection")


class FailsWithoutWorkers(Custom):
    def __iter__(self):
        yield from self.source
        raise KeyError("no worker")


def test_a_sound_pipe_passes_and_is_left_unread(leaves_nothing):
    pipe = W(12).shuffle().sharding_filter().map(lambda item: {"id": item}).batch(5).collate()
    assert_loadable(pipe)
    assert pipe._valid_iterator_id is None


def test_torchvision_transforms_pass():
    transforms = pytest.importorskip("torchvision.transforms.v2")
    augment = transforms.Compose([transforms.RandomResizedCrop(4), transforms.RandomHorizontalFlip()])
    images = (
        W(8).shuffle().sharding_filter().map(lambda item: (torch.arange(192.0).view(3, 8, 8) + item, item))
    )
    pipe = images.map(augment, input_col=0).batch(3).collate()
    assert_loadable(pipe)
    assert_loadable(pipe, key=lambda sample: sample[1])


FAILURES = {
    "traverse": ("Holds", lambda: Holds(sharded(6), [CopiesButDoesNotPickle()])),
    "deep copy": ("Holds", lambda: Holds(sharded(6), threading.Lock())),
    "pickle": ("Holds", lambda: Holds(sharded(6), CopiesButDoesNotPickle())),
    "lint": ("IterableWrapper", lambda: W(6)),
    "any samples": ("filter(callable)", lambda: sharded(6).filter(callable)),
    "same samples in SafeDataLoader2 with num_workers=0": (
        "FailsWithoutWorkers",
        lambda: FailsWithoutWorkers(sharded(6)),
    ),
    "same samples in SafeDataLoader2 with num_workers=1": ("ByHand", lambda: ByHand(6, slip=-1)),
    "same samples in SafeDataLoader2 with num_workers=2": (
        "UnseededShuffle",
        lambda: UnseededShuffle(W(1000)).sharding_filter(),
    ),
    "same samples in torch's DataLoader with num_workers=2": (
        "sharding_round_robin_dispatch",
        lambda: dispatched(W(6)),
    ),
    "second epoch in SafeDataLoader2 with num_workers=0": ("Unseen", lambda: Unseen(sharded(6))),
}


@pytest.mark.parametrize("check", FAILURES)
@pytest.mark.one_in(3)
def test_a_failure_names_the_check_and_the_stage(check):
    stage, make = FAILURES[check]
    with pytest.raises(AssertionError) as failure:
        assert_loadable(make().map(str))
    assert str(failure.value).startswith(f'The check "{check}" failed at {stage}:')


@pytest.mark.soak
def test_a_shuffle_that_only_our_loader_keeps_in_step_fails_under_torchs():
    with pytest.raises(AssertionError, match='DataLoader with num_workers=2" failed at GlobalShuffle'):
        assert_loadable(GlobalShuffle(W(1000)).sharding_filter())


def test_a_hang_fails_at_the_deadline(leaves_nothing):
    def stall(item):
        threading.Event().wait()

    with within(10), pytest.raises(AssertionError, match=r"(?s)failed at map\(stall\).*deadline"):
        assert_loadable(sharded(6).map(stall), timeout=2)


def test_a_wrong_argument_is_no_failed_check():
    with pytest.raises(ConfigError, match="needs a limit"):
        assert_loadable(sharded(6).cycle())
