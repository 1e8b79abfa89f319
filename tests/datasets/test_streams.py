import itertools
import random

import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from safeloader import ConfigError, LoaderWarning, SafeDataLoader2, audit, from_dataset, lint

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
from tests.support import DI, MP, SEQ, on_ranks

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


def test_a_division_by_rank_that_from_dataset_may_have_misjudged_is_warned_about():
    def read(rank):
        for dataset, words in (
            (ByOtherNames(rank, 2), "differs among the ranks in part"),
            (Holds(ALL[rank::2]), "differs among the ranks in samples"),
            (list(range(10 + rank)), "differs among the ranks in length"),
            (AsksOnlyForItsRank(), "asks for its rank"),
            (LogsTheWorldSize(), "every rank gets every sample"),
        ):
            loader = SafeDataLoader2(from_dataset(dataset), None, DI(), strictness="off")
            with loader, pytest.warns(LoaderWarning, match=words):
                iter(loader)

    on_ranks(read)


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
