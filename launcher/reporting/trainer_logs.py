"""Parse a saved log of one of the trainers that are recognised, or of a command that could not run."""

import re
from dataclasses import replace

from launcher.reporting.entries import ReportEntry, with_rate
from launcher.types import Failure
from launcher.workloads.logs import LONGEST_EVIDENCE
from launcher.workloads.trainers import TrainerLog

CRASHES = (
    *(r"Traceback \(most recent call last\)", "Segmentation fault", "core dumped", r"Killed(?:$|  )"),
    *("Test NCCL failure", "CANCELLED AT", "exited with exit code [1-9]", "srun: error:"),
)
"""Each is searched for alone, which is many times faster."""
IGNORED = re.compile(r"Exception ignored .*\n.*Traceback")
"""Python prints this as it cleans up, and still exits with 0."""
RAISED = re.compile(r"[\w.]{0,80}(Error|Exception): .*")
COULD_NOT_RUN = re.compile(r"(?im)^.{0,200}(not found|no such file|permission denied|cannot execute|\berror: ).*")


def parse_trainer_log(path: str, text: str) -> ReportEntry | None:
    """Return None if no trainer is recognised. One that crashed after its last step has failed, and has no rate."""
    text = IGNORED.sub("", text)
    crashes = [found.start() for crash in CRASHES for found in re.finditer(crash, text, re.MULTILINE)]
    cut = text.rfind("\n", 0, max(crashes)) + 1 if crashes else len(text)
    log = TrainerLog()
    log.feed(text[:cut])
    has_gone_on = bool(log.feed(text[cut:]))
    entry = ReportEntry(path=path, source="log", status="failed")
    if not (rate := log.rate()):
        return replace(entry, failure=Failure("bogus_result", None, f"{log.problem}.")) if log.problem else None
    if not crashes or has_gone_on:
        return with_rate(entry, rate)
    raised = RAISED.search(text, cut)
    evidence = raised[0] if raised else text[cut:].partition("\n")[0]
    kind = "oom" if "out of memory" in text[cut:].lower() else "task_died"
    failure = Failure(kind, None, f"{rate.log_format} crashed.", (evidence[:LONGEST_EVIDENCE],))
    return replace(entry, log_format=rate.log_format, failure=failure)


def parse_error_log(path: str, text: str) -> ReportEntry | None:
    """Return the entry of a log that has no rate and ends in an error, such as `command not found`."""
    if not (found := COULD_NOT_RUN.search("\n".join(text.strip().rsplit("\n", 3)[-3:]))):
        return None
    failure = Failure("fatal_environment_error", None, "It has no rate, and ends in an error.", (found[0][:200],))
    return ReportEntry(path=path, source="log", status="failed", failure=failure)
