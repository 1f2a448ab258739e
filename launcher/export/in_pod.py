"""What an exported pod runs: it prepares itself, runs its tasks, and ends when the coordinator has a result."""

import json
import math
import os
import select
import socket
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from launcher.errors import JobFailed, LauncherError
from launcher.export import coordinator
from launcher.jobs.judge import Timeouts
from launcher.jobs.prepare.node_probe import NodeProbe
from launcher.providers.kubernetes.manifests import SCRATCH
from launcher.settings.groups import COMMON_GROUPS, JobSettings, Settings
from launcher.state.identity import tuning_of, variable_digests
from launcher.state.lines import LONGEST_LINE, LineSplitter
from launcher.state.result import RESULT_MARK, JobResult, parse_result
from launcher.types import Failure, Task, gpus_seen, rate_name
from launcher.workloads.base import SourcePatch, shell_argv
from launcher.workloads.registry import WORKLOADS, create_workload

FOLDER = Path(SCRATCH, "jobs", "export")


class Pod:
    """`order` is what export/bundle.py has put into $EXPORTED_JOB."""

    def __init__(self, order: Mapping[str, Any]) -> None:
        self._order = order
        groups = (*COMMON_GROUPS, *WORKLOADS[order["settings"].get("workload", JobSettings.workload)].settings)
        self._settings = Settings.build(groups, order["settings"], "container")
        self._workload = create_workload(self._settings, order["gpus"])
        self._node = f"{order['role']}/{os.environ['JOB_COMPLETION_INDEX']}"
        self._address = os.environ["POD_IP"]
        self._sending = threading.Lock()

    def run(self) -> JobResult:
        host = self._order["coordinator"]
        if self._node == self._workload.slots[0].node:
            self._start_coordinator()
            host = "127.0.0.1"
        self._connection = _connect(host, coordinator.PORT, self._settings.job.start_timeout)
        self._send(node=self._node)
        self._in_background(self._prepare)
        for message in coordinator.messages(self._connection):
            if "result" in message:
                return parse_result(message["result"])
            task = Task(**message["start"])
            self._in_background(self._run_task, task)
            if task.port:
                self._in_background(self._await_port, task.name, task.port)
        raise LauncherError(f"The job's first pod, {host}, has gone. To see why: kubectl describe pods")

    def _start_coordinator(self) -> None:
        planned = coordinator.planned_result(self._workload, self._settings.run.run, self._order["cell"])
        env = [(name, os.environ[name]) for name in self._order["env"]]
        inputs: Any = {**self._order["inputs"], "env": variable_digests(env)}
        planned = replace(planned, tuning=tuning_of(env), inputs=inputs)
        timeouts = Timeouts(self._settings.job.start_timeout, self._settings.job.stall_timeout)
        supervisor = coordinator.Coordinator(self._workload, timeouts, planned)
        server = socket.create_server(("", coordinator.PORT), backlog=len(self._workload.slots))
        threading.Thread(target=supervisor.run, args=[server], daemon=True).start()

    def _send(self, **message: Any) -> None:
        with self._sending:
            coordinator.send(self._connection, **message)

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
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
        programs = {file.name: file.read_bytes() for file in files("launcher.payload").iterdir() if file.is_file()}
        for name, content in {**programs, **preparation.files}.items():
            _write(FOLDER / name, content)
        for upload in self._order["uploads"]:
            _unpack(**upload)
        for script in self._settings.job.setup:
            if subprocess.call(shell_argv(script, str(FOLDER), self._address)):
                raise JobFailed(Failure("setup_failed", self._node, f"The setup failed. See the log of {self._node}."))
        if preparation.patch:
            _patch(preparation.patch)
        gpus = gpus_seen(self._workload.slots, self._node)
        probe = NodeProbe(
            node=self._node, kind="pod", address=self._address, folder=str(FOLDER), gpus=gpus, preparation=preparation
        )
        env = {**os.environ, "job_python": sys.executable}
        seconds = self._settings.job.start_timeout
        done = subprocess.run(["sh", "-c", probe.script], env=env, capture_output=True, timeout=seconds)
        self._send(facts=asdict(probe.facts(done.returncode, done.stdout, done.stderr.decode(errors="replace"))))

    def _await_port(self, task: str, port: int) -> None:
        _connect(self._address, port, math.inf).close()
        self._send(task=task, port_open=True)

    def _run_task(self, task: Task) -> None:
        def forward(lines: list[str], size: int) -> None:
            with self._sending:  # Whole lines, since the pod's tasks share one log.
                print("".join(f"{line}\n" for line in lines).replace("\r", "\n"), end="", flush=True)
            self._send(task=task.name, lines=lines, size=size)

        env = {**os.environ, **task.env, "LAUNCHER_TASK_TOKEN": f"export/export/attempt-1/{task.name}"}
        process = subprocess.Popen(task.argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        splitter = LineSplitter()
        for data in _output_of(process):
            forward(splitter.feed(data), len(data))
        forward(splitter.finish(), 0)
        code = process.wait()
        self._send(task=task.name, exit=code if code >= 0 else 128 - code)


def _output_of(process: "subprocess.Popen[bytes]") -> Iterator[bytes]:
    """Yield the output until the process has exited, even if a child that it left behind keeps the pipe open."""
    assert process.stdout
    while True:
        has_exited = process.poll() is not None
        if select.select([process.stdout], [], [], 0.1)[0]:
            if not (data := os.read(process.stdout.fileno(), LONGEST_LINE)):
                return
            yield data
        elif has_exited:
            return


def _connect(host: str, port: int, seconds: float) -> socket.socket:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            connection = socket.create_connection((host, port), timeout=5)
            connection.settimeout(None)
            return connection
        time.sleep(0.2)
    raise JobFailed(Failure("hang_waiting_for_peer", None, f"{host}:{port} did not answer within --start_timeout."))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _unpack(prefix: str, target: str) -> None:
    """Unpack one upload from the archive that this program runs from."""
    destination = Path.home() / Path(target).expanduser()
    is_folder = target.endswith("/") or destination.is_dir()
    with zipfile.ZipFile(sys.argv[0]) as archive:
        for member in (member for member in archive.infolist() if member.filename.startswith(prefix)):
            path = destination / member.filename.removeprefix(prefix) if is_folder else destination
            _write(path, archive.read(member))
            path.chmod(member.external_attr >> 16)


def _patch(patch: SourcePatch) -> None:
    folder = Path(patch.folder).expanduser()
    if not (folder / patch.entry_point).is_file():
        message = f"There is no {folder / patch.entry_point} in the image.\n{patch.if_missing}"
        raise JobFailed(Failure("fatal_environment_error", None, message))
    for path in folder.rglob("*.py"):
        with suppress(SyntaxError):
            fixed, rules = patch.fix(path.read_bytes(), str(path.relative_to(folder)))
            if rules:
                path.write_bytes(fixed)


def main() -> None:
    try:
        result = Pod(json.loads(os.environ["EXPORTED_JOB"])).run()
    except LauncherError as error:
        sys.exit(f"Error: {error}")
    rate = f", {rate_name(result.unit)} {result.throughput}" if result.throughput else ""
    lines = [f"{RESULT_MARK}{json.dumps(result.to_dict())}", f"Job {result.job}: {result.status}{rate}"]
    if result.failure:
        lines.append(str(result.failure))
    lines += [finding.message for finding in result.findings]
    print("\n" + "\n".join(lines), flush=True)
    os._exit(int(result.status != "succeeded"))  # The container's end stops the tasks.
