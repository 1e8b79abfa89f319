"""How much a resume repeats, counted in calls, and how it notices that something has changed."""

import random
import shutil
import warnings
from itertools import islice

import numpy
import pytest
import torch

from safeloader import LoaderWarning, SafeDataLoader2, StateError
from safeloader.engine import buffered, marking, reading
from safeloader.engine.nodes import shuffling

from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper

from tests.checkpoint.generated import DeclaredPacker, DeclaredSource, number, pieces
from tests.checkpoint.traced import RUN_TIME_RULES
from tests.support import DI, FORK, IP, MP, W, on_ranks

SIZE, POSITION = 40_000, 3000
SERVICES = pytest.mark.parametrize("service", [IP, lambda: MP(2, "fork")], ids=["IP", "MP2"])
CALLS = FORK.Value("q")  # It is in shared memory, where the loader does not take it for a stage's state.


@pytest.fixture(autouse=True)
def regular_marks(monkeypatch):
    """Marks and checkpoints follow the clock otherwise."""
    monkeypatch.setattr(marking, "_EARLY_MARKS", range(50, POSITION + 1, 50))
    monkeypatch.setattr(buffered, "_CHECKPOINT_COST_FACTOR", 0)


def counted(item):
    with CALLS.get_lock():
        CALLS.value += 1
    return item


def augmented(item):
    return number((item, random.random(), torch.rand(()).item()))


def source():
    return W(SIZE).sharding_filter().map(counted)


SEEKING = {
    "shuffle": lambda: source().shuffle(buffer_size=20),
    "indexed": lambda: SequenceWrapper(range(SIZE)).map(counted).shuffle().sharding_filter(),
    "flatmap": lambda: source().flatmap(pieces).filter(bool).batch(3).unbatch(),
    "collate": lambda: source().batch(2).collate().map(torch.Tensor.tolist),
    "buckets": lambda: source().bucketbatch(2, batch_num=3).map(list),
    "threads": lambda: source().threadpool_map(str, scheduled_tasks=8).prefetch(8),
    "cycle": lambda: W(100).shuffle().sharding_filter().map(counted).cycle().header(SIZE),
    "joins": lambda: W(900).sharding_filter().concat(source()).zip(W(SIZE)).mux(W(SIZE)),
    "mixture": lambda: SampleMultiplexer({source(): 3, source().map(str): 1}, seed=1),
    "draws before": lambda: source().map(augmented).shuffle(buffer_size=20),
    "draws after": lambda: source().shuffle(buffer_size=20).map(augmented),
    "packer": lambda: DeclaredPacker(source()),
    "source": lambda: DeclaredSource(SIZE).sharding_filter().map(counted),
}


def loader_of(pipe, service=None, **options):
    loader = SafeDataLoader2(pipe, reading_service=service, strictness="off", **options)
    loader.seed(1)
    return loader


def calls_to_resume(make, epoch=0):
    """Those that it takes to be at the position again."""
    with make() as loader:
        for _ in range(epoch):
            next(iter(loader))
        items = iter(loader)
        list(islice(items, POSITION))
        generators = random.getstate(), torch.get_rng_state()
        expected_state = loader.state_dict(include_datapipe=False)
        expected = list(islice(items, 200))
    with make() as loader, warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        loader.load_state_dict(expected_state)
        random.setstate(generators[0])
        torch.set_rng_state(generators[1])
        CALLS.value, items = 0, iter(loader)
        loader._coordinator._fast_forward()  # The first `next()` would also set the workers reading ahead.
        calls = CALLS.value
        assert list(islice(items, 200)) == expected
    return calls


@SERVICES
@pytest.mark.parametrize("name", SEEKING)
@pytest.mark.one_in(3)
def test_a_resume_repeats_only_the_buffers_and_what_came_after_the_last_mark(name, service):
    assert calls_to_resume(lambda: loader_of(SEEKING[name](), service())) < 700


@SERVICES
@pytest.mark.parametrize("name", ["mixture", "packer"])
def test_earlier_epochs_cost_nothing(name, service):
    assert calls_to_resume(lambda: loader_of(SEEKING[name](), service()), epoch=20) < 700


def test_resume_replay_skips_no_call():
    assert calls_to_resume(lambda: loader_of(source(), resume="replay")) == POSITION


@pytest.mark.parametrize(("resume", "seeks"), [("auto", False), ("seek", True)])
def test_a_function_with_a_cache_seeks_only_on_the_users_word(resume, seeks):
    def make():
        cache = {}
        return loader_of(source().map(lambda item: cache.setdefault(item, str(item))), resume=resume)

    assert (calls_to_resume(make) < 700) == seeks


def test_a_seek_that_gives_other_items_falls_back_to_replay():
    class Forgetful(DeclaredSource):
        def state_dict(self):
            return {"index": 0}

    assert calls_to_resume(lambda: loader_of(Forgetful(SIZE).map(counted))) >= POSITION


@SERVICES
def test_a_state_can_be_taken_after_shutdown(service):
    with loader_of(SEEKING["shuffle"](), service()) as loader:
        list(islice(loader, POSITION))
        before = loader.state_dict(include_datapipe=False)
    assert loader.state_dict(include_datapipe=False) == before


def state_of(pipe, count):
    with loader_of(pipe) as loader:
        list(islice(loader, count))
        return loader.state_dict(include_datapipe=False)


def resumed(pipe, state):
    with SafeDataLoader2(pipe) as loader:
        loader.load_state_dict(state)
        return list(loader)


@pytest.fixture(params=["lister", "list"])
def lines(request):
    def pipe(folder):
        names = sorted(map(str, folder.iterdir()))
        paths = FileLister(str(folder)) if request.param == "lister" else IterableWrapper(names)
        return paths.open_files().readlines(return_path=False)

    return pipe


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for shard in range(40):
        (folder / f"{shard:02}.txt").write_text("".join(f"{shard} {line}\n" for line in range(10)))
    return folder


CHANGES = {
    "new.txt": lambda folder: (folder / "new.txt").write_text("new\n"),
    "20.txt": lambda folder: (folder / "20.txt").unlink(),
    "21b.txt": lambda folder: (folder / "21.txt").rename(folder / "21b.txt"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_list_of_files_is_named_in_mid_epoch_and_accepted_between_epochs(name, lines, folder):
    in_mid_epoch, between = state_of(lines(folder), 75), state_of(lines(folder), None)
    CHANGES[name](folder)
    with pytest.raises(StateError, match=name):
        resumed(lines(folder), in_mid_epoch)
    assert resumed(lines(folder), between) == list(lines(folder))


def test_an_open_file_that_changed_is_named(lines, folder):
    state = state_of(lines(folder), 75)
    (folder / "07.txt").write_text("other\n" * 10)
    with pytest.raises(StateError, match=r"07\.txt"):
        resumed(lines(folder), state)


@pytest.mark.filterwarnings("error::safeloader.LoaderWarning")
def test_the_same_files_under_another_root_load(lines, folder, tmp_path):
    state, expected = state_of(lines(folder), 75), list(lines(folder))[75:]
    assert resumed(lines(shutil.move(folder, tmp_path / "elsewhere")), state) == expected


class DeclaredPaths(DeclaredSource):
    def __init__(self, paths):
        super().__init__(len(paths))
        self.paths = paths

    def __iter__(self):
        for index in DeclaredSource.__iter__.__wrapped__(self):
            yield self.paths[index]


@pytest.mark.parametrize("source", [IterableWrapper, DeclaredPaths])
def test_ranks_seek_under_roots_that_have_all_changed(source):
    def loader_under(root):
        names = source([f"{root}/{x % 7}/{x}.tar" for x in range(400)])
        pipe = names.sharding_filter().flatmap(lambda name: [name[len(root) :]] * 3).map(counted)
        return SafeDataLoader2(pipe, reading_service=DI(), rules=RUN_TIME_RULES)

    def run(rank):
        with loader_under(f"/job/{rank}") as loader:
            items = iter(loader)
            list(islice(items, 301))
            state, rest = loader.state_dict(include_datapipe=False), list(items)
        with loader_under(f"/scratch/{'ab'[rank]}") as loader:
            loader.load_state_dict(state)
            return list(loader) == rest

    CALLS.value = 0
    assert on_ranks(run) == [True, True]
    assert CALLS.value <= 2 * (600 + 299 + 60)


class Blocks(IterDataPipe):
    def __init__(self, source, length):
        self.source, self.length = source, length

    def __iter__(self):
        yield from self.source.batch(self.length)


@pytest.mark.parametrize(
    "make",
    [
        lambda value: Blocks(W(500), value),
        lambda value: IterableWrapper([*range(250), value, *range(250)]),
        lambda value: IterableWrapper([{"text": str(value if row == 250 else 0)} for row in range(500)]),
    ],
    ids=["setting", "list", "rows"],
)
def test_a_changed_setting_or_middle_of_a_list_is_refused(make):
    with pytest.raises(StateError, match="another pipeline"):
        resumed(make(3), state_of(make(2), 60))


@pytest.mark.parametrize("seed", [3, None])
def test_a_mixture_goes_on_with_its_saved_generator_whatever_its_seed(seed):
    def make(seed):
        return SampleMultiplexer({W(200): 1, W(300).map(str): 1}, seed=seed)

    assert resumed(make(seed), state_of(make(2), 60)) == list(make(2))[60:]


@pytest.mark.parametrize(
    "make", [numpy.array, torch.tensor, lambda items: torch.tensor([items, items], dtype=torch.bfloat16).T]
)
def test_a_changed_middle_of_an_array_is_refused(make):
    def pipe(value):
        return IterableWrapper(make([*range(250), value, *range(250)])).map(str)

    state = state_of(pipe(2), 60)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        assert len(resumed(pipe(2), state)) == 441
    with pytest.raises(StateError, match="holds other values"):
        resumed(pipe(3), state)


def test_an_edited_function_loads_and_warns_only_if_its_items_differ():
    state = state_of(W(500).map(lambda item: item * 2), 60)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        assert resumed(W(500).map(lambda item: item + item), state) == list(range(120, 1000, 2))
    with pytest.warns(LoaderWarning, match="may repeat or lose samples"):
        assert resumed(W(500).map(lambda item: item * 3), state) == list(range(180, 1500, 3))


def test_damage_anywhere_in_a_state_is_a_state_error():
    state, rng = state_of(W(500).shuffle(), 60), random.Random(0)
    text = state["safeloader"]["pipeline"]
    places = (place for place in rng.sample(range(len(text)), 200) if text[place] not in "7 ")
    damaged = [{"pipeline": f"{text[:place]}7{text[place + 1 :]}"} for place in places]
    damaged += [{"epoch": 4}, {"epoch_seed": 9}, {"generator": [1] * 26}, {"version": 1}, {"history": b"x"}]
    with loader_of(W(500).shuffle()) as loader:
        for change in damaged:
            with pytest.raises(StateError):
                loader.load_state_dict(state | {"safeloader": state["safeloader"] | change})


@SERVICES
def test_a_state_dict_that_fails_is_warned_of_before_any_resume(service):
    class Nested(DeclaredPacker):
        def state_dict(self):
            return {"source": self.source.state_dict()}

    with (
        loader_of(Nested(source()), service()) as loader,
        pytest.warns(LoaderWarning, match="positions its inputs"),
    ):
        list(islice(loader, 5))


def test_an_epoch_that_is_empty_because_the_source_stayed_at_its_end_is_warned_of():
    class Stays(DeclaredSource):
        def __iter__(self):
            while self.index < self.size:
                self.index += 1
                yield self.index

    assert len(list(loader := loader_of(Stays(5)))) == 5
    with pytest.warns(LoaderWarning, match="This epoch is empty"):
        assert list(loader) == []


@SERVICES
@pytest.mark.parametrize("threads", [0, 1, 2])
def test_an_edited_filter_that_shifts_the_position_after_the_mark_is_refused(service, threads, monkeypatch):
    def make(keeps):
        pipe = source().filter(keeps)
        for _ in range(threads):
            pipe = pipe.prefetch(3)
        loader = SafeDataLoader2(pipe, reading_service=service(), rules=RUN_TIME_RULES)
        loader.seed(1)
        return loader

    monkeypatch.setattr(marking, "_EARLY_MARKS", [10])
    monkeypatch.setattr(marking, "_SHORTEST_INTERVAL", 600)
    monkeypatch.setattr(marking, "_LONGEST_INTERVAL", 600)
    monkeypatch.setattr(marking, "_CHECK_SECONDS", 0)  # As when each item is slow.
    monkeypatch.setattr("safeloader.channel.chunks.CHUNK_SECONDS", 0)
    with make(lambda item: True) as loader:
        list(islice(loader, 200))
        state = loader.state_dict(include_datapipe=False)
    with make(lambda item: item != 77) as loader:
        loader.load_state_dict(state)
        with pytest.raises(StateError, match=r"read more or fewer items.*resume-differs"):
            next(iter(loader))


@pytest.mark.filterwarnings("error::safeloader.LoaderWarning")
def test_a_source_that_is_not_read_after_the_seek_gives_no_warning():
    def make():
        rare, common = source().map(str), source()
        return loader_of(SampleMultiplexer({rare: 0.01, common: 0.99}, seed=1))

    assert calls_to_resume(make) < 100


@pytest.mark.parametrize("most_redrawn", [0, 2000, 1 << 23])
@pytest.mark.parametrize("size", [1, 17, 32])
def test_a_shuffle_seeks_by_its_count_of_draws_or_by_its_generator(most_redrawn, size, monkeypatch):
    monkeypatch.setattr(shuffling, "_MOST_REDRAWN", most_redrawn)
    monkeypatch.setattr(shuffling, "_WORDS_AT_ONCE", 100)
    assert calls_to_resume(lambda: loader_of(source().shuffle(buffer_size=size))) < 600


def test_a_long_refill_says_what_it_is_doing(monkeypatch):
    pipe = source().shuffle(buffer_size=50)
    state = state_of(pipe, POSITION)
    monkeypatch.setattr(reading, "_SLOW_SECONDS", 0)
    with pytest.warns(LoaderWarning, match="to read again what the stages held"):
        resumed(pipe, state)
