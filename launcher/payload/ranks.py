"""Find the ranks among an attempt's processes on this node, and the py-spy that reads them. Needs only Python 3.6.

A rank is a Python process that does the work. Starters such as torchrun and helpers such as a DataLoader's workers
are none. All of this comes from /proc, and no process is touched.
"""

import os
import re
import sys
from collections import namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, List, Mapping, Optional

Rank = namedtuple("Rank", "pid task rank")
Rank.__doc__ = "A rank's process. `rank` is its number in the whole job, or None if its environment does not tell."

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "RANK")
STARTER_VARIABLES = (*RANK_VARIABLES, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")
"""A starter gives each rank values of its own, while a helper inherits those of its rank."""
STARTER = re.compile(
    r"\S+( -[a-zA-Z]+)* "
    r"((\S*/)?(torchrun|accelerate|deepspeed|horovodrun)|torch\.distributed\.(run|launch)|deepspeed\.launcher\.\w+) "
)
GROUP_THREADS = ("pt_gloo_runloop", "pt_nccl_watchdg")
"""PyTorch starts these for a process group, and a fork inherits no threads."""


def read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def listing(folder: str) -> "List[str]":
    try:
        return os.listdir(folder)
    except OSError:
        return []


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        fields = read(f"/proc/{pid}/stat").rpartition(") ")[2].split() or ["Z"] + ["0"] * 21
        self.state, self.parent, self.pages = fields[0], int(fields[1]), int(fields[21])
        self.ticks = sum(map(int, fields[11:15]))  # With those of the children that it has waited for.
        pairs = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
        self.variables = {name: value for name, _, value in pairs}
        self.identity = tuple(map(self.variables.get, STARTER_VARIABLES))

    def is_python(self) -> bool:
        try:
            return os.path.basename(os.readlink(f"/proc/{self.pid}/exe")).startswith("python")
        except OSError:
            return False

    def command(self) -> str:
        return read(f"/proc/{self.pid}/cmdline").replace("\0", " ")

    def has_process_group(self) -> bool:
        threads = f"/proc/{self.pid}/task"
        return any(read(f"{threads}/{thread}/comm").startswith(GROUP_THREADS) for thread in listing(threads))

    def number(self) -> "Optional[int]":
        values = (self.variables.get(name, "") for name in RANK_VARIABLES)
        return next((int(value) for value in values if value.isdecimal()), None)


def task_processes(folder: str) -> "Dict[str, Dict[Process, List[Process]]]":
    """Return each task's processes with their ancestors. `folder` is the attempt's: NODE/jobs/JOB/attempt-N."""
    node, _, job, attempt = os.path.abspath(folder).split("/")[-4:]
    prefix = f"{node}/{job}/{attempt}/"
    processes = {int(pid): Process(int(pid)) for pid in listing("/proc") if pid.isdecimal()}
    tasks: Dict[str, Dict[Process, List[Process]]] = {}
    for process in processes.values():
        family = [process]
        while family[-1].parent in processes and len(family) <= len(processes):  # Reused ids could make a circle.
            family.append(processes[family[-1].parent])
        # `env -i` and setproctitle wipe out the token, so that of an ancestor counts too.
        token = next(filter(None, (member.variables.get("LAUNCHER_TASK_TOKEN") for member in family)), "")
        task = token[len(prefix) :]
        if token.startswith(prefix) and not os.path.exists(f"{folder}/{task}/aside"):
            tasks.setdefault(task, {})[process] = family[1:]
    return tasks


def find_ranks(folder: str) -> "List[Rank]":
    """Return the ranks of all tasks of the attempt in `folder`."""
    found = []
    for task, ancestors in sorted(task_processes(folder).items()):
        ranks = choose_ranks({process: ancestors[process] for process in ancestors if process.is_python()})
        numbers = [process.number() for process in ranks]
        # What torch.multiprocessing or Lightning starts inherits the number of its task, which is not its own.
        is_numbered = len(set(numbers)) == len(numbers)
        found += [Rank(process.pid, task, process.number() if is_numbered else None) for process in ranks]
    return found


def choose_ranks(ancestors: "Dict[Process, List[Process]]") -> "List[Process]":
    """Return the ranks among one task's Python processes, each of which is given with its ancestors."""
    certain = [process for process in ancestors if process.has_process_group()]
    taken = {process.identity for process in certain}
    spawners = {process.parent for process in certain} - {process.pid for process in certain}
    likely = {}
    for process in sorted(ancestors, key=lambda process: process.pages):  # The largest wins, not its wrapper script.
        command = process.command()
        if process in certain or STARTER.match(command):
            continue
        alike = [
            above.command() for above in ancestors[process] if above in ancestors and above.identity == process.identity
        ]
        is_helper = command in alike or bool(alike and "multiprocessing" in command)  # It was forked or spawned.
        if process.parent in spawners and "spawn_main" in command:  # It has yet to join the others.
            certain.append(process)
        elif process.identity not in taken and not is_helper:
            likely[process.identity] = process
    starters = {ancestor for process in [*certain, *likely.values()] for ancestor in ancestors[process]}
    return sorted([*certain, *set(likely.values()) - starters], key=lambda process: process.pid)


def brought_py_spy(folder: str) -> str:
    """Return where the launcher puts py-spy on the node of the attempt in `folder`."""
    return os.path.abspath(f"{folder}/../../../py-spy")


def py_spy(folder: str, variables: "Mapping[str, str]" = os.environ) -> "Optional[List[str]]":
    """Return the command that starts py-spy for the attempt in `folder`, or None while the node has none."""
    pythons = (variables.get("LAUNCHER_TASK_PYTHON", ""), sys.executable)
    folders = [*map(os.path.dirname, pythons), *os.get_exec_path(variables)]
    paths = [brought_py_spy(folder), *(f"{place}/py-spy" for place in folders if os.path.isabs(place))]
    return next(([path] for path in paths if os.access(path, os.X_OK)), None)
