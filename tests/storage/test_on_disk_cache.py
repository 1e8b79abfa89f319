"""`on_disk_cache` in a loader: the same stream from an empty, a part full and a full cache."""

import os
import random
import shutil
import signal

import pytest

from safeloader import ConfigError, LoaderWarning, SafeDataLoader2, audit

from torchdata.datapipes.iter import FileLister, HttpReader, IterableWrapper

from tests.storage.archives import tar_bytes
from tests.storage.pipelines import epoch, read, resumed, saved_after
from tests.support import MP, RANK_SERVICES, dispatched, on_ranks

pytestmark = pytest.mark.filterwarnings("error::safeloader.LoaderWarning")


def make(number):
    return number, [b"%d" % number]


def content(path):
    with open(path) as file:
        return int(file.read())


def cached(numbers, folder, inside=lambda pipe: pipe.map(make)):
    todo = numbers.on_disk_cache(filepath_fn=lambda number: f"{folder}/{number}")
    return inside(todo).end_caching(same_filepath_fn=True)


def unpacked(folder, key="cache"):
    """One archive of twelve files. The entry's key may be the very folder that they go to."""
    (folder / "a.tar").write_bytes(tar_bytes([(f"{number}", b"%d" % number) for number in range(12)]))
    todo = IterableWrapper([str(folder / "a.tar")]).on_disk_cache(filepath_fn=lambda path: str(folder / key))
    members = todo.open_files("b").load_from_tar()
    return members.end_caching(filepath_fn=lambda path: str(folder / "cache" / os.path.basename(path)))


ARRANGEMENTS = {
    "shard first": lambda folder: cached(
        IterableWrapper(range(12)).shuffle().sharding_filter(), folder / "cache"
    ),
    "shard last": lambda folder: cached(IterableWrapper(range(12)), folder / "cache").sharding_filter(),
    "dispatch first": lambda folder: cached(dispatched(IterableWrapper(range(12))), folder / "cache"),
    "dispatch last": lambda folder: dispatched(cached(IterableWrapper(range(12)), folder / "cache")),
    "dispatch inside": lambda folder: cached(
        IterableWrapper(range(12)), folder / "cache", lambda pipe: dispatched(pipe).map(make)
    ),
    "archive": lambda folder: unpacked(folder).sharding_filter(),
    "archive with a key": lambda folder: unpacked(folder, "cache/key").sharding_filter(),
}


@pytest.mark.parametrize(
    ("name", "optimize"),
    [*((name, True) for name in ARRANGEMENTS), ("shard last", False), ("archive", False)],
)
@pytest.mark.filterwarnings(r"ignore:warning\[serial-before-join")
def test_the_order_does_not_depend_on_the_cache(tmp_path, name, optimize):
    with SafeDataLoader2(
        ARRANGEMENTS[name](tmp_path).map(content), None, MP(2, "fork"), optimize=optimize
    ) as loader:

        def run():
            loader.seed(0)
            return list(loader)

        empty, full = run(), run()
        for number in 0, 3, 4, 11:
            (tmp_path / "cache" / str(number)).unlink()
        assert run() == full == empty
    assert sorted(empty) == list(range(12))


@pytest.mark.parametrize(("wiped", "resume"), [(False, "replay"), (True, "auto")])
def test_a_resume_is_exact_with_draws_inside_and_after(tmp_path, wiped, resume):
    def pipe(folder):
        numbers = IterableWrapper(range(60)).sharding_filter()
        files = cached(
            numbers, tmp_path / folder, lambda pipe: pipe.map(lambda n: (random.random(), make(n))[1])
        )
        return files.map(lambda path: (content(path), random.random()))

    first, state = saved_after(30, pipe("a"), MP(2, "fork"))
    if wiped:
        shutil.rmtree(tmp_path / "a")
    assert first + resumed(state, pipe("a"), MP(2, "fork"), resume=resume) == epoch(pipe("a"), MP(2, "fork"))


@pytest.mark.usefixtures("attributes")
@pytest.mark.parametrize("workers", [0, 2])
def test_two_items_with_one_name_are_refused_on_an_empty_and_a_full_cache(tmp_path, workers):
    todo = IterableWrapper([1, 2]).sharding_filter().on_disk_cache(lambda number: f"{tmp_path}/same")
    pipe = todo.map(make).end_caching(same_filepath_fn=True)
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"{tmp_path}/same for another item"):
            epoch(pipe, MP(workers, "fork"))


def test_an_item_may_come_twice(tmp_path):
    assert epoch(cached(IterableWrapper([1, 2, 1]), tmp_path).map(content)) == [1, 2, 1]


def test_ranks_and_workers_fill_one_cache(tmp_path):
    pipe = unpacked(tmp_path).sharding_filter().map(content)
    parts = on_ranks(lambda rank: epoch(pipe, RANK_SERVICES["DI+MP"]()))
    assert sorted(parts[0] + parts[1]) == list(range(12))


def test_a_worker_that_is_killed_while_it_fills_is_replaced(tmp_path):
    def fetch(number):
        if number == 7 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return make(number)

    files = cached(IterableWrapper(range(12)), tmp_path / "cache", lambda pipe: pipe.map(fetch))
    with pytest.warns(LoaderWarning, match="SIGKILL"):
        assert epoch(files.sharding_filter().map(content), MP(2, "fork"), max_restarts=1) == list(range(12))
    assert sorted(map(int, os.listdir(tmp_path / "cache"))) == list(range(12))


def test_torchdata_and_the_loader_read_each_others_caches(tmp_path):
    for name, fill, use in ("a", list, epoch), ("b", epoch, list):
        (folder := tmp_path / name).mkdir()
        pipe = unpacked(folder)
        paths = fill(pipe)
        (folder / "a.tar").unlink()
        assert use(pipe) == paths


def test_a_download_and_its_unpacking_happen_once(tmp_path, server):
    server.files["a.tar"] = tar_bytes([("skip", b""), ("rows.txt", b"1\n2\n3\n4\n")])
    server.faults["a.tar"] = [("cut", 700)]
    todo = IterableWrapper([server.url("a.tar")]).on_disk_cache(filepath_fn=lambda url: f"{tmp_path}/a.tar")
    todo = HttpReader(todo).end_caching(same_filepath_fn=True).on_disk_cache(lambda path: f"{tmp_path}/rows")
    wanted = todo.open_files("b").load_from_tar().filter(lambda member: "rows" in member[0])
    rows = wanted.end_caching(same_filepath_fn=True).open_files("b").readlines(return_path=False)
    assert epoch(rows.sharding_filter().map(int), MP(2, "fork"), retries=1) == [1, 2, 3, 4]
    assert server.requests == [("a.tar", 0), ("a.tar", 700)]


def test_a_damaged_archive_is_skipped_and_not_cached_in_part(tmp_path):
    pipe = unpacked(tmp_path).map(content)
    whole = (tmp_path / "a.tar").read_bytes()
    (tmp_path / "a.tar").write_bytes(whole[:5200])
    with pytest.warns(LoaderWarning, match=r"a\.tar in end_caching"):
        assert epoch(pipe, max_skipped=1) == []
    (tmp_path / "a.tar").write_bytes(whole)
    assert epoch(pipe) == list(range(12))


def test_a_caches_own_files_are_not_listed_as_data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.tar").write_bytes(tar_bytes([("7", b"7")]))
    members = FileLister(str(tmp_path / "data")).on_disk_cache(lambda path: f"{path}.out").open_files("b")
    pipe = (
        members.load_from_tar()
        .map(read)
        .end_caching(filepath_fn=lambda path: f"{tmp_path}/7", skip_read=True)
    )
    assert epoch(pipe.map(content)) == epoch(pipe.map(content)) == [7]


@pytest.mark.parametrize(
    "inside",
    [
        lambda pipe: pipe.sharding_filter().map(make),
        lambda pipe: pipe.header(3).map(make),
        lambda pipe: pipe.zip(IterableWrapper([[b"0"]] * 12)),
    ],
)
def test_stages_that_would_see_only_the_uncached_items_are_refused(tmp_path, inside):
    with pytest.raises(ConfigError, match="before on_disk_cache or after end_caching"):
        epoch(cached(IterableWrapper(range(12)), tmp_path, inside), MP(2, "fork"), strictness="off")


def test_what_the_audit_passes_is_right_on_an_empty_cache(tmp_path):
    pipe = unpacked(tmp_path).sharding_filter().map(content)
    assert audit(pipe, MP(2, "fork"), epochs=1).ok
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache.torchdata_list").unlink()
    assert epoch(pipe, MP(2, "fork")) == list(range(12))
