"""What a loader costs when it is not racing: idling, starting an epoch, and running for long."""

import itertools
import statistics
import time

import psutil

from benchmarks.harness import fresh, interleaved, keep, print_table, ratios, seconds, spread
from benchmarks.loaders import OURS, TORCH, UPSTREAM, image_batch, make_loader, mapped, two_tensors
from benchmarks.workloads import text_and_ints


def cpu_seconds():
    """Of this process and its workers."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [me, *me.children(recursive=True)])


def idle_share(name):
    """Per cent of one core, over 3 seconds in mid-epoch."""
    loader = make_loader(name, mapped(text_and_ints, 10**9))
    keep(loader, items := iter(loader))
    next(items)
    time.sleep(1)
    before = cpu_seconds()
    time.sleep(3)
    return (cpu_seconds() - before) / 3 * 100


def first_item(name):
    """Milliseconds from iter() to the first item of a later epoch."""
    loader, waits = make_loader(name, mapped(text_and_ints, 200)), []
    keep(loader)
    for _ in range(41):
        start = time.perf_counter()
        items = iter(loader)
        next(items)
        waits.append(time.perf_counter() - start)
        seconds(lambda items=items: list(items))
    return statistics.median(waits[1:]) * 1000


def usage():
    me = psutil.Process()
    processes = [me, *me.children(recursive=True)]
    return sum(each.memory_full_info().pss for each in processes) / 1e6, sum(
        each.num_fds() for each in processes
    )


def over_items(make_item, count):
    items, marks = iter(make_loader(OURS, mapped(make_item, 10**9))), []
    keep(items)
    for more in count, 9 * count:
        for _ in itertools.islice(items, more):
            pass
        time.sleep(0.3)  # Until the workers have filled their windows.
        marks.append(usage())
    return marks


def over_epochs(make_item, count):
    loader, marks = make_loader(OURS, mapped(make_item, count)), []
    keep(loader)
    for epochs in 20, 180:
        for _ in range(epochs):
            for _ in loader:
                pass
        marks.append(usage())
    return marks


def main():
    contenders = [OURS, TORCH, UPSTREAM]
    idle = interleaved(1, contenders, lambda name: fresh(idle_share, name))
    first = interleaved(15, contenders[:2], lambda name: fresh(first_item, name))
    print_table(
        ["Measure", *contenders, "Ours over torch's"],
        [
            ["Idle, % of a core", *(f"{idle[name][0]:.1f}" for name in contenders), ""],
            [
                "First item of a later epoch, ms",
                *map(spread, first.values()),
                "",
                spread(ratios(*first.values())),
            ],
        ],
    )
    runs = {
        "20,000 then 200,000 items of 32 KB": fresh(over_items, two_tensors, 20_000),
        "500 then 5,000 image batches": fresh(over_items, image_batch, 500),
        "20 then 200 epochs of 32 KB items": fresh(over_epochs, two_tensors, 200),
        "20 then 200 epochs of image batches": fresh(over_epochs, image_batch, 20),
    }
    print_table(
        ["Loader and workers after", "Memory, MB", "Descriptors"],
        [
            [label, f"{early[0]:.0f}, {late[0]:.0f}", f"{early[1]}, {late[1]}"]
            for label, (early, late) in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
