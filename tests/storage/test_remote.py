import gzip
import random
import time
import zlib

import pytest
import requests
import urllib3

from safeloader.storage.remote import open_fsspec, open_http

DATA = random.Random(0).randbytes(100_000)


def http(server, retries, timeout=10):
    return open_http(server.url("a"), timeout, {}, retries)


def by_fsspec(server, retries, mode="rb", **for_open):
    pytest.importorskip("aiohttp")
    return open_fsspec(server.url("a"), mode, {}, for_open, retries)


@pytest.fixture(autouse=True)
def one_file(server):
    server.files["a"] = DATA


@pytest.mark.parametrize("opener", [http, by_fsspec])
@pytest.mark.parametrize("fault", [429, 500, 503, ("cut", 1), ("cut", 30_000), ("reset", 30_000)], ids=str)
@pytest.mark.parametrize("kind", ["ranges", "no ranges", "chunked"])
def test_a_read_survives(server, opener, fault, kind):
    server.ranges, server.chunked = kind == "ranges", kind == "chunked"
    server.faults["a"] = [fault, fault]
    with opener(server, 2) as file:
        assert file.read(10) + file.read() == DATA
    assert not server.faults["a"]


def test_a_time_out_is_tried_again(server):
    server.faults["a"] = ["stall"]
    assert http(server, 5, timeout=0.2).read() == DATA


def test_a_cut_continues_with_a_range_and_progress_renews_the_attempts(server):
    server.faults["a"] = [("cut", 20_000)] * 4
    assert http(server, 1).read() == DATA
    assert [start for _, start in server.requests] == [0, 20_000, 40_000, 60_000, 80_000]


def test_retry_after_is_waited_for(server):
    server.faults["a"], server.retry_after = [429], "1"
    start = time.monotonic()
    assert http(server, 1).read() == DATA
    assert time.monotonic() - start >= 1


def test_a_missing_file_is_asked_for_once(server):
    with pytest.raises(requests.HTTPError, match="404"):
        open_http(server.url("missing"), 10, {}, 3)
    assert len(server.requests) == 1


def test_the_last_failure_names_the_url_and_the_attempts(server):
    server.faults["a"] = [503] * 9
    with pytest.raises(requests.HTTPError, match=f"{server.url('a')} after 3 attempts"):
        http(server, 2)
    assert len(server.requests) == 3


@pytest.mark.parametrize("read", [lambda file: file.read(), lambda file: file.read(len(DATA)), list])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_short_body_is_an_error_without_retries(server, read, chunked):
    server.faults["a"], server.chunked = [("cut", 5000)], chunked
    with pytest.raises(urllib3.exceptions.ProtocolError, match=server.url("a")):
        read(http(server, 0))


@pytest.mark.parametrize(("ranges", "etags"), [(True, True), (False, True), (False, False)])
def test_two_versions_of_a_file_are_never_joined(server, ranges, etags):
    server.ranges, server.etags, server.faults["a"] = ranges, etags, [("cut", 5000)]
    file = http(server, 2)
    file.read(100)
    server.files["a"] = DATA[::-1]
    with pytest.raises(urllib3.exceptions.ProtocolError, match="changed while it was being read"):
        file.read()


WEAK = [{}, {"ETag": 'W/"1"'}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}]


@pytest.mark.parametrize("headers", WEAK, ids=str)
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("start", [0, 3000])
def test_without_a_strong_validator_what_was_read_is_compared(server, headers, ranges, start):
    def read():
        file = http(server, 2)
        file.reader.jump(start)
        server.faults["a"] = [("cut", 5000)] if start else []
        return file.read()

    server.etags, server.headers, server.ranges = False, headers, ranges
    server.faults["a"] = [] if start else [("cut", 5000)]
    assert read() == DATA[start:]
    server.faults["a"], server.replacements["a"] = [] if start else [("cut", 5000)], DATA[::-1]
    with pytest.raises(urllib3.exceptions.ProtocolError, match="changed while it was being read"):
        read()


def test_a_range_that_comes_without_the_validator_is_not_trusted(server):
    server.faults["a"] = [("cut", 5000)]
    file = http(server, 2)
    server.files["a"], server.etags = DATA[::-1], False
    with pytest.raises(urllib3.exceptions.ProtocolError, match="changed while it was being read"):
        file.read()


@pytest.mark.parametrize("headers", WEAK, ids=str)
def test_fsspec_does_not_join_two_versions_at_a_retry(server, headers):
    server.etags, server.headers = False, headers
    file = by_fsspec(server, 2, block_size=1000)
    assert file.read(100) == DATA[:100]
    server.files["a"], server.faults["a"] = DATA[::-1], [503]
    with pytest.raises(OSError, match="changed while it was being read"):
        file.read()


ENCODINGS = {
    "gzip": ("gzip", lambda data: gzip.compress(data, mtime=0)),
    "two members": (
        "gzip",
        lambda data: gzip.compress(data[:99], mtime=0) + gzip.compress(data[99:], mtime=0),
    ),
    "deflate": ("deflate", zlib.compress),
    "raw deflate": ("deflate", lambda data: zlib.compress(data)[2:-4]),
}


@pytest.mark.parametrize(("encoding", "encode"), ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("cut", [0, 9000, -1])
def test_a_cut_in_a_compressed_body_of_unknown_length(server, encoding, encode, cut):
    lines = [*(b"%d\n" % number for number in range(20_000)), bytes(3 << 20)]
    server.files["a"], server.compresses, server.tells_length = b"".join(lines), True, False
    server.headers, server.encode = {"Content-Encoding": encoding}, encode
    server.faults["a"] = [("cut", cut)] * 2
    with pytest.raises(urllib3.exceptions.ProtocolError, match="was cut"):
        list(http(server, 0))
    assert list(http(server, 1)) == lines


def test_a_cut_body_that_a_proxy_gave_a_length(server):
    server.compresses, server.encode = True, lambda data: gzip.compress(data, mtime=0)[:5000]
    with pytest.raises(urllib3.exceptions.ProtocolError, match="was cut"):
        list(http(server, 0))


def test_a_body_that_is_wrongly_labelled_as_gzip_can_be_read(server):
    server.headers = {"Content-Encoding": "gzip"}
    assert http(server, 0).read() == DATA


def test_lines_that_were_compressed_on_their_way(server):
    lines = [b"%d\n" % number for number in range(20_000)]
    server.files["a"], server.compresses, server.faults["a"] = b"".join(lines), True, [("cut", 9000)]
    assert list(http(server, 1)) == lines


def test_fsspec_in_text_mode(server):
    server.files["a"], server.faults["a"] = "é\r\nb\n".encode("latin-1"), [503]
    assert list(by_fsspec(server, 1, "r", encoding="latin-1")) == ["é\n", "b\n"]
