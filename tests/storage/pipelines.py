"""Pipelines over files, and the runs that the tests compare."""

import itertools

from safeloader import SafeDataLoader2

from torchdata.datapipes.iter import FileLister, IterableWrapper


def read(member):
    return member[0], member[1].read()


def key_of(sample):
    assert sample.keys() == {"__key__", ".cls", ".txt"}
    return int(sample[".cls"][3:])


def opened(folder, mode="b", **arguments):
    return FileLister(str(folder)).sharding_filter().open_files(mode, **arguments)


def urls(server, names=None):
    return IterableWrapper([server.url(name) for name in names or server.files]).sharding_filter()


def keys(shards, decode=read):
    return shards.load_from_tar().map(decode).webdataset().map(key_of)


def epoch(pipe, service=None, **options):
    with SafeDataLoader2(pipe, reading_service=service, **options) as loader:
        loader.seed(0)
        return list(loader)


def saved_after(count, pipe, service=None, **options):
    """The first `count` items, and the state after them."""
    with SafeDataLoader2(pipe, reading_service=service, **options) as loader:
        loader.seed(0)
        return list(itertools.islice(loader, count)), loader.state_dict(include_datapipe=False)


def resumed(state, pipe, service=None, **options):
    with SafeDataLoader2(pipe, reading_service=service, **options) as loader:
        loader.load_state_dict(state)
        return list(loader)
