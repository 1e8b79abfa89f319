"""The memory and time that building a loader takes."""

import copy
import functools
from pathlib import Path

import torch

from safeloader import MultiProcessingReadingService, SafeDataLoader2

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper

from benchmarks.harness import fresh, interleaved, print_table, ratios, seconds, spread
from benchmarks.linting import chain, diamonds

PAYLOADS = {
    "A tensor of 200 MB": lambda: torch.ones(50_000, 1000),
    "500,000 small dicts": lambda: [{"label": index % 100, "box": [1, 2, 3, 4]} for index in range(500_000)],
}


def build(cls, pipe, **options):
    return cls(pipe, reading_service=MultiProcessingReadingService(2), **options)


def over(data):
    return IterableWrapper(data).shuffle().sharding_filter()


def peak_bytes(action):
    """How far `action` raises the resident set, at its highest."""

    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status("VmRSS")
    result = action()
    return status("VmHWM") - before, result


def added_memory(payload, cls, shared):
    build(cls, over([1, 2]))  # What the first loader imports is not payload.
    size, data = peak_bytes(PAYLOADS[payload])
    return peak_bytes(lambda: build(cls, over(data), **({"share": [data]} if shared else {})))[0] / size


def main():
    columns = {
        "safeloader": (SafeDataLoader2, False),
        "with share=": (SafeDataLoader2, True),
        "DataLoader2": (DataLoader2, False),
    }
    print_table(
        ["Peak memory added, over the payload", *columns],
        [
            [payload, *(f"{fresh(added_memory, payload, *how):.2f}" for how in columns.values())]
            for payload in PAYLOADS
        ],
    )

    paths = [f"/data/train/{index:07}.jpg" for index in range(1_000_000)]
    ours = functools.partial(build, SafeDataLoader2)
    pairs = {
        "A million paths, over copy.deepcopy of them": (
            lambda: ours(over(paths)),
            lambda: copy.deepcopy(paths),
        ),
        "200 stages in a row, over 20": (
            functools.partial(ours, chain(200)),
            functools.partial(ours, chain(20)),
        ),
        "200 stages of diamonds, over 20": (
            functools.partial(ours, diamonds(200)),
            functools.partial(ours, diamonds(20)),
        ),
    }
    rows = []
    for label, actions in pairs.items():
        own, other = interleaved(7, actions, lambda action: seconds(action) * 1000).values()
        rows.append([label, spread(own, ".1f"), spread(other, ".1f"), spread(ratios(own, other))])
    print_table(["Construction, lint included", "ms", "Peer's ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
