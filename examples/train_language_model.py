"""Pre-train a tiny language model on an endless mix of corpora, and steer it from checkpoint to checkpoint.

    python examples/train_language_model.py --checkpoint model.pt
    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py --checkpoint model.pt

Kill either command at any moment, and run either one: the batches are the same on any number of ranks.
Then try these options, which docs/pretraining.md explains:

    --weights stories=1 sums=1 counting=1    go on with another mixture
    --after 20 --explain 25                  list the documents of step 25
    --after 20 --skip 25                     train again from step 20, without step 25
"""

import argparse
import gzip
import itertools
import json
import os
import random
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from safeloader import (
    DistributedReadingService,
    MultiProcessingReadingService,
    SafeDataLoader2,
    SequentialReadingService,
    from_files,
    mix,
    pack,
)

DATA = Path(tempfile.gettempdir()) / f"safeloader-texts-{os.getuid()}"
WEIGHTS = {"stories": 0.7, "sums": 0.3}
END_OF_TEXT = 256
BATCHES_PER_STEP = 6  # Over all ranks, so that 1, 2, 3 or 6 of them take the same steps.
SAVE_EVERY_STEPS = 10


def write_corpora():
    generator, animals = random.Random(0), ["the cat", "a fox", "the old owl", "my dog"]
    texts = {
        "stories": lambda a, b: "On day {}, {} followed {}.".format(a, *generator.sample(animals, 2)),
        "sums": lambda a, b: f"{a} + {b} = {a + b}",
        "counting": lambda a, b: " ".join(map(str, range(a, a + 3 + b % 9))),
    }
    DATA.mkdir(exist_ok=True)
    for (name, text), shard in itertools.product(texts.items(), range(3)):
        lines = (json.dumps({"text": text(*generator.sample(range(10**4), 2))}) for _ in range(2000))
        (DATA / f"{name}-{shard}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
    (DATA / "done").touch()


def tokenize(sample):
    """One token for each byte. Any tokenizer that gives a list of numbers can take its place."""
    return [*sample["text"].encode(), END_OF_TEXT]


def make_pipe(weights=WEIGHTS):
    if not (DATA / "done").exists():
        write_corpora()
    sources = {
        name: from_files(DATA / f"{name}-*.jsonl.gz", shuffle=True, cache_dir=DATA / "index").map(tokenize)
        for name in weights
    }
    return pack(mix(sources, weights, size=len), 65).batch(4).collate()


def make_loader(weights, track_origins):
    service = MultiProcessingReadingService(2)
    if dist.is_initialized():
        service = SequentialReadingService(DistributedReadingService(), service)
    pipe = make_pipe(weights)
    return SafeDataLoader2(pipe, reading_service=service, num_streams=6, track_origins=track_origins)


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


def train(options, rank, ranks):
    torch.manual_seed(0)
    model = Model()
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    with make_loader(options.weights, track_origins=options.explain is not None) as loader:
        loader.seed(0)
        parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
        path = f"{options.checkpoint}.{options.after}" if options.after else options.checkpoint
        if options.after or (path and os.path.exists(path)):
            saved = torch.load(path, weights_only=True)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            done = saved["step"]
            if rank == 0:
                print(f"resuming after step {done}")

        batches = iter(loader)
        for step in range(done + 1, (options.explain or options.steps) + 1):
            rows = []
            for batch in itertools.islice(batches, BATCHES_PER_STEP // ranks):
                rows.append(batch["input_ids"])
                if step == options.explain:
                    print(*loader.origins, sep="\n")
            if options.explain or step in options.skip:
                continue
            loss = parallel(torch.cat(rows))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            totals = torch.tensor([loss.item() / ranks, torch.cat(rows).sum()], dtype=torch.float64)
            if ranks > 1:
                dist.all_reduce(totals)
            if rank == 0 and options.checkpoint and step % SAVE_EVERY_STEPS == 0:
                # Rank 0's state serves every rank. The last file is replaced in one step, in case of a kill.
                saved = {name: part.state_dict() for name, part in parts.items()} | {"step": step}
                torch.save(saved, f"{options.checkpoint}.{step}")
                torch.save(saved, f"{options.checkpoint}.part")
                os.replace(f"{options.checkpoint}.part", options.checkpoint)
            if rank == 0 and step % options.log_every == 0:
                print(f"step {step}: loss {totals[0]:.2f}, sum of its tokens {totals[1]:.0f}", flush=True)
        for name, source in loader.stats.sources.items() if rank == 0 and not options.explain else ():
            print(f"{name} on rank 0: {source.items} documents, {source.size} tokens, {source.passes} passes")


def weight(text):
    name, number = text.split("=")
    return name, float(number)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--checkpoint", help="save to this file, and resume from it if it exists")
    parser.add_argument("--weights", type=weight, nargs="+", default=WEIGHTS, metavar="NAME=WEIGHT")
    parser.add_argument("--after", type=int, help="resume after this step, in place of the last saved one")
    parser.add_argument("--explain", type=int, help="list the documents of this step, and train nothing")
    parser.add_argument("--skip", type=int, nargs="+", default=[], help="steps to leave out")
    options = parser.parse_args()
    options.weights = dict(options.weights)

    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if options.after and not options.checkpoint:
        parser.error("--after needs --checkpoint")
    if BATCHES_PER_STEP % ranks:
        parser.error(f"{ranks} ranks cannot share the {BATCHES_PER_STEP} batches of a step")
    if rank == 0:
        make_pipe(options.weights)  # It writes the corpora.
    if ranks > 1:
        dist.barrier()
    torch.set_num_threads(1)  # The model is tiny, and the workers need the cores.
    train(options, rank, ranks)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
