"""Files that change under a state from mid-epoch, however small they are and whichever process reads them."""

import os
import pickle
import shutil
import tracemalloc
from itertools import islice

import numpy as np
import pytest

from safeloader import LoaderWarning, SafeDataLoader2, StateError
from safeloader.engine import marking
from safeloader.engine.marks import FileLog, Opened

from torchdata.datapipes.iter import FileLister, IterableWrapper, SampleMultiplexer

from tests.support import IP, MP, InMainProcess, dispatched

pytestmark = pytest.mark.filterwarnings("error::safeloader.LoaderWarning")
FILES, LINES = 600, 4
POSITION = 400 * LINES + 3  # In the files 400 and, with two workers, 401.


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for number in range(FILES):
        write(folder, number, LINES)
    return folder


def write(folder, number, lines):
    (folder / f"{number:03}.txt").write_text("".join(f"{number} {line}\n" for line in range(lines)))


def lines_of(paths):
    return paths.open_files().readlines(return_path=False)


def read_lines(path):
    with open(path) as file:
        return file.read().splitlines()


def sharded(folder):
    return lines_of(FileLister(str(folder)).sharding_filter())


def with_workers():
    return MP(2, "fork")


SETUPS = {
    "no workers": (sharded, IP),
    "workers": (sharded, with_workers),
    "flatmap": (lambda folder: FileLister(str(folder)).sharding_filter().flatmap(read_lines), with_workers),
    "thread": (lambda folder: sharded(folder).prefetch(8), with_workers),
    "stage after the workers": (lambda folder: InMainProcess(sharded(folder)).map(str), with_workers),
    "dispatcher": (
        lambda folder: dispatched(lines_of(FileLister(str(folder)))),
        with_workers,
    ),
}
each_setup = pytest.mark.parametrize(("make", "service"), SETUPS.values(), ids=SETUPS)


def read(pipe, service, state=None, count=None, **options):
    """The items, and the state after them."""
    with SafeDataLoader2(pipe, reading_service=service(), **options) as loader:
        loader.seed(0)
        if state:
            loader.load_state_dict(state)
        items = iter(loader)
        return list(islice(items, count)), loader.state_dict(include_datapipe=False)


@each_setup
def test_the_open_file_is_refused(make, service, folder):
    _, state = read(make(folder), service, count=POSITION)
    write(folder, 400, LINES + 1)
    with pytest.raises(StateError, match="has changed"):
        read(make(folder), service, state)


@each_setup
def test_a_file_that_is_gone_is_refused(make, service, folder):
    _, state = read(make(folder), service, count=POSITION)
    (folder / "300.txt").unlink()
    with pytest.raises(StateError, match=r"300\.txt"):
        read(make(folder), service, state)


@each_setup
def test_the_same_files_under_another_root_resume(make, service, folder, tmp_path):
    whole, _ = read(make(folder), service)
    first, state = read(make(folder), service, count=POSITION)
    moved = shutil.move(folder, tmp_path / "elsewhere")
    assert first + read(make(moved), service, state)[0] == whole


@pytest.mark.parametrize("service", [IP, with_workers])
@pytest.mark.parametrize("steps", [[POSITION], [POSITION, 0], [POSITION - 900, 900]])
def test_the_open_file_is_named_before_any_item_also_after_a_resume(service, steps, folder):
    state = None
    for count in steps:
        _, state = read(sharded(folder), service, state, count)
    write(folder, 400, LINES + 1)
    with pytest.raises(StateError, match=r"(^|: )\S*400\.txt has changed"):
        read(sharded(folder), service, state, 1)


@pytest.mark.parametrize("service", [IP, with_workers])
def test_a_file_that_only_the_read_ahead_had_opened_may_change(service, folder):
    first, state = read(sharded(folder), service, count=POSITION)
    write(folder, 402, LINES + 1)
    assert first + read(sharded(folder), service, state)[0] == read(sharded(folder), service)[0]


def test_a_finished_file_matters_only_to_a_resume_that_reads_it_again(folder, monkeypatch):
    monkeypatch.setattr(marking, "_EARLY_MARKS", [POSITION - 50])
    monkeypatch.setattr("safeloader.engine.buffered._CHECKPOINT_COST_FACTOR", 0)
    whole, _ = read(sharded(folder), IP)
    _, state = read(sharded(folder), IP, count=POSITION)
    write(folder, 100, LINES - 1)
    assert read(sharded(folder), IP, state)[0] == whole[POSITION:]
    with pytest.raises(StateError, match=f"read before {folder}"):
        read(sharded(folder), IP, state, 1, resume="replay")


def test_a_folder_that_was_listed_long_before_is_refused(tmp_path):
    for number in range(100):
        (folder := tmp_path / f"{number:02}").mkdir()
        write(folder, 0, 1)
    pipe = IterableWrapper(sorted(map(str, tmp_path.iterdir()))).map(str).list_files()
    _, state = read(pipe, IP, count=90, resume="replay")
    write(tmp_path / "30", 1, 1)
    with pytest.raises(StateError, match=f"listed before {tmp_path}"):
        read(pipe, IP, state, 1, resume="replay")


def test_a_mixture_of_many_sources_keeps_its_state_small(folder):
    paths = sorted(map(str, folder.iterdir()))
    sources = {lines_of(IterableWrapper(paths[start::15])).shuffle(buffer_size=5): 1.0 for start in range(15)}
    pipe = SampleMultiplexer(sources, seed=1)
    at_start, later = (
        len(pickle.dumps(read(pipe, IP, count=count)[1])) for count in (0, FILES * LINES - 400)
    )
    assert later - at_start < 16_000


@pytest.mark.parametrize("service", [IP, with_workers])
def test_files_that_gave_no_items_do_not_hide_the_open_one(service, folder):
    pipe = sharded(folder).filter(lambda line: int(line.split()[0]) >= 590)
    _, state = read(pipe, service, count=3)
    write(folder, 590, LINES + 1)
    with pytest.raises(StateError, match=r"(^|: )\S*590\.txt has changed"):
        read(pipe, service, state, 1)


def test_files_that_give_no_items_take_no_memory():
    log = FileLog(())
    tracemalloc.start()
    try:
        for number in range(20_000):
            log.add(Opened(5, (0, number, str(number), (0, 0))))
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()
    assert log.before(5) == ()
    assert log.before(6)[-1][1] == 19_999


def test_an_array_of_paths_is_checked_as_a_list_is(folder):
    def pipe():
        return lines_of(IterableWrapper(np.array(sorted(map(str, folder.iterdir())))))

    _, state = read(pipe(), IP, count=POSITION)
    (folder / "500.txt").rename(folder / "500b.txt")
    with pytest.raises(StateError, match=r"500b\.txt"):
        read(pipe(), IP, state)


def test_a_large_file_that_was_written_to_is_refused_and_a_copy_is_not(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write(folder, 0, 200_000)
    _, state = read(sharded(folder), IP, count=20)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert read(sharded(copy), IP, state, 1)[0] == ["0 20"]
    with open(path := folder / "000.txt", "r+b") as file:
        file.seek(50_000)  # Between two of the blocks that are sampled.
        file.write(b"other")
    os.utime(path, ns=(1, 1))  # A coarse clock may not have moved.
    with pytest.raises(StateError, match=r"000\.txt has been written to.*resume-differs"):
        read(sharded(folder), IP, state, 1)
    assert read(sharded(folder), IP, state, 1, rules={"resume-differs": "off"})[0] == ["0 20"]


def test_a_file_that_a_flatmap_reads_may_be_mended_after_a_skip(folder):
    (folder / "001.txt").write_text("1 0\nbad\n1 2\n1 3\n")
    pipe = FileLister(str(folder)).flatmap(read_lines).map(lambda line: line.split()[1])
    with pytest.warns(LoaderWarning, match="Skipped"):
        whole, _ = read(pipe, IP, max_skipped=1)
    with pytest.warns(LoaderWarning, match="Skipped"):
        first, state = read(pipe, IP, count=6, max_skipped=1)
    (folder / "001.txt").write_text("1 0\n1 mended\n1 2\n1 3\n")
    assert first + read(pipe, IP, state, max_skipped=1)[0] == whole
