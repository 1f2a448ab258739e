"""The trainers that print a rate every few steps: torchtitan, Megatron, NeMo and DeepSpeed."""

import math
import re

from launcher.types import Scope
from launcher.workloads.logs import Step
from launcher.workloads.trainers.base import NUMBER, Parser, Reading, loss_after, number_after, to_number


class StepParser(Parser):
    """Keeps one reading for each step of the last start, however many ranks repeat it."""

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._steps: list[int] = []

    def start_again(self) -> None:
        super().start_again()
        self._steps = []

    def add(self, step: int, reading: Reading, loss: float = math.nan) -> Step | None:
        if not reading.rate:
            return None
        if self.was_interrupted and step not in self._steps[-1:]:
            self.start_again()
        latest = self._steps[-2:]  # One rank's line may come after another rank's next one.
        if step in latest:
            self.readings[latest.index(step) - len(latest)] = reading
            return None
        if latest and step < latest[-1]:  # The training was started again, by torchrun or by a scheduler.
            self.start_again()
        self._steps.append(step)
        self.readings.append(reading)
        return Step(step, reading.rate, loss=loss, unit=self.unit)


class Torchtitan(StepParser):
    markers = ("tps:", "wps:", "device mesh with")
    STEP = re.compile(rf"(?<!validate )step: *(\d{{1,12}}) +loss:.{{1,200}}? [tw]ps: *{NUMBER} +(?:tflops|mfu):")
    MESH_AS_LIST = re.compile(r"Building \d-D device mesh with \[[^\]]*\], \[([\d, ]{1,60})\]")

    def parse(self, line: str) -> Step | None:
        self.was_interrupted |= "device mesh with" in line
        if mesh := self.MESH_AS_LIST.search(line):
            self.devices = math.prod(map(int, re.findall(r"\d+", mesh[1])))
        elif "device mesh with parallelism" in line:  # Expert parallelism, `ep`, uses the same devices again.
            degrees = re.findall(r"\b(?:pp|dp_replicate|dp_shard|cp|tp)=(\d{1,9})", line)
            self.devices = math.prod(map(int, degrees)) if degrees else None
        if not (found := self.STEP.search(line)):
            return None
        percent = number_after("mfu:", line)
        reading = Reading(to_number(found[2]), tflops=number_after("tflops:", line), mfu=percent and percent / 100)
        return self.add(int(found[1]), reading, loss_after("loss:", line))


class Megatron(StepParser):
    markers = ("elapsed time per iteration", "using world size")
    STEP = re.compile(rf"iteration +(\d{{1,12}})/.{{1,400}}?elapsed time per iteration \((ms|s)\): *{NUMBER} *\|")

    def parse(self, line: str) -> Step | None:
        if world_size := number_after("using world size:", line):
            self.devices, self.was_interrupted = int(world_size), True
        found, batch = self.STEP.search(line), number_after(r"global batch size:(?= *\d+ *\|)", line)
        if not (found and batch and (time := to_number(found[3]))):
            return None
        rate = number_after(r"\| samples per second:", line) or batch / time * (1000 if found[2] == "ms" else 1)
        # Megatron-DeepSpeed's `TFLOPs` is not read, because it includes recomputed activations.
        tflops = number_after(r"throughput per GPU \(TFLOP/s/GPU\):", line)
        return self.add(int(found[1]), Reading(rate, tflops=tflops), loss_after("lm loss:", line))


class Nemo(StepParser):
    markers = ("train_step_timing in s",)
    COUNTS = re.compile(r"global_step=(\d{1,12})(?:\.0*)?, consumed_samples=(\d{1,15})(?:\.0*)?,")
    """The bar of version 1 has no batch size. It rounds large counts, as 3.1e+4, and those are of no use."""

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._counts: tuple[int, int] | None = None
        self._batch: float | None = None

    def parse(self, line: str) -> Step | None:
        if found := self.COUNTS.search(line):
            before, self._counts = self._counts, (int(found[1]), int(found[2]))
            if before and self._counts[0] > before[0] and self._counts[1] > before[1]:
                self._batch = (self._counts[1] - before[1]) / (self._counts[0] - before[0])
        batch = number_after("global_batch_size[:=]", line) or self._batch
        if not (batch and (time := number_after("train_step_timing in s[:=]", line))):
            return None
        step = number_after("global_step[:=]|iteration", line)
        reading = Reading(batch / time, tflops=number_after("TFLOPS_per_GPU[:=]", line))
        loss = loss_after("reduced_train_loss[:=]", line)
        return self.add(len(self.readings) if step is None else int(step), reading, loss)


class DeepSpeed(StepParser):
    markers = ("SamplesPerSec=",)
    STEP = re.compile(r"(?:global_step=|\d/)(\d{1,12}), (?:RunningAvg)?SamplesPerSec=")

    def parse(self, line: str) -> Step | None:
        # The running average still holds the warm-up. Old versions print nothing else.
        found, rate = self.STEP.search(line), number_after(r"\b(?:Curr)?SamplesPerSec=", line)
        return self.add(int(found[1]), Reading(rate)) if found and rate else None
