"""The records that payload/check prints on one node."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from launcher.payload.check.records import MARK
from launcher.types import Failure
from launcher.workloads.logs import LogLevel, LogReader, describe_exit

BAD_NODE = "bad_node"
"""The kind of failure of a check that has found something."""
Record = dict[str, Any]


class CheckLog(LogReader):
    """`has_any_started` says whether any node of the check has printed a record. From then on, all must keep up."""

    def __init__(self, task: str, node: str, has_any_started: Callable[[], bool] = lambda: True) -> None:
        super().__init__(task)
        self.node = node
        self.records: list[Record] = []
        self._has_any_started = has_any_started

    @property
    def started(self) -> bool:  # type: ignore[override]
        return self._has_any_started()

    def feed(self, line: str) -> LogLevel:
        _, mark, text = line.partition(MARK)
        if mark:
            with suppress(ValueError):
                self.records.append(json.loads(text))
        else:
            super().feed(line)
        return "noise"  # What matters of a framework's complaints is in the records.

    def find(self, kind: str, **wanted: object) -> list[Record]:
        return [record for record in self.records if record["kind"] == kind and wanted.items() <= record.items()]

    def last(self, kind: str, **wanted: object) -> Record:
        """Return the latest such record, or an empty one."""
        return [{}, *self.find(kind, **wanted)][-1]

    def explain_exit(self, exit_code: int | None) -> Failure:
        lines = self.last_lines
        if any("already in use" in line for line in lines):
            return Failure("port_in_use", self.node, f"The check could not open its port on {self.node}.", lines)
        message = f"The check on {self.node} {describe_exit(exit_code)}."
        if self.records:
            return Failure("task_died", self.node, message, lines)
        advice = "It needs Python 3.7 or newer there. Check --python, --activate and --image."
        return Failure("fatal_environment_error", self.node, f"{message} {advice}", lines)

    def explain_silence(self, seconds: float) -> Failure:
        if not self.started:
            return super().explain_silence(seconds)
        return Failure(BAD_NODE, self.node, self.describe_hang(), self.last_lines)

    def describe_hang(self) -> str:
        if not self.records:
            return f"{self.node} hangs: its check never began, while the other nodes did theirs."
        doing = self.last("heartbeat").get("doing")
        return f"{self.node} hangs: its check did not finish" + (f". It was last {doing}." if doing else ".")
