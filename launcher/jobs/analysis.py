"""Start each node's sampler, and make of its samples and the job's steps what they say about the job."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from launcher.jobs.transfer.s3_sync import setup_step_name
from launcher.planning.plans import Plan, recorded_workload
from launcher.state.job_record import JobRecord
from launcher.state.logs import LONGEST_LINE, read_attempt
from launcher.state.result import JobResult
from launcher.telemetry.copies import with_copies
from launcher.telemetry.findings import Watched, bottlenecks, gpu_trouble, nan_loss
from launcher.telemetry.samples import Sample, read_samples
from launcher.telemetry.usage import summarise
from launcher.types import NEVER, Finding, Task, split_name
from launcher.workloads.base import NodeFacts, Step, step_in
from launcher.workloads.triton.log import ClientLog

LARGEST_LOG = 32 * 2**20
"""A larger one is not read a second time for its steps."""
CLOCK_SLACK_SECONDS = 10


def sampler_tasks(plan: Plan, attempt: int, facts: Mapping[str, NodeFacts] | None) -> list[Task]:
    """Without the nodes' facts they can only be followed. A node without Python 3 has none."""
    tasks, telemetry = [], plan.settings.telemetry
    for node in plan.nodes if telemetry.telemetry else ():
        task = Task(name=setup_step_name("telemetry", node), node=node, argv=(), kind="sidecar", progress=NEVER)
        if not facts:
            tasks.append(task)
        elif python := facts[node].plain_python:
            folder, names = facts[node].folder, [slot.name for slot in plan.workload.slots if slot.node == node]
            arguments = (f"{folder}/attempt-{attempt}", str(telemetry.sample_seconds), *names)
            tasks.append(replace(task, argv=(python, "-I", "-S", f"{folder}/sampler.py", *arguments)))
    return tasks


class Recording:
    """The last attempt of a job, from the files in its record's folder. What is missing there is left out."""

    def __init__(self, record: JobRecord, result: JobResult) -> None:
        self._record = record
        self._result = result
        self._first_samples = list(self._read(result.tasks[0].node))

    def samples(self, node: str) -> list[Sample]:
        """By the first node's clock, if this node's is far from that."""
        if node == self._result.tasks[0].node:
            return self._first_samples
        samples = list(self._read(node))
        ahead = samples[0]["time"] - self._first_samples[0]["time"] if samples and self._first_samples else 0
        is_off = abs(ahead) > CLOCK_SLACK_SECONDS
        return [{**each, "time": each["time"] - ahead} for each in samples] if is_off else samples

    def gpus(self, node: str) -> list[int]:
        """The numbers of those that the job used."""
        return [gpu["number"] for gpu in self._result.hardware.get(node, {}).get("gpus", [])]

    def steps(self, task: str) -> Iterator[tuple[float | None, Step]]:
        """Each with its time."""
        node = next(each.node for each in self._result.tasks if each.name == task)
        marks = [mark for sample in self.samples(node) for mark in sample.get("logs", {}).get(task, [])]
        reader, path = recorded_workload(self._result).reader(task), self._record.log_path(self._result.attempts, task)
        with suppress(OSError), path.open("rb") as log:
            is_readable = path.stat().st_size <= LARGEST_LOG
            while is_readable and (line := log.readline(LONGEST_LINE)):
                if step := step_in(line.decode(errors="replace").rstrip("\r\n"), reader):
                    place = bisect_left(marks, log.tell(), key=lambda mark: mark[1])
                    yield marks[place][0] if place < len(marks) else None, step

    def _read(self, node: str) -> Iterator[Sample]:
        return read_samples(self._record.log_path(self._result.attempts, setup_step_name("telemetry", node)))


def assessed(record: JobRecord, result: JobResult, thermal_threshold: float) -> JobResult:
    """With its telemetry summed up and its findings. Samples that make no sense must not cost a job its result."""
    if result.tasks and isinstance(reader := recorded_workload(result).reader(result.tasks[0].name), ClientLog):
        for line in read_attempt(record, result.attempts, result.tasks[0].name):
            reader.feed(line)
        result = replace(result, measurements=reader.measurements)
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        return _assessed(record, result, thermal_threshold) if result.tasks else result
    return result


def _assessed(record: JobRecord, result: JobResult, thermal_threshold: float) -> JobResult:
    recording, is_command = Recording(record, result), bool(result.settings.get("command"))
    copies = [task.name for task in result.tasks if split_name(task.name)[0] == "copy"]
    has_steps = not is_command or result.settings.get("metric")
    steps = {name: list(recording.steps(name)) for name in copies or [result.tasks[0].name] if has_steps}
    spans = [(times[0], times[-1]) for each in steps.values() if (times := [time for time, _ in each if time])]
    findings: list[Finding] = []
    nodes = []
    for node in result.nodes:
        name, samples = node["name"], recording.samples(node["name"])[1:]
        timed = _between(samples, min(spans)[0], max(end for _, end in spans)) if spans else []
        usage = summarise(timed or samples, recording.gpus(name))
        if not usage.gpus:  # A costly tool may not have been asked during a short job's steps.
            readings = [each for each in samples if each["gpus"]][-1:]
            usage = replace(usage, gpus=summarise(readings, recording.gpus(name)).gpus)
        findings += gpu_trouble(name, usage.gpus, thermal_threshold)
        if samples:
            result = replace(result, telemetry={**result.telemetry, name: {**asdict(usage), "is_timed": bool(timed)}})
        if timed:
            address, hardware = node.get("private_address"), result.hardware.get(name, {})
            nodes.append(Watched(name=name, usage=usage, address=address, hardware=hardware))
    rates = {task.name: task.images_per_sec for task in result.tasks if task.images_per_sec}
    findings += bottlenecks(nodes, {} if copies or is_command else rates)
    for name, each in {} if is_command else steps.items():
        findings += nan_loss(name, ((step.step, step.loss) for _, step in each))
    if copies and result.images_per_sec:
        result = with_copies(result, spans)
        findings += result.findings
    return replace(result, findings=findings)


def _between(samples: Sequence[Sample], start: float, end: float) -> list[Sample]:
    """A sample covers the time since the one before, so the first is left out."""
    return [each for each in samples if start <= each["time"] <= end][1:]
