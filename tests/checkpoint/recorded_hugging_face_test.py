"""The recorded states that need the `datasets` library, which gets a test process of its own."""

import pytest

from tests.checkpoint.recorded import HUGGING_FACE, RECORDINGS, check

pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")


@pytest.mark.parametrize(("version", "name"), [each for each in RECORDINGS if each[1] in HUGGING_FACE])
def test_a_recorded_state_resumes_as_it_did(version, name):
    check(version, name, HUGGING_FACE[name])
