import pytest

from launcher.jobs.retries import earns_retry, too_many_interruptions
from launcher.settings.groups import JobSettings
from launcher.types import Failure, OwnError

DIED = Failure("task_died", None, "")
SPOT = Failure("spot_interruption", None, "")
OOM = Failure("oom", None, "")
OWN = OwnError("task_died", None, "")


@pytest.mark.parametrize(
    ("failures", "max_attempts", "expected"),
    [
        ([DIED, DIED], None, True),
        ([DIED, DIED, DIED], None, False),
        ([SPOT, OOM, DIED, DIED], None, True),
        ([SPOT], 1, True),
        ([OOM], None, False),
        ([OWN], None, False),
        ([OWN], 2, True),
    ],
)
def test_which_failures_earn_a_retry(failures, max_attempts, expected):
    assert earns_retry(failures, JobSettings(max_attempts=max_attempts)) == expected


def test_spot_interruptions_have_their_own_limit():
    job = JobSettings(max_interruptions=1)
    assert too_many_interruptions([SPOT, DIED], job) is None
    assert "--max_interruptions=1" in too_many_interruptions([SPOT, DIED, SPOT], job)
