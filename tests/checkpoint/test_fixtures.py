"""States that released versions wrote. They are never rewritten: a new format adds its own files."""

import json
import random
from itertools import islice
from pathlib import Path

import pytest
import torch

from safeloader import LoaderWarning, SafeDataLoader2, StateError

from tests.pipelines import EPOCH_LIMIT, PIPELINES
from tests.support import DI, IP, MP, SEQ, on_ranks

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED_FORMATS = (1, 2, 3)
pytestmark = pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")


def augment(item):
    return item, random.random()


CASES = {
    "workers": ("batches", augment, lambda: MP(2)),
    "unseeded": ("endless", str, lambda: None),
    "in-process": ("tail", str, IP),
    "carried": ("mixture", augment, lambda: MP(2)),
    "ranks": ("dispatch", augment, lambda: SEQ(DI(), MP(2))),
}


def loader_for(case):
    name, work, make_service = CASES[case]
    return SafeDataLoader2(PIPELINES[name](work), reading_service=make_service(), strictness="off")


def what_follows(loader):
    with loader:
        return json.loads(json.dumps([list(islice(loader, EPOCH_LIMIT)) for _ in range(2)]))


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/*.pt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
@pytest.mark.one_in(3)
def test_a_released_state_resumes_as_it_did(path):
    state, expected = torch.load(path, weights_only=True), json.loads(path.with_suffix(".json").read_text())

    def resume(rank=0):
        own = loader_for(path.stem)
        own.load_state_dict(state)
        unpickled = SafeDataLoader2.from_state(state, CASES[path.stem][2](), strictness="off")
        return [what_follows(own), what_follows(unpickled)]

    results = on_ranks(resume) if path.stem == "ranks" else [resume()]
    assert results == [[each, each] for each in expected]


def test_a_replay_that_leaves_the_copies_of_a_mixture_out_of_step_says_so():
    def draw_in_one_worker(pipe, info):
        for _ in range(info.worker_id):
            pipe.datapipe.source_datapipe.random.random()
        return pipe

    state = torch.load(FIXTURES / "v1" / "carried.pt")
    service = MP(2, "fork", worker_init_fn=draw_in_one_worker)
    with SafeDataLoader2.from_state(state, service) as loader, pytest.warns(LoaderWarning) as caught:
        iter(loader)
    assert any("did not bring a generator before the sharder back" in str(each.message) for each in caught)


def test_a_state_in_format_1_resumes_only_on_its_own_topology():
    for case, message in (
        ("workers", "workers: saved 2, current 0"),
        ("ranks", "world size: saved 2, current 1"),
    ):
        with pytest.raises(StateError, match=message):
            SafeDataLoader2.from_state(torch.load(FIXTURES / "v1" / f"{case}.pt"), strictness="off")


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_each_case_has_a_state_in_each_released_format(version):
    paths = list(FIXTURES.glob(f"v{version}/*.pt"))
    assert {path.stem for path in paths} == set(CASES)
    assert {torch.load(path)["safeloader"]["version"] for path in paths} == {version}
