"""The tasks of a check, and the rules that judge their records."""

import secrets
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

from launcher.errors import SettingsError
from launcher.payload.xids import READ_KERNEL_LOG
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import ContainerSettings, Settings
from launcher.settings.volumes import INSTANCE_STORE
from launcher.state.result import JobResult
from launcher.telemetry.gpu_queries import LIST_GPUS, RUN_QUERIES
from launcher.types import NEVER, Failure, Rates, Slot, Task, plural, split_name
from launcher.workloads.base import Placement, Preparation, Workload, payload_program, shell_argv
from launcher.workloads.check.all_reduce_rules import judge_all_reduce
from launcher.workloads.check.device_rules import ECC_QUERY, judge_devices
from launcher.workloads.check.link_rules import judge_links
from launcher.workloads.check.log import BAD_NODE, CheckLog
from launcher.workloads.check.node_rules import judge_nodes
from launcher.workloads.check.outcome import Outcome
from launcher.workloads.logs import ReadLog, Spans

PACKAGE = "launcher_check"
JOB_PYTHON = '"${LAUNCHER_TASK_PYTHON:?it was not found}"'
"""Not `python`, which would be another one if the job's is missing."""
TASK_SETTINGS_USED = ("device", "num_gpus")


class Check(Workload):
    def __init__(self, settings: Settings, gpus: int) -> None:
        task = settings.task
        wanted = 0 if task.device == "cpu" or not (gpus or task.device) else task.num_gpus or gpus or 1
        if wanted > gpus:
            raise SettingsError(f"Each worker has {plural(gpus, 'GPU')}, not {wanted}. Change --num_gpus or --device.")
        super().__init__(settings, wanted)
        self._readers: dict[str, CheckLog] = {}

    @property
    def summary(self) -> str:
        return "a check of the nodes and their links"

    @property
    def settings(self) -> dict[str, Any]:
        workers = self.given.run.num_workers
        cluster = {"num_workers": workers, "num_ps": len(self.slots) - workers}
        return {**cluster, "device": "gpu" if self.gpus else "cpu", "num_gpus": self.gpus or None}

    @property
    def slots(self) -> list[Slot]:
        """One on each node, the workers first. The check installs nothing, and takes each node as it is."""
        run = self.given.run
        needs = {"needs_image_setup": False, "may_listen": run.num_workers > 1}
        servers = [] if run.colocate_ps else run.ps_slots(**needs)
        workers = run.worker_slots(gpus=self.gpus, can_use_efa=not run.num_ps, **needs)
        return [*workers, *(replace(slot, kind="main") for slot in servers)]

    @property
    def commands(self) -> Sequence[str]:
        return self.given.job.setup  # So that a bare node gets a Python in which they can install PyTorch.

    @property
    def step_tasks(self) -> Sequence[str]:
        return ()

    def check(self) -> None:
        if refused := [name for name in changed_settings(self.given.task) if name not in TASK_SETTINGS_USED]:
            raise SettingsError(f"A check does not use {', '.join(refused)}. Leave that out.")

    def preparation(self) -> Preparation:
        scripts = {
            "list_gpus.sh": LIST_GPUS,
            "list_ecc.sh": shlex.join(["sh", "-c", RUN_QUERIES, "gpus", ECC_QUERY]),
            "kernel_log.sh": READ_KERNEL_LOG,
        }
        files = {f"{PACKAGE}/{name}": text.encode() for name, text in scripts.items()}
        return Preparation(files=payload_program("check", PACKAGE) | files, checks_gpus=True)

    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        self._readers = {}
        has_image = bool(self.given.of(ContainerSettings).image)
        token = {"LAUNCHER_CHECK_TOKEN": secrets.token_hex(16)}
        shared = {
            "addresses": ",".join(f"{placed.node.address}:{placed.port}" for placed in placements),
            "meet_at": ",".join(self._all_reduce_addresses(placements)),
            "instance_store": INSTANCE_STORE,
            "in_container": int(has_image or self.given.node_kind == "container"),
            "confined": int(not self.given.run.allow_open_ports),
        }
        tasks, sidecars = [], []
        for index, placed in enumerate(placements):
            node, gpus = placed.node, placed.slot.gpus
            flags = {**shared, "index": index, "gpus": gpus, "efa_interfaces": node.efa_interfaces}
            flags["baseline_gbit"] = node.hardware.get("baseline_gbit")
            if gpus and has_image and self.given.node_kind == "machine":
                flags["kernel_log"] = path = f"{node.folder}/{PACKAGE}/kernel-{placed.port}.log"
                sidecars.append(_copy_kernel_log(placed, path))
            words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
            command = f"exec {JOB_PYTHON} {shlex.join([f'{node.folder}/run_check.py', *words])}"
            tasks.append(placed.task(shell_argv(command, node.folder, node.address), secrets=token))
        return tasks + sidecars

    def reader(self, task: str) -> CheckLog:
        readers = self._readers
        # Before a launch, the task's name is its node's with a prefix.
        readers[task] = CheckLog(task, task.rpartition("_")[2], lambda: any(log.records for log in readers.values()))
        return readers[task]

    def rates(self, readers: Mapping[str, CheckLog]) -> Rates | Failure:
        return judge_logs(readers.values()).failure or Rates(None, {})

    def extend_result(self, result: JobResult, read_log: ReadLog, spans: Spans) -> JobResult:
        if result.status != "succeeded" and not (result.failure and result.failure.kind == BAD_NODE):
            return result  # The check was cut short, so what it lacks proves nothing.
        logs = [CheckLog(slot.name, slot.node) for slot in self.slots]
        for log in logs:
            for line in read_log(log.task):
                log.feed(line)
        outcome = judge_logs(logs)
        return replace(result, findings=outcome.findings, check=outcome.to_dict())

    def _all_reduce_addresses(self, placements: Sequence[Placement]) -> Iterator[str]:
        """Yield a second HOST:PORT for each worker. A lone worker's GPUs meet on loopback."""
        workers = placements[: self.given.run.num_workers]
        taken = {placed.port for placed in placements}
        ports = islice((port for port in count(min(taken)) if port not in taken), len(workers))
        for placed, port in zip(workers, ports, strict=True):
            yield f"{placed.node.address if len(workers) > 1 else '127.0.0.1'}:{port}"


def judge_logs(logs: Iterable[CheckLog]) -> Outcome:
    """Apply the rules to every node's records. Causes come first, so that no rule blames a node for a symptom."""
    outcome = Outcome(list(logs))
    judge_nodes(outcome)
    judge_links(outcome)
    judge_devices(outcome)
    judge_all_reduce(outcome)
    return outcome


def settling_task(name: str, placed: Placement) -> Task:
    """Return a task that ends once the node's disks are synced and the check's program has loaded."""
    node = placed.node
    command = f"sync; exec {JOB_PYTHON} {shlex.quote(f'{node.folder}/run_check.py')} --help >/dev/null"
    return Task(name=name, node=placed.slot.node, argv=shell_argv(command, node.folder, node.address), kind="main")


def _copy_kernel_log(placed: Placement, path: str) -> Task:
    """Return a task that runs outside the container, and writes the kernel's Xids to `path`."""
    script = f"{placed.node.folder}/{PACKAGE}/kernel_log.sh"
    argv = ("sh", "-c", 'sh "$0" >"$1.part"; mv "$1.part" "$1"', script, path)
    role, index = split_name(placed.slot.name)
    return Task(name=f"kernel_{role}/{index}", node=placed.slot.node, argv=argv, kind="sidecar", progress=NEVER)
