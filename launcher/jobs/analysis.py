"""Start each node's sampler, and turn its samples and the job's steps into telemetry and findings."""

import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from launcher.errors import SettingsError
from launcher.jobs.transfer.s3_sync import setup_step_name
from launcher.planning.plans import Plan, recorded_workload
from launcher.state.job_record import JobRecord
from launcher.state.lines import whole_lines
from launcher.state.logs import read_attempt
from launcher.state.result import JobResult, NodeUsage
from launcher.telemetry.fabric import FabricLog
from launcher.telemetry.findings import bad_loss, bottlenecks, hot_or_throttled
from launcher.telemetry.nodes import timed_nodes, workers_by_machine
from launcher.telemetry.samples import Sample, read_samples
from launcher.telemetry.usage import node_usage
from launcher.types import NEVER, Finding, Task
from launcher.workloads.base import NodeFacts
from launcher.workloads.logs import Step

MOST_BYTES_AT_ONE_TIME = 64 * 1024
"""Of a flood, only the last steps before each sample are read again."""
LARGEST_LOG = 32 * 2**20
"""Up to this size, a log that reports a loss is read whole, because any step may have a NaN."""
TAIL_BYTES = 2**20
CLOCK_SLACK_SECONDS = 10


def sampler_tasks(plan: Plan, attempt: int, facts: Mapping[str, NodeFacts]) -> list[Task]:
    """Return a sampler for each node that has Python 3. Without the nodes' facts, they can only be followed."""
    tasks, telemetry, slots = [], plan.settings.telemetry, plan.workload.slots
    if not telemetry.telemetry:
        return []
    for node in plan.nodes:
        name = setup_step_name("telemetry", node)
        task = Task(name=name, node=node, argv=(), kind="sidecar", progress=NEVER, can_wait=True)
        if not facts:
            tasks.append(task)
        elif python := facts[node].plain_python:
            folder, names = facts[node].folder, [slot.name for slot in slots if slot.node == node]
            arguments = (f"{folder}/attempt-{attempt}", str(telemetry.sample_seconds), *names)
            tasks.append(replace(task, argv=(python, "-I", "-S", f"{folder}/sampler.py", *arguments)))
    return tasks


class AttemptLogs:
    """Reads the logs of a job's last attempt, from its record's folder. What is missing there is left out."""

    def __init__(self, record: JobRecord, result: JobResult) -> None:
        self._record = record
        self._result = result

    def samples(self, node: str) -> list[Sample]:
        """Return a node's samples, by the first node's clock if its own is far from that."""
        samples, first = list(self._read(node)), next(self._read(self._result.tasks[0].node), None)
        ahead = samples[0].time - first.time if samples and first else 0
        if abs(ahead) > CLOCK_SLACK_SECONDS:
            return [sample.shifted(-ahead) for sample in samples]
        return samples

    def gpus(self, node: str) -> list[int]:
        """Return the numbers of the node's GPUs that the job used."""
        return [gpu["number"] for gpu in self._result.hardware.get(node, {}).get("gpus", [])]

    def lines(self, task: str) -> Iterator[str]:
        with suppress(SettingsError):
            yield from read_attempt(self._record, self._result.attempts, task)

    def steps(self, name: str) -> Iterator[tuple[float | None, Step]]:
        """Yield a task's steps, each with its time if that is known."""
        samples = (sample for task in self._result.tasks if task.name == name for sample in self.samples(task.node))
        marks: list[tuple[float | None, int]] = [mark for sample in samples for mark in sample.logs.get(name, [])]
        workload, path = recorded_workload(self._result), self._record.log_path(self._result.attempts, name)
        reader, unread = workload.reader(name), b""
        with suppress(OSError), path.open("rb") as log:
            whole_size = path.stat().st_size
            is_read_whole = workload.reports_loss and whole_size <= LARGEST_LOG
            for time, size in [*marks, (None, whole_size)]:
                if size - log.tell() > MOST_BYTES_AT_ONE_TIME and not is_read_whole:
                    log.seek(size - MOST_BYTES_AT_ONE_TIME)
                    log.readline(size - log.tell())
                    unread = b""
                while size > log.tell() and (data := log.read(min(size - log.tell(), MOST_BYTES_AT_ONE_TIME))):
                    lines, unread = whole_lines(unread + data)
                    yield from ((time, step) for step in reader.read_steps(lines))

    def latest_step(self) -> Step | None:
        """Return the last step in the end of the logs so far, if there is one."""
        with suppress(OSError, SettingsError):
            workload = recorded_workload(self._result)
            for name in workload.step_tasks:
                with self._record.log_path(self._result.attempts, name).open("rb") as log:
                    skipped = log.seek(max(log.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
                    data = log.read()
                lines = whole_lines(data)[0][1 if skipped else 0 :]
                if steps := workload.reader(name).read_steps(lines):
                    return steps[-1]
        return None

    def socket_fallback(self) -> Finding | None:
        """Return the finding of the first task whose log so far proves that NCCL does not use its node's EFA."""
        for task in self._result.tasks:
            with suppress(OSError), self._record.log_path(self._result.attempts, task.name).open("rb") as log:
                if finding := FabricLog(task.name).read(log):
                    return finding
        return None

    def _read(self, node: str) -> Iterator[Sample]:
        return read_samples(self._record.log_path(self._result.attempts, setup_step_name("telemetry", node)))


def analyze(record: JobRecord, result: JobResult, thermal_threshold: float) -> JobResult:
    """Return the result of a job that has ended with its telemetry, its findings and its workload's own parts.

    This never raises, because the caller has yet to store the result and end the nodes. A bug becomes a finding.
    """
    if not result.tasks:
        return result
    result = replace(result, findings=[])
    logs = AttemptLogs(record, result)
    findings: list[Finding] = []
    spans: list[tuple[float, float]] = []
    with _bug_as_finding(findings, result):
        if fallback := logs.socket_fallback():  # It comes first, because it may explain all the others.
            findings.append(fallback)
        workload = recorded_workload(result)
        steps = {name: list(logs.steps(name)) for name in workload.step_tasks}
        spans = [(times[0], times[-1]) for own in steps.values() if (times := [time for time, _ in own if time])]
        result = replace(result, telemetry=_usage(logs, result, spans))
        for name, usage in result.telemetry.items():
            findings += hot_or_throttled(name, usage["gpus"], thermal_threshold)
        rates = {task.name: task.throughput for task in result.tasks if task.throughput}
        comparable_rates = rates if workload.has_comparable_rates else {}
        findings += bottlenecks(timed_nodes(result), comparable_rates, workers_by_machine(result))
        if workload.reports_loss:
            for name, own in steps.items():
                findings += bad_loss(name, ((step.step or 0, step.loss) for _, step in own))
    with _bug_as_finding(findings, result):  # By itself, so that a bug above costs no measurements.
        result = recorded_workload(result).extend_result(result, logs.lines, spans)
    return replace(result, findings=[*findings, *result.findings])


@contextmanager
def _bug_as_finding(findings: list[Finding], result: JobResult) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The error's text is left out, because it may quote a log and so hold a secret.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        bug = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        message = f"A bug in the launcher cut the analysis of this job short ({bug}). The job itself is not affected."
        findings.append(Finding("internal_error", result.tasks[0].name, message))


def _usage(logs: AttemptLogs, result: JobResult, spans: Sequence[tuple[float, float]]) -> dict[str, NodeUsage]:
    steps = min((first for first, _ in spans), default=0), max((last for _, last in spans), default=0)
    usage = {}
    for name in (node["name"] for node in result.nodes):
        if samples := logs.samples(name)[1:]:  # The log's first line has no readings.
            usage[name] = node_usage(samples, steps, logs.gpus(name))
    return usage
