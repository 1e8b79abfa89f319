"""Rounds that mix kills, exceptions, stalls, breaks and new epochs at random moments.

`python -m tests.runtime.stress 1000` runs that many with every core kept busy.
"""

import collections
import contextlib
import os
import random
import signal
import sys
import threading
import time
import warnings

import torch

from safeloader import LoaderTimeoutError, SafeDataLoader2, WorkerError

from tests.support import FORK, MP, InMainProcess, Resources, W, dispatched, sharded, worker_pids

NOTHING, RAISE, STALL, DIE = range(4)
FAULTS = ["none", "break", "raise", "die", "kill", "stall"]


class Planned(Exception):
    pass


def run_round(seed):
    """Returns the faults that it went through."""
    chance = random.Random(seed)
    count, workers, size = (
        chance.choice([7, 60, 900]),
        chance.randint(1, 3),
        chance.choice([1, 1, 5_000, 40_000]),
    )
    count = min(count, 1_000_000 // size)
    restarts = chance.randint(0, 1)
    plan = FORK.RawArray("q", 2)  # What to do, and at which item.

    def work(item):
        if item == plan[1] and (action := plan[0]):
            plan[0] = NOTHING
            if action == RAISE:
                raise Planned(item)
            time.sleep(600) if action == STALL else os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((size,), item)

    pipe = chance.choice(
        [
            sharded(count).map(work),
            dispatched(W(count)).map(work),
            dispatched(W(count).map(work)),
            InMainProcess(sharded(count).map(work)),
        ]
    )
    faults = chance.choices(FAULTS, [3, 4, 4, 4, 4, 0.4], k=3)
    service = MP(workers, "fork", *chance.choice([(0, 0), (2, 0), (10, 10)]))
    timeout = 2 if "stall" in faults else 60
    with SafeDataLoader2(
        pipe, None, service, strictness="off", timeout=timeout, max_restarts=restarts
    ) as loader:
        killed_unseen = False
        for fault in [*faults, "none"]:
            killed_unseen = run_epoch(loader, plan, fault, chance, count, restarts, killed_unseen)
    return faults


def run_epoch(loader, plan, fault, chance, count, restarts, killed_unseen):
    """Returns whether a worker was killed so late that the loader may not have seen it yet."""
    position, delay, victim = chance.randrange(count), chance.random() * 0.02, chance.random()
    plan[0] = NOTHING
    try:
        iterator = iter(loader)
    except WorkerError:
        assert killed_unseen
        iterator = iter(loader)
    budget = restarts and not killed_unseen
    plan[1], plan[0] = position, {"raise": RAISE, "stall": STALL, "die": DIE}.get(fault, NOTHING)
    pids = worker_pids(loader)
    killer = threading.Timer(delay, os.kill, (pids[int(victim * len(pids))], signal.SIGKILL))
    if fault == "kill":
        killer.start()
    items, error = [], None
    try:
        for item in iterator:
            items.append(item)
            if fault == "break" and len(items) > position:
                break
    except (Planned, LoaderTimeoutError, WorkerError) as caught:
        error = type(caught)
    finally:
        killer.cancel()
        if fault == "kill":
            killer.join()

    assert all((item == index).all() for index, item in enumerate(items))
    outcome = (error, len(items))
    if error is WorkerError:
        assert (fault in ("die", "kill") and not budget) or (killed_unseen and not restarts), outcome
        return False
    expected = {
        "raise": (Planned, position),
        "stall": (LoaderTimeoutError, position),
        "break": (None, position + 1),
    }
    assert outcome == expected.get(fault, (None, count)), (fault, outcome)
    assert fault != "die" or restarts
    return fault == "kill"


def run_rounds(seeds):
    before = Resources.now()
    seen = collections.Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in seeds:
            try:
                seen.update(run_round(seed))
            except Exception as error:
                raise AssertionError(f"round {seed} failed") from error
    before.assert_restored()
    return seen


def spin():
    while True:
        pass


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count()):
            burner = FORK.Process(target=spin, daemon=True)
            burner.start()
            stack.callback(burner.kill)
        print(f"{sys.argv[1]} rounds passed:", dict(run_rounds(range(int(sys.argv[1])))))
