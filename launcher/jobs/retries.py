"""Which failures earn another attempt, and how many attempts a job has. Deciding changes nothing."""

import re
from collections.abc import Sequence

from launcher.errors import SpotInterruption
from launcher.settings.groups import JobSettings
from launcher.types import FAILURE_KINDS, Failure, OwnError

DEFAULT_ATTEMPTS = 3
LONGEST_BACKOFF_SECONDS = 30
UNCOUNTED_KINDS = (SpotInterruption.kind, "oom", "bad_node")
"""Retries after these have limits of their own, and do not count toward `max_attempts`."""


def attempt_limit(job: JobSettings, failures: Sequence[Failure]) -> int:
    """Return the number of the last attempt that the job may make, after these failures."""
    return (job.max_attempts or DEFAULT_ATTEMPTS) + sum(failure.kind in UNCOUNTED_KINDS for failure in failures)


def backoff_seconds(failures: Sequence[Failure]) -> int:
    """Return the pause before the next attempt. One failure is most often chance, and the nodes bill meanwhile."""
    return min(1 << (len(failures) - 1), LONGEST_BACKOFF_SECONDS) if len(failures) > 1 else 0


def earns_retry(failures: Sequence[Failure], job: JobSettings) -> bool:
    """Return whether another attempt may help after the last of a job's failures, and one is left."""
    if isinstance(failures[-1], OwnError) and job.max_attempts is None:  # A command's own error would come again.
        return False
    kind = FAILURE_KINDS[failures[-1].kind]
    if kind.only_once and _signature(failures[-1]) in map(_signature, failures[:-1]):
        return False
    return kind.retry and len(failures) < attempt_limit(job, failures)


def _signature(failure: Failure) -> tuple[str, list[str]]:
    """Return what makes two failures the same. NCCL numbers its collectives, so another number is another hang."""
    return failure.kind, re.findall(r"SeqNum=(\d+)", "\n".join(failure.lines))


def too_many_interruptions(failures: Sequence[Failure], job: JobSettings) -> str | None:
    """Return what to tell the user, if the job has had more spot interruptions than it may."""
    if sum(failure.kind == SpotInterruption.kind for failure in failures) > job.max_interruptions:
        return f"That is more than --max_interruptions={job.max_interruptions}. Raise it, or leave out --spot."
    return None
