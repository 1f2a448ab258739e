"""Which failures earn another attempt, and how many attempts a job has."""

from launcher.settings.groups import JobSettings
from launcher.types import FAILURE_KINDS, Failure, OwnError

DEFAULT_ATTEMPTS = 3


def attempt_limit(job: JobSettings) -> int:
    return job.max_attempts or DEFAULT_ATTEMPTS


def is_retryable(failure: Failure, job: JobSettings) -> bool:
    """A command's own error would most likely come again, so it is retried only if `max_attempts` was given."""
    if isinstance(failure, OwnError) and job.max_attempts is None:
        return False
    return FAILURE_KINDS[failure.kind].retry
