import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from safeloader import ConfigError, SafeDataLoader2, audit, from_dataset, lint

from tests.datasets.datasets import Counter, epochs_of, epochs_on_ranks, resumed
from tests.support import MP

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("error::safeloader.LoaderWarning", "error::safeloader.LintWarning")
ALL = list(range(60))
READS = Counter()


def number(row):
    return row["number"]


def rows(shards):
    for shard in shards:
        for each in shard:
            READS.add()
            yield {"number": each}


def streamed(shards):
    parts = [range(shard, 60, shards) for shard in range(shards)]
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": parts})


def table():
    return datasets.Dataset.from_dict({"number": ALL})


def test_a_table_is_permuted_and_has_a_length():
    pipe = from_dataset(table(), shuffle=True).map(number)
    first, second = epochs_of(pipe, MP(2, "fork"))
    assert sorted(first) == sorted(second) == ALL != first != second
    assert len(SafeDataLoader2(pipe.batch(7), reading_service=MP(2))) == 10


@pytest.mark.parametrize(("shards", "reads"), [(6, 60), (3, 60), (2, 60), (1, 120)])
def test_shards_are_read_once_unless_a_rank_would_have_none(shards, reads):
    READS.take()
    first, second = epochs_on_ranks(
        lambda: from_dataset(streamed(shards), shuffle=True, sharded_by="workers").map(number)
    )
    assert sorted(first) == sorted(second) == ALL
    assert first != second
    assert READS.take() == 2 * reads


def split_by_node(dataset, **options):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, dist.get_rank(), 2, **options)


@pytest.mark.parametrize(
    "make",
    [lambda: split_by_node(streamed(4)), lambda: streamed(4).shard(2, dist.get_rank()), lambda: streamed(4)],
)
def test_a_stream_is_split_among_the_ranks_once(make):
    epochs = epochs_on_ranks(lambda: from_dataset(make(), shuffle=True).map(number))
    assert list(map(sorted, epochs)) == [ALL, ALL]


def test_ranks_with_unequal_numbers_of_files_keep_their_files(tmp_path):
    for shard in range(3):
        table().shard(3, shard).to_parquet(tmp_path / f"{shard}.parquet", batch_size=5)
    stream = datasets.load_dataset("parquet", data_dir=str(tmp_path), streaming=True, split="train")
    epochs = epochs_on_ranks(lambda: from_dataset(split_by_node(stream, strategy="shards")).map(number))
    assert list(map(sorted, epochs)) == [ALL, ALL]


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: split_by_node(table()), 'sharded_by="ranks"'),
        (lambda: table().shuffle(seed=dist.get_rank()), "one seed"),
        (lambda: streamed(4).shuffle(buffer_size=8), r"shuffle\(seed=0\)"),
    ],
)
def test_what_differs_among_the_ranks_by_accident_is_refused(make, fix):
    with pytest.raises(AssertionError, match=f"{ConfigError.__name__}: .*{fix}"):
        epochs_on_ranks(lambda: from_dataset(make()), workers=0)


def torchs(dataset, workers):
    return [number(row) for row in DataLoader(dataset, batch_size=None, num_workers=workers)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_nobody_shuffled_keeps_the_dataloaders_order(workers):
    epochs = epochs_of(from_dataset(streamed(4)).map(number), MP(workers, "fork"), epochs=3)
    assert epochs == [torchs(streamed(4), workers)] * 3


class PassesItsStateOn(IterableDataset):
    def __init__(self, stream, passes=1):
        self.stream, self.passes, self.done = stream, passes, 0

    def __iter__(self):
        while self.done < self.passes:
            yield from self.stream
            self.done += 1
        self.done = 0

    def state_dict(self):
        return {"stream": self.stream.state_dict(), "done": self.done}

    def load_state_dict(self, state):
        self.stream.load_state_dict(state["stream"])
        self.done = state["done"]


@pytest.mark.parametrize("wrap", [lambda stream: stream, PassesItsStateOn])
@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_take_and_skip_cut_a_shuffled_stream_in_one_place(shuffle, workers, wrap):
    stream = streamed(4).shuffle(seed=1, buffer_size=8)
    held_out, trained = (
        epochs_of(from_dataset(wrap(part), shuffle=shuffle).map(number), MP(workers, "fork"), epochs=3)
        for part in (stream.take(10), stream.skip(10))
    )
    assert [sorted(each) for each in held_out] == [sorted(torchs(stream.take(10), workers))] * 3
    assert [sorted(held_out[0] + each) for each in trained] == [ALL] * 3


@pytest.mark.parametrize(("workers", "passes", "after"), [(0, 1, 25), (2, 1, 45), (0, 3, 25), (0, 1, 60)])
def test_a_wrapper_that_passes_its_state_on_resumes_and_then_gives_whole_epochs(workers, passes, after):
    expected, actual = resumed(
        lambda: from_dataset(PassesItsStateOn(streamed(4), passes)).map(number), workers, after, epoch=1
    )
    assert actual == expected
    assert sorted(actual[1]) == sorted(ALL * passes)


def test_a_table_is_batched_as_by_the_dataloader():
    (batches,) = epochs_of(from_dataset(table(), batch_size=7), MP(2, "fork"), epochs=1)
    assert batches == list(DataLoader(table(), batch_size=7, collate_fn=list))


@pytest.mark.parametrize("wrap", [lambda stream: stream, PassesItsStateOn])
def test_a_streams_own_shuffle_changes_with_the_epoch(wrap):
    dataset = streamed(4).shuffle(seed=0, buffer_size=8)
    first, second = epochs_of(from_dataset(wrap(dataset)).map(number), MP(2, "fork"))
    assert sorted(first) == sorted(second) == ALL
    assert first != second
    assert dataset.epoch == 0


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("buffer", [0, 8])
def test_a_stream_resumes_exactly_with_or_without_a_buffer_that_its_state_omits(buffer, workers):
    def make():
        dataset = table().to_iterable_dataset(num_shards=4)
        return from_dataset(dataset.shuffle(seed=0, buffer_size=buffer) if buffer else dataset).map(number)

    expected, actual = resumed(make, workers, after=25, epoch=1)
    assert actual == expected


def test_a_stream_lints_clean_and_passes_the_audit():
    pipe = from_dataset(streamed(3), shuffle=True).batch(4).collate()
    assert not lint(pipe, MP(2)).findings
    assert audit(pipe, MP(2, "fork")).ok
