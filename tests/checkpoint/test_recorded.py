"""Recorded states resume as they did in their release, and those that could seek then still do."""

import sys

import pytest

from tests.checkpoint.recorded import CASES, HUGGING_FACE, RECORDINGS, check

pytestmark = pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning", "ignore::safeloader.LintWarning")


@pytest.mark.parametrize(("version", "name"), [each for each in RECORDINGS if each[1] in CASES])
def test_a_recorded_state_resumes_as_it_did(version, name):
    if name == "tar-gz" and sys.version_info < (3, 11):
        pytest.skip("This gzip cuts the data into other blocks, so it cannot write the recorded files.")
    check(version, name, CASES[name])


def test_no_recording_has_lost_its_pipeline():
    assert {name for _, name in RECORDINGS} == {*CASES, *HUGGING_FACE}
