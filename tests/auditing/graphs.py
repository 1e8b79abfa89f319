"""Random graphs of built-in stages, and what the linter and the audit each say of them.

A graph is the Python expression that builds it, so that a failing one can be pasted into a test.
"""

import functools
import itertools
from dataclasses import dataclass

from hypothesis import strategies as st
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import audit, lint

from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper

from tests.support import DI, IP, MP, SEQ

# The rules whose errors say that samples will be duplicated, lost or mispaired, or that none will come.
ABOUT_SAMPLES = {
    "double-sharding",
    "missing-sharding",
    "shared-datapipe",
    "stale-cache",
    "unsupported-placement",
    "unsynced-randomness",
}
SHARDERS = [
    *[".sharding_filter()"] * 6,
    ".sharding_round_robin_dispatch(WORKERS)",
    ".sharding_filter().sharding_round_robin_dispatch(WORKERS)",
    ".sharding_filter(RANKS)",
    ".sharding_filter(WORKERS)",
]
STAGES = [
    ".map(wrap)",
    ".shuffle()",
    ".shuffle(buffer_size=3)",
    ".filter(most)",
    ".batch(2)",
    ".batch(3, drop_last=True)",
    ".batch(3).collate(tuple)",
    ".batch(2).unbatch()",
    ".batch(3).in_batch_shuffle().unbatch()",
    ".in_memory_cache()",
    ".header(18)",
    ".enumerate()",
    ".cycle(2)",
    ".flatmap(twice)",
    ".prefetch(2)",
    ".bucketbatch(3, batch_num=2)",
    ".map_batches(wrap_each, 4)",
    ".repeat(2)",
    ".shuffled_flatmap(twice)",
]
JOINS = [
    "{}.concat({})",
    "{}.zip({})",
    "{}.zip_longest({})",
    "{}.mux({})",
    "{}.mux_longest({})",
    "mixture({}, {}, seed=1)",
    "mixture({}, {}, seed=None)",
]
SPLITS = ["{}.fork(2)", "{}.fork(2)", "{}.demux(2, parity)", "{}.round_robin_demux(2)", "same({})"]


def weight(item):
    """A number that depends on the content of an item, and not on its position."""
    return sum(map(weight, item)) if isinstance(item, list | tuple) else item or 0


def end(sides, item):
    """The number that is reached by taking each of `sides` in turn, and the last one from there on."""
    return end(sides[1:] or sides, item[sides[0]]) if isinstance(item, list | tuple) else item


NAMES = {
    "WORKERS": SHARDING_PRIORITIES.MULTIPROCESSING,
    "RANKS": SHARDING_PRIORITIES.DISTRIBUTED,
    "wrap": lambda item: (item,),
    "wrap_each": lambda batch: [(item,) for item in batch],
    "twice": lambda item: [(item, 0), (item, 1)],
    "most": lambda item: weight(item) % 7 != 3,
    "parity": lambda item: weight(item) % 2,
    "same": lambda pipe: (pipe, pipe),
    "mixture": lambda *pipes, seed: SampleMultiplexer(dict.fromkeys(pipes, 1), seed),
    "rejoin": lambda children, join: join(*children),
}


@dataclass(frozen=True)
class Case:
    graph: str
    workers: int = 0
    ranks: int = 1

    def pipe(self):
        starts = itertools.count(0, 100)

        def numbers(count):
            start = next(starts)
            return range(start, start + count)

        sources = {
            "stream": lambda count: IterableWrapper(numbers(count)),
            "table": lambda count: SequenceWrapper(numbers(count)),
        }
        return eval(self.graph, {**NAMES, **sources})

    def service(self):
        local = MP(self.workers, "fork") if self.workers else IP()
        return SEQ(DI(), local) if self.ranks > 1 else local

    def lint(self):
        return lint(self.pipe(), self.service(), world_size=self.ranks)

    def audit(self):
        """If it asks for a key, it gets the sample itself, and each end of each side of a zipped one."""
        run = functools.partial(
            audit, self.pipe(), self.service(), world_size=self.ranks, timeout=20, resume=None
        )
        report = run()
        ends = (functools.partial(end, sides) for sides in itertools.product((0, -1), repeat=2))
        keys = [lambda sample: sample, *ends]
        keyed = (run(key=key) for key in keys if report.ok and report.needs_key)
        return next((each for each in keyed if not each.ok), report)


def verdict_of(report):
    """ "clean", "refused" for an error about samples, or else "warned", of which nothing is claimed."""
    grave = [each for each in report.findings if each.severity != "advice"]
    if any(each.severity == "error" and each.rule in ABOUT_SAMPLES for each in grave):
        return "refused"
    return "warned" if grave else "clean"


def disagreement(case):
    """The linter's verdict, and both reports if the audit contradicts it."""
    findings = case.lint()
    verdict = verdict_of(findings)
    if verdict == "warned":
        return verdict, None
    report = case.audit()
    return verdict, None if report.ok == (verdict == "clean") else f"{case}\n{findings}\n{report}"


@st.composite
def chains(draw, sharded):
    """A few stages. Now and then a sharder is there that should not be, or the other way round."""
    stages = draw(st.lists(st.sampled_from(STAGES), max_size=2))
    if sharded != (draw(st.integers(0, 19)) == 7):
        stages.insert(draw(st.integers(0, len(stages))), draw(st.sampled_from(SHARDERS)))
    return "".join(stages)


@st.composite
def graphs(draw, depth=2, sharded=True):
    shape = draw(st.sampled_from(["source", "join", "diamond"])) if depth else "source"
    place = "after" if shape == "source" else draw(st.sampled_from(["after", "sides", "before"]))
    inner = sharded and place != "after"
    if shape == "source":
        form = draw(
            st.sampled_from(["stream({})"] * 4 + ["table({}).shuffle()", "table({}).to_iter_datapipe()"])
        )
        start = form.format(draw(st.sampled_from([24, 24, 25, 31])))
    elif shape == "join":
        start = draw(st.sampled_from(JOINS)).format(*(draw(graphs(depth - 1, inner)) for _ in range(2)))
    else:
        children = draw(st.sampled_from(SPLITS)).format(draw(graphs(depth - 1, inner and place == "before")))
        sides = (name + draw(chains(inner and place == "sides")) for name in "ab")
        start = f"rejoin({children}, lambda a, b: {draw(st.sampled_from(JOINS)).format(*sides)})"
    return start + draw(chains(sharded and not inner))


def cases():
    shapes = [(2, 1)] * 5 + [(3, 1), (3, 1), (1, 1), (0, 1), (0, 2), (0, 2), (0, 3), (1, 2), (2, 2)]
    depths = st.sampled_from([0, 1, 1, 1, 2])
    return st.builds(
        lambda graph, shape: Case(graph, *shape), depths.flatmap(graphs), st.sampled_from(shapes)
    )
