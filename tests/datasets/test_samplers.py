"""Batches and samplers of map-style datasets, with torch's DataLoader as the oracle."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from safeloader import ConfigError, LoaderWarning, SafeDataLoader2, audit, from_dataset, lint

from tests.datasets.datasets import ALL, SIZE, Indexed, IndexedByEpoch, Plain, epochs_of, resumed
from tests.support import DI, MP, SEQ, on_ranks

pytestmark = pytest.mark.filterwarnings(
    "error::safeloader.LoaderWarning",
    "error::safeloader.LintWarning",
    "ignore:Skipped index",
    "ignore:.*carries over",
)
ORDER = random.Random(0).sample(ALL, SIZE)


class ByEpoch(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(ALL, SIZE))

    def __len__(self):
        return SIZE


class CountsItsEpochs(ByEpoch):
    set_epoch = None

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


class Buckets(Sampler):
    """Draws as it goes, shuffles its buckets in place, and refills one list."""

    def __init__(self):
        self.buckets = [ALL[start::3] for start in range(3)]

    def __iter__(self):
        batch = []
        for bucket in self.buckets:
            random.shuffle(bucket)
            for start in range(0, len(bucket), 4):
                batch[:] = bucket[start : start + 4]
                yield batch


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


ARGUMENTS = {
    "batches": lambda: {"batch_size": 4},
    "drop_last": lambda: {"batch_size": 7, "drop_last": True},
    "list": lambda: {"sampler": ORDER, "batch_size": 5},
    "unbatched": lambda: {"sampler": ORDER, "batch_size": None},
    "generator": lambda: {"sampler": RandomSampler(ALL, generator=seeded()), "batch_size": 4},
    "weighted": lambda: {"sampler": WeightedRandomSampler(ALL, 50, generator=seeded()), "batch_size": 4},
    "counting": lambda: {"sampler": CountsItsEpochs(), "batch_size": 6},
    "batch_sampler": lambda: {"batch_sampler": [ORDER[:1], ORDER[1:30], ORDER[30:32], ORDER[32:]]},
}
RANDOM = {
    "shuffle": lambda: {"shuffle": True, "batch_size": 4},
    "random": lambda: {"sampler": RandomSampler(ALL), "batch_size": 4},
    "subset": lambda: {"sampler": SubsetRandomSampler(ALL), "batch_size": 4},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1] * SIZE, SIZE, False), "batch_size": 4},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "set_epoch": lambda: {"batch_sampler": BatchSampler(ByEpoch(), 4, False)},
}


def torchs(arguments, epochs=2):
    loader = DataLoader(ALL, collate_fn=lambda batch: batch, **arguments)
    return [list(loader) for _ in range(epochs)]


def in_turn(*ranks):
    return [item for step in itertools.zip_longest(*ranks) for item in step if item is not None]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_batches_are_the_dataloaders_on_any_workers(name, workers):
    pipe, expected = from_dataset(Indexed(), **ARGUMENTS[name]()), torchs(ARGUMENTS[name]())
    assert epochs_of(pipe, MP(workers, "fork")) == expected
    assert len(SafeDataLoader2(pipe, reading_service=MP(workers))) == len(expected[0])


def test_the_batches_are_the_dataloaders_on_ranks_and_each_knows_its_length():
    def read(rank):
        found = {}
        for name, arguments in ARGUMENTS.items():
            pipe, service = from_dataset(Indexed(), **arguments()), SEQ(DI(), MP(2, "fork"))
            with SafeDataLoader2(pipe, reading_service=service, uneven_ranks="keep") as loader:
                found[name] = list(loader), list(loader)
                assert len(loader) == len(found[name][0])
        return found

    first, second = on_ranks(read)
    for name, arguments in ARGUMENTS.items():
        assert list(map(in_turn, first[name], second[name])) == torchs(arguments())


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_order_is_new_in_each_epoch_and_follows_from_the_seed(name):
    first, second = epochs_of(from_dataset(Indexed(), **RANDOM[name]()), MP(3, "fork"))
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == ALL
    assert first != second
    assert epochs_of(from_dataset(Indexed(), **RANDOM[name]()), MP(0), 1) == [first]


def test_ranks_whose_scripts_have_other_seeds_share_one_random_order():
    def read(rank):
        torch.manual_seed(rank)
        random.seed(rank)
        return [
            epochs_of(from_dataset(ALL, **each()), DI(), 1, uneven_ranks="keep")[0]
            for each in RANDOM.values()
        ]

    for first, second in zip(*on_ranks(read), strict=True):
        assert sorted(itertools.chain(*first, *second)) == ALL


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("arguments", [*RANDOM.values(), ARGUMENTS["generator"], ARGUMENTS["counting"]])
def test_a_resume_in_a_later_epoch_is_exact(arguments, workers):
    expected, actual = resumed(lambda: from_dataset(Indexed(), **arguments()), workers, after=5, epoch=2)
    assert actual == expected


def test_a_resume_repeats_no_earlier_lookups_also_under_cycle():
    dataset = Indexed(200)

    def make():
        return from_dataset(dataset, sampler=RandomSampler(dataset), batch_size=2).cycle(3)

    expected, actual = resumed(make, 0, after=280, epoch=1, before_resuming=dataset.reads.take)
    assert actual == expected
    assert dataset.reads.take() <= 600 + 2 * (300 - 256)  # The next epoch, and all after item 256.


def test_an_endless_sampler_is_read_as_far_as_it_is_needed():
    class Endless:
        def __iter__(self):
            while True:
                yield random.randrange(SIZE)

    first, second = epochs_of(
        from_dataset(ALL, sampler=Endless(), batch_size=50), MP(2, "fork"), epoch_length=99
    )
    assert len({tuple(batch) for batch in first + second}) == 2 * 99


def test_set_epoch_is_called_once_on_a_dataset_that_its_sampler_holds():
    class Logged(IndexedByEpoch):
        epoch = ()

        def set_epoch(self, epoch):
            self.epoch += (epoch,)

    dataset = Logged(1)
    assert epochs_of(from_dataset(dataset, sampler=RandomSampler(dataset))) == [[((0,), 0)], [((0, 1), 0)]]


@pytest.mark.parametrize("service", [lambda: SEQ(DI(), MP(2, "fork")), lambda: MP(2, "fork")])
def test_a_distributed_sampler_is_not_divided_again(service):
    def read(rank):
        sampler, expected = DistributedSampler(ALL), []
        pipe = from_dataset(Indexed(), sampler=sampler, batch_size=4)
        assert len(SafeDataLoader2(pipe, reading_service=service())) == 8
        actual = epochs_of(pipe, service())
        for epoch in range(2):
            sampler.set_epoch(epoch)
            expected += torchs({"sampler": sampler, "batch_size": 4}, epochs=1)
        assert actual == expected

    on_ranks(read)


def test_a_distributed_sampler_for_other_ranks_is_refused():
    with pytest.raises(AssertionError, match="num_replicas=4, and the loader is reading for 2"):
        on_ranks(lambda rank: epochs_of(from_dataset(ALL, sampler=DistributedSampler(ALL, 4, rank)), DI()))


def test_a_sampler_of_the_users_own_can_divide_the_ranks():
    def read(rank):
        pipe = from_dataset(ALL, sampler=ALL[dist.get_rank() :: 2], sharded_by="ranks")
        return epochs_of(pipe, SEQ(DI(), MP(2, "fork")), 1, uneven_ranks="keep")[0]

    assert on_ranks(read) == [ALL[::2], ALL[1::2]]


def test_a_sampler_may_give_any_keys_to_a_dataset_without_a_length():
    assert epochs_of(from_dataset({"a": 1, "b": 2}, sampler=["b", "a", "b"]), epochs=1) == [[2, 1, 2]]


class Broken(Indexed):
    def __getitem__(self, index):
        if index in (5, 8, 9, 10, 11):
            raise ValueError("unreadable")
        return index


class InOneCall(Broken):
    def __getitems__(self, indices):
        self.reads.add()
        return [self[index] for index in indices]


@pytest.mark.parametrize("optimize", [True, False])
def test_getitems_is_called_once_for_each_batch(optimize):
    dataset = InOneCall(5)
    assert epochs_of(from_dataset(dataset, batch_size=3), epochs=1, optimize=optimize) == [
        [[0, 1, 2], [3, 4]]
    ]
    assert dataset.reads.take() == 2


@pytest.mark.parametrize("kind", [Broken, InOneCall])
def test_a_bad_sample_is_named_and_is_skipped_without_its_batch(kind):
    pipe = from_dataset(kind(14), batch_size=4)
    with pytest.raises(
        ValueError, match=rf"(?s)unreadable.*{kind.__name__}.*(index 5|indices \[4, 5, 6, 7\])"
    ):
        epochs_of(pipe)
    with SafeDataLoader2(pipe, reading_service=MP(2, "fork"), max_skipped=5) as loader:
        assert sorted(loader) == [[0, 1, 2, 3], [4, 6, 7], [12, 13]]
        assert "index 5" in [each.origin for each in loader.skipped]


@pytest.mark.parametrize("kind", [Broken, InOneCall])
def test_a_lookup_in_a_batch_is_tried_again(kind):
    class Flaky(kind):
        def __getitem__(self, index):
            failures[index] = failures.get(index, 0) + 1
            if index == 2 and failures[index] <= 2:
                raise ConnectionError("reset")
            return index

    failures = {}
    assert epochs_of(from_dataset(Flaky(4), batch_size=4), epochs=1, retries=2) == [[[0, 1, 2, 3]]]


@pytest.mark.parametrize("name", ["shuffle", "random"])
def test_it_lints_clean_and_passes_the_audit(name):
    pipe = from_dataset(Indexed(), **RANDOM[name]()).collate()
    assert not lint(pipe, MP(2)).findings
    assert audit(pipe, MP(2, "fork")).ok


@pytest.mark.parametrize(
    ("dataset", "arguments", "fix"),
    [
        (ALL, {"sampler": ALL, "shuffle": True}, "leave out shuffle"),
        (ALL, {"batch_sampler": [ALL], "shuffle": True}, "leave out shuffle"),
        (ALL, {"batch_sampler": [ALL], "batch_size": 2}, "leave out batch_size"),
        (ALL, {"batch_sampler": [ALL], "sampler": ALL}, "leave out sampler"),
        (ALL, {"batch_sampler": [ALL], "drop_last": True}, "leave out drop_last"),
        (ALL, {"batch_size": None, "drop_last": True}, "needs a batch_size"),
        (ALL, {"batch_size": 0}, "positive integer"),
        (ALL, {"batch_size": True}, "positive integer"),
        (ALL, {"batch_size": 2, "drop_last": 1}, "True or False"),
        (Plain(), {"sampler": ALL}, "needs a map-style dataset"),
        (Plain(), {"batch_sampler": [ALL]}, "needs a map-style dataset"),
    ],
)
def test_what_torch_refuses_is_refused(dataset, arguments, fix):
    with pytest.raises(ValueError):  # noqa: PT011
        DataLoader(dataset, **arguments)
    with pytest.raises(ConfigError, match=fix):
        from_dataset(dataset, **arguments)


@pytest.mark.parametrize(
    ("dataset", "arguments", "fix"),
    [
        (Plain(), {"batch_size": 2}, r"\.batch\("),
        (ALL, {"sampler": iter(ALL)}, "only once"),
        (ALL, {"sampler": RandomSampler}, "a Sampler or a list"),
        (ALL, {"sharded_by": "workers"}, "map-style"),
        (Plain(), {"sharded_by": "rank"}, '"ranks"'),
    ],
)
def test_an_argument_that_cannot_have_its_effect_is_refused(dataset, arguments, fix):
    with pytest.raises(ConfigError, match=fix):
        from_dataset(dataset, **arguments)


def test_weights_that_change_in_place_are_named_with_their_sampler():
    sampler = WeightedRandomSampler(torch.ones(SIZE), SIZE)
    with SafeDataLoader2(from_dataset(ALL, sampler=sampler, batch_size=4)) as loader:
        list(loader)
        sampler.weights[10:] = 0
        with pytest.warns(
            LoaderWarning, match=r"Sampler\.weights has changed.*pass the WeightedRandomSampler"
        ):
            list(loader)


@pytest.mark.parametrize("after", [3, 30, 130])
@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"shuffle": True, "batch_size": 2}, {"sampler": RandomSampler(range(100))}]
)
def test_with_no_service_and_no_seed_an_epoch_resumes_in_a_process_with_another_seed(options, after):
    def make(seed):
        torch.manual_seed(seed)
        return SafeDataLoader2(from_dataset(range(100), **options).cycle(3))

    with make(1) as loader:
        items = iter(loader)
        list(itertools.islice(items, after))
        state, rest = loader.state_dict(include_datapipe=False), list(items)
    with make(2) as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest
