"""Pre-train a tiny language model on an endless, weighted mix of two corpora.

    python examples/train_language_model.py --checkpoint model.pt
    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py --checkpoint model.pt

Kill either command at any moment, and run either one. It goes on from its last checkpoint with the tokens
that the first run would have seen, even though the number of ranks has changed.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist
from torch import nn

from safeloader import (
    DistributedReadingService,
    MultiProcessingReadingService,
    SafeDataLoader2,
    SequentialReadingService,
)

from torchdata.datapipes.iter import FileLister, IterDataPipe, SampleMultiplexer

DATA = Path(tempfile.gettempdir()) / f"safeloader-corpora-{os.getuid()}"
STORIES_PER_SHARD = [1800, 400, 1300, 800, 2400, 600, 1400]
SUMS_PER_SHARD = [1600, 300, 1000, 700, 1200]
END_OF_TEXT = 256
CONTEXT = 64
BATCH_SIZE = 4
BATCHES_PER_STEP = 6  # Over all ranks, so that 1, 2, 3 or 6 of them take the same steps.
WORKERS = 2
SAVE_EVERY_STEPS = 10


def story(generator):
    who, whom = generator.sample(["the cat", "a fox", "the old owl", "my dog", "one small mouse"], 2)
    verb = generator.choice(["saw", "followed", "fed", "sang to", "ran from"])
    place = generator.choice(["the river", "the barn", "a dark wood", "the garden"])
    return f"On day {generator.randrange(10**6)}, {who} {verb} {whom} near {place}."


def addition(generator):
    first, second = generator.randrange(10**4), generator.randrange(10**4)
    return f"{first} + {second} = {first + second}"


def write_corpora():
    generator = random.Random(0)
    with tempfile.TemporaryDirectory(dir=DATA.parent) as scratch:
        folder = Path(scratch, "corpora")
        folder.mkdir()
        for number, count in enumerate(STORIES_PER_SHARD):
            with gzip.open(folder / f"stories-{number}.jsonl.gz", "wt") as shard:
                shard.writelines(json.dumps({"text": story(generator)}) + "\n" for _ in range(count))
        for number, count in enumerate(SUMS_PER_SHARD):
            table = pyarrow.table({"text": [addition(generator) for _ in range(count)]})
            pyarrow.parquet.write_table(table, folder / f"sums-{number}.parquet")
        try:
            folder.rename(DATA)
        except OSError:
            if not DATA.is_dir():  # Otherwise another rank got there first.
                raise


def shards(pattern, passes):
    """Each pass over the files is shuffled anew, and the workers of all ranks take turns at them."""
    return FileLister(str(DATA), pattern).shuffle().cycle(passes).sharding_filter()


def text_of_line(line):
    return json.loads(line)["text"]


def texts_of_parquet(path):
    for rows in pyarrow.parquet.ParquetFile(path).iter_batches(columns=["text"], use_threads=False):
        yield from rows["text"].to_pylist()


def tokenize(text):
    """One token for each byte. Any tokenizer that gives a list of numbers can take its place."""
    return [*text.encode(), END_OF_TEXT]


class Packer(IterDataPipe):
    """Joins documents, and cuts them into rows of `length` tokens."""

    def __init__(self, documents, length):
        self.documents = documents
        self.length = length
        self.leftover = []

    def reset(self):
        self.leftover = []

    def __iter__(self):
        documents = iter(self.documents)
        while True:
            while len(self.leftover) >= self.length:
                # The state is taken at a yield, so the row has to leave `leftover` first.
                row, self.leftover = self.leftover[: self.length], self.leftover[self.length :]
                yield torch.tensor(row)
            if (tokens := next(documents, None)) is None:
                return
            self.leftover += tokens

    # With these two methods a resume goes straight to its position. The loader positions `documents`.
    def state_dict(self):
        return {"leftover": list(self.leftover)}

    def load_state_dict(self, state):
        self.leftover = list(state["leftover"])


def make_pipe(passes=None):
    """Batches of rows of CONTEXT + 1 tokens. With `passes=None` they never end."""
    if not DATA.is_dir():
        write_corpora()
    lines = shards("stories-*.jsonl.gz", passes).open_files("b").decompress().readlines(return_path=False)
    stories = lines.map(text_of_line)
    sums = shards("sums-*.parquet", passes).flatmap(texts_of_parquet)
    texts = SampleMultiplexer({stories: 0.7, sums: 0.3}, seed=0).shuffle(buffer_size=500)
    return Packer(texts.map(tokenize), CONTEXT + 1).batch(BATCH_SIZE).collate()


def one_pass():
    """An audit reads to the end: `safeloader audit train_language_model.py:one_pass --workers 2`."""
    return make_pipe(passes=1)


def make_loader():
    service = MultiProcessingReadingService(WORKERS)
    if dist.is_initialized():
        service = SequentialReadingService(DistributedReadingService(), service)
    return SafeDataLoader2(make_pipe(), reading_service=service, strictness="strict")


class Model(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embedding = nn.Embedding(END_OF_TEXT + 1, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, END_OF_TEXT + 1)

    def forward(self, rows):
        """The loss of predicting each token from those before it."""
        logits = self.head(self.memory(self.embedding(rows[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def is_first_rank():
    return not dist.is_initialized() or dist.get_rank() == 0


def say(text):
    if is_first_rank():
        print(text, flush=True)


def sum_over_ranks(value):
    if dist.is_initialized():
        dist.all_reduce(value)
    return value.item()


def save(path, step, model, optimizer, loader):
    """Rank 0's loader state serves every rank, also on another number of them."""
    if is_first_rank():
        checkpoint = {
            "step": step,
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "loader": loader.state_dict(include_datapipe=False),
        }
        unfinished = path.with_name(f"{path.name}.part")
        torch.save(checkpoint, unfinished)
        unfinished.replace(path)  # Atomic: a kill leaves the old checkpoint or the new one.


def load(path, model, optimizer, loader):
    checkpoint = torch.load(path, weights_only=True)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    loader.load_state_dict(checkpoint["loader"])
    return checkpoint["step"]


def train(steps, checkpoint):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if BATCHES_PER_STEP % ranks:
        raise SystemExit(f"{ranks} ranks cannot share the {BATCHES_PER_STEP} batches of a step.")
    torch.manual_seed(0)
    model = Model()
    parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    with make_loader() as loader:
        loader.seed(0)
        done, started = 0, time.monotonic()
        if checkpoint and checkpoint.exists():
            done = load(checkpoint, model, optimizer, loader)
        batches = iter(loader)
        for step in range(done + 1, steps + 1):
            rows = torch.cat(list(itertools.islice(batches, BATCHES_PER_STEP // ranks)))
            if done and step == done + 1:
                say(f"resumed after step {done} in {time.monotonic() - started:.1f} s")
            loss = parallel(rows)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % SAVE_EVERY_STEPS == 0:
                if checkpoint:
                    save(checkpoint, step, model, optimizer, loader)
                mean_loss, tokens = sum_over_ranks(loss.detach()) / ranks, sum_over_ranks(rows.sum())
                say(f"step {step}: loss {mean_loss:.2f}, sum of its tokens {tokens}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--checkpoint", type=Path, help="save to this file, and resume from it if it exists")
    options = parser.parse_args()

    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    torch.set_num_threads(1)  # The model is tiny, and the workers need the cores.
    train(options.steps, options.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
