"""The trainers that print their mean rate since the epoch began: timm, Lightning and Keras."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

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

    def start_again(self) -> None:
        super().start_again()
        self._epoch, self._done = -1, []

    def advance_to(self, epoch: int, done: int) -> bool:
        """Return whether this is news. A frame that only redraws the bar may include the evaluation."""
        latest = (self._epoch, self._done[-1] if self._done else 0)
        if (epoch, done) == latest:
            return False
        if self.was_interrupted or (epoch, done) < latest:
            self.start_again()
        return True

    def put(self, epoch: int, done: int, reading: Reading) -> None:
        if epoch == self._epoch:
            del self.readings[-1], self._done[-1]
        self._epoch = epoch
        self.readings.append(reading)
        self._done.append(done)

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

    def start_again(self) -> None:
        super().start_again()
        self._first_epoch = []

    def parse(self, line: str) -> Step | None:
        if devices := number_after(r"Process \d+, total|single process on", line):
            self.devices, self.was_interrupted = int(devices), True
        if not (found := self.STEP.search(line)):
            return None
        epoch, index, total = map(int, found.groups()[:3])
        current, mean = to_number(found[4]), to_number(found[5])
        if not (current and mean and self.advance_to(epoch, index + 1)):
            return None
        self.put(epoch, index + 1, Reading(mean))
        if len(self.readings) == 1:
            self._first_epoch.append(Reading(current))
        return Step(epoch * total + index, current, loss=loss_after("Loss:", line), unit=self.unit)

    def steady(self) -> Sequence[Reading]:
        """The mean of the first epoch includes its slow first step, so a lone epoch is judged by its single steps."""
        return after_warm_up(self._first_epoch) if len(self.whole_epochs()) == 1 else super().steady()


class Lightning(EpochParser):
    markers = ("Epoch ", "Validation", "All distributed processes registered")
    LABEL = r"Epoch (?<![a-zA-Z][ _-]Epoch )(\d{1,9}): +(?:: +)?"
    """A bar such as `Val Epoch 1` is a program's own."""
    TQDM = re.compile(rf"{LABEL}(?:\d+%)?\|?[^|\[]{{0,500}}{TQDM_BAR}")
    ENDLESS = re.compile(rf"{LABEL}(\d{{1,12}})(it) \[([\d:]{{1,12}}), *{NUMBER}(it/s|s/it)")
    RICH = re.compile(
        rf"Epoch (\d{{1,9}})(?:/-?\d+)? +(?:[━╸╺-]+ +)?(\d{{1,12}})/(\d{{1,12}}|-+) +([\d:]{{1,12}}) +"
        rf"(?:• +[\d:-]+ +)?{NUMBER}(it/s)"
    )

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._first_batch_seconds = 0.0
        self._total = 0
        self._validated_epoch: int | None = None

    def start_again(self) -> None:
        super().start_again()
        self._first_batch_seconds, self._validated_epoch = 0, None

    def parse(self, line: str) -> Step | None:
        if processes := number_after("registered. Starting with", line):
            self.devices, self.was_interrupted = int(processes), True
        if "Validation" in line and re.search(r"Validation( DataLoader \d+)?: .*\[\d+:", line):
            self._validated_epoch = self._epoch
        found = self.TQDM.search(line) or self.RICH.search(line) or self.ENDLESS.search(line)
        if not (found and (reading := bar_reading(found[5], found[6]))):
            return None
        epoch, done, total = int(found[1]), int(found[2]), int(found[3]) if found[3].isdecimal() else 0
        is_other_bar = epoch == self._epoch and 0 < total != self._total > 0 and not self.was_interrupted
        if not done or is_other_bar or not self.advance_to(epoch, done):
            return None
        self._total = total
        if epoch != self._validated_epoch:  # From then on, the epoch's mean includes the validation's time.
            self.put(epoch, done, reading)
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


@dataclass
class KerasBar:
    total: str
    done: int
    reading: Reading
    frames: int = 1

    def goes_on_to(self, total: str, done: int) -> bool:
        """Keras 3 draws the last of several frames twice."""
        return self.total in (total, "Unknown") and (done > self.done or (done == self.done and self.frames > 1))


class Keras(EpochParser):
    """The bars of `evaluate` look like those of `fit`, so the one that runs longest in an epoch is taken for it."""

    markers = ("Epoch ", "loss: ", "Train on ")
    EPOCH = re.compile(r"Epoch (\d{1,9})/\d+ *$")
    BAR = re.compile(
        r"(?<![\d.])(\d{1,12})/(\d{1,12}|Unknown)\s(?:\[[=>.]+\] - |[^\s\d]+\s)?(?:(\d{1,9})s|[\d:]+)\s"
        r"(?:- .{0,2000}?)?(?<![\d.])(\d{1,9})(s|ms|us)/(step|sample)"
    )
    SUMMARY = re.compile(r"(?<![\d.])(\d{1,12})/(\1) - (\d{1,9})s - loss: ")
    """This is `verbose=2` before TensorFlow 2.7, which had no time per step."""
    UNITS_PER_SECOND = (("s", 1), ("ms", 1e3), ("us", 1e6))

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._heading = 0
        """A lone epoch has none."""
        self._bars: list[KerasBar] = []
        """This epoch's latest bar, and its longest."""
        self._usual_total: str | None = None

    def parse(self, line: str) -> Step | None:
        if heading := self.EPOCH.search(line):
            self._begin_epoch(int(heading[1]))
        elif "Train on " in line and re.search(r"Train on \d+ samples", line):  # Until 2019, a step was one sample.
            self.unit = "samples/s"
        if not ("loss: " in line and (frame := self._frame(line))):
            return None
        bar = next((bar for bar in self._bars if bar.goes_on_to(frame.total, frame.done)), frame)
        if bar is not frame:
            # The last frame's time includes the validation. Keras 3 has shown the time without it before.
            is_after_training = frame.done == bar.done or (" - val_" in line and bar.done > 1)
            bar.total, bar.done, bar.frames = frame.total, frame.done, bar.frames + 1
            if is_after_training:
                return None
            bar.reading = frame.reading
        longest = max([*self._bars, bar], key=lambda bar: (bar.total == self._usual_total, bar.done / bar.reading.rate))
        self._bars = [bar, longest]
        self.put(self._heading, longest.done, longest.reading)
        if bar is not longest:
            return None
        before = max(self._heading - 1, 0) * int(bar.total) if bar.total.isdecimal() else 0
        return Step(before + bar.done, bar.reading.rate, loss=loss_after(" loss:", line), unit=self.unit)

    def _begin_epoch(self, number: int) -> None:
        if self.was_interrupted or not 0 < self._epoch < number:
            self.start_again()
        self._usual_total = self._bars[-1].total if self._bars and self.readings else None
        self._heading, self._bars = number, []

    def _frame(self, line: str) -> KerasBar | None:
        if "s/s" in line and (found := self.BAR.search(line)) and int(found[4]):
            if found[6] == "sample":
                self.unit = "samples/s"
            done, seconds = int(found[1]), int(found[3] or 0) if found[1] == found[2] else 0
            return KerasBar(found[2], done, self._reading(int(found[4]), found[5], done, seconds))
        if "s - loss: " in line and (found := self.SUMMARY.search(line)) and int(found[1]) and int(found[3]):
            done, seconds = int(found[1]), int(found[3])
            return KerasBar(found[2], done, Reading(done / seconds, (done / (seconds + 0.5), done / (seconds - 0.5))))
        return None

    def _reading(self, time: int, unit: str, steps: int, epoch_seconds: int) -> Reading:
        """Times have no decimals. Below 1 the next smaller unit is used, so 1ms means 1.0 to 1.5 ms."""
        scale = dict(self.UNITS_PER_SECOND)[unit]
        rate, low, high = scale / time, scale / (time + 0.5), scale / max(time - 0.5, 1)
        if epoch_seconds:
            low = min(max(low, steps / (epoch_seconds + 0.5)), rate)
        return Reading(rate, (low, high))
