"""The stacks of a job as the user gets them: one sentence, and the ranks grouped by equal stacks."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.hangs.diagnosis import diagnose, doing, group_by, names
from launcher.hangs.snapshot import RankStack
from launcher.state.home import explained_file_errors
from launcher.state.job_record import JobRecord

MOST_NAMES = 16


@dataclass(frozen=True, kw_only=True)
class Stacks:
    """Where every rank of a job was at one moment. Print it to see the stacks. They hold no variables."""

    job: str
    attempt: int
    summary: str
    task: str | None
    """The task that holds up the others, if the stacks show one."""
    ranks: Sequence[RankStack]

    @classmethod
    def of(cls, job: str, attempt: int, ranks: Sequence[RankStack], *, is_stalled: bool) -> "Stacks":
        diagnosis = diagnose(ranks, is_stalled=is_stalled)
        return cls(job=job, attempt=attempt, summary=diagnosis.summary, task=diagnosis.task, ranks=ranks)

    def __str__(self) -> str:
        parts = [self.summary]
        for group in group_by(lambda rank: (doing(rank), rank.stack, _last_collective(rank)), self.ranks):
            first = group[0]
            lines = [f"{names(group, MOST_NAMES)} {doing(first, len(group))}", *first.stack, _last_collective(first)]
            parts.append("\n    ".join(filter(None, lines)))
        return "\n\n".join(parts)

    def save(self, record: JobRecord, name: str) -> Path:
        """Store the text and the JSON beside the attempt's logs, and return the path of the text."""
        path = record.log_path(self.attempt, name).with_suffix(".txt")
        with explained_file_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{self}\n", errors="replace")
            path.with_suffix(".json").write_text(json.dumps(asdict(self)) + "\n")
        return path


def _last_collective(rank: RankStack) -> str:
    if not rank.collectives:
        return ""
    call = rank.open_collective or rank.collectives[-1]
    state = "is open" if call.is_open else "has ended"
    return f"Flight recorder: collective {call.number} of group {call.group}, {call.name}, {state}."
