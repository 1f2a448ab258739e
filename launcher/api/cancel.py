"""`cancel`: end a run's job and keep its nodes."""

from collections.abc import Mapping
from typing import Any

from launcher.api.search import search
from launcher.errors import CloudError, command_hint
from launcher.events import Listener
from launcher.jobs.cancellation import cancel_run, request_cancel
from launcher.jobs.recovery import open_shells
from launcher.providers.base import UNREACHABLE
from launcher.state.job_record import JobRecord


def cancel(run: str, keywords: Mapping[str, Any], report: Listener) -> set[str]:
    """End the run's job wherever it is, and return the names of the jobs ended."""
    found = search(keywords, report, run=run)
    jobs: set[str] = set()
    for listing in found.listings:
        requested = request_cancel(listing.provider, report, run)
        # A job that is still waiting for its nodes need not be cancelled on them.
        has_begun = any(result.tasks for record, result in JobRecord.history(run) if record.job in requested)
        with open_shells(listing.provider, listing.own_nodes if has_begun or not requested else []) as shells:
            jobs |= cancel_run(listing.provider, report, run, shells, requested)
        if missed := ", ".join(node.name for node in listing.own_nodes if node.state == UNREACHABLE):
            again = command_hint("cancel", run)
            found.problems.append(CloudError(f"Tasks may still run on {missed}, out of reach. Repeat later: {again}"))
    found.raise_errors()
    if not (jobs or any(listing.own_nodes for listing in found.listings)):
        raise found.no_such_run()
    return jobs
