"""In an export's first pod: hears from all pods, starts them together, judges their output and ends them together.

A message is a line of JSON. A pod sends its `node`, then its `facts`, and then each `line` and `exit` of its tasks,
or a `failure`. It is sent everyone's `facts`, and the `result`.
"""

import json
import math
import queue
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from launcher.errors import JobFailed
from launcher.settings.groups import JobSettings
from launcher.state.result import JobResult, TaskResult, with_rates
from launcher.telemetry.copies import with_copies
from launcher.types import Failure
from launcher.workloads.base import Workload, step_in

PORT = 19999
SETTLE_SECONDS = 1
"""One failure sets off others. This is the time for the first one's cause to arrive."""
Message = dict[str, Any]


def send(link: socket.socket, **message: Any) -> None:
    with suppress(OSError):  # Reading tells of a broken link.
        link.sendall(json.dumps(message).encode() + b"\n")


def messages(link: socket.socket) -> Iterator[Message]:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [(socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10)]:  # A dead machine says nothing.
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    with suppress(OSError, ValueError):
        yield from map(json.loads, link.makefile("rb"))


def unrun(workload: Workload, run: str, cell: Mapping[str, Any]) -> JobResult:
    """What is known before the job."""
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
    def __init__(self, workload: Workload, limits: JobSettings, result: JobResult) -> None:
        self._workload, self._limits, self._result = workload, limits, result
        self._nodes = list(dict.fromkeys(slot.node for slot in workload.slots))
        self._readers = {slot.name: workload.reader(slot.name) for slot in workload.slots}
        self._mains = {slot.name: self._readers[slot.name] for slot in workload.slots if slot.kind == "main"}
        self._inbox: queue.Queue[tuple[str, Message]] = queue.Queue(10_000)
        self._links: dict[str, socket.socket] = {}
        self._facts: dict[str, Message] = {}
        self._exits: dict[str, int] = {}
        self._spans: dict[str, tuple[float, float]] = {}
        self._failures: list[Failure] = []
        self._progressed = time.monotonic()

    def run(self) -> None:
        began = datetime.now(timezone.utc)
        threading.Thread(target=self._accept, daemon=True).start()
        try:
            self._gather()
            self._tell_all(facts=self._facts)
            self._watch()
            rates = self._workload.rates(self._mains)
            if isinstance(rates, Failure):
                raise JobFailed(rates)
            result = with_rates(self._described(began), rates)
            if self._workload.settings.get("copies", 1) > 1:
                result = with_copies(result, list(self._spans.values()))
        except Exception as error:
            failure = error.failure if isinstance(error, JobFailed) else Failure("internal_error", None, repr(error))
            result = replace(self._described(began), status="failed", failure=failure)
        self._tell_all(result=result.to_dict())

    def _accept(self) -> None:
        with socket.create_server(("", PORT), backlog=len(self._nodes)) as server:
            while True:
                threading.Thread(target=self._listen, args=[server.accept()[0]], daemon=True).start()

    def _listen(self, link: socket.socket) -> None:
        heard = messages(link)
        if (node := next(heard, {}).get("node")) in self._nodes:
            self._links[node] = link
            for message in heard:
                self._inbox.put((node, message))
            why = f"The pod of {node} has gone. To see why: kubectl describe pods"
            self._inbox.put((node, {"failure": {"kind": "node_lost", "task": node, "message": why, "lines": []}}))

    def _tell_all(self, **message: Any) -> None:
        for node in reversed(self._nodes):  # This pod last, because it may then end.
            if node in self._links:
                send(self._links[node], **message)

    def _gather(self) -> None:
        deadline = time.monotonic() + self._limits.start_timeout
        while len(self._facts) < len(self._nodes):
            self._hear()
            if (missing := [node for node in self._nodes if node not in self._links]) and time.monotonic() > deadline:
                why = f"The pod of {missing[0]} did not call within --start_timeout. To see why: kubectl describe pods"
                self._failures.append(Failure("hang_waiting_for_peer", missing[0], why))
            if self._failures and (not missing or time.monotonic() > deadline):  # A late pod must learn of it too.
                raise JobFailed(self._failures[0])

    def _watch(self) -> None:
        began = self._progressed = time.monotonic()
        settled = math.inf
        while self._failures or not self._exits.keys() >= self._mains.keys():
            self._hear()
            now = time.monotonic()
            if self._failures and now > (settled := min(settled, now + SETTLE_SECONDS)):
                raise JobFailed(min(self._failures, key=lambda failure: failure.precedence))
            silent = [reader for name, reader in self._mains.items() if name not in self._exits]
            late = [reader for reader in silent if not reader.started]
            limit = self._limits.start_timeout if late else self._limits.stall_timeout or math.inf
            if silent and now - (began if late else self._progressed) > limit:
                raise JobFailed((late or silent)[0].explain_silence(limit))

    def _hear(self) -> None:
        try:
            node, message = self._inbox.get(timeout=0.1)
        except queue.Empty:
            return
        failure = None
        if "facts" in message:
            self._facts[node] = message["facts"]
        elif "failure" in message:
            failure = Failure(**{**message["failure"], "lines": tuple(message["failure"]["lines"])})
        elif "line" in message:
            failure = self._read(message["task"], message["line"])
        else:
            task, reader = message["task"], self._readers[message["task"]]
            code = self._exits[task] = message["exit"]
            failure = reader.check_finished() if task in self._mains and not code else reader.explain_exit(code)
        if failure and failure not in self._failures:
            self._failures.append(failure)

    def _read(self, task: str, line: str) -> Failure | None:
        reader, now = self._readers[task], time.monotonic()
        before = reader.progress
        if step_in(line, reader):
            self._spans[task] = (self._spans.get(task, (now,))[0], now)
        if before is None or reader.progress != before:
            self._progressed = now
        return reader.alarm() if task in self._mains else None

    def _described(self, began: datetime) -> JobResult:
        facts: Mapping[str, Message] = {node: self._facts[node] for node in self._nodes if node in self._facts}
        return replace(
            self._result,
            job=f"{began:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
            started=began.isoformat(),
            seconds=round((datetime.now(timezone.utc) - began).total_seconds(), 2),
            tasks=[
                TaskResult(
                    name=each.name, node=each.node, exit_code=self._exits.get(each.name), images_per_sec=None, log=""
                )
                for each in self._workload.slots
            ],
            versions=next((each["versions"] for each in facts.values()), {}),
            hardware={node: each["hardware"] for node, each in facts.items()},
        )
