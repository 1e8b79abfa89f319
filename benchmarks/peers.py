"""The same work in each peer's own idiom. Only the peers' environment can import this module."""

import itertools
import random
import tarfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import grain
import spdl.io
import torch
import webdataset
from absl import flags
from spdl.pipeline import PipelineBuilder
from torch.utils.data import DataLoader, Dataset, default_collate, default_convert

from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks import workloads
from benchmarks.workloads import ENDLESS, READS_AT_ONCE, SHUFFLE_BUFFER, WORKERS

warnings.simplefilter("ignore")
torch.set_num_threads(1)
flags.FLAGS.mark_as_parsed()  # Grain reads its flags, which only absl's own `main` would parse.
MANY_WORKERS = 16  # The usual answer to reads that wait.


class MapStyle(Dataset):
    def __init__(self, load, length=ENDLESS):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


class ThreadedMapStyle(MapStyle):
    def __init__(self, load, threads=READS_AT_ONCE // WORKERS):
        super().__init__(load)
        self.threads = threads

    @cached_property
    def pool(self):
        return ThreadPoolExecutor(self.threads)

    def __getitems__(self, indices):
        return list(self.pool.map(self.load, indices))

    def batch(self, indices):
        return default_collate(self.__getitems__(indices))


def index_chunks(size):
    return (range(start, start + size) for start in range(0, ENDLESS, size))


def load_batch(load, indices):
    return default_collate([load(index) for index in indices])


def load_list(load, indices):
    return [load(index) for index in indices]


def as_tensors(load, index):
    return default_convert(load(index))


def unchanged(item):
    return item


def data_loader(dataset, batch_size, workers=WORKERS):
    convert = None if batch_size else unchanged
    return DataLoader(dataset, batch_size, num_workers=workers, collate_fn=convert, persistent_workers=True)


def parallel(source, function, workers, method, **options):
    context = "fork" if method == "process" else None
    mapper = partial(
        nodes.ParallelMapper, method=method, multiprocessing_context=context, snapshot_frequency=0
    )
    return mapper(nodes.IterableWrapper(source), function, workers, **options)


def with_nodes(workload, load, method, workers=WORKERS):
    if workload.batch_size:
        node = parallel(index_chunks(workload.batch_size), partial(load_batch, load), workers, method)
    else:
        prebatch = workload.prebatch if workload.prebatch > 1 else None
        node = parallel(range(ENDLESS), load, workers, method, prebatch=prebatch)
    return nodes.Loader(node)


def with_nodes_by_sample(workload, load):
    samples = parallel(range(ENDLESS), load, workload.threads, "thread")
    return nodes.Loader(nodes.Mapper(nodes.Batcher(samples, workload.batch_size), default_collate))


def with_grain(workload, workers=0, threads=0):
    dataset = grain.MapDataset.range(ENDLESS).map(workload.load)
    dataset = dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=4 * threads))
    if workload.batch_size:
        dataset = dataset.batch(workload.batch_size)
    if workers:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(workers, 4))
    # Its workers send arrays fastest, so they become tensors afterwards.
    return dataset.map(default_convert) if workload.load is workloads.large_array else dataset


def with_spdl(source, function, threads=WORKERS, batch_size=None):
    builder = PipelineBuilder().add_source(source).pipe(function, concurrency=threads)
    if batch_size:
        builder = builder.aggregate(batch_size).pipe(default_collate)
    pipeline = builder.add_sink(4).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def indexed_setups(name, workload):
    load, size = partial(as_tensors, workload.load) if name == "large" else workload.load, workload.batch_size

    def plain_loop():
        return map(partial(load_batch, load), index_chunks(size)) if size else map(load, range(ENDLESS))

    def spdl_in_chunks(threads):
        chunks = index_chunks(size or workload.prebatch)
        results = with_spdl(chunks, partial(load_batch if size else load_list, load), threads)
        return results if size else itertools.chain.from_iterable(results)

    found = {
        ("Plain loop", "one thread"): plain_loop,
        ("DataLoader", "2 workers"): lambda: data_loader(MapStyle(load), size),
        ("nodes, threads", "2 threads"): lambda: with_nodes(workload, load, "thread"),
        ("nodes, processes", "2 workers"): lambda: with_nodes(workload, load, "process"),
        ("Grain", "2 workers"): lambda: with_grain(workload, WORKERS),
        ("Grain", "threads" if workload.threads else "one thread"): partial(
            with_grain, workload, 0, workload.threads
        ),
        ("SPDL", "2 threads"): lambda: spdl_in_chunks(WORKERS),
    }
    if not workload.threads:  # The GIL is held, so a second thread may only get in the way.
        found["nodes, threads", "one thread"] = lambda: with_nodes(workload, load, "thread", 1)
        found["SPDL", "one thread"] = lambda: spdl_in_chunks(1)
    if name == "waiting":
        in_threads = ThreadedMapStyle(load).batch
        found = {
            ("DataLoader", "16 workers"): lambda: data_loader(MapStyle(load), size, MANY_WORKERS),
            ("DataLoader", "2 workers with threads"): lambda: data_loader(ThreadedMapStyle(load), size),
            ("nodes, threads", "64 threads"): lambda: with_nodes_by_sample(workload, load),
            ("nodes, processes", "2 workers with threads"): lambda: nodes.Loader(
                parallel(index_chunks(size), in_threads, WORKERS, "process")
            ),
            ("SPDL", "2 batches at once in 64 threads"): lambda: with_spdl(
                index_chunks(size), ThreadedMapStyle(load, READS_AT_ONCE).batch
            ),
            ("Grain", "64 threads"): lambda: with_grain(workload, 0, READS_AT_ONCE),
            ("SPDL", "64 threads"): lambda: with_spdl(range(ENDLESS), load, READS_AT_ONCE, size),
        }
    return found


def members_by_tarfile(file):
    with tarfile.open(fileobj=file) as archive:
        return [archive.extractfile(member).read() for member in archive]


def members_by_spdl(file):
    return [bytes(content) for _, content in spdl.io.iter_tarfile(file.read())]


def batches_of_shard(read_members, size, path):
    """For loaders with no shuffle buffer: a shard holds as many samples as the others' buffers."""
    with open(path, "rb") as file:
        members = read_members(file)
    samples = list(map(workloads.decode_record, members[::2], members[1::2]))
    random.shuffle(samples)
    return [default_collate(samples[end - size : end]) for end in range(size, len(samples) + 1, size)]


def decode_sample(sample):
    return workloads.decode_record(sample["txt"], sample["cls"])


def tar_setups(paths, size):
    def with_webdataset():
        samples = webdataset.WebDataset(paths, shardshuffle=False).map(decode_sample)
        batches = samples.shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER).batched(size, default_collate)
        return data_loader(batches, None)

    def by_nodes(method, workers):
        return nodes.Loader(nodes.Unbatcher(parallel(paths, by_tarfile, workers, method)))

    by_tarfile, by_spdl = (
        partial(batches_of_shard, each, size) for each in (members_by_tarfile, members_by_spdl)
    )
    return {
        ("Plain loop", "one thread"): lambda: itertools.chain.from_iterable(map(by_tarfile, paths)),
        ("webdataset", "2 workers"): with_webdataset,
        ("nodes, threads", "2 threads"): lambda: by_nodes("thread", WORKERS),
        ("nodes, processes", "2 workers"): lambda: by_nodes("process", WORKERS),
        ("SPDL", "2 threads"): lambda: itertools.chain.from_iterable(with_spdl(paths, by_spdl)),
    }


def setups(name, folder):
    """The ways to run a workload, by loader and set-up."""
    workload = workloads.workloads(folder)[name]
    if name == "tar":
        return tar_setups(workloads.shard_paths(folder), workload.batch_size)
    return {} if name == "one-of-16" else indexed_setups(name, workload)


def list_setups(name, folder):
    yield list(setups(name, folder))


def speed(name, folder, setup, seconds):
    yield from workloads.rates(setups(name, folder)[setup](), workloads.workloads(folder)[name], seconds)


def resumable(peer, samples, batch_size, cost):
    load = partial(workloads.keep_busy, cost)
    if peer == "Grain":
        dataset = grain.MapDataset.range(samples).shuffle(seed=0).repeat().map(load).batch(batch_size)
        return dataset.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(
            grain.MultiprocessingOptions(WORKERS)
        )
    torch.manual_seed(0)
    return StatefulDataLoader(
        MapStyle(load, samples), batch_size, shuffle=True, num_workers=WORKERS, persistent_workers=True
    )


def advanced(state, batches):
    """Grain's state, with each worker so many batches further on. Reading that far would take an hour."""
    if isinstance(state, list):
        return [advanced(each, batches) for each in state]
    if isinstance(state, dict):
        return {
            key: each + batches if key == "next_index" else advanced(each, batches)
            for key, each in state.items()
        }
    return state


def save(peer, samples, batch_size, cost, epoch, positions):
    """As in `loaders`, but with samples that cost nothing: these states do not depend on time."""
    loader, saved = resumable(peer, samples, batch_size, 0), []
    if peer == "Grain":
        batches = iter(loader)
        if epoch:
            batches.set_state(advanced(batches.get_state(), epoch * samples // batch_size // WORKERS))
        state_of = batches.get_state
    else:
        for _ in range(epoch):
            next(iter(loader))
        batches, state_of = iter(loader), loader.state_dict
    done = 0
    for position in positions:
        for _ in itertools.islice(batches, position - done):
            pass
        saved.append((state_of(), next(batches).tolist(), None))
        done = position + 1
    yield saved


def resume(peer, samples, batch_size, cost, state):
    """Seconds from a new loader to its first batch, and that batch."""
    loader, start = resumable(peer, samples, batch_size, cost), time.perf_counter()
    if state and peer != "Grain":
        loader.load_state_dict(state)
    batches = iter(loader)
    if state and peer == "Grain":
        batches.set_state(state)
    batch = next(batches)
    yield time.perf_counter() - start, batch.tolist()
