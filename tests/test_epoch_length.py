import itertools
import tarfile

import pytest

from safeloader import ConfigError, SafeDataLoader2, SafeLoaderError

from torchdata.datapipes.iter import FileLister

from tests.support import LOCAL_SERVICES, MP, RANK_SERVICES, W, on_ranks, sharded, under_service


def endless():
    return W(10).shuffle().cycle().sharding_filter()


@pytest.mark.parametrize("service", [*LOCAL_SERVICES, "DI+MP"])
def test_an_endless_pipeline_has_epochs_of_that_length_in_new_orders(service):
    def read(make_service):
        with SafeDataLoader2(endless(), reading_service=make_service(), epoch_length=25) as loader:
            loader.seed(0)
            return len(loader), list(loader), list(loader)

    for length, first, second in under_service(service, read):
        assert length == len(first) == len(second) == 25
        assert first != second


def test_the_hint_for_tar_shards_can_be_followed(tmp_path):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for sample in range(4):
                archive.addfile(tarfile.TarInfo(f"{sample}.txt"))
    pipe = (
        FileLister(str(tmp_path)).sharding_filter().open_files("b").load_from_tar().map(lambda pair: pair[0])
    )
    with pytest.raises(TypeError, match="pass epoch_length=n"):
        len(SafeDataLoader2(pipe, reading_service=MP(2, "fork")))
    with SafeDataLoader2(pipe, reading_service=MP(2, "fork"), epoch_length=8) as loader:
        assert len(loader) == len(set(loader)) == 8


def test_the_error_for_an_endless_pipeline_has_the_hint_too():
    with pytest.raises(TypeError, match="pass epoch_length=n"):
        len(SafeDataLoader2(endless()))


@pytest.mark.parametrize("service", ["none", "MP2"])
def test_a_pipeline_that_ends_sooner_is_an_error_with_both_numbers(service):
    pipe, delivered = sharded(17).filter(lambda number: True), []
    with SafeDataLoader2(pipe, reading_service=LOCAL_SERVICES[service](), epoch_length=23) as loader:
        with pytest.raises(SafeLoaderError, match=r"(?s)(?=.*\b17\b)(?=.*\b23\b)"):
            delivered.extend(loader)
        assert delivered == list(range(17))


def test_a_rank_that_ends_sooner_is_an_error_on_all():
    def read(rank):
        pipe = sharded(9).filter(lambda number: True)
        loader = SafeDataLoader2(pipe, reading_service=RANK_SERVICES["DI"](), epoch_length=5)
        with loader, pytest.raises(SafeLoaderError, match=r"(?s)(?=.*\b4\b)(?=.*\b5\b)"):
            list(loader)

    on_ranks(read)


@pytest.mark.parametrize("taken", [7, 25])
@pytest.mark.parametrize("service", ["none", "MP2"])
def test_a_resumed_epoch_ends_where_the_unbroken_one_does(service, taken):
    def make():
        return SafeDataLoader2(endless(), reading_service=LOCAL_SERVICES[service](), epoch_length=25)

    with make() as loader, make() as resumed:
        loader.seed(0)
        items = iter(loader)
        list(itertools.islice(items, taken))
        state = loader.state_dict(include_datapipe=False)
        rest, following = list(items), list(loader)
        resumed.load_state_dict(state)
        assert len(rest) == 25 - taken
        assert [list(resumed), list(resumed)] == [rest, following]


@pytest.mark.parametrize("value", [0, -1, 2.5, True, "3"])
def test_it_must_be_a_positive_whole_number(value):
    with pytest.raises(ConfigError, match="epoch_length"):
        SafeDataLoader2(W(3), epoch_length=value)
