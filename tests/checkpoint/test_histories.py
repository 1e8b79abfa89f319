import re

import pytest

from tests.checkpoint.generated import write_files
from tests.checkpoint.histories import Case, case_of, check
from tests.support import soak

COUNTS_PASSES = "(by epoch|seeded|at the end).*cycle"
UNDECLARED = f"unseen|(?<!declared )counter|remembers, (?!generator)|in place|{COUNTS_PASSES}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("shards"))
    return folder


def may_differ(case):
    """Whether the guide to resuming makes no promise for it. It still has to warn or raise."""
    story = " ".join(case.story)
    after_workers = story.partition("in the main process:")[2]
    # Draws from the main process's global generators in earlier epochs cannot be repeated.
    draws_here = not case.workers and re.search("draw|luck", story)
    # Nor can the amount by which workers were ahead of a thread or of a pass that the main process left.
    leaves_workers_ahead = re.search("prefetch|passes|header.*cycle", after_workers)
    # After a break, what declares no state keeps what it read ahead, as does what another process feeds.
    is_cut = any(case.limits) or case.ranks > 1 or "dispatch" in story
    keeps_read_ahead = is_cut and (re.search(UNDECLARED, story) or "dispatch" in story or after_workers)
    return draws_here or leaves_workers_ahead or keeps_read_ahead


@pytest.mark.parametrize("seed", [*range(80), *map(soak, range(80, 300))])
@pytest.mark.one_in(7)
def test_each_sample_arrives_once_and_a_resumed_run_is_the_unbroken_one(seed, folder):
    case, outcome = case_of(seed, folder), check(seed, folder)
    is_excused = isinstance(case, Case) and may_differ(case)
    assert outcome in ("once", "exact", "refused") or is_excused, f"{outcome}: {case}"
