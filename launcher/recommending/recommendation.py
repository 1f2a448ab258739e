"""The Recommendation that users get: as data, as text and as a page."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.display import markup
from launcher.display.text import printable, table
from launcher.errors import SettingsError, import_extra
from launcher.recommending import answer
from launcher.recommending.answer import Evidence
from launcher.recommending.search import Estimate
from launcher.recommending.shapes import Shape
from launcher.recommending.spot import CHECKPOINT_MINUTES, HOURS_BETWEEN_INTERRUPTIONS, SpotOutlook
from launcher.recommending.table import shape_table
from launcher.recommending.text_chart import text_chart
from launcher.reporting.report import write_file
from launcher.settings.file import FilePath
from launcher.settings.masking import mask
from launcher.state.home import FORMAT
from launcher.types import dollars_per_million
from launcher.workloads.rates import tidy

FIGURES = ("throughput", "low", "high", "hours", "hours_low", "hours_high", "cost", "cost_low", "cost_high")


class Recommendation:
    """The answer of `recommend`. `str()` gives its text; in a notebook it shows its table and chart."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence

    @property
    def best(self) -> dict[str, Any] | None:
        """The shape to launch, or None if none has a rate and meets the deadline."""
        return next(map(self._estimated, self._evidence.in_time), None)

    @property
    def shapes(self) -> list[dict[str, Any]]:
        """Every shape, from the best to those that have no figures and a `reason` instead."""
        unranked = [self._row(shape, reason) for shape, reason in self._evidence.unranked.items()]
        return [*map(self._estimated, self._evidence.estimates), *unranked]

    @property
    def command(self) -> str | None:
        """The shell command that launches the training on the best shape."""
        return command.text if (command := self._evidence.command) else None

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        evidence, search = self._evidence, self._evidence.search
        return {
            "format": FORMAT,
            "answer": " ".join(sentence.strip() for sentence in answer.answer(evidence)),
            "best": self.best,
            "runner_up": next(map(self._estimated, evidence.in_time[1:]), None),
            "fastest": evidence.fastest and self._estimated(evidence.fastest),
            "spot": _spot_fields(evidence.spot)
            if isinstance(evidence.spot, SpotOutlook) and search.goal.work
            else None,
            "command": self.command,
            "unit": evidence.unit,
            **search.goal._asdict(),
            "shapes": self.shapes,
            "models": list(self._models()),
            "trials": [result.to_dict() for result in evidence.results.values()],
            "next_trials": [
                {**_shape_fields(shape), "trial_cost": tidy(search.trial_price(shape)) or None}
                for shape in evidence.next_trials
            ],
            "spent": evidence.spent if any(shape.hourly_cost is not None for shape in search.shapes) else None,
            "notes": self._lists()["Notes"],
        }

    def write_html(self, path: FilePath) -> None:
        """Write one page that needs no other file."""
        write_file(Path(path), markup.document("Recommendation", self._html(self._chart())).encode())

    def to_text(self, width: int | None = None) -> str:
        """Return the text, with its sentences wrapped if a width is given. The command always stays on one line."""

        def wrapped(text: str, indent: str = "") -> str:
            lines = text.split("\n")
            if width:
                wrapper = textwrap.TextWrapper(width - 2 * len(indent), break_long_words=False, break_on_hyphens=False)
                lines = [part for line in lines for part in wrapper.wrap(line)]
            return indent + f"\n{2 * indent}".join(lines)

        evidence = self._evidence
        parts = ["\n".join(map(wrapped, answer.answer(evidence)))]
        if self.command:
            parts.append(f"{wrapped(self._how_to_launch())}\n  {self.command}")
        if evidence.estimates:
            rows = shape_table(evidence, is_narrow=True)
            parts += [table(rows), text_chart(evidence.estimates, evidence.search.goal.deadline_hours)]
        for title, lines in self._lists().items():
            if lines:
                parts.append("\n".join([f"{title}:", *(wrapped(line, "  ") for line in lines)]))
        return printable("\n\n".join(filter(None, parts)))

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        with suppress(SettingsError):
            return self._html(self._chart())
        return self._html(markup.paragraph("For the chart, install matplotlib.", markup.ALERT))

    def _html(self, chart: str) -> str:
        first, *others = answer.answer(self._evidence)
        parts = [markup.paragraph(first, markup.BOLD), *map(markup.paragraph, others)]
        if self.command:
            parts += [markup.paragraph(self._how_to_launch()), markup.paragraph(self.command, markup.LOG)]
        if self._evidence.estimates:
            header, *rows = shape_table(self._evidence, is_narrow=False)
            parts += [markup.heading("Shapes"), markup.grid(header, rows, scrolls=False), chart]
        for title, lines in self._lists().items():
            if lines:
                parts += [markup.heading(title), *map(markup.paragraph, lines)]
        return markup.page(*parts)

    def _how_to_launch(self) -> str:
        evidence = self._evidence
        advice = evidence.command.advice if evidence.command else []
        if evidence.in_time[0].cost and not evidence.settings.job.down:
            advice.append("Add --down, or its nodes go on billing until they have been idle for a while.")
        if not evidence.settings.values()["command"]:
            advice.append("A benchmark stops after its own number of steps, and not after this much work.")
        return " ".join(["This command launches it.", *advice])

    def _chart(self) -> str:
        if not self._evidence.estimates:
            return ""
        import_extra("matplotlib", "The chart")
        from launcher.recommending.chart import CAPTION, draw_chart

        return markup.picture(draw_chart(self._evidence), CAPTION) + markup.paragraph(CAPTION)

    def _lists(self) -> dict[str, list[str]]:
        """Return the lists that follow the chart, by title."""
        evidence, by_reason = self._evidence, defaultdict(list)
        for shape, reason in evidence.unranked.items():
            if not (evidence.is_dry_run and reason == answer.NOT_TRIED):
                by_reason[self._masked(reason)].append(shape)
        left_out, explained = [], set()
        for reason, shapes in by_reason.items():
            is_repeat = all(shape.worker_type in explained for shape in shapes) and shapes[0] not in evidence.results
            left_out.append(f"{', '.join(map(str, shapes))}: {reason.splitlines()[0] if is_repeat else reason}")
            explained |= {shape.worker_type for shape in shapes if "\n" in reason}
        return {"Left out": left_out, "Models": answer.describe_models(evidence), "Notes": list(answer.notes(evidence))}

    def _models(self) -> Iterator[dict[str, Any]]:
        for family, model in self._evidence.models.items():
            is_fitted = model.fits and len(model.tried) > 1
            curve = {name: tidy(value) if is_fitted else None for name, value in model.curve._asdict().items()}
            types = {"worker_type": family.worker_type, "ps_type": family.ps_type}
            yield {**types, "trials": len(model.tried), "fits": model.fits, **curve}

    def _estimated(self, estimate: Estimate) -> dict[str, Any]:
        search, unknown = self._evidence.search, (None, None, None)
        totals = (*estimate.hours, *(estimate.cost or unknown)) if search.goal.work else unknown * 2
        per_million = dollars_per_million(estimate.shape.hourly_cost, estimate.throughput.value, None, None)
        return self._row(
            estimate.shape,
            None,
            measured=estimate.measured,
            **dict(zip(FIGURES, map(tidy, (*estimate.throughput, *totals)), strict=True)),
            cost_per_million=tidy(per_million),
            startup_seconds=estimate.startup_seconds,
            meets_deadline=not search.is_late(estimate.hours.value) if search.goal.deadline_hours else None,
        )

    def _row(self, shape: Shape, reason: str | None, **known: Any) -> dict[str, Any]:
        result = self._evidence.results.get(shape)
        unknown = dict.fromkeys([*FIGURES, "cost_per_million", "startup_seconds", "meets_deadline"])
        trial = {"job": result and result.job, "reason": reason and self._masked(reason)}
        return {**_shape_fields(shape), "measured": False, **unknown, **known, **trial}

    def _masked(self, text: str) -> str:
        return mask(text, self._evidence.settings.job.env)


def _shape_fields(shape: Shape) -> dict[str, Any]:
    return {name: getattr(shape, name) for name in ("worker_type", "num_workers", "ps_type", "num_ps", "hourly_cost")}


def _spot_fields(spot: SpotOutlook) -> dict[str, Any]:
    figures = {name: tidy(value) for name, value in {**spot._asdict(), "lost_cost": spot.lost_cost}.items()}
    assumed = {"hours_between_interruptions": HOURS_BETWEEN_INTERRUPTIONS, "checkpoint_minutes": CHECKPOINT_MINUTES}
    return figures | assumed
