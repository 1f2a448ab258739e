"""The supervisor of an exported job, in its first pod: it starts the tasks, asks the judge, and ends all pods.

A message is a line of JSON. A pod sends its `node`, then its `facts`, then the `lines`, `port_open` and `exit` of each
of its tasks, or a `failure`. It is sent each task to `start`, and in the end the `result`.
"""

import json
import queue
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from typing import Any, cast

from launcher.errors import JobFailed
from launcher.jobs.judge import ObservedTask, Timeouts, judge
from launcher.state.result import Hardware, JobResult, TaskResult
from launcher.types import Failure, Task
from launcher.workloads.base import NodeFacts, Placement, Workload
from launcher.workloads.rates import with_rates

PORT = 19999
"""The tasks get the ports above it."""
TICK_SECONDS = 0.05
Message = dict[str, Any]


def send(connection: socket.socket, **message: Any) -> None:
    with suppress(OSError):  # A broken connection is noticed by reading.
        connection.sendall(json.dumps(message).encode() + b"\n")


def messages(connection: socket.socket) -> Iterator[Message]:
    """Yield the messages until the connection ends, also if the other machine dies without a word."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    with suppress(OSError, ValueError), connection.makefile("rb") as lines:
        yield from map(json.loads, lines)


def planned_result(workload: Workload, run: str, cell: Mapping[str, Any]) -> JobResult:
    """Return the record of an exported job that has not begun."""
    return JobResult(
        status="planned",
        run=run,
        attempts=1,
        provider="kubernetes",
        workload=workload.name,
        settings=dict(workload.settings),
        gpus=sum(slot.gpus for slot in workload.slots),
        cell=dict(cell),
    )


class Coordinator:
    """Does for an export what the supervisor does for a launch, with one attempt."""

    def __init__(self, workload: Workload, timeouts: Timeouts, planned: JobResult) -> None:
        self._workload = workload
        self._timeouts = timeouts
        self._planned = planned
        self._slots = workload.slots
        self._nodes = list(dict.fromkeys(slot.node for slot in self._slots))
        self._inbox: queue.Queue[tuple[str, Message]] = queue.Queue(1000)
        # By node:
        self._connections: dict[str, socket.socket] = {}
        self._facts: dict[str, NodeFacts] = {}
        self._errors: dict[str, Failure] = {}
        # By task:
        self._readers = {slot.name: workload.reader(slot.name) for slot in self._slots}
        self._output_bytes: Counter[str] = Counter()
        self._ready: set[str] = set()
        self._exit_codes: dict[str, int] = {}
        self._spans: dict[str, tuple[float, float]] = {}
        """The times of a task's first and last step."""

    def run(self, server: socket.socket) -> None:
        """Supervise the pods that connect to `server`, and send them the result whatever goes wrong."""
        began = datetime.now(timezone.utc)
        threading.Thread(target=self._accept, args=[server], daemon=True).start()
        try:
            self._await_pods()
            self._run_tasks()
            mains = {slot.name: self._readers[slot.name] for slot in self._slots if slot.kind == "main"}
            rates = self._workload.rates(mains)
            if isinstance(rates, Failure):
                raise JobFailed(rates)
            result = with_rates(self._record(began), rates)
            spans = [self._spans[task] for task in self._workload.step_tasks if task in self._spans]
            result = self._workload.extend_result(result, lambda task: (), spans)
        except Exception as error:
            failure = error.failure if isinstance(error, JobFailed) else Failure("internal_error", None, repr(error))
            result = replace(self._record(began), status="failed", failure=failure)
        for node in reversed(self._nodes):  # This pod last, because it may then end.
            if node in self._connections:
                send(self._connections[node], result=result.to_dict())

    def _accept(self, server: socket.socket) -> None:
        while True:
            connection, _ = server.accept()
            threading.Thread(target=self._listen, args=[connection], daemon=True).start()

    def _listen(self, connection: socket.socket) -> None:
        received = messages(connection)
        if (node := next(received, {}).get("node")) in self._nodes:
            self._connections[node] = connection
            for message in received:
                self._inbox.put((node, message))
            why = f"The pod of {node} has gone. To see why: kubectl describe pods"
            self._inbox.put((node, {"failure": asdict(Failure("node_lost", node, why))}))

    def _await_pods(self) -> None:
        """Return once every pod is prepared. A failure waits for late pods, since they must learn of it too."""
        deadline = time.monotonic() + self._timeouts.start
        while len(self._facts) < len(self._nodes):
            self._receive()
            missing = [node for node in self._nodes if node not in self._connections]
            is_late = time.monotonic() > deadline
            if self._errors and (is_late or not missing):
                raise JobFailed(next(iter(self._errors.values())))
            if missing and is_late:
                why = f"The pod of {missing[0]} did not call within --start_timeout. To see why: kubectl describe pods"
                raise JobFailed(Failure("hang_waiting_for_peer", missing[0], why))

    def _run_tasks(self) -> None:
        """Return once the main tasks have succeeded, or raise JobFailed."""
        ports = enumerate(self._slots, PORT + 1)
        placements = [Placement(slot=slot, node=self._facts[slot.node], port=port) for port, slot in ports]
        tasks = self._workload.tasks(placements)
        unstarted = list(tasks)
        verdict = None
        while True:
            verdict = judge(list(map(self._observe, tasks)), self._timeouts, time.monotonic(), verdict)
            if verdict.failure:
                raise JobFailed(verdict.failure)
            if verdict.state == "succeeded":
                return
            if verdict.state != "failing":
                for task in [task for task in unstarted if self._ready.issuperset(task.after)]:
                    unstarted.remove(task)
                    send(self._connections[task.node], start=asdict(task))
                    if not task.port:
                        self._ready.add(task.name)
            self._receive()

    def _observe(self, task: Task) -> ObservedTask:
        return ObservedTask(
            name=task.name,
            kind=task.kind,
            reader=self._readers[task.name],
            output_bytes=self._output_bytes[task.name],
            awaits_port=bool(task.port) and task.name not in self._ready,
            ended=task.name in self._exit_codes,
            exit_code=self._exit_codes.get(task.name),
            error=self._errors.get(task.node),
        )

    def _receive(self) -> None:
        """Take in the messages that arrive during one tick."""
        deadline = time.monotonic() + TICK_SECONDS
        with suppress(queue.Empty):
            while (seconds := deadline - time.monotonic()) > 0:
                self._take_in(*self._inbox.get(timeout=seconds))

    def _take_in(self, node: str, message: Message) -> None:
        if "facts" in message:
            self._facts[node] = NodeFacts(**message["facts"])
        elif failure := message.get("failure"):
            self._errors.setdefault(node, Failure(**{**failure, "lines": tuple(failure["lines"])}))
        elif "port_open" in message:
            self._ready.add(message["task"])
        elif "exit" in message:
            self._exit_codes[message["task"]] = message["exit"]
        else:
            task, now = message["task"], time.monotonic()
            self._output_bytes[task] += message["size"]
            if self._readers[task].read_steps(message["lines"]):
                first, _ = self._spans.get(task, (now, now))
                self._spans[task] = (first, now)

    def _record(self, began: datetime) -> JobResult:
        facts = {node: self._facts[node] for node in self._nodes if node in self._facts}
        tasks = []
        for slot in self._slots:
            code = self._exit_codes.get(slot.name)
            tasks.append(TaskResult(name=slot.name, node=slot.node, exit_code=code, log=""))
        return replace(
            self._planned,
            job=f"{began:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
            started=began.isoformat(),
            seconds=round((datetime.now(timezone.utc) - began).total_seconds(), 2),
            tasks=tasks,
            versions=next((dict(known.versions) for known in facts.values()), {}),
            hardware={node: cast(Hardware, known.hardware) for node, known in facts.items()},
        )
