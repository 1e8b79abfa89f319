import contextlib
import importlib
import pkgutil
import sys
from dataclasses import replace

import pytest
import torch.utils.data.datapipes

from safeloader.engine.nodes import own_code
from safeloader.graph.spec import Role
from safeloader.graph.table import SPECS, spec_of
from safeloader.upstream.api import DATAPIPE_TYPES, iter_pipes
from safeloader.upstream.stages import is_upstream

import torchdata.dataloader2
import torchdata.datapipes

from tests.linting.stages import Custom, CustomSharder, MyMapper, MyShuffler, same
from tests.support import W


def upstream_classes():
    for package in torch.utils.data.datapipes, torchdata.datapipes, torchdata.dataloader2:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            with contextlib.suppress(ImportError):  # It needs an optional package.
                importlib.import_module(module.name)
    found = list(DATAPIPE_TYPES)
    for cls in found:
        found.extend(cls.__subclasses__())
    # The executor makes subclasses that borrow their bases' names, but that no module holds.
    defined = {cls for cls in found if getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls}
    return set(filter(is_upstream, defined)) - set(DATAPIPE_TYPES)


def test_every_datapipe_class_in_torch_and_torchdata_has_a_spec():
    assert upstream_classes() - SPECS.keys() == set()


def test_a_spec_has_the_name_that_its_class_is_registered_under():
    registered = {
        function.args[0]: name
        for base in DATAPIPE_TYPES
        for name, function in base.functions.items()
        if hasattr(function, "args") and function.args[0] in SPECS  # The import repair adds a plain function.
    }
    registered[iter_pipes.FileLister] = "FileLister"  # As in saved fingerprints.
    assert {cls: SPECS[cls].name for cls in registered} == registered


def test_the_stages_that_seed_themselves_are_those_with_set_seed():
    seeded = {cls for cls in SPECS if any("set_seed" in vars(base) for base in cls.__mro__)}
    assert {cls for cls, spec in SPECS.items() if spec.self_seeding} == set(filter(is_upstream, seeded))


class ChangedMapper(iter_pipes.Mapper):
    def __iter__(self):
        yield from self.datapipe


@pytest.mark.parametrize(
    ("pipe", "name", "role", "opaque"),
    [
        (W(4).fork(2)[0], "fork", Role.BRANCH, False),
        (W(4).batch(2).flatmap(), "flatmap", Role.UNBATCH, False),
        (MyMapper(W(4), same), "MyMapper", Role.TRANSFORM, False),
        (MyShuffler(W(4)), "MyShuffler", Role.SHUFFLE, False),
        (ChangedMapper(W(4), same), "ChangedMapper", Role.TRANSFORM, True),
        (CustomSharder(W(4)), "CustomSharder", Role.SHARD, True),
        (Custom(W(4)), "Custom", Role.UNKNOWN, True),
    ],
)
def test_a_stage_is_known_by_its_base_or_its_methods(pipe, name, role, opaque):
    spec = spec_of(pipe)
    assert (spec.name, spec.role, spec.opaque) == (name, role, opaque)


def test_a_stage_keeps_its_spec_while_the_executor_runs_it():
    pipe = W(4).map(same)
    own_code.bind(pipe, lambda: iter(()))
    try:
        assert spec_of(pipe) is SPECS[iter_pipes.Mapper]
    finally:
        own_code.unbind(pipe)


def test_only_the_exact_class_has_a_fast_form(monkeypatch):
    monkeypatch.setitem(SPECS, iter_pipes.Mapper, replace(SPECS[iter_pipes.Mapper], node="map"))
    assert spec_of(W(4).map(same)).node == "map"
    assert spec_of(MyMapper(W(4), same)).node is None
