"""Datasets as people write them for torch's DataLoader."""

import random

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from safeloader import SafeDataLoader2

from tests.support import DI, FORK, MP, SEQ, on_ranks

SIZE = 61
ALL = list(range(SIZE))
ADVICE = dict.fromkeys(["missing-batch", "missing-collate", "slow-resume"], "off")


def epochs_of(pipe, service=None, epochs=2, **options):
    with SafeDataLoader2(
        pipe, reading_service=service, strictness="strict", rules=ADVICE, **options
    ) as loader:
        loader.seed(1)
        return [list(loader) for _ in range(epochs)]


def epochs_on_ranks(make_pipe, workers=2, epochs=2):
    """Each epoch's samples, those of rank 0 first."""

    def read(rank):
        return epochs_of(make_pipe(), SEQ(DI(), MP(workers, "fork")), epochs, uneven_ranks="keep")

    return [first + second for first, second in zip(*on_ranks(read), strict=True)]


def resumed(make_pipe, workers, after, epoch=0, before_resuming=lambda: None):
    """The rest of an epoch and the next one: from the unbroken loader, and from one that loaded its state."""

    def make():
        return SafeDataLoader2(make_pipe(), reading_service=MP(workers, "fork") if workers else None)

    with make() as loader:
        for _ in range(epoch):
            list(loader)
        items = iter(loader)
        for _ in range(after):
            next(items)
        state = loader.state_dict(include_datapipe=False)
        expected = [list(items), list(loader)]
    before_resuming()
    with make() as loader:
        loader.load_state_dict(state)
        return expected, [list(loader), list(loader)]


class Counter:
    def __init__(self):
        self._count = FORK.Value("q")

    def __deepcopy__(self, memo):
        return self

    def add(self):
        with self._count.get_lock():
            self._count.value += 1

    def take(self):
        count, self._count.value = self._count.value, 0
        return count


class Indexed(Dataset):
    def __init__(self, size=SIZE):
        self.size, self.reads = size, Counter()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.add()
        return index


class IndexedByEpoch(Indexed):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch, index


class Plain(IterableDataset):
    def __iter__(self):
        yield from ALL


class ShuffledByGlobals(IterableDataset):
    def __iter__(self):
        for start in torch.randperm(7).tolist():
            yield from random.sample(ALL[start::7], len(ALL[start::7]))


class ShuffledByEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(ALL, SIZE)


class ShuffledInPlace(IterableDataset):
    def __init__(self):
        self.samples = list(ALL)

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.samples)

    def __iter__(self):
        yield from self.samples


class ByWorker(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        yield from ALL[info.id :: info.num_workers]


def place_among_all():
    info = get_worker_info()
    return dist.get_rank() * info.num_workers + info.id, dist.get_world_size() * info.num_workers


class ByRankAndWorker(IterableDataset):
    def __iter__(self):
        index, count = place_among_all()
        yield from ALL[index::count]


class ByGivenRank(IterableDataset):
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        yield from ALL[self.rank :: self.world_size]


class KeepsItsPlace(IterableDataset):
    """Goes on from where it was, and returns to the start when it ends."""

    size = SIZE

    def __init__(self):
        self.next, self.reads = 0, Counter()

    def __iter__(self):
        while self.next < self.size:
            self.next += 1
            self.reads.add()
            yield self.next - 1
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class SkipsOnceLoaded(IterableDataset):
    """Starts from the top, except straight after a load."""

    def __init__(self):
        self.done = self.skip = 0

    def __iter__(self):
        info = get_worker_info()
        self.done, self.skip = self.skip, 0
        for sample in ALL[info.id :: info.num_workers][self.done :]:
            self.done += 1
            yield sample

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.skip = state["done"]
