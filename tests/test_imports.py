"""No module of the package depends on the order in which the others were imported."""

import ast
import graphlib
import importlib

import pytest

from tests.support import ROOT, in_processes

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
    for path in (ROOT / "safeloader").rglob("*.py")
}


def imported_at_once(node):
    """The dotted names that a module imports as it loads. The package uses no relative imports."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        yield from (name for child in node.orelse for name in imported_at_once(child))
    elif not isinstance(node, ast.FunctionDef):
        yield from (name for child in ast.iter_child_nodes(node) for name in imported_at_once(child))


def dependencies(module, sources):
    for name in imported_at_once(ast.parse(sources[module])):
        parts = name.split(".")
        path = [each for end in range(len(parts)) if (each := ".".join(parts[: end + 1])) in sources]
        yield from path[-1:]
        # A package's `__init__` runs on the way to its modules, unless the importer is one of them.
        yield from (package for package in path[:-1] if not f"{module}.".startswith(f"{package}."))


def check_for_cycles(sources):
    graphlib.TopologicalSorter({name: set(dependencies(name, sources)) for name in sources}).prepare()


def test_there_is_no_import_cycle():
    assert len(SOURCES) > 100
    check_for_cycles(SOURCES)


@pytest.mark.parametrize(
    "sources",
    [
        {"p": "", "p.a": "from p import b", "p.b": "try:\n import p.a\nfinally: pass"},
        {"p": "from p.a import name", "p.a": "from p import other_name"},
        {"p": "", "p.a": "import p.q.b", "p.q": "from p.a import name", "p.q.b": ""},
    ],
)
def test_the_check_finds_one(sources):
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(sources)


def test_every_module_imports():
    # The integrations need their frameworks, whose own tests import them.
    names = [name for name in SOURCES if not name.endswith("__main__") and ".integrations." not in name]
    assert in_processes(lambda: [importlib.import_module(name).__name__ for name in names]) == [names]
