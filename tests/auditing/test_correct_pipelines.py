"""An audit that cries wolf is as useless as a linter that does."""

import random

import pytest

from safeloader import audit

from torchdata.datapipes.iter import FileLister, IterDataPipe

from tests.linting.stages import CustomSharder
from tests.linting.test_correct_pipelines import KNOWN_SHAPES
from tests.support import DI, IP, MP, SEQ, W, dispatched

ON_RANKS_TOO = ["sharder before dispatch", "custom stage with set_seed", "cycle shuffle"]
WITH_ONLY_WORKERS = {
    "dispatch": lambda: dispatched(W(24).shuffle()),
    "dispatch and a sharder": lambda: dispatched(W(24)).sharding_filter(),
    "custom sharder": lambda: CustomSharder(W(24)),
}
SHAPES = {**KNOWN_SHAPES, **WITH_ONLY_WORKERS}


class RandomSource(IterDataPipe):
    def __iter__(self):
        yield from (random.randrange(3) for _ in range(24))


def assert_passes_in_full(report):
    assert report.ok, report
    assert not report.unchecked, report
    assert report.resume is None or report.resume.exact, report


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.one_in(15)
def test_passes_with_workers(name):
    assert_passes_in_full(audit(SHAPES[name](), MP(2, "fork")))


@pytest.mark.parametrize("name", ON_RANKS_TOO)
@pytest.mark.one_in(3)
def test_passes_with_ranks_and_workers(name):
    assert_passes_in_full(audit(SHAPES[name](), SEQ(DI(), MP(2, "fork")), world_size=2))


@pytest.mark.parametrize("service", [None, IP(), MP(1, "fork")], ids=["none", "IP", "MP1"])
@pytest.mark.one_in(3)
def test_one_replica_needs_no_sharder(service):
    assert_passes_in_full(audit(W(24).shuffle().header(9), service))


def test_a_random_source_before_dispatch_is_counted():
    report = audit(dispatched(RandomSource()), MP(2, "fork"))
    assert (report.ok, report.needs_key, report.epochs[0].expected) == (True, True, 24)


def test_a_disk_cache_passes_while_it_fills_and_once_it_is_full(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.txt").write_text(str(number))
    files = FileLister(str(tmp_path), "*.txt").sharding_filter()
    opened = files.on_disk_cache(filepath_fn=lambda path: f"{path}.copy").open_files("b")
    assert_passes_in_full(audit(opened.end_caching(mode="wb", same_filepath_fn=True), MP(2, "fork")))
