import itertools
import random
import threading
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from safeloader import ConfigError, SafeDataLoader2, Shuffle, StateError, audit, from_dataset, lint
from safeloader.datasets.order import Permutation

from tests.datasets.datasets import (
    ALL,
    SIZE,
    Indexed,
    IndexedByEpoch,
    Plain,
    epochs_of,
    epochs_on_ranks,
    resumed,
)
from tests.support import DI, LOCAL_SERVICES, MP, SEQ, W, on_ranks

pytestmark = pytest.mark.filterwarnings("error::safeloader.LoaderWarning", "error::safeloader.LintWarning")


@pytest.mark.parametrize("service", LOCAL_SERVICES)
def test_each_epoch_is_a_new_permutation_with_one_lookup_for_each_sample(service):
    dataset = Indexed()
    first, second = epochs_of(from_dataset(dataset, shuffle=True), LOCAL_SERVICES[service]())
    assert sorted(first) == sorted(second) == ALL
    assert ALL != first != second
    assert dataset.reads.take() == 2 * SIZE


def test_without_shuffle_or_with_it_turned_off_the_order_is_the_datasets():
    assert epochs_of(from_dataset(Indexed()), MP(2, "fork")) == [ALL, ALL]
    assert list(SafeDataLoader2(from_dataset(Indexed(), shuffle=True), Shuffle(False))) == ALL


def test_ranks_and_their_workers_share_one_permutation():
    first, second = epochs_on_ranks(lambda: from_dataset(Indexed(), shuffle=True))
    assert sorted(first) == sorted(second) == ALL
    assert set(first[:30]) != set(second[:30])


def test_the_length_is_exact():
    def read(rank):
        pipe = from_dataset(Indexed(), shuffle=True).batch(5)
        with SafeDataLoader2(pipe, reading_service=SEQ(DI(), MP(2, "fork")), uneven_ranks="keep") as loader:
            return len(loader), sum(1 for _ in loader)

    assert on_ranks(read) == [(7, 7), (6, 6)]


@pytest.mark.parametrize("size", [0, 1, 4096, 4097, 10_007, 2**14])
def test_a_permutation_has_every_index_once_however_it_is_entered(size):
    permutation = Permutation(size, seed=size)
    whole = permutation.at(range(size))
    assert sorted(whole) == list(range(size))
    assert permutation.at(range(size)[5::3]) == whole[5::3]


def test_a_large_permutation_is_evenly_mixed():
    size = 100_000
    order = Permutation(size, seed=0).at(range(size))
    for pairs in enumerate(order), itertools.pairwise(order):
        cells = Counter((one * 10 // size, other * 10 // size) for one, other in pairs)
        assert len(cells) == 100
        assert 850 < min(cells.values()) <= max(cells.values()) < 1150


def test_a_trillion_rows_need_no_table():
    items = iter(SafeDataLoader2(from_dataset(Indexed(10**12), shuffle=True)))
    first = {next(items) for _ in range(1000)}
    assert len(first) == 1000
    assert min(first) < 10**11 < 9 * 10**11 < max(first) < 10**12


def test_under_cycle_each_pass_is_a_new_permutation():
    (both,) = epochs_of(from_dataset(Indexed(60), shuffle=True).cycle(2), MP(2, "fork"), epochs=1)
    assert sorted(both[:60]) == sorted(both[60:]) == ALL[:60]
    assert both[:60] != both[60:]


def test_with_no_seed_epochs_differ_and_manual_seed_repeats_the_run():
    def run(seed):
        torch.manual_seed(seed)
        loader = SafeDataLoader2(from_dataset(Indexed(), shuffle=True))
        return [list(loader), list(loader)]

    assert run(1) == run(1) != run(2)
    assert run(1)[0] != run(1)[1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("epoch", [0, 1])
def test_a_resume_is_exact(workers, epoch):
    expected, actual = resumed(lambda: from_dataset(Indexed(), shuffle=True).batch(4), workers, 5, epoch)
    assert actual == expected


def test_the_data_is_shared_and_the_users_dataset_is_left_alone():
    class Noisy(TensorDataset):
        def __init__(self, rows):
            super().__init__(rows)
            self.lock, self.generator = threading.Lock(), random.Random(0)

        def __getitem__(self, index):
            return self.tensors[0][index].data_ptr(), self.generator.random()

    dataset = Noisy(torch.empty(3, 100 * 2**20, dtype=torch.uint8))
    ((first, _, _),) = epochs_of(from_dataset(dataset), epochs=1)
    assert first == dataset[0]


def test_it_lints_clean_and_passes_the_audit():
    pipe = from_dataset(Indexed(), shuffle=True).batch(4).collate()
    assert not lint(pipe, MP(2)).findings
    assert audit(pipe, MP(2, "fork")).ok


def test_it_runs_under_torchs_dataloader_too():
    pipe = from_dataset(Indexed(), shuffle=True)
    assert sorted(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")) == ALL


def test_a_dataset_whose_length_has_changed_is_refused():
    rows = list(range(5))
    pipe = from_dataset(rows)
    rows.append(5)
    with pytest.raises(ConfigError, match=r"had 5 samples .* has 6 now"):
        list(SafeDataLoader2(pipe))


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (Indexed, "Make an instance"),
        (W(3), "sharding_filter"),
        (DataLoader([1]), r"\.dataset"),
        ({"train": [1]}, r"dataset\['train'\]"),
        ("data/train", "Load the dataset"),
        ({1}, "sorted"),
        (iter([1]), "only once"),
        (3, "__len__ and __getitem__"),
    ],
)
def test_what_is_no_dataset_is_refused_with_the_fix(value, fix):
    with pytest.raises(ConfigError, match=fix):
        from_dataset(value)


@pytest.mark.parametrize("dataset", [Indexed, Plain])
def test_the_loaders_error_for_a_dataset_suggests_it(dataset):
    with pytest.raises(ConfigError, match="from_dataset"):
        SafeDataLoader2(dataset())


@pytest.mark.parametrize("service", ["none", "MP2"])
def test_set_epoch_reaches_the_dataset_inside_a_subset(service):
    dataset = IndexedByEpoch()
    epochs = epochs_of(from_dataset(Subset(dataset, [3, 4])), LOCAL_SERVICES[service]())
    assert epochs == [[(0, 3), (0, 4)], [(1, 3), (1, 4)]]
    assert dataset.epoch is None


def test_a_dataset_that_differs_among_the_ranks_is_refused_with_both_cures():
    def read(rank):
        rows = [(index // 20, f"row {index}") for index in range(60)]
        for dataset in rows[: 30 + rank], rows[rank::2], random.Random(rank).sample(rows, 60):
            with pytest.raises(ConfigError, match=r'one seed for any split.*sharded_by="ranks"'):
                epochs_of(from_dataset(dataset), DI())
        pipe = from_dataset(ALL[rank::2], shuffle=True, batch_size=4, sharded_by="ranks").unbatch()
        return epochs_of(pipe, SEQ(DI(), MP(2, "fork")), 1, uneven_ranks="keep")[0]

    assert list(map(sorted, on_ranks(read))) == [ALL[::2], ALL[1::2]]


def test_noise_roots_and_bad_samples_are_no_difference_among_the_ranks():
    class Noisy(Indexed):
        def __init__(self, root):
            super().__init__()
            self.root, self.generator = root, random.Random()

        def __getitem__(self, index):
            noise = random.random(), random.SystemRandom().random(), self.generator.random()
            return index, f"{self.root}/{1 // index and index}.jpg", noise

    def read(rank):
        random.seed(rank)
        pipe = from_dataset(Noisy(f"/host{rank}"), sampler=ALL[1:])
        return [index for index, *_ in epochs_of(pipe, DI(), 1)[0]]

    assert on_ranks(read) == [ALL[1::2], ALL[2::2]]


def test_a_resume_over_a_reordered_dataset_is_refused():
    orders = iter([ALL, ALL[::-1]])
    with pytest.raises(StateError, match="resume-differs"):
        resumed(lambda: from_dataset(next(orders), batch_size=2), 0, after=20)
