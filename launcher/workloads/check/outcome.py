"""What the rules of a check work on: each node's records, and the findings and figures so far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.types import Failure, Finding
from launcher.workloads.check.log import BAD_NODE, CheckLog

MOST_NAMED = 4
MOST_FINDINGS_QUOTED = 8


@dataclass
class Outcome:
    logs: Sequence[CheckLog]
    """In the order of the nodes, by which the records refer to them."""
    findings: list[Finding] = field(default_factory=list)
    states: dict[str, str] = field(default_factory=dict)
    """`bad` for a node that is at fault, and `suspect` for one that cannot be told from its partner."""
    all_reduce: dict[str, Any] | None = None
    has_cluster_fault: bool = False
    """Whether something fails that no other node would mend."""

    def __post_init__(self) -> None:
        self.figures: dict[str, dict[str, Any]] = {log.node: {} for log in self.logs}
        self._skipped: dict[tuple[str, str], list[str]] = {}

    def blame(self, node: str, kind: str, message: str, *, is_certain: bool = True) -> None:
        self.findings.append(Finding(kind, node, message))
        if self.states.get(node) != "bad":
            self.states[node] = "bad" if is_certain else "suspect"

    def skip(self, what: str, why: str, node: str | None = None) -> None:
        self._skipped.setdefault((what, why), []).extend([node] if node else [])

    @property
    def skipped(self) -> list[str]:
        lines = []
        for (what, why), nodes in self._skipped.items():
            where = f" on {listed(nodes)}" if 0 < len(set(nodes)) < len(self.logs) else ""
            lines.append(f"{what}{where}: {why}.")
        return lines

    @property
    def failure(self) -> Failure | None:
        if not (self.states or self.has_cluster_fault):
            return None
        messages = list(dict.fromkeys(finding.message for finding in self.findings))
        if len(messages) > MOST_FINDINGS_QUOTED:
            messages[MOST_FINDINGS_QUOTED:] = [f"There are {len(messages) - MOST_FINDINGS_QUOTED} more findings."]
        bad = next((node for node, state in self.states.items() if state == "bad"), None)
        return Failure(BAD_NODE, bad, "\n".join(messages))

    def to_dict(self) -> dict[str, Any]:
        """Return the `check` of a result."""
        nodes = {node: {"state": self.states.get(node, "ok"), **own} for node, own in self.figures.items()}
        return {"nodes": nodes, "all_reduce": self.all_reduce, "skipped": self.skipped}


def listed(nodes: Iterable[str]) -> str:
    *others, last = names = list(dict.fromkeys(nodes))
    if len(names) > MOST_NAMED:
        others, last = names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} more"
    return f"{', '.join(others)} and {last}" if others else last


def rounded(number: float | None) -> float | None:
    return number and float(f"{number:.4g}")
