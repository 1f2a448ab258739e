"""Print where the ranks of an attempt are on this node, as JSON. Needs only Python 3.6.

dump_stacks.py dump FOLDER TASK...       the stacks of these tasks of the attempt in FOLDER
dump_stacks.py find FOLDER [VERSION]     whether the node has py-spy; with VERSION, pip may fetch it

No rank is paused, and py-spy is never asked for variables.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Optional, Sequence

    from . import ranks

    Json = Dict[str, Any]
else:
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    import ranks

SAMPLES = 3
PAUSE_SECONDS = 0.2
PY_SPY_SECONDS = 15
RECORDER_SECONDS = 3
PIP_SECONDS = 30
COLLECTIVES_KEPT = 20
MOST_FILES = 10000


class Unreadable(Exception):
    """Says why py-spy cannot read a process."""


def why_denied() -> str:
    scope = ranks.read("/proc/sys/kernel/yama/ptrace_scope").strip()
    if scope in ("2", "3"):
        return f"kernel.yama.ptrace_scope is {scope} on its machine, and py-spy needs 0 or 1"
    if scope == "1":
        return (
            "its Python did not load the launcher's hook, which lets py-spy in. Keep $PYTHONPATH when you add to it, "
            "and start Python without -I, -E or -S"
        )
    return "py-spy is not allowed to read it. It may be another user's, or seccomp, AppArmor or SELinux forbids ptrace"


def read_threads(py_spy: "Sequence[str]", pid: int) -> "List[Json]":
    """Return the process's Python threads with the main one first. Frames go from the innermost outwards."""
    command = [*py_spy, "dump", "--json", "--nonblocking", "--pid", str(pid)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, timeout=PY_SPY_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreadable(f"py-spy did not run: {error}") from error
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        if "permission denied" in said.lower() or "not permitted" in said:
            raise Unreadable(why_denied())
        raise Unreadable("py-spy failed: " + said.partition("\n")[0][:200])
    # Python lists its newest thread first.
    threads = json.loads(done.stdout.decode(errors="replace"))[::-1]
    threads.sort(key=lambda thread: thread["thread_name"] != "MainThread")
    return [
        {
            "name": thread["thread_name"] or "",
            "frames": [[frame["name"], frame["filename"], frame["line"]] for frame in thread["frames"]],
        }
        for thread in threads
        if not any(frame["name"] == "answer_requests" for frame in thread["frames"])
    ]


def ask_recorder(folder: str, pid: int) -> "Json":
    """Return what site_hook.py answers in that process, or nothing if it has no PyTorch or does not answer."""
    with suppress(OSError, ValueError, IndexError):
        own_pid = ranks.read(f"/proc/{pid}/status").partition("NSpid:")[2].partition("\n")[0].split() or [str(pid)]
        pipe = f"{os.path.dirname(folder)}/hook/{os.stat(f'/proc/{pid}/ns/pid').st_ino}-{own_pid[-1]}"
        with suppress(FileNotFoundError):
            os.remove(f"{pipe}.json")
        os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
        deadline = time.monotonic() + RECORDER_SECONDS
        while not os.path.exists(f"{pipe}.json") and time.monotonic() < deadline:
            time.sleep(0.02)
        return dict(json.loads(ranks.read(f"{pipe}.json")))
    return {}


def collectives(answer: "Json") -> "List[Json]":
    """Return the oldest that are still open, and the last ones of each process group."""
    groups: Dict[str, List[Json]] = {}
    for entry in answer.get("entries", []):
        backend, _, name = (entry["profiling_name"] or "").partition(":")
        group = f"{(entry['process_group'] or ['0'])[0]} ({backend})"
        is_open = entry["retired"] is False and entry["state"] != "completed"
        earlier = groups.setdefault(group, [])
        if name == "coalesced" and not is_open:  # NCCL never marks the parts of a batch as ended, only the whole.
            for part in earlier:
                part["is_open"] = False
        call = {"group": group, "number": entry["collective_seq_id"] or 0, "name": name, "is_open": is_open}
        earlier.append(dict(call, sizes=entry["input_sizes"] or [], is_p2p=bool(entry["is_p2p"])))
    kept = []
    for entries in groups.values():
        older = [entry for entry in entries[:-COLLECTIVES_KEPT] if entry["is_open"]]
        kept += older[:COLLECTIVES_KEPT] + entries[-COLLECTIVES_KEPT:]
    return kept


def dump_rank(folder: str, py_spy: "Optional[List[str]]", rank: "ranks.Rank") -> "Json":
    is_stopped = ranks.Process(rank.pid).state == "T"
    before = {} if is_stopped else ask_recorder(folder, rank.pid)
    samples, problem = [], None
    for index in range(SAMPLES if py_spy else 0):
        time.sleep(PAUSE_SECONDS if index else 0)
        try:
            samples.append(read_threads(py_spy or (), rank.pid))
        except Unreadable as error:  # A stack that changes while it is read fails now and then.
            problem = str(error)
    after = ask_recorder(folder, rank.pid) if before else {}
    mains = [sample[:1] for sample in samples]
    return {
        "pid": rank.pid,
        "rank": before.get("rank", rank.rank),
        "is_stopped": is_stopped,
        "threads": samples[-1] if samples else [],
        "moves": any(main != mains[0] for main in mains) or bool(after and collectives(before) != collectives(after)),
        "collectives": collectives(after or before),
        "problem": None if samples else problem,
    }


def usage(processes: "Sequence[ranks.Process]") -> "Json":
    """Return the CPU time that these processes have used, and the bytes that they have read and written."""
    counts = (line.split() for process in processes for line in ranks.read(f"/proc/{process.pid}/io").splitlines())
    return {
        "cpu_seconds": sum(process.ticks for process in processes) / os.sysconf("SC_CLK_TCK"),
        "io_bytes": sum(int(count) for name, count in counts if name in ("rchar:", "wchar:")),
    }


def folder_size(path: str) -> int:
    size = 0
    files = (f"{parent}/{name}" for parent, _, names in os.walk(path) for name in names)
    for _, file in zip(range(MOST_FILES), files):
        with suppress(OSError):
            size += os.lstat(file).st_size + 1
    return size


def started_beside(pid: int) -> int:
    """Return how many ranks torchrun or mpirun has started on this node, going by one of them."""
    variables = ranks.Process(pid).variables
    size = variables.get("LOCAL_WORLD_SIZE" if "TORCHELASTIC_RUN_ID" in variables else "OMPI_COMM_WORLD_LOCAL_SIZE", "")
    return int(size) if size.isdecimal() else 0


def task_variables(folder: str) -> "Dict[str, str]":
    """Return the environment of one of the attempt's processes, which leads to the job's Python."""
    processes = (process for task in ranks.task_processes(folder).values() for process in task)
    return next((process.variables for process in processes if "LAUNCHER_TASK_PYTHON" in process.variables), {})


def dump(folder: str, names: "Sequence[str]") -> "Json":
    found = [rank for rank in ranks.find_ranks(folder) if rank.task in names]
    variables = task_variables(folder)
    py_spy = ranks.py_spy(folder, variables)
    with ThreadPoolExecutor(16) as pool:
        dumps = list(pool.map(lambda rank: dump_rank(folder, py_spy, rank), found))
    running, tasks = ranks.task_processes(folder), {}
    for name in names:
        own = {rank.pid: dumped for rank, dumped in zip(found, dumps) if rank.task == name}
        families: Dict[Optional[int], List[ranks.Process]] = {pid: [] for pid in (None, *own)}
        for process, ancestors in running.get(name, {}).items():
            head = next((member.pid for member in [process, *ancestors] if member.pid in own), None)
            families[head].append(process)
        tasks[name] = {
            "ranks": [dict(dumped, **usage(families[pid])) for pid, dumped in own.items()],
            "started_ranks": max([len(own), *map(started_beside, own)]),
            "is_main": os.path.exists(f"{folder}/{name}/main"),
            "is_running": name in running,
            "exit_code": ranks.read(f"{folder}/{name}/exit").strip(),
            "others": usage(families[None]),
        }
    checkpoints = variables.get("LAUNCHER_CHECKPOINT_DIR")
    return {"tasks": tasks, "has_py_spy": bool(py_spy), "saved_bytes": folder_size(checkpoints) if checkpoints else 0}


def install(folder: str, version: str, variables: "Dict[str, str]") -> None:
    """Have pip fetch py-spy, without touching the job's environment."""
    target = f"{ranks.brought_py_spy(folder)}.{os.getpid()}"
    options = ["--target", target, "--no-deps", "--only-binary=:all:", "--retries=0", "--timeout=5", "--no-input"]
    for python in filter(None, [variables.get("LAUNCHER_TASK_PYTHON"), sys.executable]):
        with suppress(OSError, subprocess.TimeoutExpired):
            command = [python, "-m", "pip", "install", "--disable-pip-version-check", *options, f"py-spy=={version}"]
            subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=PIP_SECONDS)
            os.rename(f"{target}/bin/py-spy", ranks.brought_py_spy(folder))
            break
    shutil.rmtree(target, ignore_errors=True)


def find(folder: str, version: "Optional[str]" = None) -> "Json":
    variables = task_variables(folder)
    if version and not ranks.py_spy(folder, variables):
        install(folder, version, variables)
    return {"has_py_spy": bool(ranks.py_spy(folder, variables)), "machine": os.uname().machine}


if __name__ == "__main__":
    verb, attempt, *rest = sys.argv[1:]
    attempt = os.path.abspath(attempt)
    print(json.dumps(dump(attempt, rest) if verb == "dump" else find(attempt, *rest)))
