"""The result that users get: a job's record, with what it takes to show it and to read its logs."""

import math
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.display.summaries import describe_outcome, result_tables
from launcher.errors import import_extra
from launcher.planning.plans import recorded_workload
from launcher.state.job_record import JobRecord
from launcher.state.logs import read_attempt
from launcher.state.result import JobResult, TaskResult
from launcher.types import counts_images

if TYPE_CHECKING:
    import pandas

STEP_COLUMNS = {
    "task": str,
    "attempt": int,
    **dict.fromkeys(["step", "images_per_sec", "uncertainty", "jitter", "loss", "throughput"], float),
    "unit": object,
}


class Result(JobResult):
    """The outcome of a job, with the fields of `result.json` as attributes."""

    @classmethod
    def of(cls, record: JobResult) -> "Result":
        return cls(**vars(record))

    def steps(self) -> "pandas.DataFrame":
        """Return a row for each step line in the logs, of every task and attempt. Needs pandas."""
        import_extra("pandas", "steps()")
        import pandas

        frame = pandas.DataFrame(_step_rows(self) if self.tasks else [], columns=list(STEP_COLUMNS))
        return frame.astype({**STEP_COLUMNS, "step": float if frame["step"].isna().any() else int})

    def __repr__(self) -> str:
        rate = f", {describe_outcome(self)}" if self.throughput else ""
        why = f" ({self.failure.kind})" if self.failure else ""
        return f"<Result of job {self.job} of run {self.run}: {self.status}{why}{rate}>"

    def _repr_html_(self) -> str:
        return result_tables(self)


def _step_rows(result: JobResult) -> Iterator[tuple[object, ...]]:
    workload = recorded_workload(result)
    for attempt in range(1, result.attempts + 1):
        for task in result.tasks:
            reader, lines = workload.reader(task.name), _lines(result, attempt, task)
            while batch := list(islice(lines, 100)):
                for number, rate, uncertainty, jitter, loss, unit in reader.read_steps(batch):
                    images = rate if counts_images(unit) else math.nan
                    yield task.name, attempt, number, images, uncertainty, jitter, loss, rate, unit


def _lines(result: JobResult, attempt: int, task: TaskResult) -> Iterator[str]:
    record = JobRecord(str(result.run), str(result.job), Path(task.log).parents[2])
    if attempt < result.attempts and not record.log_path(attempt, task.name).exists():
        return iter(())  # Another computer followed that attempt, on a node that has gone.
    lines = read_attempt(record, attempt, task.name)
    # A log that is still being fetched may end in the middle of a number.
    return lines if task.log_complete else (line for line, _ in pairwise(lines))
