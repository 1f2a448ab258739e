"""The steps in a job's logs, as a DataFrame."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, get_type_hints

from launcher.errors import import_extra
from launcher.planning.plans import recorded_workload
from launcher.state.job_record import JobRecord
from launcher.state.logs import read_attempt
from launcher.state.result import JobResult, TaskResult
from launcher.workloads.logs import Step, step_in

if TYPE_CHECKING:
    import pandas


def steps_frame(result: JobResult) -> "pandas.DataFrame":
    import_extra("pandas", "steps()")
    import pandas

    columns = {"task": str, "attempt": int, **get_type_hints(Step)}
    return pandas.DataFrame(_rows(result), columns=list(columns)).astype(columns)


def _rows(result: JobResult) -> Iterator[tuple[object, ...]]:
    if not result.tasks:
        return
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
