import hashlib
import os
import signal
import uuid

import pytest

from safeloader import ConfigError, LoaderWarning
from safeloader.storage.disk_cache import DiskCache

from tests.support import FORK, Crashed, in_processes


def unpack(folder, count=3):
    return [(str(folder / "out" / f"{number}"), b"%d" % number) for number in range(count)]


def never():
    raise AssertionError("the entry was complete")


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_entries_have_torchdatas_layout_and_are_made_once(tmp_path):
    one, many = str(tmp_path / "one"), str(tmp_path / "out")
    paths = [path for path, _ in unpack(tmp_path)]
    assert DiskCache().files(one, lambda: [(one, b"1")]) == DiskCache().files(one, never) == [one]
    assert DiskCache().files(many, lambda: unpack(tmp_path)) == DiskCache().files(many, never) == paths
    assert names_in(tmp_path) == ["one", "out.torchdata_list", "out/0", "out/1", "out/2"]
    assert (tmp_path / "out.torchdata_list").read_text().splitlines() == paths


def test_a_kill_in_mid_write_leaves_no_entry_and_is_cleaned_up(tmp_path):
    key = str(tmp_path / "out")

    def killed():
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        DiskCache().files(key, lambda: unpack(tmp_path))

    assert isinstance(in_processes(killed)[0], Crashed)
    assert len(DiskCache(timeout=60).files(key, lambda: unpack(tmp_path))) == 3
    assert names_in(tmp_path) == ["out.torchdata_list", "out/0", "out/1", "out/2"]


def test_what_torchdata_left_half_written_is_made_again(tmp_path):
    one, many = tmp_path / "one", tmp_path / "out"
    DiskCache().files(str(many), lambda: unpack(tmp_path, 1))
    one.write_bytes(b"hal")
    for key in one, many:
        (tmp_path / f"{key.name}.promise.{uuid.uuid4()}").write_text("[dataloader session uid]")
    cache = DiskCache()
    cache.files(str(one), lambda: [(str(one), b"half and half")])
    assert one.read_bytes() == b"half and half"
    assert len(cache.files(str(many), lambda: unpack(tmp_path))) == 3
    assert names_in(tmp_path) == ["one", "out.torchdata_list", "out/0", "out/1", "out/2"]


def test_a_deleted_member_is_made_again(tmp_path):
    key = str(tmp_path / "out")
    os.unlink(DiskCache().files(key, lambda: unpack(tmp_path))[1])
    assert all(map(os.path.isfile, DiskCache().files(key, lambda: unpack(tmp_path))))


def test_a_file_that_fails_its_check_is_made_again(tmp_path):
    key = str(tmp_path / "one")
    hashed = DiskCache(hashes={key: hashlib.md5(b"good").hexdigest()}, hash_type="md5")
    for cache in hashed, DiskCache(extra_check=lambda path: os.path.getsize(path) == 4):
        (tmp_path / "one").write_bytes(b"bad")
        assert cache.files(key, lambda: [(key, b"good")]) == cache.files(key, never)
        assert (tmp_path / "one").read_bytes() == b"good"


def test_processes_share_the_work(tmp_path):
    made, barrier = FORK.Value("i", 0), FORK.Barrier(3)

    def make():
        with made.get_lock():
            made.value += 1
        return unpack(tmp_path, 50)

    def read():
        barrier.wait(30)
        return DiskCache().files(str(tmp_path / "out"), make)

    assert in_processes(read, read, read) == [[path for path, _ in unpack(tmp_path, 50)]] * 3
    assert made.value == 1


def test_a_stuck_holder_is_not_waited_for_for_ever(tmp_path):
    key = str(tmp_path / "one")

    def stuck():
        with pytest.warns(LoaderWarning, match="does the work itself"):
            assert DiskCache(timeout=0.01).files(key, lambda: [(key, b"1")]) == [key]
        return [(key, b"1")]

    assert DiskCache().files(key, stuck) == [key]


def test_two_outputs_for_one_path_are_refused(tmp_path):
    key = str(tmp_path / "one")
    with pytest.raises(ConfigError, match="keep only the last"):
        DiskCache().files(key, lambda: [(key, b"1"), (key, b"2")])
    assert names_in(tmp_path) == []


@pytest.mark.usefixtures("attributes")
def test_another_item_with_the_same_data_is_compared_once(tmp_path):
    key = str(tmp_path / "out")
    paths = DiskCache().files(key, lambda: unpack(tmp_path), "here/a.tar")
    assert DiskCache().files(key, lambda: unpack(tmp_path), "there/a.tar") == paths
    assert (
        DiskCache().files(key, never, "there/a.tar") == DiskCache().files(key, never, "here/a.tar") == paths
    )
    with pytest.raises(ConfigError, match=r"short/a\.tar"):
        DiskCache().files(key, lambda: unpack(tmp_path, 2), "short/a.tar")


def test_a_new_signature_is_the_same_item_and_another_query_is_not(tmp_path):
    key, cache = str(tmp_path / "a"), DiskCache()
    cache.files(key, lambda: [(key, b"1")], "https://host/a?X-Amz-Date=1&X-Amz-Signature=1")
    assert cache.files(key, never, "https://host/a?X-Amz-Date=2&X-Amz-Signature=2") == [key]
    with pytest.raises(ConfigError, match="another item"):
        cache.files(key, lambda: [(key, b"2")], "https://host/a?page=2")


@pytest.mark.parametrize("has_attributes", [True, False])
def test_entries_may_share_a_file_only_if_they_agree(tmp_path, monkeypatch, has_attributes):
    if not has_attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    cache, shared = DiskCache(), tmp_path / "train.txt"
    for item in "ab":
        cache.files(str(tmp_path / item), lambda: [(str(shared), b"1")], item)
    with pytest.raises(ConfigError, match=r"train\.txt for another item"):
        cache.files(str(tmp_path / "c"), lambda: [(str(shared), b"2")], "c")
    assert shared.read_bytes() == b"1"


def test_a_file_that_fails_its_check_is_replaced_by_a_new_item(tmp_path):
    key, cache = str(tmp_path / "a"), DiskCache(extra_check=lambda path: os.path.getsize(path) == 3)
    cache.files(key, lambda: [(key, b"v1")], "v1")
    cache.files(key, lambda: [(key, b"new")], "v2")
    assert (tmp_path / "a").read_bytes() == b"new"
