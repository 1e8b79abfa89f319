"""The docs' snippets run, and the names in the code, `__all__` and the docs agree."""

import ast
import inspect
import os
import re
import runpy

import pytest

import safeloader
from safeloader import SafeDataLoader2
from safeloader.testing import assert_loadable

from torchdata.datapipes.iter import IterableWrapper

from tests.support import ROOT, in_processes, run_script

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
GUIDES = re.findall(r"\(docs/([\w-]+\.md)", re.search(r"(?s)\| To \| Read .*?\n\n", PAGES["README.md"])[0])


def snippets(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE))


def table(page, heading):
    """The rows of the first table under a heading, as lists of cells."""
    rows = re.search(r"(?:^\|.*\n)+", PAGES[page].partition(f"## {heading}\n")[2], re.MULTILINE)[0]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows.splitlines()[2:]]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_the_readmes_snippets_print_what_they_say(tmp_path):
    result = run_script(tmp_path, snippets("README.md"))
    epochs = [f"epoch {epoch}: 10 batches, 1000 distinct samples" for epoch in range(2)]
    assert (result.stderr, result.stdout.splitlines()) == ("", [*epochs, "True 0 0", "True"])


def run_here(source, folder):
    def as_script():
        os.chdir(folder)
        (folder / "script.py").write_text(source)
        runpy.run_path("script.py", run_name="__main__")

    in_processes(as_script)


@pytest.mark.parametrize("page", ["arguments.md", "audit.md", "isolation.md", "resume.md", "stages.md"])
def test_a_pages_snippets_hold_their_assertions(page, tmp_path):
    assert "assert" in snippets(page)
    run_here(snippets(page), tmp_path)


# The guide to frameworks runs with their tests, and the one to several GPUs needs torchrun.
@pytest.mark.parametrize("page", sorted(set(GUIDES) - {"frameworks.md", "distributed.md"}))
def test_a_guide_opens_with_an_example_that_runs(page, tmp_path):
    opening = PAGES[page].partition("\n## ")[0]
    run_here(re.search(r"^```python\n(.*?)^```", opening, re.DOTALL | re.MULTILINE)[1], tmp_path)


def test_the_readme_lists_every_page():
    assert len(GUIDES) >= 7
    assert set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"])) == set(PAGES) - {"README.md"}


@pytest.mark.soak
def test_the_guide_to_several_gpus_runs_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(snippets("distributed.md"))
    torchrun = "from torch.distributed.run import main; main()"
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    result = run_script(tmp_path, torchrun, *local, "--nproc-per-node=2", "train.py")
    assert result.returncode == 0, result.stderr


def test_the_signature_its_docstring_and_the_docs_agree():
    parameters = inspect.signature(SafeDataLoader2).parameters
    documented = {quoted(name)[0]: quoted(default) for name, default, _ in table("arguments.md", "Arguments")}
    assert (
        list(documented)
        == list(parameters)
        == re.findall(r"^    (\w+):", inspect.getdoc(SafeDataLoader2), re.MULTILINE)
    )
    for name, parameter in parameters.items():
        assert list(map(ast.literal_eval, documented[name])) == (
            [] if parameter.default is parameter.empty else [parameter.default]
        )

    def options(function):
        return [
            each for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY
        ]

    assert options(SafeDataLoader2.from_state) == options(SafeDataLoader2)
    assert [each.name for each in options(SafeDataLoader2)] == list(parameters)[3:]


def test_the_other_public_signatures_are_documented_and_name_every_argument():
    for name in "lint", "Lint":
        shown = re.search(rf"`{name}\((\w+.*?\*.*?)\)`", PAGES["linting.md"])[1]
        assert re.findall(r"(?:^|, )(\w+)", shown) == list(
            inspect.signature(getattr(safeloader, name)).parameters
        )
    documented = {name for row in table("audit.md", "Arguments") for name in quoted(row[0])}
    assert documented == set(inspect.signature(safeloader.audit).parameters)
    for function in SafeDataLoader2, safeloader.lint, safeloader.Lint, safeloader.audit, assert_loadable:
        kinds = {each.kind for each in inspect.signature(function).parameters.values()}
        assert not kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}


def test_all_lists_the_public_names_and_the_docs_mention_ours():
    public = {
        name for name, value in vars(safeloader).items() if name[0] != "_" and not inspect.ismodule(value)
    }
    assert sorted(safeloader.__all__) == sorted(public)
    words = set(re.findall(r"\w+", "".join(PAGES.values())))
    assert {name for name in public if getattr(safeloader, name).__module__.startswith("safeloader")} <= words


def test_the_documented_errors_and_state_keys_are_the_real_ones():
    errors = {quoted(name)[0]: quoted(base)[0] for name, base, _ in table("arguments.md", "Errors")}
    assert errors == {
        cls.__name__: cls.__bases__[1].__name__ for cls in safeloader.SafeLoaderError.__subclasses__()
    }
    keys = {key for row in table("state-format.md", "Keys") for key in quoted(row[0])}
    assert keys == set(SafeDataLoader2(IterableWrapper([1])).state_dict()["safeloader"])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", PAGES[page]):
        headings = re.findall(r"^#+ (.*)", (folder / target).read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]
