"""Train a small network on scikit-learn's handwritten digits, read as PNGs from tar shards.

    python examples/train_digits.py
    torchrun --standalone --nproc-per-node 2 examples/train_digits.py

With `--checkpoint FILE`, kill it at any moment and run it again: it ends with the same weights, bit for bit.
One image in the shards is corrupt. The loader skips it, and says which one it was. To find it
without training, run `safeloader audit train_digits.py:make_pipe --workers 2 --max-skipped 1`.
"""

import argparse
import hashlib
import io
import itertools
import os
import tarfile
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

from safeloader import (
    DistributedReadingService,
    LoaderWarning,
    MultiProcessingReadingService,
    SafeDataLoader2,
    SequentialReadingService,
    Shuffle,
)

from torchdata.datapipes.iter import FileLister

DATA = Path(tempfile.gettempdir()) / f"safeloader-digit-shards-{os.getuid()}"
SAMPLES = {"train": 1440, "held-out": 357}
SHARDS = {"train": 9, "held-out": 5}  # They divide evenly among neither workers nor ranks.
CORRUPT_SHARD = "train-3.tar"
WORKERS = 2
MEASURE_AT_STEP = 12
SAVE_EVERY_STEPS = 7


def write_shards():
    from sklearn.datasets import load_digits  # Slow to import, and needed only once.

    digits = load_digits()
    order = iter(np.random.default_rng(0).permutation(len(digits.target)))
    with tempfile.TemporaryDirectory(dir=DATA.parent) as scratch:
        folder = Path(scratch, "shards")
        folder.mkdir()
        for split, count in SAMPLES.items():
            indices = list(itertools.islice(order, count))
            for number, members in enumerate(np.array_split(indices, SHARDS[split])):
                with tarfile.open(folder / f"{split}-{number}.tar", "w") as shard:
                    if Path(shard.name).name == CORRUPT_SHARD:
                        add_file(shard, "9999.png", b"\x89PNG, and then the download broke off")
                        add_file(shard, "9999.cls", b"0")
                    for index in members:
                        png = io.BytesIO()
                        Image.fromarray((digits.images[index] * 15).astype(np.uint8)).save(png, "PNG")
                        add_file(shard, f"{index}.png", png.getvalue())
                        add_file(shard, f"{index}.cls", str(digits.target[index]).encode())
        try:
            folder.rename(DATA)
        except OSError:
            if not DATA.is_dir():  # Otherwise another rank got there first.
                raise


def add_file(shard, name, content):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    shard.addfile(member, io.BytesIO(content))


def decode(sample):
    pixels = np.asarray(Image.open(io.BytesIO(sample[".png"].read())), dtype=np.float32) / 255
    return int(Path(sample["__key__"]).name), torch.from_numpy(pixels), int(sample[".cls"].read())


def make_pipe(split="train"):
    """Batches of ids, images and labels."""
    if not DATA.is_dir():
        write_shards()
    shards = FileLister(str(DATA), f"{split}-*.tar").shuffle().sharding_filter()
    return shards.open_files("b").load_from_tar().webdataset().map(decode).batch(32).collate()


def make_loader(pipe, adapter=None):
    service = MultiProcessingReadingService(WORKERS)
    if dist.is_initialized():
        service = SequentialReadingService(DistributedReadingService(), service)
    # The default would leave out a last batch that not every rank can have. This counts every sample.
    return SafeDataLoader2(pipe, adapter, service, uneven_ranks="keep", max_skipped=1)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def from_all_ranks(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def say(text):
    if rank() == 0:
        print(text, flush=True)


def in_step(loader):
    """Each batch, with the ranks' mean batch size. For DDP, a rank that has run out gets empty ones."""
    empty = torch.empty(0, dtype=torch.long), torch.empty(0, 8, 8), torch.empty(0, dtype=torch.long)
    for batch in itertools.chain(loader, itertools.repeat(empty)):
        sizes = from_all_ranks(len(batch[0]))
        if not any(sizes):
            return
        yield batch, sum(sizes) / len(sizes)


@torch.no_grad()
def accuracy(network, loader):
    hits = [hit for _, images, labels in loader for hit in (network(images).argmax(1) == labels).tolist()]
    hits = list(itertools.chain(*from_all_ranks(hits)))
    return f"{sum(hits) / len(hits):.1%} of {len(hits)} samples"


@dataclass
class Progress:
    epoch: int = 1
    step: int = 0
    seen: list[int] = field(default_factory=list)  # By this rank, in this epoch.


def save(path, network, optimizer, loader, progress):
    # With uneven_ranks="keep" each rank has a position of its own.
    ranks = from_all_ranks({"loader": loader.state_dict(include_datapipe=False), "progress": vars(progress)})
    if rank() == 0:
        unfinished = path.with_name(f"{path.name}.part")
        with unfinished.open("wb") as file:
            torch.save(
                {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "ranks": ranks}, file
            )
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)  # Atomic: a kill leaves the old checkpoint or the new one.


def load(path, network, optimizer, loader):
    checkpoint = torch.load(path, weights_only=True)
    network.load_state_dict(checkpoint["network"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    own = checkpoint["ranks"][rank() % len(checkpoint["ranks"])]  # The loader checks that it fits.
    loader.load_state_dict(own["loader"])
    return Progress(**own["progress"])


def train(network, epochs, checkpoint):
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    pipe = make_pipe()
    with make_loader(pipe) as loader, make_loader(pipe, Shuffle(False)) as unshuffled:
        loader.seed(0)
        progress, shown = Progress(), set()
        if checkpoint and checkpoint.exists():
            progress = load(checkpoint, network, optimizer, loader)
            say(f"resuming epoch {progress.epoch} after step {progress.step}")

        while progress.epoch <= epochs:
            name = f"epoch {progress.epoch}"
            for (ids, images, labels), mean_size in in_step(loader):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels, reduction="sum") / mean_size
                loss.backward()
                optimizer.step()
                progress.step += 1
                progress.seen += ids.tolist()
                if progress.step == MEASURE_AT_STEP:
                    say(f"{name}, step {progress.step}: training accuracy {accuracy(network, unshuffled)}")
                if checkpoint and progress.step % SAVE_EVERY_STEPS == 0:
                    save(checkpoint, network, optimizer, loader, progress)
            seen = list(itertools.chain(*from_all_ranks(progress.seen)))
            say(f"{name}: {len(seen)} samples, {len(set(seen))} distinct, of {SAMPLES['train']}")
            for skipped in itertools.chain(*from_all_ranks(list(loader.skipped))):
                if skipped.origin not in shown:  # Every epoch meets it again.
                    shown.add(skipped.origin)
                    say(f"{name} skipped {skipped.origin}, in {skipped.stage}: {skipped.error.split(':')[0]}")
            progress = Progress(progress.epoch + 1)

        if checkpoint:
            save(checkpoint, network, optimizer, loader, progress)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, help="save to this file, and resume from it if it exists")
    options = parser.parse_args()

    warnings.filterwarnings("ignore", "Skipped", LoaderWarning)  # It prints loader.skipped itself.
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    torch.set_num_threads(1)  # The network is tiny, and the workers need the cores.
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    train(network, options.epochs, options.checkpoint)
    with make_loader(make_pipe("held-out"), Shuffle(False)) as held_out:
        say(f"held-out accuracy {accuracy(network, held_out)}")
    weights = nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
    say(f"SHA-256 of the weights: {hashlib.sha256(weights).hexdigest()}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
