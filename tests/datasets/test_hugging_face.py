import pytest
import torch.distributed as dist

from safeloader import SafeDataLoader2, audit, from_dataset, lint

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
    first, second = epochs_on_ranks(lambda: from_dataset(streamed(shards), shuffle=True).map(number))
    assert sorted(first) == sorted(second) == ALL
    assert first != second
    assert READS.take() == 2 * reads


def test_a_stream_that_the_script_has_split_by_node_is_not_split_again():
    from datasets.distributed import split_dataset_by_node

    (epoch,) = epochs_on_ranks(
        lambda: from_dataset(split_dataset_by_node(streamed(4), dist.get_rank(), 2)).map(number), epochs=1
    )
    assert sorted(epoch) == ALL


def test_a_streams_own_shuffle_changes_with_the_epoch():
    dataset = streamed(4).shuffle(seed=0, buffer_size=8)
    first, second = epochs_of(from_dataset(dataset).map(number), MP(2, "fork"))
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
