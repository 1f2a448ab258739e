"""The result that users get: a job's record, with what it takes to show it and to read its logs."""

from typing import TYPE_CHECKING

from launcher.display.steps import steps_frame
from launcher.display.tables import result_tables
from launcher.state.result import JobResult
from launcher.workloads.registry import view_of

if TYPE_CHECKING:
    import pandas


class Result(JobResult):
    """The outcome of a job, with the fields of `result.json` as attributes."""

    @classmethod
    def of(cls, record: JobResult) -> "Result":
        return cls(**vars(record))

    def steps(self) -> "pandas.DataFrame":
        """Return a row for each step line in the logs, of every task and attempt. Needs pandas."""
        return steps_frame(self)

    def __repr__(self) -> str:
        rate = "" if self.images_per_sec is None else f", {self.images_per_sec:.2f} {view_of(self).rate_name}"
        why = f" ({self.failure.kind})" if self.failure else ""
        return f"<Result of job {self.job} of run {self.run}: {self.status}{why}{rate}>"

    def _repr_html_(self) -> str:
        return result_tables(self)
