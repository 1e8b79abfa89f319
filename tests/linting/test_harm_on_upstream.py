"""Every rule that can be an error, with the harm that it prevents. No error rests on belief."""

import multiprocessing.queues
import sys
import threading
import time
import traceback
from collections import Counter

import pytest
import torch.distributed as dist
from torch.utils.data import RandomSampler

from safeloader.linting.catalogue import RULES, RUN_TIME

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import Filter, FullSync, IterableWrapper

from tests.linting import stages
from tests.linting.stages import (
    HALVES,
    RANK_GROUP,
    MyFilter,
    alarms,
    both,
    files,
    findings_of,
    finished,
    forked,
    needs_absent_package,
    peeked,
    train,
    with_share,
)
from tests.support import (
    DI,
    FORK,
    MP,
    InMainProcess,
    W,
    dispatched,
    in_processes,
    on_ranks,
    sharded,
    wait_until,
)

HUNG = "hung"
NEVER_SHUT_DOWN = []  # Upstream's shutdown may hang, and the process is killed anyway.
SHOWN = set()


def upstream(pipe, service=None, is_stuck=None):
    """What upstream delivers until it ends, fails or gets stuck. For a process that is then killed.

    `is_stuck` gets the reading thread, and says whether it waits for something that can never come.
    """
    items, ending = [], []

    def read():
        try:
            loader = DataLoader2(pipe, reading_service=service)
            NEVER_SHUT_DOWN.append(loader)
            items.extend(loader)
            ending.append(None)
        except Exception as error:
            ending.append(f"{type(error).__name__}: {error}")

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    wait_until(lambda: ending or (is_stuck and is_stuck(thread)), 30)
    return list(items), ending[0] if ending else HUNG


def awaits_a_reply(thread):
    """Upstream's queues are read with no deadline, and with no look at whether the worker lives."""
    top = sys._current_frames().get(thread.ident)
    frames = traceback.walk_stack(top) if top else ()
    return any(frame.f_globals["__name__"].endswith("communication.iter") for frame, _ in frames)


def run(build, setup="workers", is_stuck=None):
    def service():
        methods = {"workers": "fork", "spawn": "spawn"}
        return MP(2, methods[setup], 0, 0) if setup in methods else None

    return in_processes(lambda: upstream(build(), service(), is_stuck), seconds=40)[0]


def run_on_ranks(build, is_stuck=None):
    return on_ranks(lambda rank: upstream(build(), DI(), is_stuck), seconds=40)


def shows(rule):
    """Marks a test as the evidence for a rule, and gives it a check that the linter refuses its pipeline."""
    SHOWN.add(rule)

    def refused(build, setup="workers", upstream=False):
        assert (rule, "error") in alarms(findings_of(build(), setup, upstream))
        return build

    return pytest.mark.parametrize("refused", [pytest.param(refused, id=rule)])


@shows("missing-sharding")
@pytest.mark.parametrize(
    "build",
    [
        lambda: W(24),
        lambda: W(24).sharding_filter(RANK_GROUP),
        lambda: InMainProcess(W(24)).sharding_filter(),
    ],
)
def test_every_item_arrives_twice(refused, build):
    assert sorted(run(refused(build))[0]) == sorted([*range(24)] * 2)


@shows("missing-sharding")
def test_a_zip_with_one_side_unsharded_mispairs(refused):
    pairs, _ = run(refused(lambda: W(24).zip(sharded(24))))
    assert sum(left != right for left, right in pairs) == 23


@shows("missing-sharding")
def test_dispatch_alone_gives_every_rank_everything(refused):
    assert run_on_ranks(refused(lambda: dispatched(W(8)), "ranks")) == [([*range(8)], None)] * 2


@shows("double-sharding")
@pytest.mark.parametrize(
    "build", [lambda: sharded(24).sharding_filter(), lambda: with_share(sharded(24), 2, 0)]
)
def test_workers_hang_on_a_second_sharding(refused, build):
    def awaits_dead_workers(thread):
        return awaits_a_reply(thread) and not multiprocessing.active_children() and awaits_a_reply(thread)

    assert run(refused(build), is_stuck=awaits_dead_workers) == ([], HUNG)


@shows("unsynced-randomness")
@pytest.mark.parametrize(
    ("build", "copies"),
    [(lambda: MyFilter(W(200).shuffle()), 1), (lambda: W(200).shuffle().cycle(2).sharding_filter(), 2)],
)
def test_unsynced_shuffles_duplicate_and_lose(refused, build, copies):
    items, _ = run(refused(build, upstream=True))
    assert len(items) == 200 * copies
    assert max(Counter(items).values()) > copies


@shows("unsynced-randomness")
def test_an_unseeded_split_differs_between_workers(refused):
    items, _ = run(refused(lambda: train(W(400), seed=None).sharding_filter()))
    assert len(set(items)) < len(items)


@shows("unsynced-randomness")
def test_a_random_sampler_differs_between_workers(refused):
    build = refused(lambda: IterableWrapper(RandomSampler(range(400))).sharding_filter(), upstream=True)
    items, _ = run(build)
    assert len(set(items)) < len(items)


@shows("split-after-shuffle")
def test_validation_items_are_trained_on(refused):
    halves = W(200).shuffle().random_split(HALVES, seed=0)
    refused(lambda: halves[0], "serial")
    trained, validated = in_processes(lambda: [upstream(half)[0] for half in halves])[0]
    assert set(trained) & set(validated)


@shows("shared-datapipe")
def test_the_iterator_is_invalidated(refused):
    assert (
        "has been invalidated"
        in run(refused(lambda: both(W(8), lambda a, b: a.zip(b)), "serial"), "serial")[1]
    )


@shows("forked-stream")
def test_the_second_reader_finds_the_file_closed(refused):
    build = refused(
        lambda: forked(files().open_files(), lambda a, b: a.readlines().concat(b.readlines())), "serial"
    )
    lines, ending = run(build, "serial")
    assert len(lines) == 12
    assert "closed file" in ending


def slowly(item):
    time.sleep(0.01)
    return item


@shows("concurrent-fork")
def test_two_threads_enter_one_generator(refused):
    build = refused(
        lambda: forked(W(50).map(slowly), lambda a, b: a.prefetch(4).zip(b.prefetch(4))), "serial"
    )
    assert "generator already executing" in run(build, "serial")[1]


@shows("unsupported-placement")
def test_two_worker_branches_fail(refused):
    assert "single replicable branch" in run(refused(lambda: InMainProcess(sharded(8)).zip(sharded(8))))[1]


@shows("unsupported-placement")
def test_streams_never_leave_a_worker(refused, monkeypatch):
    discarded = FORK.RawValue("b")  # A queue discards a reply that it cannot pickle.

    def note(queue, error, reply):
        discarded.value = True

    monkeypatch.setattr(multiprocessing.queues.Queue, "_on_queue_feeder_error", note)
    build = refused(lambda: files().sharding_filter().open_files())
    assert run(build, is_stuck=lambda thread: discarded.value and awaits_a_reply(thread)) == ([], HUNG)


@shows("unsupported-placement")
def test_a_filter_after_fullsync_hangs_the_ranks(refused, monkeypatch):
    # The collectives that each rank has entered, in the pipe's own fullsync and in the service's.
    own, added = FORK.RawArray("i", 2), FORK.RawArray("i", 2)
    synchronise = FullSync._callback_fn

    def counted(self, expected):
        (added if isinstance(self.datapipe, Filter) else own)[dist.get_rank()] += 1
        synchronise(self, expected)

    def each_awaits_the_other(thread):
        # Rank 0 has kept its first item and read one ahead. Rank 1 has dropped two, and wants a third.
        return (list(added), list(own)) == ([1, 0], [2, 3])

    monkeypatch.setattr(FullSync, "_callback_fn", counted)
    build = refused(lambda: sharded(40).fullsync().filter(stages.is_even), "ranks")
    outcomes = run_on_ranks(build, each_awaits_the_other)
    assert outcomes == [([], HUNG)] * 2


@shows("partially-consumed")
def test_the_first_items_are_gone(refused):
    assert run(refused(lambda: peeked(stages.Counter(), 3), "serial"), "serial") == ([*range(4, 11)], None)


@shows("stale-cache")
def test_every_worker_replays_the_whole_cache(refused):
    assert sorted(run(refused(lambda: finished(sharded(10).in_memory_cache())))[0]) == sorted(
        [*range(10)] * 2
    )


@shows("unpicklable-stage")
def test_no_spawned_worker_starts(refused):
    def build():
        pipe = stages.Custom(sharded(8))
        pipe.names = (name for name in "ab")  # Upstream falls back on dill, which could send a lock.
        return pipe

    assert "pickle" in run(refused(build, "spawn"), "spawn")[1]


@shows("missing-dependency")
def test_the_first_item_fails_in_a_worker(refused):
    items, ending = run(refused(lambda: sharded(8).map(needs_absent_package)))
    assert items == []
    assert "No module named 'an_absent_package'" in ending


def test_every_error_has_its_evidence():
    errors = {name for name, rule in RULES.items() if rule.severity == "error" and rule.topic != RUN_TIME}
    assert errors == SHOWN
