"""What an exported pod runs: it gets itself ready, runs its tasks, and ends when the referee has a result."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from launcher.errors import JobFailed, LauncherError
from launcher.export import coordinator
from launcher.jobs.prepare.node_probe import NodeProbe
from launcher.providers.kubernetes.manifests import SCRATCH
from launcher.settings.groups import COMMON_GROUPS, JobSettings, Settings
from launcher.state.result import RESULT_MARK, JobResult, parse_result, rate_name, tuning_of
from launcher.types import Failure, Task, gpus_seen
from launcher.workloads.base import NodeFacts, Placement, SourcePatch
from launcher.workloads.command.workload import shell_argv
from launcher.workloads.registry import WORKLOADS, create_workload

FOLDER = Path(SCRATCH, "jobs", "export")
LONGEST_LINE = 64 * 1024


class Pod:
    def __init__(self, order: Mapping[str, Any]) -> None:
        self._order = order
        groups = (*COMMON_GROUPS, *WORKLOADS[order["settings"].get("workload", JobSettings.workload)].settings)
        self._settings = Settings.build(groups, order["settings"], "container")
        self._workload = create_workload(self._settings, order["gpus"])
        self._node = f"{order['role']}/{os.environ['JOB_COMPLETION_INDEX']}"
        self._address = os.environ["POD_IP"]
        self._sending = threading.Lock()

    def run(self) -> JobResult:
        host = self._order["referee"]
        if self._node == self._workload.slots[0].node:
            unrun = coordinator.unrun(self._workload, self._settings.run.run, self._order["cell"])
            tuning = tuning_of((name, os.environ[name]) for name in self._order["env"])
            judge = coordinator.Coordinator(self._workload, self._settings.job, replace(unrun, tuning=tuning))
            threading.Thread(target=judge.run, daemon=True).start()
            host = "127.0.0.1"
        self._link = _call(host, coordinator.PORT, self._settings.job.start_timeout)
        self._send(node=self._node)
        self._begin(self._prepare)
        for message in coordinator.messages(self._link):
            if "result" in message:
                return parse_result(message["result"])
            self._begin(self._start_tasks, {node: NodeFacts(**each) for node, each in message["facts"].items()})
        raise LauncherError(f"The job's first pod, {host}, has gone. To see why: kubectl describe pods")

    def _send(self, **message: Any) -> None:
        with self._sending:
            coordinator.send(self._link, **message)

    def _begin(self, work: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except LauncherError as error:
                self._send(failure=asdict(error.failure))
            except Exception as error:
                self._send(failure=asdict(Failure("node_error", self._node, f"On {self._node}: {error!r}")))

        threading.Thread(target=guarded, daemon=True).start()

    def _prepare(self) -> None:
        preparation = self._workload.preparation()
        programs = {each.name: each.read_bytes() for each in files("launcher.payload").iterdir() if each.is_file()}
        for name, content in {**programs, **preparation.files}.items():
            _write(FOLDER / name, content)
        for upload in self._order["uploads"]:
            _unpack(**upload)
        for script in self._settings.job.setup:
            if subprocess.call(shell_argv(script, str(FOLDER), self._address)):
                raise JobFailed(Failure("setup_failed", self._node, f"The setup failed. See the log of {self._node}."))
        if preparation.patch:
            _mend(preparation.patch)
        gpus = gpus_seen(self._workload.slots, self._node)
        look = NodeProbe(
            node=self._node, kind="pod", address=self._address, folder=str(FOLDER), gpus=gpus, preparation=preparation
        )
        env, seconds = {**os.environ, "job_python": sys.executable}, self._settings.job.start_timeout
        done = subprocess.run(["sh", "-c", look.script], env=env, capture_output=True, timeout=seconds)
        self._send(facts=asdict(look.facts(done.returncode, done.stdout, done.stderr.decode(errors="replace"))))

    def _start_tasks(self, facts: Mapping[str, NodeFacts]) -> None:
        slots = enumerate(self._workload.slots, coordinator.PORT + 1)
        tasks = self._workload.tasks([Placement(slot=slot, node=facts[slot.node], port=port) for port, slot in slots])
        for task in (each for each in tasks if each.node == self._node):
            awaited = [(facts[each.node].address, each.port) for each in tasks if each.name in task.after]
            self._begin(self._run_task, task, awaited)

    def _run_task(self, task: Task, awaited: list[tuple[str, int]]) -> None:
        for address, port in awaited:
            _call(address, port, self._settings.job.start_timeout).close()
        env = {**os.environ, **task.env, "LAUNCHER_TASK_TOKEN": f"export/export/attempt-1/{task.name}"}
        with subprocess.Popen(task.argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            assert process.stdout
            while data := process.stdout.readline(LONGEST_LINE):
                for line in data.decode(errors="replace").splitlines():
                    with self._sending:
                        print(line, flush=True)
                    self._send(task=task.name, line=line)
        code = process.returncode
        self._send(task=task.name, exit=code if code >= 0 else 128 - code)


def _call(host: str, port: int, seconds: float) -> socket.socket:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            link = socket.create_connection((host, port), timeout=5)
            link.settimeout(None)
            return link
        time.sleep(0.2)
    raise JobFailed(Failure("hang_waiting_for_peer", None, f"{host}:{port} did not answer within --start_timeout."))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _unpack(prefix: str, target: str) -> None:
    place = Path.home() / Path(target).expanduser()
    is_folder = target.endswith("/") or place.is_dir()
    with zipfile.ZipFile(sys.argv[0]) as archive:
        for member in (each for each in archive.infolist() if each.filename.startswith(prefix)):
            _write(path := place / member.filename.removeprefix(prefix) if is_folder else place, archive.read(member))
            path.chmod(member.external_attr >> 16)


def _mend(patch: SourcePatch) -> None:
    folder = Path(patch.folder).expanduser()
    if not (folder / patch.entry_point).is_file():
        message = f"There is no {folder / patch.entry_point} in the image.\n{patch.if_missing}"
        raise JobFailed(Failure("fatal_environment_error", None, message))
    for path in folder.rglob("*.py"):
        with suppress(SyntaxError):
            mended, rules = patch.mend(path.read_bytes(), str(path.relative_to(folder)))
            if rules:
                path.write_bytes(mended)


def main() -> None:
    try:
        result = Pod(json.loads(os.environ["EXPORTED_JOB"])).run()
    except LauncherError as error:
        sys.exit(f"Error: {error}")
    rate = f", {rate_name(result)} {result.images_per_sec}" if result.images_per_sec else ""
    verdict = [f"Job {result.job}: {result.status}{rate}", result.failure, *(each.message for each in result.findings)]
    lines = [f"{RESULT_MARK}{json.dumps(result.to_dict())}", *map(str, filter(None, verdict))]
    print("\n" + "\n".join(lines), flush=True)
    os._exit(int(result.status != "succeeded"))  # The container's end stops the tasks.
