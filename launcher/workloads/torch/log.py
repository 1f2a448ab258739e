"""The output of payload/pytorch. Its errors are those of any PyTorch command, so CommandLog explains them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from launcher.types import Failure
from launcher.workloads.command.log import CommandLog
from launcher.workloads.logs import LogLevel, LogReader, Step

PROGRESS = "step [0-9]+: "
STEP = re.compile(r"step (\d+): ([\d.]+) (\w+/s), loss (\S+), ")
TOTAL = re.compile(r"total for the whole cluster: ([\d.]+)")
OWN_COMPUTE = re.compile(r"this worker's compute: ([\d.]+) ms")
SPLIT = re.compile(r"a step takes ([\d.]+) ms: ([\d.]+) ms of compute and ([\d.]+) ms")


class TorchLog(CommandLog):
    """`memory_advice` takes the place of what a command is told when it runs out of memory."""

    progress: int

    def __init__(self, task: str, memory_advice: str, *, has_peers: bool) -> None:
        super().__init__(task, has_peers=has_peers)
        self._memory_advice = memory_advice
        self.started = False
        self.progress = 0
        self.step_rates: list[float] = []
        self.total = 0.0
        self.own_compute_ms: float | None = None
        self.split_ms: tuple[float, ...] = ()
        """The step, its compute and its exposed communication."""

    # The output is small, and no line of it may be skipped.
    skim = LogReader.skim

    def read_steps(self, lines: Sequence[str]) -> list[Step]:
        return LogReader.read_steps(self, lines)

    def feed(self, line: str) -> LogLevel:
        if re.search(PROGRESS, line):
            self.started = True
            self.progress += 1
        # Searched, not matched: another rank's warning may have been cut off just ahead of it.
        if found := STEP.search(line):
            self.last_step = Step(int(found[1]), float(found[2]), loss=float(found[4]), unit=found[3])
            self.step_rates.append(self.last_step.rate)
        elif found := TOTAL.search(line):
            self.total = float(found[1])
        elif found := OWN_COMPUTE.search(line):
            self.own_compute_ms = float(found[1])
        elif found := SPLIT.search(line):
            self.split_ms = tuple(map(float, found.groups()))
        return super().feed(line)

    def check_finished(self) -> Failure | None:
        if self.total and self.split_ms:
            return None
        return Failure("bogus_result", self.task, f"{self.task} exited without printing its result.", self.last_lines)

    def explain_exit(self, exit_code: int | None) -> Failure | None:
        return self._with_advice(super().explain_exit(exit_code))

    def dying_cause(self) -> Failure | None:
        return self._with_advice(super().dying_cause())

    def explain_silence(self, seconds: float) -> Failure:
        return LogReader.explain_silence(self, seconds)

    def _with_advice(self, failure: Failure | None) -> Failure | None:
        if not failure or failure.kind != "oom":
            return failure
        what_happened = failure.message.partition(". ")[0]
        return replace(failure, message=f"{what_happened}. {self._memory_advice}")
