"""The trainers that print their mean rate since the epoch began: timm, Lightning and Keras."""

import re
from collections.abc import Sequence

from launcher.types import Scope
from launcher.workloads.logs import Step
from launcher.workloads.trainers.base import (
    NUMBER,
    TQDM_BAR,
    Parser,
    Reading,
    after_warm_up,
    bar_reading,
    loss_after,
    number_after,
    to_number,
    to_seconds,
)


class EpochParser(Parser):
    """Keeps one reading for each epoch: the mean as it stood when the epoch had got furthest."""

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._epoch = -1
        self._done: list[int] = []
        """For each reading, the steps that it covers."""

    def add(self, epoch: int, done: int, reading: Reading) -> bool:
        """Return whether the reading counts. One that only redraws the bar may include the evaluation."""
        if epoch < self._epoch or (epoch == self._epoch and done < self._done[-1]):  # It was started again.
            self.readings, self._done = [], []
        elif epoch == self._epoch:
            if done == self._done[-1]:
                return False
            del self.readings[-1], self._done[-1]
        self._epoch = epoch
        self.readings.append(reading)
        self._done.append(done)
        return True

    def whole_epochs(self) -> Sequence[Reading]:
        """Leave out a last epoch that has only begun, because an epoch's first steps are slow."""
        has_only_begun = len(self._done) > 1 and self._done[-1] < self._done[-2] / 2
        return self.readings[:-1] if has_only_begun else self.readings

    def steady(self) -> Sequence[Reading]:
        return after_warm_up(self.whole_epochs())


class Timm(EpochParser):
    markers = ("Train: ", "Training in distributed mode", "Training with a single process")
    STEP = re.compile(
        rf"Train: (\d{{1,9}}) \[ *(\d{{1,12}})/(\d{{1,12}}) .{{1,200}}?"
        rf"Time: *[\d.]+s, *{NUMBER}/s +\( *[\d.]+s, *{NUMBER}/s\)"
    )

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._first_epoch: list[Reading] = []

    def parse(self, line: str) -> Step | None:
        if devices := number_after(r"Process \d+, total|single process on", line):
            self.devices = int(devices)
        if not (found := self.STEP.search(line)):
            return None
        epoch, index, total = map(int, found.groups()[:3])
        current, mean = to_number(found[4]), to_number(found[5])
        if not (current and mean and self.add(epoch, index + 1, Reading(mean))):
            return None
        if len(self.readings) == 1:
            self._first_epoch[0 if index == 0 else len(self._first_epoch) :] = [Reading(current)]
        return Step(epoch * total + index, current, loss=loss_after("Loss:", line), unit=self.unit)

    def steady(self) -> Sequence[Reading]:
        """The mean of the first epoch includes its slow first step, so a lone epoch is judged by its single steps."""
        return after_warm_up(self._first_epoch) if len(self.whole_epochs()) == 1 else super().steady()


class Lightning(EpochParser):
    markers = ("Epoch ", "All distributed processes registered")
    TQDM = re.compile(rf"Epoch (\d{{1,9}}): +(?:\d+%)?\|?[^|\[]{{0,500}}{TQDM_BAR}")
    RICH = re.compile(
        rf"Epoch (\d{{1,9}})(?:/-?\d+)? +(?:[━╸╺-]+ +)?(\d{{1,12}})/(\d{{1,12}}|-+) +([\d:]{{1,12}}) +"
        rf"(?:• +[\d:-]+ +)?{NUMBER}(it/s)"
    )

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._first_batch_seconds = 0.0

    def parse(self, line: str) -> Step | None:
        if processes := number_after("registered. Starting with", line):
            self.devices = int(processes)
        found = self.TQDM.search(line) or self.RICH.search(line)
        if not (found and (reading := bar_reading(found[5], found[6]))):
            return None
        epoch, done, total = int(found[1]), int(found[2]), int(found[3]) if found[3].isdecimal() else 0
        if not (done and self.add(epoch, done, reading)):
            return None
        if len(self.readings) == done == 1:
            self._first_batch_seconds = max(min(1 / reading.rate, to_seconds(found[4]) + 1), to_seconds(found[4]))
        return Step(epoch * total + done, reading.rate, loss=loss_after(r"\b(?:train_)?loss[=:]", line), unit=self.unit)

    def steady(self) -> Sequence[Reading]:
        """Take the first batch, which may have compiled the model for minutes, out of the mean of a lone epoch."""
        if len(self.whole_epochs()) != 1 or self._first_batch_seconds < 1:
            return super().steady()
        (mean, bounds, *_), done = self.readings[0], self._done[0]
        low, high = bounds or (mean, mean)
        seconds = [done / rate - self._first_batch_seconds for rate in (mean, low, high)]
        if done == 1 or min(seconds) <= 0:
            return super().steady()
        rate, low, high = ((done - 1) / time for time in seconds)
        return [Reading(rate, (low, high))]


class Keras(EpochParser):
    markers = ("Epoch ", "s/step", "s/sample", "Train on ")
    EPOCH = re.compile(r"Epoch (\d{1,9})/\d+ *$")
    BAR = re.compile(
        r"(?<![\d.])(\d{1,12})/(\d{1,12}|Unknown) (?:\[[=>.]+\] - |[━=]+ |- )?(?:(\d{1,9})s|[\d:]+) "
        r"(?:- .{0,2000}?)?(?<![\d.])(\d{1,9})(s|ms|us)/(step|sample)"
    )
    UNITS_PER_SECOND = (("s", 1), ("ms", 1e3), ("us", 1e6))

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._open_epoch: int | None = 0
        """None between epochs, where the bars are those of `evaluate` and `predict`. A lone epoch has no heading."""
        self._total: str | None = None

    def parse(self, line: str) -> Step | None:
        if heading := self.EPOCH.search(line):
            self._open_epoch, self._total = int(heading[1]), None
            if self._open_epoch == 1 or self._open_epoch <= self._epoch:
                self.readings, self._done, self._epoch = [], [], -1
        elif re.search(r"Train on \d+ samples", line):  # Until 2019, what it called a step was one sample.
            self.unit = "samples/s"
        epoch, found = self._open_epoch, self.BAR.search(line)
        if epoch is None or not (found and "loss: " in line and int(found[4])):
            return None
        if self._total not in (None, "Unknown", found[2]):  # The epoch was stopped early, and this is another bar.
            return None
        done, self._total = int(found[1]), found[2]
        is_finished = found[1] == found[2]
        if is_finished:
            self._open_epoch = None
        if found[6] == "sample":
            self.unit = "samples/s"
        # The last frame's time includes the validation. Keras 3 has shown the time without it before.
        if " - val_" in line and epoch == self._epoch and self._done[-1] > 1:
            return None
        reading = self._reading(int(found[4]), found[5], done, int(found[3] or 0) if is_finished else 0)
        if not self.add(epoch, done, reading):
            return None
        before = max(epoch - 1, 0) * int(found[2]) if found[2].isdecimal() else 0
        return Step(before + done, reading.rate, loss=loss_after(" loss:", line), unit=self.unit)

    def _reading(self, time: int, unit: str, steps: int, epoch_seconds: int) -> Reading:
        """Times have no decimals. Below 1 the next smaller unit is used, so 1ms means 1.0 to 1.5 ms."""
        scale = dict(self.UNITS_PER_SECOND)[unit]
        rate, low, high = scale / time, scale / (time + 0.5), scale / max(time - 0.5, 1)
        if epoch_seconds:
            low = min(max(low, steps / (epoch_seconds + 0.5)), rate)
        return Reading(rate, (low, high))
