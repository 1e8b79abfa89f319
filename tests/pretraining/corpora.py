"""Small corpora whose tokens say which document they are from, and short ways to read them."""

import random
import warnings
from contextlib import nullcontext
from itertools import islice
from unittest import mock

from safeloader import LoaderWarning, SafeDataLoader2
from safeloader.engine import buffered, marking

from torchdata.datapipes.iter import IterableWrapper


def named(name, count):
    """Shuffled and sharded pairs of a name and a number."""
    pairs = [(name, number) for number in range(count)]
    return IterableWrapper(pairs).shuffle(buffer_size=count).sharding_filter()


def documents(count, longest=30, seed=0):
    """Document n is made of the tokens 1000 * (n + 1), and those after it."""
    generator = random.Random(seed)
    return [[1000 * (n + 1) + i for i in range(generator.randint(1, longest))] for n in range(count)]


def read(pipe, count=None, service=None, state=None, marks=(), **options):
    """The next items and the state after them. A warning, as of a resume that differs, is an error.

    A stream makes a mark after each number of items in `marks`, whatever the time.
    """
    with (
        mock.patch.object(marking, "_EARLY_MARKS", (*marking._EARLY_MARKS, *marks)),
        # Checkpoints follow the clock too, and a mark goes back to the last one.
        mock.patch.object(buffered, "_CHECKPOINT_COST_FACTOR", 0) if marks else nullcontext(),
        warnings.catch_warnings(),
        SafeDataLoader2(pipe, reading_service=service, **options) as loader,
    ):
        warnings.simplefilter("error", LoaderWarning)
        warnings.filterwarnings("ignore", "The state was saved on")
        loader.seed(1)
        if state:
            loader.load_state_dict(state)
        return list(islice(loader, count)), loader.state_dict(include_datapipe=False)


def plain(rows):
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def pieces(row):
    """A row's documents, as its position_ids divide it."""
    starts = [place for place, position in enumerate(row["position_ids"].tolist()) if position == 0]
    tokens = row["input_ids"].tolist()
    return [tokens[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]


class Calls:
    """Counts the calls of `Calls.note`, where no copy or state of the loader's can reach the count."""

    def __init__(self, path):
        self.path = str(path)
        self.reset()

    def note(self, item):
        with open(self.path, "a") as file:
            file.write(".")
        return item

    def reset(self):
        open(self.path, "w").close()

    def count(self):
        with open(self.path) as file:
            return len(file.read())
