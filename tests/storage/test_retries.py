import errno
import io
import random
import ssl
import time
import urllib.error
from email.utils import formatdate
from functools import partial

import numpy as np
import pytest
import requests
import torch
import urllib3

from safeloader import LoaderWarning, SafeDataLoader2
from safeloader.storage.retries import may_pass, retry_after, retrying, retrying_items

from tests.support import W

pytestmark = pytest.mark.usefixtures("short_waits")


def http_error(status, **headers):
    response = requests.Response()
    response.status_code = status
    response.headers.update(headers)
    return requests.HTTPError(f"{status}", response=response)


def caused(error, cause):
    error.__cause__ = cause
    return error


def boto_error(status, code):
    error = Exception()
    error.response = {"ResponseMetadata": {"HTTPStatusCode": status}, "Error": {"Code": code}}
    return error


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        ConnectionResetError(),
        OSError(errno.ESTALE, "Stale file handle"),
        http_error(429),
        http_error(503),
        requests.ReadTimeout(),
        urllib3.exceptions.ProtocolError("Connection broken"),
        urllib.error.URLError(ConnectionRefusedError()),
        urllib.error.HTTPError("u", 502, "", {}, None),
        caused(FileNotFoundError("u"), http_error(503)),
        boto_error(400, "RequestTimeout"),
        boto_error(500, "InternalError"),
    ],
    ids=repr,
)
def test_errors_that_may_pass(error):
    assert may_pass(error)


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(errno.ENOENT, "No such file"),
        PermissionError(),
        OSError("image file is truncated"),
        ValueError(),
        EOFError(),
        http_error(404),
        http_error(403),
        urllib.error.HTTPError("u", 404, "", {}, None),
        requests.exceptions.SSLError(ssl.SSLCertVerificationError()),
        boto_error(404, "NoSuchKey"),
    ],
    ids=repr,
)
def test_errors_that_will_not_pass(error):
    assert not may_pass(error)


def test_retry_after_is_seconds_or_a_date():
    assert retry_after(http_error(429, **{"Retry-After": "7"})) == 7
    assert (
        50 < retry_after(http_error(429, **{"Retry-After": formatdate(time.time() + 60, usegmt=True)})) <= 60
    )
    assert retry_after(http_error(429, **{"Retry-After": "soon"})) == 0


def test_the_last_failure_keeps_its_type_and_counts_the_attempts():
    calls = []

    def fetch(x):
        calls.append(x)
        raise ConnectionResetError(errno.ECONNRESET, "reset")

    with pytest.raises(ConnectionResetError, match="after 3 attempts"):
        retrying(retrying(fetch, 2), 5)(1)
    assert calls == [1, 1, 1]


def test_other_errors_are_not_tried_again():
    calls = []
    with pytest.raises(ZeroDivisionError):
        retrying(lambda x: calls.append(x) or 1 / x, 3)(0)
    assert calls == [0]


def seed_all():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize("draw", [random.random, np.random.normal, lambda: torch.rand(()).item()])
def test_a_failed_attempt_leaves_no_trace_in_the_draws(draw):
    def run(failures):
        def augment(x):
            value = draw()
            if x in failures:
                failures.remove(x)
                raise TimeoutError
            return value

        seed_all()
        return [*map(retrying(augment, 2), range(60)), random.random()]

    assert run([0, 5, 5, 50, 50]) == run([])


def flaky_augment(failures, item):
    value = random.random()
    flaky(failures, item)
    return value


@pytest.mark.filterwarnings("error::safeloader.LoaderWarning")
def test_a_retry_after_prefetch_takes_back_only_its_own_draws():
    def run(failures):
        seed_all()
        pipe = W(60).map(lambda item: (item, np.random.rand())).prefetch(5)
        pipe = pipe.map(lambda pair: (flaky_augment(failures, pair[0]), pair[1]))
        with SafeDataLoader2(pipe, retries=2, strictness="off") as loader:
            return list(loader)

    assert run([0, 5, 5, 50]) == run([])


def test_a_retry_in_a_thread_pool_warns_if_the_function_draws():
    failures, draw = [5], random.random
    pipe = W(9).threadpool_map(lambda item: (draw(), flaky(failures, item)), max_workers=1)
    loader = SafeDataLoader2(pipe, retries=2, strictness="off")
    with loader, pytest.warns(LoaderWarning, match="could not be taken back"):
        assert len(list(loader)) == 9


def flaky(failures, item):
    if item in failures:
        failures.remove(item)
        raise TimeoutError
    return item


@pytest.mark.filterwarnings("error::safeloader.LoaderWarning")
def test_a_retry_in_a_thread_pool_is_not_blamed_for_the_draws_of_others():
    pipe = W(30).threadpool_map(partial(flaky, [0, 5, 20]), max_workers=2)
    with SafeDataLoader2(
        pipe.map(lambda item: (item, random.random())), retries=2, strictness="off"
    ) as loader:
        assert [item for item, _ in loader] == list(range(30))


def test_a_generator_that_draws_is_not_started_again_in_the_middle():
    failures = [3]

    def shuffled(count):
        for place, item in enumerate(random.sample(range(count), count)):
            flaky(failures, place)
            yield item

    with pytest.raises(RuntimeError, match="Make it return a list"):
        list(retrying_items(shuffled, 2)(6))


def test_a_draw_that_could_not_be_taken_back_is_a_warning():
    failures = [TimeoutError()]

    def rarely(x):
        if x == 50 and random.random() < 1 and failures:
            raise failures.pop()
        return x

    with pytest.warns(LoaderWarning, match="drew random numbers"):
        assert list(map(retrying(rarely, 1), range(60))) == list(range(60))


def test_a_function_that_has_read_its_stream_is_not_given_the_rest():
    def upload(item):
        item[1].read(2)
        raise TimeoutError

    with pytest.raises(TimeoutError, match="has read from the stream"):
        retrying(upload, 3)(("name", io.BytesIO(b"abcd")))


def test_a_generator_continues_after_the_items_that_it_gave():
    failures = [0, 3, 3, 4]

    def pages(count):
        for page in range(count):
            if page in failures:
                failures.remove(page)
                raise TimeoutError
            yield page

    assert list(retrying_items(pages, 2)(6)) == list(range(6))
