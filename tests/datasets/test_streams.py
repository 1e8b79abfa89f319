import itertools
import os
import queue
import random
from functools import partial

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from safeloader import (
    ConfigError,
    LintError,
    LoaderWarning,
    SafeDataLoader2,
    StateError,
    audit,
    from_dataset,
    lint,
)

from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.map import SequenceWrapper

from tests.datasets.datasets import (
    ADVICE,
    ALL,
    SIZE,
    ByGivenRank,
    ByRankAndWorker,
    ByWorker,
    Indexed,
    IndexedByEpoch,
    KeepsItsPlace,
    Plain,
    ShuffledByEpoch,
    ShuffledByGlobals,
    ShuffledInPlace,
    SkipsOnceLoaded,
    epochs_of,
    epochs_on_ranks,
    resumed,
)
from tests.support import DI, MP, SEQ, on_ranks, soak

pytestmark = pytest.mark.filterwarnings("error::safeloader.LoaderWarning", "error::safeloader.LintWarning")
KINDS = [Plain, ShuffledByGlobals, ShuffledByEpoch, ShuffledInPlace, ByWorker, KeepsItsPlace, SkipsOnceLoaded]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_arrives_once(kind, workers):
    epochs = epochs_of(from_dataset(kind()), MP(workers, "fork"))
    assert list(map(sorted, epochs)) == [ALL, ALL]
    assert get_worker_info() is None


def test_each_sample_arrives_once_on_ranks_whatever_the_dataset_divides_itself():
    def make():
        datasets = [*(kind() for kind in KINDS), ByRankAndWorker(), ByGivenRank(dist.get_rank(), 2)]
        first, *rest = (
            from_dataset(dataset, shuffle=True).map(lambda sample, number=number: (number, sample))
            for number, dataset in enumerate(datasets)
        )
        return first.concat(*rest)

    expected = [(number, sample) for number in range(len(KINDS) + 2) for sample in ALL]
    assert list(map(sorted, epochs_on_ranks(make))) == [expected, expected]


class ByOtherNames(IterableDataset):
    def __init__(self, part, parts):
        self.part, self.parts = part, parts

    def __iter__(self):
        yield from ALL[self.part :: self.parts]


class Holds(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


class AsksOnlyForItsRank(IterableDataset):
    def __iter__(self):
        yield from ALL[dist.get_rank() :: 2]


class LogsTheWorldSize(IterableDataset):
    def __iter__(self):
        print(dist.get_world_size())
        yield from ALL


class CountsGraphNodes(IterableDataset):
    num_nodes = 50

    def __iter__(self):
        yield from ALL[: self.num_nodes] + ALL[self.num_nodes :]


class ByWorkerInALibrary(IterableDataset):
    def __iter__(self):
        print(os.environ.get("WORLD_SIZE"), dist.get_rank(), dist.get_world_size())
        yield from ByWorker()


class KeepsItsShare(IterableDataset):
    share = None

    def __iter__(self):
        if self.share is None:
            info = get_worker_info()
            self.share = slice(info.id, None, info.num_workers)
        yield from ALL[self.share]


class Noisy(IterableDataset):
    """Its noise differs on every reading, and so does its root on every host."""

    def __init__(self, samples):
        self.samples, self.generator = samples, random.Random()

    def __iter__(self):
        for sample in self.samples:
            path = f"/host{dist.get_rank()}/{sample}.jpg"
            yield sample, path, random.SystemRandom().random(), self.generator.random()


def first_field(sample):
    return sample[0] if isinstance(sample, tuple) else sample


ON_RANKS = {
    "other names": lambda rank: ByOtherNames(rank, 2),
    "holds a split": lambda rank: Holds(ALL[rank::2]),
    "holds all or nothing": lambda rank: Holds(ALL * rank),
    "asks for its rank": lambda rank: AsksOnlyForItsRank(),
    "logs the world size": lambda rank: LogsTheWorldSize(),
    "num_nodes": lambda rank: CountsGraphNodes(),
    "library": lambda rank: ByWorkerInALibrary(),
    "keeps its share": lambda rank: KeepsItsShare(),
    "noise": lambda rank: Noisy(ALL),
    "noise and a split": lambda rank: Noisy(ALL[rank::2]),
}


@pytest.mark.parametrize("workers", [0, soak(2)])
def test_the_division_by_rank_is_found_by_reading(workers):
    def read(rank):
        os.environ["WORLD_SIZE"] = "2"
        pipes = {name: from_dataset(make(rank)).map(first_field) for name, make in ON_RANKS.items()}
        service = SEQ(DI(), MP(workers, "fork"))
        return {name: epochs_of(pipe, service, uneven_ranks="keep") for name, pipe in pipes.items()}

    first, second = on_ranks(read)
    for name in ON_RANKS:
        assert [sorted(one + other) for one, other in zip(first[name], second[name], strict=True)] == [
            ALL,
            ALL,
        ], name


def test_a_dataset_that_keeps_its_share_gives_the_dataloaders_epochs_and_resumes():
    loader = DataLoader(KeepsItsShare(), None, num_workers=2, persistent_workers=True)
    assert epochs_of(from_dataset(KeepsItsShare()), MP(2, "fork"), 3) == [list(loader) for _ in range(3)]
    expected, actual = resumed(lambda: from_dataset(KeepsItsShare()), 2, after=20, epoch=1)
    assert actual == expected


class Unseeded(IterableDataset):
    def __iter__(self):
        yield from random.Random().sample(ALL[dist.get_rank() :: 2], 30)


class Drains(IterableDataset):
    def __init__(self, samples):
        self.queue = queue.Queue()
        for sample in samples:
            self.queue.put(sample)

    def __iter__(self):
        while not self.queue.empty():
            yield self.queue.get()


def test_where_reading_cannot_tell_the_loader_asks_and_has_used_nothing_up():
    def read(rank):
        for dataset, why in (
            (Unseeded(), "other samples each time"),
            (Drains(ALL[rank:60:2]), "because of a Queue"),
            (Holds(each for each in ALL[rank:60:2]), "because of a generator"),
        ):
            with pytest.raises(ConfigError, match=rf"{type(dataset).__name__} .*{why}.*sharded_by"):
                epochs_of(from_dataset(dataset), DI())
            (epoch,) = epochs_of(from_dataset(dataset, sharded_by="ranks"), DI(), 1, uneven_ranks="keep")
            assert set(epoch) <= set(ALL[rank::2])
            assert len(set(epoch)) == 30

    on_ranks(read)


def test_a_split_that_some_ranks_share_is_refused():
    with pytest.raises(AssertionError, match="gives some ranks the same first samples"):
        on_ranks(lambda rank: epochs_of(from_dataset(Holds(ALL[rank % 2 :: 2])), DI()), 3)


class LogsItsWorkers(IterableDataset):
    def __iter__(self):
        print(get_worker_info().num_workers)
        yield from ALL


class SeededByWorker(IterableDataset):
    def __iter__(self):
        yield from random.Random(get_worker_info().id).sample(ALL, SIZE)


class ShufflesLate(IterableDataset):
    def __iter__(self):
        yield from range(2000)
        yield from random.sample(range(2000, 4000), 2000)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [(LogsItsWorkers, "identical"), (SeededByWorker, "disagree"), (ShufflesLate, "disagree")],
)
def test_a_wrong_guess_about_the_workers_raises(kind, rule):
    with pytest.raises(LintError, match=rf"(?s)streams-{rule}.*{kind.__name__}.*sharded_by"):
        epochs_of(from_dataset(kind()), MP(2, "fork"))


def test_sharded_by_states_what_is_guessed_wrongly():
    assert epochs_of(from_dataset(LogsItsWorkers(), sharded_by="none"), MP(2, "fork")) == [ALL, ALL]
    for kind, sharded_by in (LogsItsWorkers, "none"), (ByWorker, "workers"), (ByRankAndWorker, "both"):
        (epoch,) = epochs_on_ranks(partial(from_dataset, kind(), sharded_by=sharded_by), epochs=1)
        assert sorted(epoch) == ALL


class KeepsAnUnseededGenerator(IterableDataset):
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        yield from self.generator.sample(ALL, SIZE)


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: from_dataset(LogsItsWorkers()), "identical"),
        (lambda: from_dataset(Plain(), sharded_by="ranks"), "identical"),
        (lambda: from_dataset(AsksOnlyForItsRank(), sharded_by="none"), "disagree"),
        (lambda: from_dataset(KeepsAnUnseededGenerator()), "disagree"),
        (lambda: from_dataset(ALL, sharded_by="ranks"), "identical"),
        (lambda: from_dataset(ALL, sampler=ALL[dist.get_rank() : 60 : 2]), "disagree"),
    ],
)
def test_a_wrong_division_among_the_ranks_raises(make, rule):
    with pytest.raises(AssertionError, match=rf"(?s)streams-{rule}.*sharded_by"):
        on_ranks(lambda rank: epochs_of(make(), DI()))


def test_a_state_dict_that_needs_arguments_is_left_alone():
    class NeedsArguments(Plain):
        def state_dict(self, num_samples_yielded, num_workers):
            raise NotImplementedError

        def load_state_dict(self, state):
            raise NotImplementedError

    expected, actual = resumed(lambda: from_dataset(NeedsArguments()), 2, after=20)
    assert actual == expected == [ALL[20:], ALL]


def test_a_dataset_that_never_forgets_a_loaded_state_is_refused():
    class Sticky(IterableDataset):
        start = done = 0

        def __iter__(self):
            for index in range(self.start, SIZE):
                self.done = index + 1
                yield index

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.start = state["done"]

    with pytest.raises(StateError, match="Sticky begins a new epoch where the resumed one went on"):
        resumed(lambda: from_dataset(Sticky()), 0, after=30)


def test_a_dataset_that_is_resumed_where_it_starts_over_is_not_refused():
    class Loops(KeepsItsPlace):
        def __iter__(self):
            while self.next < 40:
                self.next += 1
                yield self.next % 8
            self.next = 0

        def state_dict(self):
            return {"next": self.next % 8}

    expected, actual = resumed(lambda: from_dataset(Loops()), 0, after=18)
    assert actual[1] == expected[1]


def test_the_parts_of_a_chain_are_each_divided_in_their_own_way():
    (epoch,) = epochs_of(from_dataset(ByWorker() + Plain()), MP(2, "fork"), epochs=1)
    assert sorted(epoch) == sorted(ALL * 2)


def test_workers_of_a_dataset_that_divides_itself_draw_their_own_numbers():
    class Augmented(IterableDataset):
        def __iter__(self):
            for _ in range(4 // get_worker_info().num_workers):
                yield random.random()

    (epoch,) = epochs_of(from_dataset(Augmented()), MP(2, "fork"), epochs=1)
    assert len(set(epoch)) == 4


def test_a_dataset_that_divides_itself_only_later_is_refused():
    class Late(IterableDataset):
        def __iter__(self):
            yield -1
            yield from ByWorker()

    with pytest.raises(ConfigError, match="only after its first sample"):
        epochs_of(from_dataset(Late()), MP(2, "fork"))


@pytest.mark.parametrize("kind", [Plain, ByWorker, KeepsItsPlace])
@pytest.mark.one_in(3)
def test_it_lints_clean_and_passes_the_audit(kind):
    pipe = from_dataset(kind(), shuffle=True).batch(4).collate()
    rules = [finding.rule for finding in lint(pipe, MP(2)).findings]
    assert rules == ([] if kind is KeepsItsPlace else ["slow-resume"])
    assert audit(pipe, MP(2, "fork")).ok


@pytest.mark.parametrize("kind", [KeepsItsPlace, SkipsOnceLoaded])
@pytest.mark.parametrize("workers", [0, 2])
def test_after_a_break_the_next_epoch_is_whole(kind, workers):
    with SafeDataLoader2(from_dataset(kind()), reading_service=MP(workers, "fork")) as loader:
        for taken in 1, 20, SIZE - 1:
            assert len(list(itertools.islice(loader, taken))) == taken
            assert sorted(loader) == ALL


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_is_called_with_the_loaders_epoch(workers):
    orders = [random.Random(epoch).sample(ALL, SIZE) for epoch in range(2)]
    assert epochs_of(from_dataset(ShuffledByEpoch()), MP(workers, "fork")) == orders


# In the main process the global generators are the script's to restore.
@pytest.mark.parametrize(("kind", "workers"), [(ShuffledByGlobals, 2), *itertools.product(KINDS[2:], [0, 2])])
@pytest.mark.one_in(3)
def test_a_resume_in_a_later_epoch_is_exact(kind, workers):
    expected, actual = resumed(lambda: from_dataset(kind()), workers, after=20, epoch=1)
    assert actual == expected


@pytest.mark.parametrize(
    "make", [lambda: IterableWrapper(ShuffledByEpoch()), lambda: SequenceWrapper(IndexedByEpoch())]
)
def test_a_plain_wrapper_warns_when_it_repeats_an_order(make):
    loader = SafeDataLoader2(make(), strictness="strict", rules={**ADVICE, "missing-shuffle": "off"})
    list(loader)
    with pytest.warns(LoaderWarning, match=r"has a set_epoch.* same order in every epoch.*from_dataset"):
        list(loader)


def test_a_wrapper_that_the_scripts_calls_reach_does_not_warn():
    dataset = ShuffledByEpoch()
    loader = SafeDataLoader2(IterableWrapper(dataset), share=[dataset])
    first = list(loader)
    dataset.set_epoch(1)
    assert list(loader) != first


def test_every_kind_resumes_on_another_topology():
    def make(service):
        first, *rest = (
            from_dataset(kind(), shuffle=kind is Indexed).map(
                lambda sample, name=kind.__name__: (name, sample)
            )
            for kind in [Indexed, *KINDS]
        )
        return SafeDataLoader2(first.mux_longest(*rest), reading_service=service, uneven_ranks="balance")

    def begin(rank):
        with make(SEQ(DI(), MP(2, "fork"))) as loader:
            return list(itertools.islice(loader, 70)), loader.state_dict(include_datapipe=False)

    (first, state), (second, _) = on_ranks(begin)
    with make(MP(3, "fork")) as loader:
        loader.load_state_dict(state)
        with pytest.warns(LoaderWarning, match="saved on 2 ranks with 2 workers") as warned:
            epochs = [first + second + list(loader), list(loader)]
    assert [each.category for each in warned].count(LoaderWarning) == 1
    expected = sorted((kind.__name__, sample) for kind in [Indexed, *KINDS] for sample in ALL)
    assert list(map(sorted, epochs)) == [expected, expected]


def test_a_resume_goes_straight_to_a_datasets_saved_place():
    class Long(KeepsItsPlace):
        size = 3000

    for dataset in Long(), Indexed(3000):
        expected, actual = resumed(
            lambda d=dataset: from_dataset(d), 0, 2900, before_resuming=dataset.reads.take
        )
        assert actual == expected
        assert dataset.reads.take() < 3000 + 2800  # The next epoch, and all after the mark at item 256.


class HoldsItsFile(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        info = get_worker_info()
        yield from map(int, itertools.islice(self.file, info.id, None, info.num_workers))


def test_streams_in_one_process_do_not_read_through_one_open_file(tmp_path):
    (tmp_path / "lines").write_text("\n".join(map(str, ALL)))

    def read(workers):
        with open(tmp_path / "lines") as file:
            pipe = from_dataset(HoldsItsFile(file))
            with SafeDataLoader2(pipe, reading_service=MP(workers, "fork"), num_streams=2) as loader:
                return list(loader)

    assert read(2) == ALL
    with pytest.raises(ConfigError, match=r"HoldsItsFile holds an open file.*Open the file in __iter__"):
        read(1)
