"""What a resume restores of user code, and what the epoch after a `break` starts from."""

import contextlib
import gc
import importlib
import pickle
import random
import sys
import textwrap
import time
import types
import warnings
from datetime import date, timedelta
from fractions import Fraction
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from safeloader import LintError, LoaderWarning, SafeDataLoader2, from_dataset

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

from tests.checkpoint.generated import DeclaredCounter, DeclaredPacker, Jitter, Packer, Unseen
from tests.checkpoint.test_leaving import DeclaredGoesOn, GoesOn
from tests.support import FORK, IP, MP, W, in_processes, sharded

pytestmark = pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
SERVICES = pytest.mark.parametrize("service", [IP, partial(MP, 2, "fork")], ids=["IP", "MP2"])
CALLS = FORK.Value("q")  # It is in shared memory, where the loader does not take it for a stage's state.


def counted(item):
    with CALLS.get_lock():
        CALLS.value += 1
    return item


def loader_of(pipe, service=None, **options):
    rules = {"unsynced-randomness": "off", "unseeded-generator": "off", "missing-sharding": "off"}
    loader = SafeDataLoader2(pipe, reading_service=service, strictness="off", rules=rules, **options)
    loader.seed(1)
    return loader


def calls_of_exact_resume(make, epoch, position=100):
    """How often `counted` runs in the rest of the saved epoch, for a resume that gives the unbroken run."""
    with make() as loader:
        for _ in range(epoch):
            list(loader)
        items = iter(loader)
        list(islice(items, position))
        state = loader.state_dict(include_datapipe=False)
        expected = [list(items), list(loader)]
    with make() as loader:
        loader.load_state_dict(state)
        CALLS.value = 0
        rest, calls = list(loader), CALLS.value
        assert [rest, list(loader)] == expected
    return calls


GENERATORS = {
    "python": (lambda: random.Random(0), lambda rng: rng.random()),
    "unseeded": (np.random.default_rng, lambda rng: rng.random()),
    "legacy": (lambda: np.random.RandomState(0), lambda rng: rng.randn()),
    "torch": (lambda: torch.Generator().manual_seed(0), lambda rng: torch.rand((), generator=rng).item()),
}


class Augmenting(torch.utils.data.Dataset):
    def __init__(self, kind):
        self.kind, self.rng, self.lookups = kind, GENERATORS[kind][0](), 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.lookups += 1
        return counted(index), self.lookups, GENERATORS[self.kind][1](self.rng)


@SERVICES
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_and_a_counter_in_a_dataset_cost_no_earlier_epoch(kind, service):
    def make():
        return loader_of(from_dataset(Augmenting(kind), shuffle=True), service())

    assert calls_of_exact_resume(make, epoch=20) <= 200 - 16  # It seeks within the epoch too.


class Advancing:
    def __init__(self, value, advance):
        self.value, self.advance = value, advance

    def __call__(self, item):
        self.value, shown = self.advance(self.value)
        return item, str(shown)


ADVANCING = {
    "scalar": lambda: Advancing(np.float32(0), lambda value: (value + 1, value)),
    "fraction": lambda: Advancing(Fraction(0), lambda value: (value + 1, value)),
    "date": lambda: Advancing(date(2020, 1, 1), lambda value: (value + timedelta(1), value)),
    "bits": lambda: Advancing(np.random.PCG64(0), lambda value: (value, value.random_raw())),
    "seeds": lambda: Advancing(np.random.SeedSequence(0), lambda value: (value, value.spawn(1))),
}


@pytest.mark.parametrize("kind", ADVANCING)
def test_a_value_without_attributes_is_seen_to_change(kind):
    calls_of_exact_resume(lambda: loader_of(W(200).map(ADVANCING[kind]())), epoch=2)


class CountsByGetattr(IterDataPipe):
    def __iter__(self):
        self.epoch = getattr(self, "epoch", 0) + 1
        self.order = random.Random(self.epoch).sample(range(1000), 1000)
        yield from self.order


class CountsByMethod(CountsByGetattr):
    def following(self):
        return vars(self).get("epoch", 0) + 1

    def __iter__(self):
        self.epoch = self.following()
        yield from random.Random(self.epoch).sample(range(1000), 1000)


class CountsInReset(IterDataPipe):
    epoch = 0

    def reset(self):
        self.epoch += 1

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(1000), 1000)


@SERVICES
@pytest.mark.parametrize("source", [CountsByGetattr, CountsByMethod, CountsInReset])
def test_a_count_of_epochs_is_restored_however_it_is_written(source, service):
    def make():
        return loader_of(source().sharding_filter().map(counted), service())

    assert calls_of_exact_resume(make, epoch=3, position=400) <= 1000


@SERVICES
def test_a_number_that_changed_only_in_an_earlier_epoch_reaches_a_state_from_between_epochs(service):
    class WarmsUp:
        steps = 0

        def __call__(self, item):
            self.steps = min(self.steps + 1, 5)
            return item, self.steps

    with loader_of(sharded(20).map(WarmsUp()), service()) as loader:
        *_, last = (list(loader) for _ in range(3))
        state = loader.state_dict(include_datapipe=False)
    with loader_of(sharded(20).map(WarmsUp()), service()) as loader:
        loader.load_state_dict(state)
        assert list(loader) == last


class Buckets:
    def __init__(self):
        self.rng, self.calls = random.Random(0), 0

    def __call__(self, item):
        self.calls += 1
        return [(item, self.calls, self.rng.random())] * self.rng.randrange(4)


def drawing_twice():
    rng = random.Random(0)
    first = sharded(600).map(lambda item: (item, rng.random()))
    return first.shuffle(buffer_size=9).map(lambda item: (item, rng.random()))


@SERVICES
@pytest.mark.parametrize(
    "make_pipe",
    [
        lambda: sharded(600).flatmap(Buckets()),
        lambda: sharded(600).map(Jitter()).shuffle(buffer_size=9).map(Jitter()).prefetch(4),
        drawing_twice,
    ],
)
def test_recorded_values_fit_the_position_of_their_own_stage(make_pipe, service):
    assert calls_of_exact_resume(lambda: loader_of(make_pipe().map(counted), service()), 2, 550) < 1000


def test_a_number_is_not_restored_without_what_was_loaded_with_it():
    class Lazy:
        size = 0

        def __call__(self, item):
            if not self.size:
                self.table = types.SimpleNamespace(offset=7)
                self.size = 1
            return item + self.table.offset

    assert calls_of_exact_resume(lambda: loader_of(W(300).map(Lazy()).map(counted)), epoch=2) <= 600


@SERVICES
def test_a_set_in_a_closure_is_read_again_with_a_warning_that_names_it(service):
    def make():
        unseen = Unseen()
        return loader_of(sharded(900).filter(lambda item: unseen(item)), service())

    with pytest.warns(LoaderWarning, match=r"unseen\.seen carries over"):
        calls_of_exact_resume(make, epoch=2)


@SERVICES
def test_a_state_dict_that_leaves_something_out_costs_only_a_replay(service):
    class Forgetful:
        def __init__(self):
            self.seen, self.calls = [], 0

        def __call__(self, item):
            self.seen.append(item)
            self.calls += 1
            return item, len(self.seen), self.calls

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    assert (
        calls_of_exact_resume(lambda: loader_of(sharded(200).map(Forgetful()).map(counted), service()), 0)
        >= 200
    )


def test_what_the_script_changes_is_neither_replayed_nor_overwritten():
    progress = types.SimpleNamespace(step=0, epoch=0)

    def make():
        return loader_of(W(50).map(lambda item: item if progress else None))

    with make() as loader:
        for progress.epoch in range(3):
            for _ in islice(loader, 30):
                progress.step += 1
        state = loader.state_dict(include_datapipe=False)
    assert state["safeloader"]["history"] is None
    progress.step = 1000
    with make() as loader:
        loader.load_state_dict(state)
        assert (list(loader), progress.step) == (list(range(30, 50)), 1000)


def epoch_after_a_break(pipe, ahead, pause, taken=300, workers=2):
    """With a pause before the break, the workers have read as far ahead as they may."""
    with loader_of(pipe, MP(workers, "fork", worker_prefetch_cnt=ahead)) as loader, warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        list(islice(loader, taken))
        time.sleep(pause)
        return list(islice(loader, 200))


LEFT_EARLY = {
    "generator": lambda: sharded(9000).shuffle(buffer_size=9).map(Jitter()),
    "generator, no seek": lambda: Packer(sharded(9000)).map(Jitter()),
    "declared": lambda: DeclaredPacker(sharded(9000)).map(DeclaredCounter()),
    "declared, no seek": lambda: Packer(sharded(9000)).map(DeclaredCounter()).map(Jitter()),
    "declared, in a thread": lambda: sharded(9000).map(DeclaredCounter()).prefetch(20),
}


@pytest.mark.parametrize("name", LEFT_EARLY)
def test_generators_and_declared_states_do_not_depend_on_the_read_ahead(name):
    near, far = (epoch_after_a_break(LEFT_EARLY[name](), *each) for each in [(1, 0), (50, 0.3)])
    assert near == far


@pytest.mark.parametrize("tail", [lambda pipe: pipe, lambda pipe: pipe.prefetch(20)])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_source_with_a_state_goes_on_from_the_last_item_that_was_taken(workers, tail):
    assert epoch_after_a_break(tail(DeclaredGoesOn()), 50, 0.1, workers=workers) == list(range(300, 500))


def test_one_without_keeps_what_it_read_ahead_and_one_warning_names_the_cure():
    with loader_of(GoesOn(), MP(1, "fork")) as loader, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        epochs = [list(islice(loader, 300)) for _ in range(3)]
    assert epochs[1][0] > 300
    (message,) = (str(each.message) for each in said if each.category is LoaderWarning)
    assert "GoesOn.next" in message
    assert "state_dict()" in message


@pytest.mark.filterwarnings("ignore::safeloader.LintWarning")
@pytest.mark.parametrize("source", [GoesOn, DeclaredGoesOn])
@pytest.mark.parametrize("taken", [10, 301])
def test_a_source_that_goes_on_before_a_sharder_is_right_or_an_error(source, taken):
    with SafeDataLoader2(source().sharding_filter(), reading_service=MP(2, "fork")) as loader:
        list(islice(loader, taken))
        try:
            items = list(islice(loader, 3201))
        except LintError as error:
            assert "streams-disagree" in str(error)  # noqa: PT017 (either outcome is right)
        else:
            assert len(set(items)) == 3201


@contextlib.contextmanager
def imported_from(folder, name, source):
    folder.mkdir()
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    sys.path.insert(0, str(folder))
    try:
        yield importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))
        del sys.modules[name]


HUGE_LIBRARY = """
    class Entry:
        reads = 0

        def __init__(self):
            self.rows = Rows([0] * 50)

    class Rows(list):
        def __iter__(self):
            READS.value += 1
            return super().__iter__()

    TABLES = {table: {row: Entry() for row in range(200)} for table in range(200)}

    def look_up(item):
        return len(TABLES) + item
"""


@pytest.mark.parametrize("folder", ["site-packages", "vendored"])
def test_the_walk_through_a_library_is_bounded(folder, tmp_path):
    with imported_from(tmp_path / folder, "huge_library", HUGE_LIBRARY) as library:
        library.READS = FORK.RawValue("q")
        library.TABLES = {table: library.Rows(rows.values()) for table, rows in library.TABLES.items()}
        with loader_of(W(160).map(lambda item: library.look_up(item))) as loader:
            library.READS.value = 0
            assert list(loader) == list(range(200, 360))
        assert 0 < library.READS.value < 10_000  # One whole look would read 40,000 lists.


@pytest.mark.parametrize("folder", ["site-packages", "vendored"])
def test_the_walk_does_not_depend_on_where_a_module_lies(folder, tmp_path):
    source = "import random\nNOISE = random.Random(0)\ndef noisy(item):\n    return item, NOISE.random()"
    with imported_from(tmp_path / folder, "augmenting", source) as module:
        pipe = sharded(200).map(lambda item: module.noisy(item)).map(counted)
        assert calls_of_exact_resume(lambda: loader_of(pipe, MP(2, "fork")), epoch=2) <= 200


class Rows(IterDataPipe):
    def __init__(self, tensor, writes=False):
        self.tensor, self.writes = tensor, writes

    def __iter__(self):
        for index in range(300):
            if self.writes:
                self.tensor[index] += 1
            yield self.tensor[index]


def total(rows):
    return rows.sum().item()


def peak_bytes():
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) << 10


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="Reading its address copies it.")
def test_a_tensor_in_a_users_stage_is_copied_once():
    def run():
        list(loader_of(Rows(torch.ones(300, 1))))
        tensor = torch.ones(25_000, 1000)
        before = peak_bytes()
        with loader_of(Rows(tensor).batch(1).collate().map(total)) as loader:
            assert [set(loader) for _ in range(2)] == [{1000}] * 2
        return (peak_bytes() - before) / tensor.nbytes

    assert in_processes(run)[0] < 1.3


def test_a_load_still_starts_from_the_tensor_as_it_was():
    tensor = torch.zeros(300, 1000)
    with loader_of(Rows(tensor, writes=True).map(total)) as loader:
        state = loader.state_dict(include_datapipe=False)
        assert [set(loader), set(loader)] == [{1000}, {2000}]
        loader.load_state_dict(state)
        assert set(loader) == {1000}
    assert not tensor.any()


def test_a_state_grows_no_faster_than_its_skips(caplog):
    """Thousands of new objects would set off the collector, whose time depends on the whole heap."""

    def cost(skips):
        with loader_of(W(2 * skips + 9).map(lambda item: 1 // (item % 2)), max_skipped=10**6) as loader:
            list(islice(loader, skips))
            collections = sum(each["collections"] for each in gc.get_stats())
            state = loader.state_dict(include_datapipe=False)
            return sum(each["collections"] for each in gc.get_stats()) - collections, len(pickle.dumps(state))

    caplog.set_level("ERROR", "safeloader")
    (_, few), (collections, many) = cost(1000), cost(10_000)
    assert collections <= 2
    assert many < 11 * few


SEEN = []


def noting(item):
    SEEN.append(item)
    return item


def test_streams_in_one_process_name_a_global_that_changes_once():
    loader = loader_of(sharded(400).map(noting), MP(1, "fork"), num_streams=4)
    with loader, pytest.warns(LoaderWarning, match="A function changes .*SEEN") as said:
        assert [sorted(loader) for _ in range(2)] == [list(range(400))] * 2
    assert sum("A function changes" in str(each.message) for each in said) == 1


class Row(list):
    def __deepcopy__(self, memo):
        return counted(Row(self))


def test_streams_in_one_process_copy_a_list_item_by_item():
    pipe = IterableWrapper([Row([index]) for index in range(1000)]).sharding_filter()
    with loader_of(pipe.map(lambda row: row.append(0) or row[:]), num_streams=8) as loader:
        items = iter(loader)
        CALLS.value = 0
        assert list(islice(items, 8)) == [[index, 0] for index in range(8)]
        assert CALLS.value < 1000
        assert list(loader) == [[index, 0] for index in range(1000)]
