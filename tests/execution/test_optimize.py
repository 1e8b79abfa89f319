"""`optimize=True` gives the items, calls, draws and errors of the stages as torch wrote them."""

import random
import re
import traceback
from itertools import islice

import numpy as np
import pytest
import torch

from safeloader import SafeDataLoader2
from safeloader.engine import nodes

from torchdata.datapipes.iter import IterDataPipe, Mapper, Shuffler

from tests.checkpoint.generated import IN_MAIN_PROCESS, Maker, number, write_files
from tests.support import IP, MP, W, soak

CALLS = []


class Logged:
    def __init__(self, name, fails_at):
        self.name, self.fails_at = name, fails_at

    def __call__(self, item):
        log(self.name, number(item))
        if number(item) % 251 == self.fails_at:
            raise LookupError(f"no good: {number(item)}")
        return item


def log(*call):
    CALLS.append(call)


class LoggingMaker(Maker):
    """Puts a function that notes its calls after every stage, and leaves out what depends on timing."""

    def stages(self, pipe, kinds, most):
        # Threads call in any order, and a new pass over the workers finds them ahead by any amount.
        left_out = ("threads", "passes", "cycle") if kinds is IN_MAIN_PROCESS else "threads"
        kinds = {name: kind for name, kind in kinds.items() if not name.startswith(left_out)}
        for _ in range(self.rng.randint(0, most)):
            pipe = self.choose(kinds)(self, pipe)
            if self.rng.random() < 0.6:
                pipe = pipe.map(Logged(len(self.story), self.rng.choice([None, None, None, 7])))
        return pipe


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("shards"))
    return folder


def observe(pipe, service, limit, optimize):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(1)
    CALLS.clear()
    seen = []
    with SafeDataLoader2(pipe, None, service, strictness="off", optimize=optimize) as loader:
        for _ in range(2):
            try:
                seen += [repr(item) for item in islice(loader, limit)]
            except LookupError as error:
                seen.append((type(error), re.findall(r"no good: (\d+)", str(error))[0]))
                break
    return seen, list(CALLS), random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(150), *map(soak, range(150, 600))])
@pytest.mark.one_in(7)
def test_generated_pipelines_behave_as_torch_wrote_them(seed, folder):
    rng = random.Random(seed)
    service = rng.choice([lambda: None] * 6 + [IP] * 6 + [lambda: MP(2, "fork")])
    maker = LoggingMaker(rng, folder, workers=getattr(service(), "num_workers", 0), draws=True)
    maker.remembers = True  # It then adds no prefetch.
    pipe, limit = maker.pipeline(), None if maker.workers else rng.choice([None, 20])
    assert observe(pipe, service(), limit, True) == observe(pipe, service(), limit, False), maker.story


@pytest.fixture
def probes_again():
    def forget():
        for each in vars(nodes).values():
            getattr(each, "cache_clear", bool)()

    forget()
    yield
    forget()


def backwards(self):
    yield from reversed(list(self.datapipe))


def doubled(self):
    for item in self.datapipe:
        yield from [self._apply_fn(item)] * 2


@pytest.mark.usefixtures("probes_again")
@pytest.mark.parametrize(
    ("cls", "method", "pipe", "expected"),
    [
        (Shuffler, backwards, W(4).shuffle(), [3, 2, 1, 0]),
        (Mapper, doubled, W(2).map(str), ["0", "0", "1", "1"]),
    ],
)
def test_a_torch_whose_stage_differs_runs_its_own_code(cls, method, pipe, expected, monkeypatch):
    monkeypatch.setattr(cls, "__iter__", method)
    assert list(SafeDataLoader2(pipe, strictness="off")) == expected


def test_a_subclass_of_a_built_in_stage_runs_its_own_code():
    class Twice(Mapper):
        __iter__ = doubled

    assert list(SafeDataLoader2(Twice(W(2), str), strictness="off")) == ["0", "0", "1", "1"]


def test_no_stage_runs_under_torchs_wrapper():
    class Frames(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            yield from self.source

    def wrappers(item):
        return sum("_hook_iterator" in frame.filename for frame in traceback.extract_stack())

    pipe = Frames(W(3).map(wrappers).shuffle().batch(1).unbatch())
    assert list(SafeDataLoader2(pipe, strictness="off")) == [0, 0, 0]
    assert min(SafeDataLoader2(pipe, strictness="off", optimize=False)) >= 5


def test_stages_behind_the_services_prefetching_see_the_callers_settings():
    pipe = W(4).map(lambda _: (torch.is_grad_enabled(), torch.empty(0).device.type))
    with SafeDataLoader2(pipe, None, IP(prefetch_cnt=2)) as loader, torch.no_grad(), torch.device("meta"):
        assert set(loader) == {(False, "meta")}
