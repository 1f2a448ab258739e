"""A Python caller's handle on a job that is under way."""

import math
from collections.abc import Iterator
from contextlib import suppress

from launcher.api.result import Result
from launcher.concurrency import Background, Interrupted, poll
from launcher.display.progress import Progress
from launcher.display.summaries import still_billing
from launcher.display.tables import result_tables
from launcher.errors import CloudError, JobCancelled, LauncherError, command_hint
from launcher.events import Alert, Phase
from launcher.jobs.conclusion import recorded_error
from launcher.jobs.supervisor import Supervision
from launcher.state.logs import read_log
from launcher.state.result import JobResult


class Job:
    """A job under way, from `Cluster.start` or `attach`. Python waits for it before exiting, unless it is detached."""

    def __init__(self, supervision: Supervision, progress: Progress) -> None:
        self._supervision = supervision
        self._progress = progress
        self._known = supervision.result
        progress.stay_in_this_cell()
        self._work = Background(self._run, supervision.interrupt)

    @property
    def id(self) -> str:
        return self._supervision.record.job

    def logs(self, task: str | None = None, *, follow: bool = False) -> Iterator[str]:
        """Yield a task's lines so far, by default worker 0's. With `follow`, go on until the job ends."""
        record = self._supervision.record
        return read_log(record, task, follow=follow, is_live=lambda: not self._work.is_done or record.is_supervised())

    def wait(self) -> Result:
        """Return the result, or raise JobFailed if the job failed or was cancelled. Ctrl-C stops a job started here."""
        if (result := self._work.wait()).status != "running":
            return result
        if (result := self._await_record()).status == "running":
            raise CloudError(f"The job's supervisor has gone. To go on: {command_hint('attach', str(result.run))}")
        if error := recorded_error(result):
            raise error
        return result

    def cancel(self) -> Result:
        """Stop the job's tasks if they still run, and return its result, whatever that is."""
        self._supervision.cancel()
        with suppress(LauncherError):
            self._work.wait()
        result = self._supervision.result
        return self._await_record() if result.status == "running" else Result.of(result)

    def __repr__(self) -> str:
        result = self._latest()
        return f"<Job {result.job} of run {result.run}: {result.status}>"

    def _repr_html_(self) -> str:
        return result_tables(self._latest())

    def _latest(self) -> JobResult:
        """Return what this computer knows now. Of a detached job, only the record on disk knows the end."""
        with suppress(LauncherError):
            result = self._supervision.result
            stored = self._supervision.record.read() if result.status == "running" else None
            self._known = stored or result
        return self._known

    def _await_record(self) -> Result:
        record = self._supervision.record
        poll(lambda: not record.is_supervised(), math.inf, None, pause=0.2)
        return Result.of(record.read() or self._supervision.result)

    def _run(self) -> Result:
        try:
            return Result.of(self._supervision.run())
        except LauncherError as failure:
            if failure.result:
                failure.result = Result.of(failure.result)
            raise
        except Interrupted:
            # The caller who pressed Ctrl-C gets KeyboardInterrupt; this is for any later `wait`.
            if self._supervision.result.status == "running":
                return Result.of(self._supervision.result)
            error = JobCancelled()
            error.result = Result.of(self._supervision.result)
            raise error from None
        finally:
            result = self._supervision.result
            why = f". {result.failure.message}" if result.failure else ""
            self._progress(Phase(f"Job {result.job}: {result.status}{why}"))
            if billing := still_billing(result):
                self._progress(Alert(billing))
