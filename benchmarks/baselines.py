"""Take one feature out of safeloader in this process, so that its cost can be measured.

Users cannot switch these features off, so the package has no setting for them.
"""

import ast
import inspect
import math
import multiprocessing
import textwrap
import time

from safeloader.engine import buffered, marking
from safeloader.engine.node import Node
from safeloader.engine.nodes.archives import WebDataset
from safeloader.engine.nodes.maps import ChecksFiles
from safeloader.engine.nodes.shuffling import Shuffle
from safeloader.runtime.iterator import EpochTimer
from safeloader.storage.tar import TarReader

from benchmarks import workloads
from benchmarks.loaders import OURS, make_loader, make_pipe


def without_marks():
    marking.Marker.between_items = lambda self, count: math.inf
    ChecksFiles.report = lambda self, *facts: None
    return {"resume": "replay"}  # The nodes then keep no checkpoints either.


def without_stats():
    def read(self, start, finish):
        """The generator stays, because it also starts and ends the epoch."""
        yield from start()
        finish()

    EpochTimer.read = read


def without_origins():
    Node.origin_source = None
    for function in TarReader._members, WebDataset.items, Shuffle.items:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        targets = [part for node in assignments for part in ast.walk(node) if _stores_origin(part)]
        assert targets, f"{function.__qualname__} no longer records an origin"
        tree, names = _LocalOrigins().visit(tree), dict(function.__globals__)
        exec(compile(ast.fix_missing_locations(tree), inspect.getfile(function), "exec"), names)
        function.__code__ = names[function.__name__].__code__


def _stores_origin(node):
    return isinstance(node, ast.Attribute) and node.attr == "origin" and isinstance(node.ctx, ast.Store)


class _LocalOrigins(ast.NodeTransformer):
    """Origins go to a local variable that nothing reads."""

    def visit_Attribute(self, node):
        return ast.Name("_", ast.Store()) if _stores_origin(node) else self.generic_visit(node)


FEATURES = {
    "Marks": without_marks,
    "`loader.stats`": without_stats,
    "Origins": without_origins,
    "Nothing, as a control": lambda: None,
}


def speed(name, folder, workers, removed, seconds):
    options = FEATURES[removed]() if removed else None
    # Marks follow the clock, so they would come twice as often if it ran on during the other's turns.
    stopped = multiprocessing.RawValue("d")
    marking.monotonic = buffered.monotonic = lambda: time.monotonic() - stopped.value
    loader = make_loader(OURS, make_pipe(name, folder), workers, **options or {})
    for rate in workloads.rates(loader, workloads.workloads(folder)[name], seconds):
        began = time.monotonic()
        yield rate
        stopped.value += time.monotonic() - began
