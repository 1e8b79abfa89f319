"""How long a resume takes to reach its position, and what saving a state costs."""

import itertools
import timeit

from safeloader import SafeDataLoader2

from torchdata.datapipes.iter import IterableWrapper

from benchmarks.harness import fresh, interleaved, print_table, ratios, seconds, spread
from benchmarks.workloads import OURS, image_batch, make_loader, mapped, python_work, text_and_ints

CASES = {
    "200,000 small dicts": (text_and_ints, 200_000),
    "1,500 items of about 1 ms": (python_work, 1_500),
    "2,000 image batches": (image_batch, 2_000),
}


def reach(case, state):
    """Seconds from iter() to the item at the position, and the state just before that item."""
    make_item, position = CASES[case]
    with make_loader(OURS, mapped(make_item, 10**9)) as loader:
        if state:
            loader.load_state_dict(state)
        took = seconds(lambda: next(itertools.islice(loader, 0 if state else position - 1, None)))
        return took, loader.state_dict(include_datapipe=False)


def saving_microseconds(paths):
    loader = SafeDataLoader2(IterableWrapper([f"/data/{index}.jpg" for index in range(paths)]).shuffle())
    next(iter(loader))
    return timeit.timeit(lambda: loader.state_dict(include_datapipe=False), number=1000) * 1000


def main():
    rows = []
    for case in CASES:
        states = {"resume": fresh(reach, case, None)[1], "read": None}
        resume, read = interleaved(
            5, list(states), lambda how, case=case, states=states: fresh(reach, case, states[how])[0]
        ).values()
        rows.append([case, spread(resume), spread(read), spread(ratios(resume, read))])
    print_table(["Position", "Resuming, s", "Reading up to it, s", "Ratio"], rows)

    many, few = interleaved(5, [1_000_000, 1_000], lambda paths: fresh(saving_microseconds, paths)).values()
    print_table(
        ["Call", "A million paths, µs", "1,000 paths, µs", "Ratio"],
        [
            [
                "state_dict(include_datapipe=False)",
                spread(many, ".0f"),
                spread(few, ".0f"),
                spread(ratios(many, few)),
            ]
        ],
    )


if __name__ == "__main__":
    main()
