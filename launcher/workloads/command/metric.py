"""The readings that `--metric` finds in one task's output."""

import math
import re
from array import array
from collections.abc import Iterator

from launcher.state.lines import plain_text
from launcher.types import Rate
from launcher.workloads.command.pattern import Pattern
from launcher.workloads.logs import Step
from launcher.workloads.rates import median_rate, split_at_interruptions, warm_up_length

NUMBER = re.compile(
    r"(?<![\w.])([-+]?(?:\d[\d,]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
    r"(_|\.\d| ?(?:[kKmMGTPbB]i?|bn|thousand|[mb]illion)\b|[kKM](?![Bb]\b)[a-z])?"
)
"""The second group is a sign that the first is not the whole number."""
THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
LOOKS_NUMERIC = re.compile(r"(?i)\d|\b(nan|inf)\b")
NOT_TRAINING = re.compile(
    r"\b(?:eval(?:uat[a-z]+)?|val(?:id(?:at[a-z]+)?)?|test(?:ing)?|sanity|predict[a-z]*|warm(?:ing)?[ _-]?up)"
    r"(?:(?P<score>[ _/=:]+(?:loss|acc|ppl|lr))|(?P<number> ?[:=] *\d)|\b(?![/.-]\w)"
    r"|[-_/](?:samples|tokens|step|epoch|iter|batch|images|throughput|speed))"
)
NOT_TRAINING_WORDS = ("val", "test", "sanity", "predict", "warm")
STEP_NUMBER = re.compile(r"""(?i)(?:\b|global_)(?:step|iter(?:ation)?|batch)['"]?[ :=#\[]+(\d+)|\| *(\d+)/\d+ \[""")
LOSS = re.compile(r"""(?i)\b(?:train[_/])?loss['"]?[ :=]+['"]?(-?\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)""")
BATCH_CHARACTERS = 256 * 1024
MOST_UNREADABLE = 0.1
"""If a larger share of the matches is no rate, the others may not be typical: 950 is read, but 1.2k is not."""


class MetricLog:
    """Collects lines, and searches them in batches, because each search is a call to another process."""

    def __init__(self, pattern: Pattern, unit: str | None) -> None:
        self._pattern = pattern
        self._unit = unit
        self._waiting: list[str] = []
        self._waiting_characters = 0
        self._training = array("d")
        self._others = array("d")
        """Those of evaluation and warm-up. They count only if there is nothing else."""
        self._unreadable: str | None = None
        self._was_interrupted = False

    @property
    def problem(self) -> str:
        """Why there is no rate."""
        if self._pattern.is_given_up or (self._pattern.skipped_lines and not (self._training or self._others)):
            return "--metric is too slow, so start it with fixed text and do not nest repeats such as (a+)+"
        if self._unreadable is not None:
            return f"--metric matched {self._unreadable[:80]!r}, which is no rate"
        return "--metric matched nothing"

    @property
    def has_trained(self) -> bool:
        return bool(self._training)

    def add(self, text: str) -> None:
        """Read one line or many, sooner or later."""
        self._waiting.append(text)
        self._waiting_characters += len(text) + 1
        if self._waiting_characters > BATCH_CHARACTERS:
            self._search_waiting()

    def feed(self, text: str) -> list[Step]:
        """Read these lines now, and return their steps."""
        self._search_waiting()
        steps = []
        for line, rate, step_text in self._search(text):
            if not step_text and (found := STEP_NUMBER.search(line)):
                step_text = found[1] or found[2]
            number = int(step_text[-18:]) if step_text and step_text.isdecimal() else None
            loss = LOSS.search(line)
            steps.append(Step(number, rate, loss=float(loss[1]) if loss else math.nan, unit=self._unit))
        return steps

    def rate(self) -> Rate | None:
        self._search_waiting()
        readings = self._training or self._others
        valid = [rate for rate in readings if rate > 0]
        if not valid or self._pattern.is_given_up:
            return None
        since_first_valid = len(readings) - readings.index(valid[0])
        if len(valid) < (1 - MOST_UNREADABLE) * since_first_valid:
            return None
        return median_rate(valid[warm_up_length(valid) :], unit=self._unit)

    def _search_waiting(self) -> None:
        if self._waiting:
            text, self._waiting, self._waiting_characters = "\n".join(self._waiting), [], 0
            for _ in self._search(text):
                pass

    def _search(self, text: str) -> Iterator[tuple[str, float, str | None]]:
        """Keep the readings in the text, and yield those of training with their line and their step's text."""
        first, *later = split_at_interruptions(plain_text(text))
        yield from self._search_piece(first)
        for piece in later:
            self._was_interrupted = True
            yield from self._search_piece(piece)

    def _search_piece(self, text: str) -> Iterator[tuple[str, float, str | None]]:
        if not (matches := self._pattern.search(text)):
            return
        lines, lowered = text.split("\n"), text.lower()
        may_have_others = any(word in lowered for word in NOT_TRAINING_WORDS)
        for index, rate_text, step_text in matches:
            rate, line = _as_rate(rate_text), lines[index]
            if not rate > 0:
                self._unreadable = rate_text
                if not LOOKS_NUMERIC.search(rate_text):  # Such as a heading, or the `?it/s` of a new bar.
                    continue
            if may_have_others and not _is_training(line.lower(), rate_text.lower()):
                self._others.append(rate)
                if self._training:
                    continue
            else:
                if self._was_interrupted and rate > 0:
                    self._training, self._was_interrupted = array("d"), False
                self._training.append(rate)
            if rate > 0:
                yield line, rate, step_text


def _is_training(line: str, rate_text: str) -> bool:
    """A line of training may quote a score such as `val_loss`, but only after its own loss or its rate."""
    for found in NOT_TRAINING.finditer(line):
        is_after_loss, is_after_rate = line.find("loss", 0, found.start()) >= 0, line.find(rate_text, found.start()) < 0
        if not ((found["score"] and is_after_loss) or (found.lastgroup and is_after_rate)):
            return False
    return True


def _as_rate(text: str) -> float:
    """Return NaN unless the text has exactly one number, which is finite and whose commas separate thousands."""
    if len(text) < 20 and text.replace(".", "", 1).isdecimal():
        return float(text)
    found = NUMBER.findall(text[-200:])
    if len(found) != 1 or found[0][1]:
        return math.nan
    number = found[0][0].rstrip(",")
    rate = float(number.replace(",", "")) if "," not in number or THOUSANDS.fullmatch(number) else math.nan
    return rate if rate < 1e100 else math.nan
