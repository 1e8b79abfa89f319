"""Made-up histories of a training run, with breaks, kills, resumes and changes of cluster.

Each sample has to arrive once, or the loader has to raise. Even seeds check that on pipelines whose samples
keep their ids (see traced.py). Odd seeds take any pipeline, and compare the run with the unbroken one.

python -m tests.checkpoint.histories 0 5000
"""

import contextlib
import gc
import io
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from safeloader import LintError, LoaderWarning, RankError, SafeDataLoader2, StateError, WorkerError
from safeloader.engine import marking

from tests.checkpoint.generated import REMEMBERING_SOURCES, STATEFUL, Maker, write_files
from tests.checkpoint.traced import RUN_TIME_RULES, Traced
from tests.support import DI, IP, MP, SEQ, on_ranks, worker_pids

EPOCHS = 3


class Case:
    ON_RANKS = 0.1

    def __init__(self, seed, folder):
        rng = self.rng = random.Random(seed)
        self.workers = rng.choice([0, 0, 0, 0, 1, 2, 2, 3])
        self.ranks = 2 if rng.random() < self.ON_RANKS else 1
        self.method = "spawn" if self.workers == 1 and self.ranks == 1 and rng.random() < 0.02 else "fork"
        self.has_service = self.workers > 0 or rng.random() < 0.5
        self.seed = rng.randrange(100) if rng.random() < 0.8 else None
        self.options = {"max_restarts": 9} if self.workers else {}
        if self.ranks > 1:
            self.options["uneven_ranks"] = rng.choice(["drop", "drop", "balance"])
        self.limits = [rng.choice([None, None, 3, 30, 100]) for _ in range(EPOCHS)]
        self.marks = tuple(sorted(rng.sample(range(1, 120), rng.choice([2, 12, 40]))))
        # The script owns the main process's generators, and a rank's are not in another's checkpoint.
        maker = Maker(rng, folder, workers=self.workers, draws=self.workers > 0 or self.ranks == 1)
        self.pipe, self.story = maker.pipeline(), maker.story
        self.prefetch = rng.choice([0, 0, 1, 12]) if maker.threads else 0

    def __str__(self):
        shown = {name: value for name, value in vars(self).items() if name not in ("rng", "pipe", "marks")}
        return str(shown)

    def loader(self, **options):
        local = (
            MP(self.workers, self.method) if self.workers else IP(self.prefetch) if self.has_service else None
        )
        service = local if self.ranks == 1 else SEQ(DI(), local) if local else DI()
        return SafeDataLoader2(self.pipe, None, service, rules=RUN_TIME_RULES, **self.options, **options)

    def run(self, events, **options):
        """`events` maps an epoch and a count of its items to "resume" or "kill". None stands for its end."""
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(1)
        loader, epochs = self.loader(**options), []
        if self.seed is not None:
            loader.seed(self.seed)
        try:
            for epoch, limit in enumerate(self.limits):
                items, iterator = [], iter(loader)
                for count in sorted(at for each, at in events if each == epoch and at is not None):
                    items += islice(iterator, count - len(items))
                    if events[epoch, count] == "kill":
                        with contextlib.suppress(ProcessLookupError):  # It may be dead from the last kill.
                            os.kill(worker_pids(loader)[count % self.workers], signal.SIGKILL)
                    else:
                        iterator = iter(loader := self.resumed(loader))
                items += islice(iterator, limit and limit - len(items))
                epochs.append(items)
                if (epoch, None) in events:
                    loader = self.resumed(loader)
        finally:
            loader.shutdown()
        return epochs

    def resumed(self, loader):
        file = io.BytesIO()
        torch.save(loader.state_dict(include_datapipe=False), file)
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        loader.shutdown()
        data = [file.getvalue()]
        if self.ranks > 1:
            dist.broadcast_object_list(data)
        loader = self.loader()
        loader.load_state_dict(torch.load(io.BytesIO(data[0]), weights_only=True))
        for restore, state in zip(
            (random.setstate, np.random.set_state, torch.set_rng_state), generators, strict=True
        ):
            restore(state)
        return loader

    def check(self):
        """A warning is no excuse for another order. It only stands for other content from a stage's state."""
        with (
            mock.patch.object(marking, "_EARLY_MARKS", self.marks),
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            try:
                expected, self.events = self.run({}), {}
            except (RankError, LintError) as error:
                if "no data for rank" not in str(error) and "streams-disagree" not in str(error):
                    raise
                return "refused"
            for _ in range(self.rng.randint(1, 3)):
                epoch = self.rng.randrange(EPOCHS)
                length, limit = len(expected[epoch]), self.limits[epoch]
                if self.rng.random() < 0.2 and (limit is None or length < limit):
                    self.events[epoch, None] = "resume"
                else:
                    kills = self.workers and self.rng.random() < 0.35
                    # A loader that is not read after a load stays in the saved epoch.
                    count = self.rng.randint(0, length - (length == limit))
                    self.events[epoch, count] = "kill" if kills else "resume"
            try:
                got = self.run(self.events)
            except (StateError, LintError, RankError):
                return "raised"
            except WorkerError as error:
                if "fewer items" not in str(error):  # A restart that noticed a difference.
                    raise
                return "raised"
        is_loud = _warns_of_difference(said)
        if self.ranks > 1:  # One rank may have warned of items that it passed to the other.
            dist.all_reduce(count := torch.tensor(int(is_loud)))
            is_loud = bool(count)
        may_differ = is_loud and self.has_unsaved_state
        assert got == expected or may_differ, f"{_first_difference(expected, got)} in {self}"
        return "exact" if got == expected else "other content"

    @property
    def has_unsaved_state(self):
        """What stages remember, and draws from the script's generators, cannot always be brought back."""
        remembers = any(name in STATEFUL or name in REMEMBERING_SOURCES for name in self.story)
        draws_here = not self.workers and any("draw" in name or "luck" in name for name in self.story)
        return remembers or draws_here or "in the main process:" in self.story


def _warns_of_difference(said):
    return any(issubclass(each.category, LoaderWarning) for each in said)


def _first_difference(expected, got):
    for epoch, (ours, theirs) in enumerate(zip(expected, got, strict=True)):
        if ours != theirs:
            index = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
            return f"epoch {epoch} differs at item {index}, with lengths {len(ours)} and {len(theirs)}"
    return None


def case_of(seed, folder):
    return Case(seed, folder) if seed % 2 else Traced(seed)


def check(seed, folder):
    case = case_of(seed, folder)
    if isinstance(case, Traced):
        return case.check()
    return case.check() if case.ranks == 1 else max(on_ranks(lambda rank: case.check()))


def main(first, count):
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        gc.freeze()  # Each forked worker would otherwise copy the pages that a collection touches.
        for seed in range(first, first + count):
            outcome = "failed"
            signal.signal(signal.SIGALRM, lambda *_: sys.exit("The case hung."))
            signal.alarm(120)
            try:
                outcome = check(seed, Path(folder))
            except (Exception, SystemExit):
                print(
                    seed,
                    "failed",
                    case_of(seed, folder),
                    traceback.format_exc(-2)[-900:],
                    sep="\n",
                    flush=True,
                )
            if outcome in ("raised", "other content"):
                print(seed, outcome, case_of(seed, folder), flush=True)
            outcomes[outcome] += 1
            if outcomes.total() % 100 == 0 or outcomes.total() == count:
                print(outcomes.total(), "cases:", dict(outcomes), flush=True)
    return outcomes["failed"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
