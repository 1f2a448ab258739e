"""Each node is a folder under LAUNCHER_HOME, and its tasks are processes on this computer."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil

from launcher.errors import DamagedFile, SettingsError
from launcher.events import Alert
from launcher.providers.base import Acquired, Provider, ProviderPlan, TaskNetwork, node_names, reporting_created
from launcher.remote.container import remove_prepared_image
from launcher.remote.job_folder import cancel_jobs, node_folder
from launcher.remote.process import ProcessShell
from launcher.remote.shell import Shell, stand_in_node
from launcher.settings.volumes import check_machine_volumes
from launcher.state.home import launcher_home, read_document, write_document
from launcher.state.job_record import JobRecord
from launcher.state.locations import Location
from launcher.telemetry.gpu_list import list_gpus
from launcher.telemetry.gpu_tools import GPU_VARIABLES, chosen_gpus
from launcher.types import Node, Slot, plural, short_digest, split_name

SHARED_LIBRARIES_MIB = 300
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class LocalProvider(Provider):
    def location(self) -> Location:
        return Location(description="on this computer", settings={"provider": "local", "owner": self.owner})

    def gpus_per_worker(self) -> int:
        gpus, problem = self._visible_gpus
        task = self._settings.task
        if problem and task.device != "cpu":
            text = f"The GPUs of this computer cannot be listed ({problem})."
            if task.device or task.gpu_fraction:
                raise SettingsError(f"{text}\nFix its driver, or measure the CPUs on purpose with --device=cpu.")
            self._report(Alert(f"{text} The job counts on none."))
        return len(gpus) // self._settings.run.num_workers

    def plan(self, slots: Sequence[Slot]) -> ProviderPlan:
        check_machine_volumes(self._settings, [], "--provider=local")
        needed = SHARED_LIBRARIES_MIB + sum(slot.memory_mib for slot in slots)
        if needed > (available := _available_memory_mib()):
            raise SettingsError(
                f"This job's {plural(len(slots), 'task')} would need at least {needed / 1024:.1f} GiB of memory, "
                f"but {available / 1024:.1f} GiB is available.\nLower --num_workers, --num_ps or --batch_size."
            )
        existing = {node.name: node for node in self.own_nodes()}
        reused = [existing.pop(name) for name in node_names(slots) if name in existing]
        return ProviderPlan(slots=slots, reused=reused, spare=list(existing.values()))

    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        nodes = {node.name: node for node in self.own_nodes()}
        names = node_names(plan.slots)
        created: list[Node] = []
        with reporting_created(created.copy):
            for name in names:
                if name not in nodes:
                    nodes[name] = self._create(name)
                    created.append(nodes[name])
        return Acquired([nodes[name] for name in names], created)

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        if key_name:
            return []
        nodes = [node for path in launcher_home().glob("local/*/node.json") if (node := _read_node(path))]
        return [node for node in nodes if run in (None, node.run)]

    def release(self, nodes: Sequence[Node]) -> None:
        present = [node for node in nodes if _folder(node.id).is_dir()]
        cancel_jobs([self.shell(node) for node in present])
        for node in present:
            folder = _folder(node.id)
            remove_prepared_image(self.shell(node), node_folder(node))
            try:
                (folder / "node.json").unlink(missing_ok=True)
            except OSError as error:
                stays = f"it stays listed because {folder} cannot be removed: {error.strerror}"
                self._report(Alert(f"The tasks of {node.name} are stopped, but {stays}."))
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def shell(self, node: Node, gpus: int = 0) -> ProcessShell:
        # Without the login's id, tasks stay in it: the launcher does not make this computer's user linger.
        env = {name: value for name, value in self._environment().items() if name != "XDG_SESSION_ID"}
        if gpus:
            first = split_name(node.name)[1] * gpus
            visible, _ = self._visible_gpus
            env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[first : first + gpus])
            env.pop("HIP_VISIBLE_DEVICES", None)  # On AMD GPUs it would override the worker's share.
        return ProcessShell(node, _folder(node.id), env)

    @contextmanager
    def task_network(self, plan: ProviderPlan) -> Iterator[TaskNetwork]:
        if not any(slot.listens for slot in plan.slots):
            yield TaskNetwork(is_port_free=port_is_free)
            return
        with _private_network() as prefix:
            confines = prefix is None and not self._settings.run.allow_open_ports
            if prefix is None and not confines:
                risk = "TensorFlow's servers will listen on every interface and take orders from anyone"
                self._report(Alert(f"With --allow_open_ports, {risk}: stay behind a firewall."))
            yield TaskNetwork(prefix=prefix or (), confines_servers=confines, is_port_free=port_is_free)

    @cached_property
    def _visible_gpus(self) -> tuple[list[str], str | None]:
        chosen = tuple(variable for variable in self._settings.job.env if variable[0] in GPU_VARIABLES)
        return self.lookups.get(("GPUs", chosen), lambda: visible_gpus(this_computer(Path("/")), self._environment()))

    def _environment(self) -> dict[str, str]:
        """Return this process's variables. A choice of GPUs in `env` takes the place of theirs."""
        if chosen := {name: value for name, value in self._settings.job.env if name in GPU_VARIABLES}:
            return {name: value for name, value in os.environ.items() if name not in GPU_VARIABLES} | chosen
        return dict(os.environ)

    def _create(self, name: str) -> Node:
        # Derived, not random, so that two launches at once make the same node and then meet at its lease.
        key = repr([str(launcher_home()), self.owner, self.run, name])
        document = {
            "id": f"local-{short_digest(key, 12)}",
            "run": self.run,
            "owner": self.owner,
            "name": name,
            "launched": datetime.now(timezone.utc).isoformat(),
        }
        write_document(_folder(document["id"]) / "node.json", document)
        return _node(document)


def this_computer(folder: Path) -> ProcessShell:
    """Return a Shell for work that belongs to no run."""
    return ProcessShell(stand_in_node("local", "this computer", "local"), folder)


def _folder(node_id: str) -> Path:
    return launcher_home() / "local" / node_id


def _read_node(path: Path) -> Node | None:
    """Return the node that a node.json describes. The records of its jobs stand in for a damaged one."""
    with suppress(DamagedFile, KeyError, TypeError, ValueError):
        return _node(document) if (document := read_document(path)) else None
    for folder in launcher_home().glob("runs/*"):
        for record, result in JobRecord.history(folder.name):
            for node in result.nodes:
                if node["id"] == path.parent.name:
                    return _node({**node, "run": record.run, "owner": result.owner, "launched": result.started})
    return None


def _node(document: dict[str, Any]) -> Node:
    return Node(
        id=document["id"],
        provider="local",
        run=document["run"],
        owner=document["owner"],
        name=document["name"],
        state="running",
        type="local",
        launched=datetime.fromisoformat(document["launched"]),
        private_address="127.0.0.1",
    )


def _available_memory_mib() -> int:
    limits = [psutil.virtual_memory().available]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) // 2**20


def visible_gpus(shell: Shell, variables: Mapping[str, str]) -> tuple[list[str], str | None]:
    """Return a value for CUDA_VISIBLE_DEVICES for each GPU that the variables allow, and why a GPU tool failed."""
    if choice := chosen_gpus(variables):
        return choice.gpus, None
    gpus, problem = list_gpus(shell)
    return [gpu.uuid or str(gpu.number) for gpu in gpus], problem


def port_is_free(port: int) -> bool:
    # Asked by connecting: binding would have to listen on every interface.
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return probe.connect_ex(("127.0.0.1", port)) != 0


@contextmanager
def _private_network() -> Iterator[tuple[str, ...] | None]:
    """Yield a command prefix into a new network that has only loopback, or None if the system allows none.

    The network lives as long as this context or any process in it.
    """
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        yield None
        return
    holder = files("launcher").joinpath("payload").joinpath("private_network.py").read_text()
    ways = [
        (["--net"], ["--net"]),
        (["--net", "--map-current-user", "--keep-caps"], ["--net", "--user", "--preserve-credentials"]),
    ]
    for create, enter in ways:
        with subprocess.Popen(
            ["unshare", *create, sys.executable, "-I", "-c", holder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            prefix = ("nsenter", f"--target={process.pid}", *enter)
            assert process.stdout
            if process.stdout.readline() and not subprocess.run([*prefix, "true"], capture_output=True).returncode:
                yield prefix
                return
    yield None
