"""What the loader's copy of a dataset sees: its worker, its files, its epoch and the script's changes."""

import gzip
import random
import warnings
import zipfile

import numpy
import pytest
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

from safeloader import ConfigError, LoaderWarning, SafeDataLoader2, from_dataset

from tests.datasets.datasets import (
    ALL,
    Indexed,
    IndexedByEpoch,
    ShuffledByEpoch,
    epochs_of,
    epochs_on_ranks,
    resumed,
)
from tests.support import MP, soak

pytestmark = pytest.mark.filterwarnings(
    "error::safeloader.LoaderWarning", "error::safeloader.LintWarning", "ignore:.*carries over"
)


class TellsItsWorker(Indexed):
    def __getitem__(self, index):
        info = get_worker_info()
        return info and (info.id, info.num_workers, info.dataset is self)


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_lookup_sees_the_worker_that_it_would_under_a_dataloader(workers, batch_size):
    dataset = TellsItsWorker(9)
    expected = list(DataLoader(dataset, batch_size, num_workers=workers, collate_fn=lambda batch: batch))
    assert epochs_of(from_dataset(dataset, batch_size=batch_size), MP(workers, "fork")) == [expected] * 2
    assert get_worker_info() is None


class SeedsItselfOnce(Indexed):
    generator = None

    def __getitem__(self, index):
        info = get_worker_info()
        self.generator = self.generator or random.Random(info.seed if info else 0)
        return self.generator.random()


def test_the_workers_of_all_ranks_have_their_own_seeds():
    first, second = epochs_on_ranks(lambda: from_dataset(SeedsItselfOnce(40)))
    assert len({*first, *second}) == 80


def test_a_generator_that_was_seeded_from_the_worker_resumes():
    expected, actual = resumed(lambda: from_dataset(SeedsItselfOnce(), batch_size=2), 2, after=20, epoch=1)
    assert actual == expected


LINES = [f"{number:040}\n" for number in range(2000)]


class ReadsItsFile(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        self.file.seek(0)
        yield from iter(self.file.readline, "")

    def __del__(self):
        self.file.close()


class ReadsItsArchive(Dataset):
    def __init__(self, archive):
        self.archive = archive

    def __len__(self):
        return len(LINES)

    def __getitem__(self, index):
        return self.archive.read(str(index)).decode()


@pytest.fixture(params=["r", "r+", "gzip", "zip"])
def open_dataset(request, tmp_path):
    path = tmp_path / "lines"
    if request.param == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for index, line in enumerate(LINES):
                archive.writestr(str(index), line)
        return lambda: ReadsItsArchive(zipfile.ZipFile(path))
    if request.param == "gzip":
        path.write_bytes(gzip.compress("".join(LINES).encode(), 0))
        return lambda: ReadsItsFile(gzip.open(path, "rt"))
    path.write_text("".join(LINES))
    return lambda: ReadsItsFile(path.open(request.param))


def test_each_worker_has_its_own_place_in_a_file_that_was_opened_before(open_dataset):
    assert epochs_of(from_dataset(open_dataset()), MP(3, "fork")) == [LINES, LINES]


def test_ranks_try_out_a_dataset_with_an_open_file_and_leave_it_open(open_dataset):
    assert list(map(sorted, epochs_on_ranks(lambda: from_dataset(open_dataset())))) == [LINES, LINES]


class Wrapper(Dataset):
    def __init__(self, inner):
        self.parts = {"train": inner}

    def __len__(self):
        return len(self.parts["train"])

    def __getitem__(self, index):
        return self.parts["train"][index]


class StreamWrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_reaches_datasets_inside_the_users_wrappers(workers):
    parts = [IndexedByEpoch(1) for _ in range(1100)]
    epochs = epochs_of(from_dataset(Subset(Wrapper(ConcatDataset(parts)), [0, 1099])), MP(workers, "fork"))
    assert epochs == [[(0, 0), (0, 0)], [(1, 0), (1, 0)]]
    assert parts[-1].epoch is None
    orders = [random.Random(epoch).sample(ALL, len(ALL)) for epoch in range(2)]
    assert epochs_of(from_dataset(StreamWrapper(ShuffledByEpoch())), MP(workers, "fork")) == orders


class Settings:
    scale = 1


class Augmented(Dataset):
    def __init__(self):
        self.mosaic, self.settings, self.transforms = True, Settings(), [abs]
        self.transform, self.labels, self.file = None, numpy.zeros(5000), None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        transformed = self.transform and self.transform(3)
        return self.mosaic, self.settings.scale, len(self.transforms), transformed, float(self.labels[7])


CHANGES = [
    lambda dataset: setattr(dataset, "mosaic", False),
    lambda dataset: setattr(dataset.settings, "scale", 2),
    lambda dataset: dataset.transforms.pop(),
    lambda dataset: setattr(dataset, "transform", lambda number: -number),
    lambda dataset: dataset.labels.fill(1),
    lambda dataset: setattr(dataset, "mosaic", True),
]


@pytest.mark.parametrize("service", [lambda: None, lambda: MP(2, "fork"), soak(lambda: MP(2, "spawn"))])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(4))])
def test_a_change_to_a_shared_dataset_reaches_the_next_epoch(wrap, service):
    dataset = Augmented()
    with SafeDataLoader2(from_dataset(wrap(dataset)), reading_service=service(), share=[dataset]) as loader:
        assert list(loader) == [dataset[0]] * 4
        for change in CHANGES:
            change(dataset)
            assert list(loader) == [dataset[0]] * 4


def test_a_change_to_a_shared_sampler_reaches_the_next_epoch():
    indices = [0, 1, 2]
    with SafeDataLoader2(from_dataset(ALL, sampler=indices), None, MP(2, "fork"), share=[indices]) as loader:
        assert list(loader) == [0, 1, 2]
        indices[1] = 9
        assert list(loader) == [0, 9, 2]


def test_a_change_that_cannot_reach_the_workers_is_refused():
    dataset = Augmented()
    with SafeDataLoader2(from_dataset(dataset), reading_service=MP(2, "fork"), share=[dataset]) as loader:
        list(loader)
        dataset.mosaic = (each for each in ALL)
        with pytest.raises(ConfigError, match=r"Augmented\.mosaic has changed, and cannot be sent"):
            list(loader)


@pytest.mark.parametrize("change", CHANGES[:4])
def test_a_change_to_any_other_dataset_has_no_effect_and_one_warning(change):
    dataset = Augmented()
    with SafeDataLoader2(from_dataset(dataset), reading_service=MP(2, "fork")) as loader:
        first = list(loader)
        change(dataset)
        with pytest.warns(LoaderWarning, match=r"Augmented\.\S+ has changed.*reads a copy.*share="):
            assert list(loader) == first
        dataset.mosaic = None
        assert list(loader) == first


def test_the_scripts_own_reading_and_calls_of_set_epoch_are_no_change():
    dataset, lazy = IndexedByEpoch(), SeedsItselfOnce()
    sampler = DistributedSampler(dataset, 1, 0)
    loader = SafeDataLoader2(from_dataset(dataset, sampler=sampler).concat(from_dataset(lazy)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for epoch in range(3):
            sampler.set_epoch(epoch)
            dataset.set_epoch(epoch)
            assert 0 <= lazy[0] < 1
            assert next(iter(loader))[0] == epoch
