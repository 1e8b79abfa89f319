import collections
import dataclasses
import os
import pickle
import random
import re
import resource
import socket
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from safeloader import LoaderWarning, SafeDataLoader2
from safeloader.channel import connection
from safeloader.channel.codec import Encoder
from safeloader.channel.segments import MAX_LENT
from safeloader.workers import worker

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

from tests.support import FORK, MP, W, dispatched, sharded, shared_segments, wait_until, worker_pids

pytestmark = pytest.mark.usefixtures("leaves_nothing")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Tagged(torch.Tensor):
    pass


def tensors(side):
    square = torch.arange(side * side).reshape(side, side)
    return [
        *(
            square.to(dtype)
            for dtype in (torch.uint8, torch.bool, torch.bfloat16, torch.float64, torch.complex64)
        ),
        square.t(),
        square[1:, ::2],
        square[0].expand(side, side),
        (square * 1j).conj(),
        square.reshape(1, 4, side // 2, side // 2).contiguous(memory_format=torch.channels_last),
        square.as_subclass(Tagged),
        square.float().requires_grad_(),
        torch.tensor(3.5),
        torch.empty(0, side),
    ]


def arrays(side):
    square = np.arange(side * side).reshape(side, side)
    frozen = square.copy()
    frozen.flags.writeable = False
    return [
        square,
        square.T,
        square[::2, 1:],
        frozen,
        square.astype(">f4"),
        square.astype("datetime64[s]"),
        square.astype(str),
        np.zeros(side * side, dtype=[("a", "i2"), ("b", "f8")]),
        np.array([[1], "two"], dtype=object),
        np.array(7),
        *(square.astype(dtype) for dtype in (bool, np.float32, np.longlong, np.complex64)),
        square[:0],
    ]


def through_a_worker(make_items, **options):
    with SafeDataLoader2(W(1).flatmap(lambda _: make_items()), reading_service=MP(1, **options)) as loader:
        return list(loader)


@pytest.mark.parametrize("side", [4, 512])
def test_tensors_arrive_as_they_were_and_writable(side):
    received = through_a_worker(lambda: [{"in": Box(Pair(0, [each]))} for each in tensors(side)])
    for sent, item in zip(tensors(side), received, strict=True):
        got = item["in"].content.right[0]
        assert (type(got), got.dtype, got.shape, got.requires_grad) == (
            type(sent),
            sent.dtype,
            sent.shape,
            sent.requires_grad,
        )
        assert torch.equal(got, sent)
        assert got.dim() != 4 or got.is_contiguous(memory_format=torch.channels_last)
        assert type(got) is Tagged or got._base is None
        assert not got.detach().zero_().any()


@pytest.mark.parametrize("side", [4, 512])
def test_arrays_arrive_as_they_were_and_writable(side):
    for sent, got in zip(arrays(side), through_a_worker(lambda: arrays(side)), strict=True):
        assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
        assert got.tolist() == sent.tolist()
        assert got.flags.writeable


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn])
def test_tensors_of_the_newer_dtypes_arrive_in_every_form(dtype):
    def forms():
        whole = torch.arange(6).to(dtype)
        noted = whole[1:3]
        noted.note = "kept"
        return [whole, whole[:0], torch.empty(2, 0, dtype=dtype), whole[::2].as_subclass(Tagged), noted]

    received = through_a_worker(forms)
    assert [(type(each), each.dtype, each.shape, each.tolist(), vars(each)) for each in received] == [
        (type(each), each.dtype, each.shape, each.tolist(), vars(each)) for each in forms()
    ]


@pytest.mark.parametrize(
    "cut",
    [
        lambda whole: whole[:0],
        lambda whole: whole.as_subclass(Tagged)[5:9],
        lambda whole: whole.as_subclass(Tagged)[:0],
        lambda whole: whole[5:9].requires_grad_(),
        lambda whole: torch.nn.Parameter(whole[5:9]),
    ],
)
def test_only_a_slice_is_sent_and_not_its_base(cut):
    sent, encoder = cut(torch.arange(100_000.0)), Encoder()
    data = encoder.encode(sent)
    assert (len(data) < 1000, encoder.buffers) == (True, [])
    got = pickle.loads(data)
    assert (type(got), got.requires_grad, got.tolist()) == (type(sent), sent.requires_grad, sent.tolist())


def test_numpy_scalars_arrive_as_they_were():
    scalars = [np.int8(-3), np.uint64(2**63), np.float16(0.1), np.float64(0.1), np.longdouble(1) / 3]
    scalars += [np.complex64(1j), np.True_, np.timedelta64(3, "s"), np.str_("text")]
    received = through_a_worker(lambda: scalars)
    assert [(type(each), each) for each in received] == [(type(each), each) for each in scalars]


def test_other_items_arrive_as_they_were():
    def items():
        return [None, b"x" * 3_000_000, bytearray(200_000), "é" * 100_000, list(range(100_000)), 1.5]

    assert through_a_worker(items) == items()
    ((first, second),) = through_a_worker(lambda: [(torch.zeros(100_000),) * 2])
    assert first is second


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_source_may_reuse_its_buffer(size):
    def reused():
        buffer = torch.zeros(size)
        for value in range(50):
            yield buffer.fill_(value)

    assert [each.unique().tolist() for each in through_a_worker(reused)] == [[value] for value in range(50)]


def batches(count, size=100_000):
    return sharded(count).map(lambda index: {"x": torch.full((size,), index), "y": np.full(size, index)})


def test_views_and_aliases_stay_unchanged_through_long_epochs():
    keepers = [
        lambda batch: batch["x"][5:9],
        lambda batch: batch["x"].numpy()[::7],
        lambda batch: batch["y"][3:],
        lambda batch: torch.from_numpy(batch["y"]).view(10, -1),
        lambda batch: torch.empty(0, dtype=torch.int64).set_(batch["x"].untyped_storage()),
        lambda batch: np.asarray(memoryview(batch["y"])),
        lambda batch: torch.from_dlpack(batch["x"]),
    ]
    with SafeDataLoader2(batches(600), reading_service=MP(2)) as loader:
        kept = [(i, keepers[i % 7](batch)) for _ in range(2) for i, batch in enumerate(loader) if i % 19 == 0]
    assert all((view == index).all() for index, view in kept)


def test_a_batch_that_a_forked_process_holds_is_not_overwritten():
    wait, release = FORK.Pipe(duplex=False)

    def check_later(batch, index):
        wait.poll(60)
        assert (batch["x"].numpy() == index).all()

    loggers = []
    with wait, release, SafeDataLoader2(batches(600), reading_service=MP(1, "fork", 1, 0)) as loader:
        for index, batch in enumerate(loader):
            if index % 30 == 0:
                loggers.append(FORK.Process(target=check_later, args=(batch, index), daemon=True))
                loggers[-1].start()
        release.send(None)
        # What could not be used again has been let go of, at both ends.
        assert shared_segments() < 10
        assert Path(f"/proc/{worker_pids(loader)[0]}/maps").read_text().count("memfd:safeloader") < 10
        for logger in loggers:
            logger.join(60)
    assert [logger.exitcode for logger in loggers] == [0] * 20
    for logger in loggers:
        logger.close()


def test_shared_memory_is_reused_and_stays_flat_over_epochs():
    me = psutil.Process()
    with SafeDataLoader2(batches(40), reading_service=MP(2)) as loader:
        addresses, descriptors = set(), []
        for epoch in range(30):
            for index, batch in enumerate(loader):
                addresses.add(batch["x"].data_ptr())
                if epoch % 2 and index == 5:
                    break
            descriptors.append(me.num_fds())
        assert 0 < shared_segments() <= 2 * 20
    assert len(addresses) <= 2 * 20
    assert len(set(descriptors)) == 1


def test_keeping_every_batch_takes_a_bounded_number_of_segments():
    with SafeDataLoader2(batches(300, 20_000), reading_service=MP(1)) as loader:
        kept = list(loader)
        assert shared_segments() <= MAX_LENT + 24
    assert [batch["x"][-1] for batch in kept] == list(range(300))


def test_items_carry_on_through_the_socket_when_shared_memory_is_full():
    def no_room(pipe, info):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        return pipe

    with SafeDataLoader2(batches(20), reading_service=MP(2, worker_init_fn=no_room)) as loader:
        for index, batch in enumerate(loader):
            assert (batch["x"] == index).all()
            assert (batch["y"] == index).all()
            assert batch["y"].flags.writeable
        assert (index, shared_segments()) == (19, 0)


def test_shared_memory_does_not_need_pythons_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with SafeDataLoader2(batches(4), reading_service=MP(1, "fork")) as loader:
        assert [batch["x"][0] for batch in loader] == [0, 1, 2, 3]
        assert shared_segments()


def test_items_carry_on_while_the_user_has_too_many_descriptors_in_transit():
    ends = []

    def fill_the_users_allowance(pipe, info):
        if os.getuid() == 0:
            os.setuid(65534)  # The limit does not apply to root.
        ends.extend(socket.socketpair())
        socket.send_fds(ends[0], [b"x"], [1] * 250)
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        return pipe

    def make_room_later(batch):
        if batch["x"][0] == 10:
            socket.recv_fds(ends[1], 1, 0)
        return batch

    service = MP(1, "fork", 0, 0, worker_init_fn=fill_the_users_allowance)
    with SafeDataLoader2(batches(20).map(make_room_later), None, service) as loader:
        seen = [(batch["x"][-1], batch["y"][-1], shared_segments() > 0) for batch in loader]
    assert seen[:9] == [(index, index, False) for index in range(9)]
    assert seen[10:] == [(index, index, True) for index in range(10, 20)]


class Counted(IterDataPipe):
    def __init__(self, made, size):
        self.made, self.size = made, size

    def __iter__(self):
        while True:
            self.made.value += 1
            yield torch.empty(self.size, dtype=torch.uint8)


def read_ahead(pipe, made, service):
    """How many items have been made once everything has come to rest."""
    with SafeDataLoader2(pipe, reading_service=service, share=[made], strictness="off") as loader:
        next(iter(loader))
        processes = [psutil.Process(pid) for pid in worker_pids(loader)]
        seen = collections.deque(maxlen=40)

        def at_rest():
            seen.append((made.value, all(each.status() == psutil.STATUS_SLEEPING for each in processes)))
            return len(seen) == seen.maxlen and set(seen) == {(made.value, True)}

        wait_until(at_rest, 30)
        return made.value


@pytest.mark.parametrize(
    ("size", "counts", "expected"),
    [
        (1, (0, 0), range(2, 3)),
        (200_000, (3, 0), range(5, 6)),
        (200_000, (3, 4), range(9, 10)),
        (30_000_000, (50, 50), range(3, 5)),
        (1, (10, 10), range(21, 22 * 256)),
    ],
)
def test_the_prefetch_counts_and_a_byte_limit_bound_the_read_ahead(size, counts, expected):
    made = FORK.RawValue("q")
    assert read_ahead(Counted(made, size), made, MP(1, "fork", *counts)) in expected


def test_workers_read_further_ahead_while_another_holds_up_the_merge():
    made = FORK.RawValue("q")

    def slow_or_large(item):
        if item == 2:  # The first worker goes on only once the second is far beyond its usual window.
            wait_until(lambda: made.value > 60, 60)
        elif item % 2:
            made.value += 1
        return item, torch.zeros(50_000)

    with SafeDataLoader2(sharded(200).map(slow_or_large), reading_service=MP(2, "fork")) as loader:
        assert [item for item, _ in loader] == list(range(200))


def test_the_dispatcher_reads_only_as_far_as_the_merge_needs():
    made = FORK.RawValue("q")
    assert read_ahead(dispatched(Counted(made, 200_000)), made, MP(2, "fork", 2, 0)) < 30


def test_dispatch_to_workers_that_take_at_very_different_rates():
    pipe = dispatched(W(12_000)).filter(lambda item: item % 2 == 1 or item > 11_990)
    with SafeDataLoader2(pipe, reading_service=MP(2)) as loader:
        assert sorted(loader) == [item for item in range(12_000) if item % 2 or item > 11_990]


def test_the_dispatchers_memory_is_bounded_when_one_worker_keeps_few_items(monkeypatch):
    monkeypatch.setattr(worker, "BACKLOG_WARNING_BYTES", 100_000_000)

    def keep(item):
        return item[0] % 2 == 0 or item[0] % 20 == 1

    pipe = dispatched(W(3000).map(lambda index: (index, bytes([index % 256]) * 100_000))).filter(keep)
    with SafeDataLoader2(pipe.map(lambda item: (item[0], item[1][-1])), None, MP(2, "fork", 0, 0)) as loader:
        items = iter(loader)
        process = psutil.Process(loader.reading_service._dispatch_process[0].pid)
        before, most, seen = process.memory_info().rss, 0, []
        with pytest.warns(LoaderWarning, match="waiting in a temporary file for worker process 0.*filter"):  # noqa: PT031
            for item in items:
                seen.append(item)
                most = max(most, process.memory_info().rss)
    assert sorted(seen) == [(index, index % 256) for index in range(3000) if keep([index])]
    assert most - before < 70_000_000  # 135 MB are waiting at the end.


def test_an_outbox_keeps_its_order_through_memory_and_disk(monkeypatch):
    monkeypatch.setattr(connection, "MEMORY_BYTES", 50)
    monkeypatch.setattr(connection, "_READ_BYTES", 30)
    draw, box, put, got = random.Random(0), connection.Outbox(), b"", b""
    for step in range(3000):
        if draw.random() < (0.5 if step // 300 % 2 == 0 else 0.1):
            put += (data := draw.randbytes(draw.randint(1, 40)))
            box.append(data)
        elif box:
            got += (data := bytes(box.first()[: draw.randint(1, 40)]))
            box.drop(len(data))
        assert box.size == len(put) - len(got)
    assert got == put


def test_workers_may_cycle_over_or_leave_the_dispatched_branch():
    with SafeDataLoader2(dispatched(W(5)).cycle(2), reading_service=MP(2)) as loader:
        assert sorted(loader) == sorted(loader) == sorted([*range(5)] * 2)
    with SafeDataLoader2(dispatched(W(5).cycle()).header(3), None, MP(2), strictness="off") as loader:
        assert list(loader) == list(loader) == [0, 1, 2, 3, 4, 0]


def test_a_finished_item_does_not_wait_behind_a_stalled_one():
    pipe = IterableWrapper([0, 0, 0, 0, 0, 600]).map(lambda seconds: seconds and time.sleep(seconds))
    with SafeDataLoader2(pipe, reading_service=MP(1), timeout=5) as loader:
        iterator = iter(loader)
        assert [next(iterator) for _ in range(5)] == [0] * 5


def test_an_idle_loader_sleeps():
    def wake_ups(pid):
        text = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
        return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", text, re.MULTILINE)))

    with SafeDataLoader2(dispatched(W(10**7)), reading_service=MP(2, "fork", 1, 0)) as loader:
        next(iter(loader))
        pids = [*worker_pids(loader), loader.reading_service._dispatch_process[0].pid]
        counts = collections.deque(maxlen=50)
        wait_until(
            lambda: counts.append(sum(map(wake_ups, pids))) or (len(counts) == 50 and len(set(counts)) == 1)
        )
