"""The pipelines that are timed, and the loaders that run them."""

import functools
import io
import itertools
import tarfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from safeloader import (
    DistributedReadingService,
    MultiProcessingReadingService,
    SafeDataLoader2,
    SequentialReadingService,
)

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import FileLister, IterableWrapper

warnings.simplefilter("ignore")
WORKERS = 2
OURS, UPSTREAM, TORCH, ALONE = "safeloader", "DataLoader2", "torch DataLoader", "pipe alone"


def text_and_ints(index):
    return {"text": f"sample number {index}", "tokens": list(range(index, index + 64))}


def two_tensors(index):
    return {"x": torch.full((4096,), float(index)), "y": torch.full((2048,), index)}


def image_batch(index):
    return torch.full((32, 3, 224, 224), index % 256, dtype=torch.uint8)


def python_work(index):
    total = index
    for step in range(24_000):
        total += step
    return total


def decode_and_crop(sample):
    image = Image.open(io.BytesIO(sample[".jpg"].read())).convert("RGB").crop((16, 16, 240, 240))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def write_jpeg_shards(folder, shards=8, per_shard=256):
    """Windows of 256x256 from the two photographs that scikit-learn ships."""
    photographs = load_sample_images().images
    for shard in range(shards):
        with tarfile.open(Path(folder, f"{shard}.tar"), "w") as archive:
            for index in range(shard * per_shard, (shard + 1) * per_shard):
                top, left, data = index % 170, index % 380, io.BytesIO()
                Image.fromarray(photographs[index % 2][top : top + 256, left : left + 256]).save(
                    data, "JPEG", quality=90
                )
                member = tarfile.TarInfo(f"{index}.jpg")
                member.size = data.tell()
                archive.addfile(member, io.BytesIO(data.getvalue()))


def indices(count):
    return IterableWrapper(range(count)).sharding_filter()


def mapped(function, count):
    return indices(count).map(function)


def jpegs(folder):
    shards = FileLister(folder, "*.tar").sharding_filter().open_files("b")
    return shards.load_from_tar().webdataset().map(decode_and_crop).batch(32).collate()


JPEGS = "JPEGs from tar shards"
# The pipe's maker, and the speed to reach over torch's DataLoader.
WORKLOADS = {
    "an int": (functools.partial(indices, 10**9), 8),
    "a string and 64 ints": (functools.partial(mapped, text_and_ints, 10**9), 6),
    "two tensors, 32 KB": (functools.partial(mapped, two_tensors, 10**9), 6),
    "uint8 32x3x224x224": (functools.partial(mapped, image_batch, 10**9), 2),
    "about 1 ms of Python": (functools.partial(mapped, python_work, 10**9), 1.1),
    JPEGS: (lambda folder: jpegs(folder).cycle(), 1),
}


def make_loader(name, pipe, workers=WORKERS, distributed=False):
    if name == ALONE:
        return pipe
    if name == TORCH:
        return torch.utils.data.DataLoader(
            pipe,
            batch_size=None,
            num_workers=workers,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
    service = MultiProcessingReadingService(workers, "fork") if workers else None
    if distributed:
        service = SequentialReadingService(DistributedReadingService(), service)
    return (SafeDataLoader2 if name == OURS else DataLoader2)(pipe, reading_service=service)


def checksum(items, count):
    """Of the first `count` items, in any order, since the pipe alone does not interleave its shards."""

    def of(item):
        if isinstance(item, dict):
            return sum(map(of, item.values()))
        return zlib.crc32(
            item.contiguous().numpy() if isinstance(item, torch.Tensor) else repr(item).encode()
        )

    return sum(map(of, itertools.islice(items, count)))
