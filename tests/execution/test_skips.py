"""`max_skipped`, and the origin of an error, for users' functions."""

import logging
import os
import signal
from itertools import islice

import pytest
import torch.distributed as dist

from safeloader import LoaderWarning, SafeDataLoader2, profile

from torchdata.datapipes.iter import FileLister

from tests.support import DI, MP, SEQ, W, on_ranks, sharded, worker_pids

pytestmark = pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
SERVICES = pytest.mark.parametrize("service", [lambda: None, lambda: MP(2, "fork")], ids=["none", "MP2"])
GOOD = [item for item in range(400) if item % 50 != 7]


def decode(item):
    if int(item) % 50 == 7:
        raise ValueError(f"cannot decode {item}")
    return int(item)


def loader_of(pipe, service, **options):
    loader = SafeDataLoader2(pipe, reading_service=service, strictness="off", **options)
    loader.seed(1)
    return loader


@SERVICES
def test_an_error_keeps_its_type_and_names_the_stage_and_the_line(service, tmp_path):
    (tmp_path / "a.txt").write_text("1\n2\n57\n4\n")
    lines = FileLister(str(tmp_path)).sharding_filter().open_files().readlines(return_path=False)
    with (
        loader_of(lines.shuffle().map(str.strip).map(decode), service()) as loader,
        pytest.raises(ValueError, match=r"(?s)cannot decode 57.*map\(decode\).*a\.txt line 3"),
    ):
        list(loader)


@SERVICES
@pytest.mark.parametrize(
    "decoding",
    [
        lambda pipe: pipe.map(decode),
        lambda pipe: pipe.filter(lambda item: decode(item) >= 0),
        lambda pipe: pipe.flatmap(lambda item: [decode(item)]),
        lambda pipe: pipe.threadpool_map(decode),
    ],
    ids=["map", "filter", "flatmap", "threads"],
)
def test_bad_samples_are_left_out_and_reported_and_batches_stay_full(decoding, service, caplog):
    with loader_of(decoding(sharded(400).shuffle()).batch(8), service(), max_skipped=8) as loader:
        for _ in range(2):  # The budget is for each epoch.
            caplog.clear()
            with pytest.warns(LoaderWarning, match="cannot decode") as said, caplog.at_level(logging.INFO):
                batches = list(loader)
            assert sorted(item for batch in batches for item in batch) == GOOD
            assert {len(batch) for batch in batches[:-1]} == {8}
            assert (len(loader.skipped), len(caplog.records)) == (8, 7)  # The first is the warning.
            assert [each.category for each in said].count(LoaderWarning) == 1


@SERVICES
def test_past_the_budget_the_error_comes_at_the_same_item_with_a_summary(service):
    got = []
    with (
        loader_of(sharded(400).map(decode), service(), max_skipped=2) as loader,
        pytest.raises(ValueError, match=r"(?s)cannot decode 107.*max_skipped=2.*cannot decode 57"),
    ):
        got.extend(loader)
    assert len(got) == (103 if service() else 105)  # With workers, the odd items are ahead by the two skips.
    assert len(loader.skipped) == 2


@pytest.mark.parametrize(
    ("pipe", "why"),
    [(W(400).map(decode).sharding_filter(), "shard"), (sharded(400).map(decode).zip(sharded(400)), "zip")],
)
def test_a_skip_that_would_shift_other_samples_is_refused_with_the_reason(pipe, why):
    with (
        loader_of(pipe, MP(2, "fork"), max_skipped=99) as loader,
        pytest.raises(ValueError, match=rf"(?s)max_skipped.*{why}"),
    ):
        list(loader)


def fails_while(flag):
    return lambda item: decode(item) if flag.exists() else item


@SERVICES
@pytest.mark.parametrize("resume", ["auto", "replay"])
def test_a_resume_repeats_skips_whose_cause_has_passed(service, resume, tmp_path):
    (flag := tmp_path / "failing").touch()
    pipe = sharded(400).map(fails_while(flag)).shuffle(buffer_size=30)
    with loader_of(pipe, service(), max_skipped=8, resume=resume) as loader:
        head, skipped = list(islice(loader, 150)), loader.skipped
        state = loader.state_dict(include_datapipe=False)
    flag.unlink()
    with loader_of(pipe, service(), max_skipped=8, resume=resume) as loader:
        loader.load_state_dict(state)
        items = head + list(loader)
        assert loader.skipped == skipped != []
    assert len(set(items)) == len(items) == 400 - len(skipped)


def test_a_restart_repeats_them_too(tmp_path):
    (flag := tmp_path / "failing").touch()
    with loader_of(
        sharded(4000).map(fails_while(flag)), MP(2, "fork"), max_skipped=80, max_restarts=2
    ) as loader:
        iterator = iter(loader)
        items = list(islice(iterator, 300))
        flag.unlink()
        os.kill(worker_pids(loader)[1], signal.SIGKILL)
        items += iterator
        assert len(set(items)) == len(items) == 4000 - len(loader.skipped)


def test_ranks_resume_from_rank_zeros_state_with_their_own_skips(tmp_path):
    (flag := tmp_path / "failing").touch()

    def run(rank):
        def make():
            return loader_of(sharded(800).map(fails_while(flag)), SEQ(DI(), MP(1, "fork")), max_skipped=99)

        with make() as loader:
            head, states = list(islice(loader, 100)), [loader.state_dict(include_datapipe=False)]
        dist.broadcast_object_list(states)
        dist.barrier()
        flag.unlink(missing_ok=True)
        with make() as loader:
            loader.load_state_dict(states[0])
            return head + list(loader)

    first, second = on_ranks(run)
    assert len(set(first + second)) == len(first + second) > 780


@SERVICES
def test_a_state_saved_without_a_budget_loads_with_one_and_goes_past_the_bad_sample(service):
    got = []
    with (
        loader_of(sharded(400).map(decode), service()) as loader,
        pytest.raises(ValueError, match="decode 7"),
    ):
        got.extend(loader)
    state = loader.state_dict(include_datapipe=False)
    with loader_of(sharded(400).map(decode), service(), max_skipped=8) as loader:
        loader.load_state_dict(state)
        assert sorted(got + list(loader)) == GOOD


def test_there_is_no_length_unless_epoch_length_gives_one():
    with pytest.raises(TypeError, match="max_skipped"):
        len(loader_of(W(400).map(decode), None, max_skipped=8))
    loader = loader_of(W(400).map(decode), None, max_skipped=8, epoch_length=300)
    assert len(loader) == len(list(loader)) == 300


def test_a_profile_goes_past_bad_samples():
    assert profile(W(400).map(decode), max_skipped=8).items == len(GOOD)
