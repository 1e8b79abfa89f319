import re

import pytest

from tests.checkpoint.generated import write_files
from tests.checkpoint.histories import Case, check
from tests.support import soak


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("shards"))
    return folder


@pytest.mark.parametrize("seed", [*range(80), *map(soak, range(80, 300))])
@pytest.mark.one_in(7)
def test_resumes_and_kills_leave_a_generated_run_unchanged(seed, folder):
    case, outcome = Case(seed, folder), check(seed, folder)
    # Draws from the main process's global generators in earlier epochs cannot be repeated.
    draws_here = not case.workers and any("draw" in name or "luck" in name for name in case.story)
    # Nor can the amount by which workers were ahead of a thread or of a pass that the main process left.
    after_workers = " ".join(case.story).partition("in the main process:")[2]
    leaves_workers_ahead = re.search("prefetch|passes|header.*cycle", after_workers)
    assert outcome in ("exact", "refused") or draws_here or leaves_workers_ahead, str(case)
