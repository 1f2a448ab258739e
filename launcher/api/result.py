"""The result that users get: a job's record, with what it takes to show it and to read its logs."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, get_type_hints

from launcher.display.summaries import describe_outcome, result_tables
from launcher.errors import import_extra
from launcher.planning.plans import recorded_workload
from launcher.state.job_record import JobRecord
from launcher.state.logs import read_attempt
from launcher.state.result import JobResult, TaskResult
from launcher.workloads.logs import Step, step_in

if TYPE_CHECKING:
    import pandas


class Result(JobResult):
    """The outcome of a job, with the fields of `result.json` as attributes."""

    @classmethod
    def of(cls, record: JobResult) -> "Result":
        return cls(**vars(record))

    def steps(self) -> "pandas.DataFrame":
        """Return a row for each step line in the logs, of every task and attempt. Needs pandas."""
        import_extra("pandas", "steps()")
        import pandas

        columns = {"task": str, "attempt": int, **get_type_hints(Step)}
        return pandas.DataFrame(_step_rows(self) if self.tasks else [], columns=list(columns)).astype(columns)

    def __repr__(self) -> str:
        rate = f", {describe_outcome(self)}" if self.images_per_sec else ""
        why = f" ({self.failure.kind})" if self.failure else ""
        return f"<Result of job {self.job} of run {self.run}: {self.status}{why}{rate}>"

    def _repr_html_(self) -> str:
        return result_tables(self)


def _step_rows(result: JobResult) -> Iterator[tuple[object, ...]]:
    workload = recorded_workload(result)
    for attempt in range(1, result.attempts + 1):
        for task in result.tasks:
            reader = workload.reader(task.name)
            for step in filter(None, (step_in(line, reader) for line in _lines(result, attempt, task))):
                yield task.name, attempt, *step


def _lines(result: JobResult, attempt: int, task: TaskResult) -> Iterator[str]:
    record = JobRecord(str(result.run), str(result.job), Path(task.log).parents[2])
    if attempt < result.attempts and not record.log_path(attempt, task.name).exists():
        return iter(())  # Another computer followed that attempt, on a node that has gone.
    lines = read_attempt(record, attempt, task.name)
    # A log that is still being fetched may end in the middle of a number.
    return lines if task.log_complete else (line for line, _ in pairwise(lines))
