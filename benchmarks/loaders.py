"""The pipelines as DataPipes, and the loaders that run them in the project's own environment."""

import itertools
import multiprocessing
import pickle
import time
import timeit
import warnings
from functools import partial

import torch
from torch.utils.data import default_collate, default_convert
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import MultiProcessingReadingService, SafeDataLoader2

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper

from benchmarks import workloads
from benchmarks.workloads import ENDLESS, SHUFFLE_BUFFER, WORKERS

warnings.simplefilter("ignore")
torch.set_num_threads(1)
OURS, UPSTREAM, TORCH = "safeloader", "DataLoader2", "torch DataLoader"


def two_tensors(index):
    return {"x": torch.full((4096,), float(index)), "y": torch.full((2048,), index)}


def image_batch(index):
    return torch.full((32, 3, 224, 224), index % 256, dtype=torch.uint8)


def mapped(function, count):
    return IterableWrapper(range(count)).sharding_filter().map(function)


def make_loader(name, pipe, workers=WORKERS, **options):
    if name == TORCH:
        return torch.utils.data.DataLoader(
            pipe, None, num_workers=workers, persistent_workers=True, multiprocessing_context="fork"
        )
    service = MultiProcessingReadingService(workers, "fork") if workers else None
    return (SafeDataLoader2 if name == OURS else DataLoader2)(pipe, reading_service=service, **options)


def decode_streams(sample):
    return workloads.decode_record(sample[".txt"].read(), sample[".cls"].read())


def make_pipe(name, folder, threads=0):
    workload = workloads.workloads(folder)[name]
    if name == "tar":
        shards = IterableWrapper(workloads.shard_paths(folder)).sharding_filter().open_files("b")
        pipe = shards.load_from_tar().webdataset().map(decode_streams).shuffle(buffer_size=SHUFFLE_BUFFER)
    else:
        pipe = IterableWrapper(range(ENDLESS))
        if name == "one-of-16":
            pipe = pipe.shuffle().sharding_filter()
            pipe.apply_sharding(16, 0, SHARDING_PRIORITIES.DISTRIBUTED)
        else:
            pipe = pipe.sharding_filter()
        for function in workload.maps or [workload.load]:
            if threads:
                ahead = 2 * threads if name == "large" else 128  # The default would hold 600 MB.
                pipe = pipe.threadpool_map(function, scheduled_tasks=ahead, max_workers=threads)
            else:
                pipe = pipe.map(function)
    if name == "large":
        return pipe.map(default_convert)
    return pipe.batch(workload.batch_size).collate() if workload.batch_size else pipe


def bare_workers(workload):
    """The least that a loader with workers does: make each item, and copy it once into shared memory."""
    context, size = multiprocessing.get_context("fork"), workload.batch_size

    def make(number):
        if size:
            return default_collate([workload.load(number * size + place) for place in range(size)])
        return {name: torch.as_tensor(value) for name, value in workload.load(number).items()}

    def work(worker):
        for number in itertools.count(worker, WORKERS):
            item, (buffers, free, filled) = make(number), slots[number % len(slots)]
            free.acquire()
            for name, value in item.items():
                buffers[name].copy_(value)
            filled.release()

    def new_slot():
        buffers = {name: value.share_memory_() for name, value in make(0).items()}
        return buffers, context.Semaphore(1), context.Semaphore(0)

    slots = [new_slot() for _ in range(2 * WORKERS)]
    for worker in range(WORKERS):
        context.Process(target=work, args=(worker,), daemon=True).start()
    for buffers, free, filled in itertools.cycle(slots):
        filled.acquire()
        yield buffers
        free.release()


def setups(name, folder):
    """The ways to run a workload, by loader and set-up."""

    def loader(cls, workers, threads=0, **options):
        return lambda: make_loader(cls, make_pipe(name, folder, threads), workers, **options)

    if name == "one-of-16":
        return {
            (OURS, "no workers"): loader(OURS, 0, strictness="off"),
            ("`optimize=False`", "no workers"): loader(OURS, 0, strictness="off", optimize=False),
        }
    threads = workloads.workloads(folder)[name].threads
    each = threads // WORKERS if threads > WORKERS else 0
    found = {
        (OURS, "2 workers"): loader(OURS, WORKERS, each),
        (f"{OURS}, no workers", "threads" if threads else "no threads"): loader(OURS, 0, threads),
        (UPSTREAM, "2 workers"): loader(UPSTREAM, WORKERS, each),
    }
    if name in ("jpegs", "large"):
        found["Bare workers", "2 workers"] = partial(bare_workers, workloads.workloads(folder)[name])
    if name == "jpegs":
        found[f"{OURS}, no workers", "no threads"] = loader(OURS, 0)
    if name == "large":
        found[f"{OURS}, no workers", "threads"] = loader(OURS, 0, WORKERS)
    return found


def list_setups(name, folder):
    yield list(setups(name, folder))


def speed(name, folder, setup, seconds):
    yield from workloads.rates(setups(name, folder)[setup](), workloads.workloads(folder)[name], seconds)


class Busy:
    """The cost is no attribute, so that a state saved without it is of the same pipeline."""

    seconds = 0.0

    def __call__(self, index):
        return workloads.keep_busy(self.seconds, index)


def resumable(samples, batch_size, cost):
    Busy.seconds = cost
    pipe = IterableWrapper(range(samples)).shuffle(buffer_size=SHUFFLE_BUFFER).sharding_filter().map(Busy())
    loader = make_loader(OURS, pipe.batch(batch_size).collate())
    loader.seed(0)
    return loader


def save(_, samples, batch_size, cost, epoch, positions):
    """The state after each number of batches, with the batch that follows it and the time until then."""
    # Marks are taken by the clock, so a position within an epoch has to be reached at its real cost.
    loader, saved = resumable(samples, batch_size, 0 if epoch else cost), []
    for _ in range(epoch):
        next(iter(loader))
    start, batches, done = time.perf_counter(), iter(loader), 0
    for position in positions:
        for _ in itertools.islice(batches, position - done):
            pass
        took = time.perf_counter() - start
        saved.append((loader.state_dict(include_datapipe=False), next(batches).tolist(), took))
        done = position + 1
    yield saved


def resume(_, samples, batch_size, cost, state):
    """Seconds from a new loader to its first batch, and that batch."""
    loader, start = resumable(samples, batch_size, cost), time.perf_counter()
    if state:
        loader.load_state_dict(state)
    batch = next(iter(loader))
    yield time.perf_counter() - start, batch.tolist()


def saving_cost(paths, workers):
    """Microseconds and bytes of `state_dict(include_datapipe=False)`, once there are marks."""
    pipe = IterableWrapper([f"/data/{index}.jpg" for index in range(paths)]).shuffle().sharding_filter()
    loader = make_loader(OURS, pipe.map(partial(workloads.keep_busy, 0.003)), workers)
    items, end = iter(loader), time.perf_counter() + 1
    while time.perf_counter() < end:
        next(items)
    while True:
        times = []
        for _ in range(20):
            next(items)
            times.append(timeit.timeit(lambda: loader.state_dict(include_datapipe=False), number=1))
        yield sorted(times)[10] * 1e6, len(pickle.dumps(loader.state_dict(include_datapipe=False)))
