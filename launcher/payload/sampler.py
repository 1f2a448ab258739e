"""Print a node's telemetry as lines of JSON; docs/formats.md describes them. Needs only Python 3.6.

sampler.py FOLDER SECONDS TASK...   sample until these tasks of the attempt in FOLDER have ended

What a system does not report is left out. The GPU tools' output is passed on as it is.
"""

import json
import os
import re
import select
import signal
import struct
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

# Most of this program's start is imports, so those that can wait do.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen
    from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

    Sample = Dict[str, Any]

NVIDIA_QUERY = (
    "nvidia-smi --query-gpu=index,uuid,name,driver_version,temperature.gpu,utilization.gpu,memory.used,memory.total,"
    "power.draw,clocks.sm,clocks.max.sm{} --format=csv"
)
ROCM_QUERY = (
    "rocm-smi --showproductname --showdriverversion --showtemp --showuse --showmeminfo vram --showpower --showclocks "
    "--json"
)
AMD_QUERY = "amd-smi metric --usage --power --clock --temperature --mem-usage --json"
AMD_NAMES_QUERY = "amd-smi static --asic --driver --json"
# One field that a driver does not know fails the whole query, so the newer ones are dropped in turn.
GPU_QUERIES = [
    NVIDIA_QUERY.format(",clocks_event_reasons.active,mig.mode.current"),
    NVIDIA_QUERY.format(",clocks_throttle_reasons.active,mig.mode.current"),
    NVIDIA_QUERY.format(",clocks_throttle_reasons.active"),
    NVIDIA_QUERY.format(""),
    ROCM_QUERY,
    AMD_QUERY,
]
GPU_LISTINGS = [NVIDIA_QUERY.format(""), ROCM_QUERY, AMD_NAMES_QUERY]
"""The queries that name the GPUs, for telemetry/gpu_queries.py."""
GPU_TOOL_FOLDERS = "/opt/rocm/bin:/usr/lib/wsl/lib"
WARNING_EXITS = {"nvidia-smi": 14}
"""The exit code with which a tool only warns: a GPU works although its infoROM is corrupted."""
TOOL_SECONDS = 15
SHARE_OF_A_CORE = 0.0025
"""The CPU budget of each of the three readings whose cost grows with the machine."""
SPARE_CORES = 0.5
"""With this much idle, stacks and queues are sampled more often. Less is only the gaps in which ranks wait."""
LOG_POLLS_PER_SAMPLE = 10
BACKLOG_BYTES = 16 * 1024
OTHER_PORTS = {22, 80, 443}
NETLINK_SOCK_DIAG = 4
LIST_CONNECTIONS = struct.Struct("=IHH8xBB2xI48x")
"""An nlmsghdr and an inet_diag_req_v2. See sock_diag(7)."""
CONNECTION = struct.Struct("=I16x4s16s16s16xII")
"""The fields that matter of an nlmsghdr and an inet_diag_msg."""


class ToolHangs(Exception):
    pass


def read(path: str) -> str:
    """Return a file's text, or nothing if it is missing. `open` would double the cost."""
    chunks = []
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            chunks = list(iter(lambda: os.read(descriptor, 65536), b""))
        finally:
            os.close(descriptor)
    return b"".join(chunks).decode(errors="replace")


def listing(folder: str) -> "List[str]":
    with suppress(OSError):
        return os.listdir(folder)
    return []


def table(path: str) -> "Dict[str, str]":
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in read(path).splitlines())}


def has_succeeded(tool: str, exit_code: int) -> bool:
    return exit_code in (0, WARNING_EXITS.get(tool))


def run_tool(query: str) -> "Optional[str]":
    """Return a tool's output, or None if it fails. It writes to a file, since a wedged tool would hold a pipe open."""
    if not any(os.access(os.path.join(folder, query.split()[0]), os.X_OK) for folder in os.get_exec_path()):
        return None
    import subprocess
    import tempfile

    with suppress(OSError), tempfile.TemporaryFile() as output:
        process = subprocess.Popen(query.split(), stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL)
        try:
            if not has_succeeded(query.split()[0], process.wait(TOOL_SECONDS)):
                return None
        except subprocess.TimeoutExpired:
            process.kill()
            raise ToolHangs from None
        output.seek(0)
        return output.read().decode(errors="replace").strip() or None
    return None


def find_gpus() -> "Tuple[Optional[str], Optional[str]]":
    """Return the first query that lists a GPU, and its output."""
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{GPU_TOOL_FOLDERS}"
    with suppress(ToolHangs):
        for query in GPU_QUERIES:
            answer = run_tool(query)
            if answer and re.search(r'(?m)^\d+,|"card\d+"|"gpu"', answer):
                return query, answer
    return None, None


def describe_gpus() -> "Sample":
    query, gpus = find_gpus()
    names = None
    with suppress(ToolHangs):
        names = run_tool(AMD_NAMES_QUERY) if query == AMD_QUERY else None
    return {"gpus": gpus, "gpu_names": names}


class Gpus(threading.Thread):
    """Reads the GPUs on a thread of its own, so that a slow tool holds up no other reading."""

    def __init__(self, seconds: float) -> None:
        super().__init__(daemon=True)
        self.process: "Optional[Popen[bytes]]" = None
        self._seconds = seconds
        self._latest: "Optional[str]" = None

    def take(self) -> "Sample":
        latest, self._latest = self._latest, None
        return {"gpus": latest} if latest else {}

    def run(self) -> None:
        query, self._latest = find_gpus()
        with suppress(OSError):
            if query and query.startswith("nvidia-smi"):
                self._follow(query)
        with suppress(ToolHangs):
            while query:
                spent = sum(os.times()[2:4])
                self._latest = run_tool(query)
                time.sleep(max(self._seconds, (sum(os.times()[2:4]) - spent) / SHARE_OF_A_CORE))

    def _follow(self, query: str) -> None:
        """Keep nvidia-smi running, since starting it costs far more than a reading. A pty stops it from buffering."""
        import subprocess

        ours, theirs = os.openpty()
        words = [*query.split(), f"--loop-ms={int(self._seconds * 1000)}"]
        self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=theirs, stderr=subprocess.DEVNULL)
        os.close(theirs)
        rows = {}
        with open(ours, errors="replace") as lines:
            for line in lines:
                rows[line.partition(",")[0]] = line.strip()
                self._latest = "\n".join(rows.values())


class SystemUsage:
    def __init__(self) -> None:
        self._before = self._counters()

    def take(self) -> "Sample":
        now = self._counters()
        before, self._before = self._before, now
        grown = {name: now[name] - before[name] for name in now if name in before}
        sample = {}
        if grown.get("ticks"):
            sample["cpu_percent"] = round(100 - 100 * grown["idle"] / grown["ticks"], 1)
        memory = {name: int(value.split()[0]) for name, value in table("/proc/meminfo").items()}
        if "MemAvailable" in memory:
            sample["memory_used_mib"] = (memory["MemTotal"] - memory["MemAvailable"]) >> 10
        for way in ("received", "sent"):
            # The busiest interface, since bonds and bridges count the same bytes again.
            counts = [count for name, count in grown.items() if name.startswith(way)]
            if counts:
                sample[f"{way}_mbit"] = round(max(counts) * 8e-6 / grown["time"], 3)
        return sample

    def _counters(self) -> "Dict[str, float]":
        counters = {"time": time.monotonic()}
        ticks = [int(word) for word in read("/proc/stat").partition("\n")[0].split()[1:9]]
        if ticks:
            counters.update(ticks=sum(ticks), idle=ticks[3] + ticks[4])
        for name, row in table("/proc/net/dev").items():
            if row and name != "lo":
                counters[f"received {name}"], counters[f"sent {name}"] = int(row.split()[0]), int(row.split()[8])
        return counters


class RateLimited:
    """Leaves out readings, to keep to its share of a core."""

    def __init__(self, reading: "Callable[[], Sample]") -> None:
        self._reading = reading
        self._due = 0.0

    def take(self) -> "Sample":
        now = time.monotonic()
        spent = time.process_time()
        if now < self._due:
            return {}
        sample = self._reading()
        self._due = now + (time.process_time() - spent) / SHARE_OF_A_CORE
        return sample


class TaskTimes:
    """Measures how long each task's threads ran, and how long they waited for a core."""

    def __init__(self, names: "Sequence[str]") -> None:
        attempt = os.environ.get("LAUNCHER_TASK_TOKEN", "").rsplit("/", 2)[0]
        self._tokens = {f"LAUNCHER_TASK_TOKEN={attempt}/{name}": name for name in names}
        self._owners: "Dict[str, Optional[str]]" = {}
        self._threads: "Dict[str, List[int]]" = {}
        self._taken = time.monotonic() - 1
        self.take()  # The first look at every process is the costly one.

    def take(self) -> "Sample":
        seconds, self._taken = time.monotonic() - self._taken, time.monotonic()
        known = self._owners
        before, self._threads = self._threads, {}
        pids = filter(str.isdecimal, listing("/proc"))
        self._owners = {pid: known[pid] if pid in known else self._owner(pid) for pid in pids}
        tasks: "Sample" = {}
        for pid, name in self._owners.items():
            if not name:
                continue
            task = tasks.setdefault(name, {"running": 0, "waiting": 0, "stopped": False})
            task["stopped"] |= read(f"/proc/{pid}/stat").rpartition(") ")[2].startswith("T")
            for thread in listing(f"/proc/{pid}/task"):
                times = [int(word) for word in read(f"/proc/{pid}/task/{thread}/schedstat").split()[:2]]
                self._threads[thread] = times
                for key, now, earlier in zip(("running", "waiting"), times, before.get(thread) or (0, 0)):
                    task[key] = round(task[key] + (now - earlier) / 1e9 / seconds, 4)
        return {"tasks": tasks}

    def _owner(self, pid: str) -> "Optional[str]":
        return next(filter(None, map(self._tokens.get, read(f"/proc/{pid}/environ").split("\0"))), None)


def tcp_queues() -> "Iterator[Tuple[str, int, int]]":
    """Yield the peer and the unsent and unread bytes of each connection that may be between tasks.

    The kernel's socket diagnostics cost a twentieth of what /proc/net/tcp does.
    """
    import socket

    for family in (socket.AF_INET, socket.AF_INET6):
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
            kernel.send(LIST_CONNECTIONS.pack(LIST_CONNECTIONS.size, 20, 0x301, family, socket.IPPROTO_TCP, 2))
            answer = kernel.recv(65536)
            while struct.unpack_from("4xH", answer)[0] == 20:  # Any other type ends the list.
                size, ports, local, remote, unread, unsent = CONNECTION.unpack_from(answer)
                if local != remote and OTHER_PORTS.isdisjoint(struct.unpack("!HH", ports)):
                    yield socket.inet_ntoa(remote[:4] if family == socket.AF_INET else remote[12:]), unsent, unread
                answer = answer[size:] or kernel.recv(65536)


class Queues:
    """Counts how often data waited to be delivered to each peer, and how often some had arrived but was not read."""

    def __init__(self) -> None:
        self._polls: "List[Tuple[List[str], bool]]" = []

    def poll(self) -> "Sample":
        unsent: "Dict[str, int]" = {}
        unread = 0
        with suppress(OSError, AttributeError):  # Only Linux has these diagnostics.
            for peer, sending, receiving in tcp_queues():
                unsent[peer] = unsent.get(peer, 0) + sending
                unread += receiving
            self._polls.append(([peer for peer in unsent if unsent[peer] >= BACKLOG_BYTES], unread >= BACKLOG_BYTES))
        return {}

    def take(self) -> "Sample":
        polls, self._polls = self._polls, []
        unsent = Counter(peer for peers, _ in polls for peer in peers)
        unread = sum(is_unread for _, is_unread in polls)
        return {"queues": {"polls": len(polls), "unsent": unsent, "unread": unread}} if polls else {}


class LogSizes:
    """Notes when each log reached which size. That gives its lines their time, by the samples' clock."""

    def __init__(self, folder: str, names: "Sequence[str]") -> None:
        self._folder = folder
        self._sizes = dict.fromkeys(names, 0)
        self._marks: "Sample" = {}

    def poll(self) -> None:
        for name, size in self._sizes.items():
            with suppress(OSError):
                details = os.stat(f"{self._folder}/{name}/log")
                if details.st_size > size:
                    self._sizes[name] = details.st_size
                    self._marks.setdefault(name, []).append([round(details.st_mtime, 3), details.st_size])

    def take(self) -> "Sample":
        marks, self._marks = self._marks, {}
        return {"logs": marks} if marks else {}


def sample(folder: str, seconds: float, names: "Sequence[str]") -> None:
    def is_over() -> bool:
        states = [listing(f"{folder}/{name}") for name in names]
        is_supervised = os.path.exists(f"{folder}/../../../lease")  # If not, a missing task never starts.
        return bool(stopped) or all("exit" in state or not (state or is_supervised) for state in states)

    sys.path.append(os.path.dirname(__file__))
    from stack_samples import Stacks  # type: ignore[import-not-found]

    stopped = []
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    gpus = Gpus(seconds)
    logs = LogSizes(folder, names)
    stacks = Stacks(folder)
    queues = Queues()
    queue_poller = RateLimited(queues.poll)
    began = time.monotonic()
    sources: "List[Any]" = [SystemUsage(), RateLimited(TaskTimes(names).take), gpus, logs, queues, stacks]
    print(json.dumps({"format": 1, "time": round(time.time(), 3)}), flush=True)
    gpus.start()
    stacks.start()
    is_last, has_traffic, idle_cores = False, False, 0.0
    while not is_last:
        # Ever less often in a long job, so that a day takes some 5,000 samples.
        pause = max(seconds, (time.monotonic() - began) / 1000) / LOG_POLLS_PER_SAMPLE
        for _ in range(LOG_POLLS_PER_SAMPLE):
            select.select([woken], [], [], pause)
            logs.poll()
            if has_traffic and idle_cores >= SPARE_CORES:
                queues.poll()
            elif has_traffic:
                queue_poller.take()
        is_last = is_over()
        if is_last:
            stacks.finish()
        logs.poll()
        line: "Sample" = {"time": round(time.time(), 3)}
        for source in sources:
            with suppress(ValueError, IndexError, ZeroDivisionError):  # A /proc that is laid out otherwise.
                line.update(source.take())
        if line.get("tasks") and "cpu_percent" in line:
            idle_cores = (os.cpu_count() or 1) * (1 - line["cpu_percent"] / 100)
            running, waiting = (sum(task[key] for task in line["tasks"].values()) for key in ("running", "waiting"))
            busy_cores = max(running, 1 - waiting)  # Tasks that seldom wait for a core lose nothing.
            stacks.allow(busy_cores, idle_cores if idle_cores >= SPARE_CORES else 0)
        has_traffic = line.get("sent_mbit", 0) + line.get("received_mbit", 0) >= 0.1
        print(json.dumps(line, separators=(",", ":")), flush=True)
    if gpus.process:
        gpus.process.kill()


if __name__ == "__main__":
    sample(sys.argv[1], float(sys.argv[2]), sys.argv[3:])
