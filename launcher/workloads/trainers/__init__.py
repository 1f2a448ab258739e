"""Recognise a trainer by its output, live and in saved logs. A new one is a Parser and one row of FORMATS."""

from typing import NamedTuple

from launcher.state.lines import plain_text
from launcher.types import Rate, Scope
from launcher.workloads.logs import Step
from launcher.workloads.rates import INTERRUPTIONS, split_at_interruptions
from launcher.workloads.trainers.base import Parser
from launcher.workloads.trainers.by_epoch import Keras, Lightning, Timm
from launcher.workloads.trainers.by_step import DeepSpeed, Megatron, Nemo, Torchtitan
from launcher.workloads.trainers.hugging_face import HuggingFace
from launcher.workloads.trainers.mlperf import Mlperf
from launcher.workloads.trainers.nccl import NcclTests


class Format(NamedTuple):
    name: str
    parser: type[Parser]
    unit: str
    scope: Scope = "cluster"
    prints_on_last_node: bool = False


# One trainer may run on another, as NeMo does on Lightning. The first here that gives a rate is believed.
FORMATS = (
    Format("Hugging Face Trainer", HuggingFace, "samples/s"),
    Format("torchtitan", Torchtitan, "tokens/s", scope="device"),
    Format("Megatron", Megatron, "samples/s", prints_on_last_node=True),
    Format("NeMo", Nemo, "samples/s"),
    Format("timm", Timm, "images/s"),
    Format("DeepSpeed", DeepSpeed, "samples/s"),
    Format("MLPerf", Mlperf, "samples/s"),
    Format("Lightning", Lightning, "batches/s"),
    Format("Keras", Keras, "steps/s"),
    Format("nccl-tests", NcclTests, "GB/s"),
)


class TrainerLog:
    """Gives a log to the parsers of all formats."""

    def __init__(self) -> None:
        self._parsers = {known: known.parser(known.unit, known.scope) for known in FORMATS}
        self._leader: Format | None = None
        """The first in FORMATS that has reported a step."""

    @property
    def prints_on_last_node(self) -> bool:
        return bool(self._leader and self._leader.prints_on_last_node)

    @property
    def problem(self) -> str | None:
        """Why a log that was recognised gives no rate."""
        return self._parsers[self._leader].problem if self._leader else None

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that has none of these means nothing to `feed`. Colours and backspaces may hide the others."""
        own = (marker for parser in self._parsers.values() for marker in parser.markers)
        return (*own, *INTERRUPTIONS, "\x1b", "\x08")

    def feed(self, text: str) -> list[Step]:
        """Read one line or many, and return the steps in them."""
        first, *later = split_at_interruptions(plain_text(text))
        steps = self._parse(first)
        for piece in later:
            for parser in self._parsers.values():
                parser.was_interrupted = True
            steps += self._parse(piece)
        return steps

    def _parse(self, text: str) -> list[Step]:
        steps = []
        for known, parser in self._parsers.items():
            if not any(map(text.__contains__, parser.markers)):
                continue
            lines = (line for line in text.split("\n") if any(map(line.__contains__, parser.markers)))
            found = list(filter(None, map(parser.parse, lines)))
            if found and (not self._leader or FORMATS.index(known) <= FORMATS.index(self._leader)):
                self._leader, steps = known, found
        return steps

    def rate(self) -> Rate | None:
        rates = (parser.rate(known.name) for known, parser in self._parsers.items() if not parser.problem)
        return next(filter(None, rates), None)

    def devices(self, log_format: str | None) -> int | None:
        """Return how many devices the log says that this trainer used. Another node may have printed its rate."""
        return next((parser.devices for known, parser in self._parsers.items() if known.name == log_format), None)
