import collections
import copy
import functools
import itertools
import mmap
import multiprocessing
import pickle
import random
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data.graph import traverse_dps

from safeloader import IsolationError, SafeDataLoader2, Shuffle
from safeloader.isolation.copying import isolate
from safeloader.isolation.pickling import dumps

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

from tests.support import IP, LOCAL_SERVICES, MP, RANK_SERVICES, W, sharded, under_service


class Holder(IterDataPipe):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __iter__(self):
        yield from self.read(self)


def copied(**attributes):
    return SafeDataLoader2(Holder(**attributes), strictness="off").datapipe


@pytest.mark.parametrize("make_service", LOCAL_SERVICES.values(), ids=LOCAL_SERVICES)
def test_loaders_and_the_original_are_read_at_once_without_touching_each_other(make_service):
    data = [[index] for index in range(30)]
    pipe = IterableWrapper(data, deepcopy=False).shuffle().sharding_filter().map(lambda row: row[0])
    with (
        SafeDataLoader2(pipe, None, make_service()) as shuffled,
        SafeDataLoader2(pipe, Shuffle(False), make_service()) as ordered,
    ):
        for row in data:
            row[0] += 100
        first, second, original = zip(*zip(shuffled, ordered, pipe, strict=True), strict=True)
    assert list(first) != sorted(first) == list(second) == list(range(30))
    assert list(original) != sorted(original) == list(range(100, 130))


@pytest.mark.parametrize("service", [*LOCAL_SERVICES, *RANK_SERVICES])
def test_what_is_shared_is_not_copied_under_any_service(service):
    def read(make_service):
        mine, shared = [0], [0]
        pipe = Holder(mine=mine, shared=shared, read=lambda self: [(self.mine[0], self.shared[0])] * 4)
        with SafeDataLoader2(pipe.sharding_filter(), None, make_service(), share=[shared]) as loader:
            mine[0] = shared[0] = 1
            return set(loader)

    assert all(result == {(0, 1)} for result in under_service(service, read))


def test_aliases_cycles_and_containers_are_copied_as_deepcopy_would():
    Point = collections.namedtuple("Point", "x y")

    class Slotted:
        __slots__ = ("value",)

    row, loop, slotted = [1], [], Slotted()
    loop.append({"again": loop})
    slotted.value = row
    odd = [
        Point(row, 2),
        collections.deque([row], 3),
        collections.OrderedDict(a=row),
        collections.defaultdict(list, a=row),
        {frozenset({1})},
        bytearray(b"a"),
    ]
    got = copied(rows=[row, row, (row,), {"key": row}], loop=loop, slotted=slotted, odd=odd)
    mine = got.rows[0]
    assert mine is not row
    assert all(each is mine for each in (got.rows[1], got.rows[2][0], got.rows[3]["key"], got.slotted.value))
    assert all(each is mine for each in (got.odd[0].x, got.odd[1][0], got.odd[2]["a"], got.odd[3]["a"]))
    assert got.loop[0]["again"] is got.loop is not loop
    assert [(type(each), each) for each in got.odd] == [(type(each), each) for each in odd]


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
@pytest.mark.parametrize("size", [10, 100_000])
def test_views_of_one_array_stay_views_of_one_copy(make, size):
    whole = make(size)
    got = copied(front=whole[:6], nested={"back": whole[4:]})
    got.front[5] = 7
    assert (got.nested["back"][1], whole[5]) == (7, 0)


def test_what_is_read_only_is_not_duplicated(tmp_path):
    np.arange(100).tofile(tmp_path / "data")
    frozen = np.arange(5)
    frozen.flags.writeable = False
    with open(tmp_path / "data", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        things = [np.memmap(tmp_path / "data", int, "r"), frozen, raw]
        assert all(mine is theirs for mine, theirs in zip(copied(things=things).things, things, strict=True))


def test_bound_methods_follow_their_copies_but_global_generators_stay_global():
    table, generator = {1: "one"}, random.Random(0)
    got = copied(
        look_up=table.get,
        draw=functools.partial(generator.randint, 0, 9),
        ours=[random.random, random.randint, np.random.rand],
    )
    table[1] = "changed"
    assert got.look_up(1) == "one"
    assert got.draw.func.__self__ is not generator
    assert got.ours == [random.random, random.randint, np.random.rand]


@pytest.mark.parametrize("service", [None, MP(0), MP(1), MP(1, "forkserver")])
@pytest.mark.one_in(3)
def test_a_stage_may_hold_modules(service):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(3)
    pipe = Holder(library=torch, layer=layer, read=lambda self: [self.layer(self.library.ones(1)).item()])
    with SafeDataLoader2(pipe, reading_service=service) as loader:
        layer.weight.fill_(0)
        assert list(loader) == [3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stage_may_hold_what_cannot_be_inspected(workers):
    class Secretive(list):
        def __len__(self):
            raise RuntimeError("not telling")

    class Odd(Holder):
        def __init__(self, secret, sparse):
            super().__init__(secret=secret, sparse=sparse, read=lambda self: self.sparse.to_dense().tolist())

    pipe = Odd(Secretive(), torch.ones(2).to_sparse())
    with SafeDataLoader2(pipe, reading_service=MP(workers), strictness="off") as loader:
        assert list(loader) == list(loader) == [1, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pipe_with_torchvision_transforms_loads(workers):
    transforms = pytest.importorskip("torchvision.transforms.v2")
    steps = transforms.Compose(
        [
            transforms.ToPILImage(),
            transforms.RandomCrop(4),
            transforms.ToImage(),
            transforms.ToDtype(torch.float32, scale=True),
        ]
    )
    pipe = sharded(4).map(lambda _: torch.full((3, 8, 8), 255, dtype=torch.uint8)).map(steps)
    with SafeDataLoader2(pipe, reading_service=MP(workers)) as loader:
        assert [(type(image).__name__, image.shape, image.mean()) for image in loader] == [
            ("Image", (3, 4, 4), 1)
        ] * 4


def test_shared_objects_and_memory_maps_reach_a_worker_that_was_not_forked(tmp_path):
    context = multiprocessing.get_context("forkserver")
    counter, queue, tensor = context.Value("i"), context.SimpleQueue(), torch.zeros(1).share_memory_()
    np.arange(100).tofile(tmp_path / "data")

    def read(self):
        self.counter.value += 1
        self.queue.put("hello")
        self.tensor += 1
        yield type(self.mapped).__name__, self.mapped.flags.writeable, self.mapped.tolist()

    pipe = Holder(
        counter=counter,
        queue=queue,
        tensor=tensor,
        mapped=np.memmap(tmp_path / "data", int, "r")[10:16:2],
        read=read,
    )
    with SafeDataLoader2(pipe, None, MP(1, "forkserver"), share=[counter, queue, tensor]) as loader:
        assert list(loader) == [("memmap", False, [10, 12, 14])]
    assert (counter.value, queue.get(), tensor.item()) == (1, "hello", 1)


def test_what_cannot_reach_a_spawned_worker_is_named(leaves_nothing):
    lock = threading.Lock()
    loader = SafeDataLoader2(
        sharded(2).map(lambda item: lock and item), None, MP(1, "spawn"), strictness="off"
    )
    with pytest.raises(IsolationError, match=r"map\.fn\.lock, a lock"):
        iter(loader)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("pipe", "path"),
    [
        (Holder(config={"db": [0, threading.Lock()]}).shuffle(), r"Holder\.config\['db'\]\[1\], a lock"),
        (W(2).map(functools.partial(max, threading.Lock())), r"map\.fn.*, a lock"),
        (W(2).groupby(threading.Event().wait), r"groupby\.group_key_fn\.__self__\._cond"),
        (IterableWrapper(each for each in "ab"), r"IterableWrapper\.iterable, a generator.*pass a list"),
    ],
)
def test_what_cannot_be_copied_is_named_with_its_path(pipe, path):
    with pytest.raises(IsolationError, match=f"{path}.*share="):
        SafeDataLoader2(pipe)


def test_a_pipe_that_was_read_starts_again_without_stale_iterators():
    class Keeping(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            self.reading = iter(self.source)
            yield from self.reading

    left, right = Keeping(W(4)).fork(2)
    live = iter(left)
    next(live)
    assert list(SafeDataLoader2(right.zip(left), rules={"partially-consumed": "off"})) == [
        (i, i) for i in range(4)
    ]
    assert list(live) == [1, 2, 3]


def test_a_copy_is_whole_while_another_thread_traverses():
    stop = threading.Event()
    other = IterableWrapper(list(range(20_000))).map(abs)

    def traverse():
        while not stop.is_set():
            traverse_dps(other)

    thread = threading.Thread(target=traverse)
    thread.start()
    try:
        copies = [isolate(W(6).shuffle(buffer_size=3).batch(2)).value for _ in range(40)]
    finally:
        stop.set()
        thread.join()
    assert all((each.batch_size, each.datapipe.buffer_size) == (2, 3) for each in copies)


ITERATORS = {
    "count": itertools.count,
    "count-step": lambda: itertools.count(-5, 3),
    "count-float": lambda: itertools.count(0.5),
    "count-huge": lambda: itertools.count(2**70),
    "repeat": lambda: itertools.repeat([1]),
    "repeat-times": lambda: itertools.repeat(None, 6),
    "cycle": lambda: itertools.cycle([[1], [2], [3]]),
    "chain": lambda: itertools.chain([1, 2], range(3), itertools.count()),
    "chain-short": lambda: itertools.chain([1], [2]),
    "starmap": lambda: map(pow, itertools.count(), itertools.repeat(2)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", ITERATORS.values(), ids=ITERATORS)
def test_itertools_objects_are_copied_and_pickled_where_they_stand(make):
    for taken in range(8):
        original = make()
        collections.deque(itertools.islice(original, taken))
        for each in copied(held=original).held, pickle.loads(dumps(original)), original:
            assert list(itertools.islice(each, 9)) == list(itertools.islice(make(), taken, taken + 9))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.float8_e5m2])
def test_a_state_keeps_tensors_of_the_newer_dtypes(dtype):
    whole = torch.arange(6).to(dtype)
    tensors = [whole, whole[:0], whole[1::2], torch.empty(0, 3, dtype=dtype)]
    loader = SafeDataLoader2.from_state(SafeDataLoader2(IterableWrapper(tensors)).state_dict())
    assert [(each.dtype, each.shape, each.tolist()) for each in loader] == [
        (each.dtype, each.shape, each.tolist()) for each in tensors
    ]


class ShufflesItself(IterDataPipe):
    def __init__(self, rows):
        self.rows, self.seed = rows, 0

    def set_seed(self, seed):
        self.seed = seed

    def __iter__(self):
        random.Random(self.seed).shuffle(self.rows)
        yield from self.rows


class ReversesItsSource(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        self.source.iterable.reverse()
        yield from self.source


def bump(row):
    row[0] += 1
    return int(row[0])


def rows_shared_with_a_safe_stage():
    holder = {"rows": list(range(10_000))}
    return IterableWrapper([holder]).map(len).concat(ShufflesItself(holder["rows"]))


CHANGING = {
    "own-list": lambda: ShufflesItself(list(range(10_000))),
    "sources-list": lambda: ReversesItsSource(IterableWrapper(list(range(10_000)))),
    "aliased-list": rows_shared_with_a_safe_stage,
    "rows": lambda: IterableWrapper([[each] for each in range(2000)], deepcopy=False).map(bump),
    "tensor": lambda: SequenceWrapper(torch.zeros(2000, 10)).to_iter_datapipe().map(bump),
}


@pytest.mark.parametrize("make_service", [lambda: None, IP], ids=["none", "IP"])
@pytest.mark.parametrize("make_pipe", CHANGING.values(), ids=CHANGING)
def test_a_run_that_changes_large_data_in_place_resumes_exactly(make_pipe, make_service):
    loader = SafeDataLoader2(make_pipe(), None, make_service(), strictness="off")
    loader.seed(1)
    items = iter(loader)
    collections.deque(itertools.islice(items, 1000))
    state, rest = loader.state_dict(), list(items)
    assert list(SafeDataLoader2.from_state(state, make_service(), strictness="off")) == rest
    loader.load_state_dict(state)
    assert list(loader) == rest


def test_large_data_that_only_workers_can_change_is_held_once():
    loader = SafeDataLoader2(ShufflesItself(list(range(10_000))), None, MP(2), strictness="off")
    assert loader.datapipe.rows is loader._datapipe_before_reading_service_adapt.rows


def test_the_payload_is_held_once():
    def allocated(make):
        tracemalloc.start()
        try:
            return make(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    rows, payload = allocated(lambda: [{"label": 1, "box": [1, 2]} for _ in range(25_000)])
    SafeDataLoader2(IterableWrapper(copy.deepcopy(rows[:9])))  # Imports and caches are not payload.
    assert allocated(lambda: SafeDataLoader2(IterableWrapper(rows)))[1] < 1.15 * payload
    assert (
        allocated(lambda: SafeDataLoader2(IterableWrapper(rows), None, MP(1, "spawn"), share=[rows]))[1]
        < 0.15 * payload
    )
