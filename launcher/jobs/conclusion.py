"""The one way that a job gets its final status: from its supervisor, from its logs, or when it is given up."""

from dataclasses import replace
from typing import Literal

from launcher.errors import JobCancelled, JobFailed
from launcher.jobs.analysis import analyze
from launcher.jobs.judge import ObservedTask, judge
from launcher.planning.plans import recorded_workload
from launcher.settings.groups import TelemetrySettings
from launcher.state.job_record import JobRecord
from launcher.state.logs import read_attempt
from launcher.state.result import JobResult
from launcher.types import Failure, Rates
from launcher.workloads.rates import with_rates

Outcome = Rates | Failure | Literal["cancelled", "interrupted"]


def with_outcome(result: JobResult, outcome: Outcome) -> JobResult:
    """Return the result with its final status, reading no file."""
    result = replace(result, activity=None, activity_began=0)
    if isinstance(outcome, Rates):
        return with_rates(result, outcome)
    if isinstance(outcome, Failure):
        return replace(result, status="failed", failure=outcome)
    return replace(result, status=outcome)


def conclude(record: JobRecord, result: JobResult, outcome: Outcome, threshold: float | None = None) -> JobResult:
    """Return the result with its final status and its analysis. The thermal `threshold` defaults to the stored one."""
    if threshold is None:
        threshold = (record.read_launch() or {}).get("thermal_threshold", TelemetrySettings.thermal_threshold)
    return analyze(record, with_outcome(result, outcome), threshold)


def conclude_abandoned(record: JobRecord, result: JobResult, outcome: Outcome) -> None:
    """Store the end of a job that nobody can take over, unless its record has changed. It may raise RunBusy."""
    with record.lock():
        if record.read() == result:
            record.write(conclude(record, result, outcome))


def outcome_in_logs(record: JobRecord, result: JobResult) -> Outcome:
    """Return how a job ended that had no supervisor, by its exit codes and local logs."""
    workload = recorded_workload(result)
    readers = {slot.name: workload.reader(slot.name) for slot in workload.slots if slot.kind == "main"}
    mains = [
        ObservedTask(name=task.name, kind="main", reader=readers[task.name], ended=True, exit_code=task.exit_code)
        for task in result.tasks
        if task.name in readers
    ]
    for task in mains:
        if task.succeeded:  # Only a success needs the logs.
            for line in read_attempt(record, result.attempts, task.name):
                task.reader.feed(line)
    return workload.rates(readers) if judge(mains).state == "succeeded" else "interrupted"


def recorded_error(result: JobResult) -> JobFailed | None:
    """Return the error to raise for a job that has ended, unless it succeeded."""
    if result.status == "succeeded":
        return None
    ended = Failure("cancelled", None, f"The job was {result.status}.")
    error = JobFailed(result.failure) if result.failure else JobCancelled(ended)
    error.result = result
    return error
