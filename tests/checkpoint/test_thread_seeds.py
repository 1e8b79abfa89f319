"""A shuffle that a prefetching thread reads again draws its seeds at moments that depend on timing."""

import time
from functools import partial
from itertools import islice

import pytest
import torch

from safeloader import InProcessReadingService, LoaderWarning, SafeDataLoader2

from torchdata.datapipes.iter import IterDataPipe

from tests.support import FORK, IP, MP, W, wait_until

pytestmark = [
    pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning"),
    pytest.mark.filterwarnings("error:.*from run to run:safeloader.LoaderWarning"),
    pytest.mark.filterwarnings("error:.*repeat or:safeloader.LoaderWarning"),
]
DELAY = FORK.RawValue("d")  # In shared memory, where the loader does not take it for a stage's state.


def delayed(item):
    time.sleep(DELAY.value)
    return item


class Repeats(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        while True:
            yield from self.source


def shuffled():
    return W(6).shuffle().map(delayed)


def loader_of(pipe, service, seed=1, **options):
    loader = SafeDataLoader2(pipe, reading_service=service, **options)
    if seed is not None:
        loader.seed(seed)
    return loader


LOADERS = {
    "prefetch": lambda: loader_of(shuffled().cycle().prefetch(20), IP()),
    "two threads": lambda: loader_of(shuffled().cycle().prefetch(13).prefetch(9), IP()),
    "header": lambda: loader_of(shuffled().cycle().prefetch(20).header(5), IP()),
    "header under cycle": lambda: loader_of(shuffled().cycle().prefetch(20).header(4).cycle(), IP()),
    "service": lambda: loader_of(shuffled().cycle(), InProcessReadingService(20)),
    "both": lambda: loader_of(shuffled().cycle().prefetch(13), InProcessReadingService(9)),
    "epoch_length": lambda: loader_of(shuffled().cycle(50).prefetch(20), IP(), epoch_length=9),
    "own stage": lambda: loader_of(Repeats(shuffled()).prefetch(20), IP()),
    "first seed": lambda: loader_of(shuffled().concat(shuffled(), shuffled()).prefetch(20), None, None),
}


def epochs(loader, counts, pause=0.0):
    found = []
    for count in counts:
        found.append(list(islice(loader, count)))
        time.sleep(pause)
    return found


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_next_epoch_does_not_depend_on_how_far_a_thread_had_read(make):
    def run(delay, pause):
        DELAY.value = delay
        torch.manual_seed(1)
        with make() as loader:
            items = epochs(loader, [10, 10, 30], pause)
            iter(loader)
            return items, torch.rand(()).item()

    assert run(0.003, 0) == run(0, 0.05)


@pytest.mark.parametrize(("saved_at", "next_seed"), [(3, None), (10, 2)])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_resume_draws_what_the_thread_had_yet_to_draw(make, saved_at, next_seed):
    def next_epoch(loader):
        if next_seed:
            loader.seed(next_seed)
        return list(islice(loader, 30))

    DELAY.value = 0
    torch.manual_seed(1)
    with make() as loader:
        expected = [*epochs(loader, [10], 0.05), next_epoch(loader)]
    DELAY.value = 0.003
    torch.manual_seed(1)
    with make() as loader:
        first = list(islice(loader, saved_at))
        state = loader.state_dict(include_datapipe=False)
    with make() as loader:
        torch.rand(())
        loader.load_state_dict(state)
        rest = [] if state["safeloader"]["finished"] else list(islice(loader, 10 - saved_at))
        assert [first + rest, next_epoch(loader)] == expected


@pytest.mark.parametrize("service", [IP, partial(MP, 1, "fork")], ids=["IP", "MP1"])
def test_two_threads_that_feed_one_join_do_not_race_for_seeds(service):
    def run(slow_arm):
        arms = [shuffled().sharding_filter() for _ in range(2)]
        arms[slow_arm] = arms[slow_arm].map(lambda item: time.sleep(0.003) or item)
        torch.manual_seed(1)
        with loader_of(arms[0].cycle(3).prefetch(9).mux(arms[1].cycle(3).prefetch(9)), service()) as loader:
            return list(loader)

    DELAY.value = 0
    assert run(0) == run(1)


def test_draws_in_a_thread_of_torchdata_are_warned_of():
    DELAY.value = 0
    with loader_of(shuffled().cycle().prefetch(20), IP(), optimize=False) as loader:
        epochs(loader, [3])
        with pytest.warns(LoaderWarning, match="Later draws from that generator"):
            iter(loader)


def test_seeds_that_a_thread_draws_while_a_resume_reads_again_stay_drawn():
    # In shared memory, where the loader does not take them for a stage's state.
    read, allowed, awaited = (FORK.RawValue("q") for _ in range(3))

    def in_thread(item):
        wait_until(lambda: read.value < allowed.value)
        read.value += 1
        return item

    def after_thread(item):
        wait_until(lambda: read.value >= awaited.value)
        return item

    def make(most, least):
        read.value, allowed.value, awaited.value = 0, most, least
        return loader_of(W(6).shuffle().map(in_thread).cycle(3).prefetch(50).map(after_thread), IP())

    torch.manual_seed(1)
    with make(99, 0) as loader:
        expected = [list(loader), list(loader)]
    torch.manual_seed(1)
    with make(2, 0) as loader:  # The thread is held in its first pass.
        first = [next(iter(loader))]
        state, generator = loader.state_dict(include_datapipe=False), torch.get_rng_state()
        allowed.value = 99
    with make(99, 18) as loader:  # It reads all three passes before the resume has its first item.
        loader.load_state_dict(state)
        torch.set_rng_state(generator)
        assert [first + list(loader), list(loader)] == expected
