"""When a run's nodes have billed, as far as this computer has seen. Times are Unix times.

A run has one open ledger in each region. It is closed when the last node has ended, so a name that is used again
starts a new one. Nothing here raises, because no record of money may keep a node from ending.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.concurrency import poll
from launcher.errors import SettingsError
from launcher.state.home import launcher_home, read_document, try_lock, write_document
from launcher.types import Node

LOCK_WAIT_SECONDS = 2


@dataclass(kw_only=True)
class Span:
    """A time for which one node was up. A node that is stopped and started again has several."""

    node: str
    hourly_cost: float | None
    began: float
    seen: float
    """The last time at which it was known to bill."""
    gone: float | None = None
    """The first time at which it was known not to. That equals `seen` if the launcher saw it end."""
    idle_seconds: float | None = None
    deadline: float | None = None
    """By these two it powers itself off, so they limit how long it can have run unseen."""
    boot_seconds: float = 0
    """The time that it took to boot, if that is not part of a job's cost."""


MAY_BE_NULL = ("hourly_cost", "gone", "idle_seconds", "deadline")


def read_spans(path: Path) -> list[Span]:
    """Return a ledger's spans, or none if it cannot be read."""
    with suppress(SettingsError, KeyError, TypeError, ValueError):
        spans = []
        for stored in (read_document(path) or {"spans": []})["spans"]:
            numbers: dict[str, Any] = {name: stored[name] and float(stored[name]) for name in MAY_BE_NULL}
            numbers |= {name: float(stored[name]) for name in ("began", "seen", "boot_seconds")}
            spans.append(Span(node=str(stored["node"]), **numbers))
        return spans
    return []


def all_spans(run: str) -> list[Span]:
    """Return the spans of every run that has had this name."""
    paths = launcher_home().glob(f"runs/{run}/ledgers/*.json")
    spans = sorted((span for path in paths for span in read_spans(path)), key=lambda span: span.seen)
    # A ledger is closed too early if a listing lacks a new node. The next one then has all of that node's time.
    return list({(span.node, span.began): span for span in spans}.values())


class Ledger:
    def __init__(self, run: str, region: str | None) -> None:
        self.run = run
        self._path = launcher_home() / "runs" / run / "ledgers" / f"{region}.json"

    @classmethod
    def open_in(cls, region: str | None, run: str | None = None) -> list["Ledger"]:
        """Return the open ledger of that run, or those of all runs."""
        paths = launcher_home().glob(f"runs/{run or '*'}/ledgers/*.json")
        return [cls(path.parents[1].name, region) for path in paths if path.stem == region]

    def latest_spans(self) -> list[Span]:
        """Return the spans of the open ledger, or else of the one that was closed last."""
        closed = launcher_home().glob(f"runs/{self.run}/ledgers/{self._path.stem}.*.json")
        return read_spans(self._path) or read_spans(max(closed, default=self._path))

    def note_listing(self, nodes: Sequence[Node]) -> None:
        """Note that the run has these nodes and no others."""
        if not (nodes or os.path.exists(self._path)):  # noqa: PTH110  (pathlib raises without permission)
            return
        with self._editing() as (spans, now):
            up = _note_nodes(spans, nodes, now)
            for span in spans:
                if span.gone is None and span.node not in up:
                    span.gone = now

    def note_up(self, nodes: Sequence[Node], idle_seconds: float, deadline: float | None) -> None:
        """Note that these nodes are up, with the limits by which they power themselves off. 0 means no limit."""
        with self._editing() as (spans, now):
            for span in _note_nodes(spans, nodes, now).values():
                span.idle_seconds = idle_seconds or None
                if deadline is not None:
                    span.deadline = deadline or None

    def note_booted(self, nodes: Sequence[Node]) -> None:
        """Count all their time so far as booting, for nodes that no job is charged for."""
        with self._editing() as (spans, now):
            for span in _note_nodes(spans, nodes, now).values():
                span.boot_seconds = now - span.began

    def note_ended(self, nodes: Sequence[Node], when: float) -> None:
        """Note that those of these nodes that were billing have stopped to do so."""
        with self._editing() as (spans, _):
            known = {span.node for span in spans if span.gone is not None}
            # The caller's copy of a node may be older than what was seen of it here.
            news = [node for node in nodes if node.id not in known or _is_restarted(spans, node)]
            _note_nodes(spans, news, when)
            ids = {node.id for node in nodes if node.bills}
            for span in spans:
                if span.gone is None and span.node in ids:
                    span.seen = span.gone = when

    def close(self) -> None:
        """Note that the run has no nodes left."""
        self.note_listing([])
        with suppress(OSError):
            self._path.rename(self._path.with_stem(f"{self._path.stem}.{time.time_ns()}"))

    @contextmanager
    def _editing(self) -> Iterator[tuple[list[Span], float]]:
        lock = None
        with suppress(SettingsError):  # Without the lock, another launcher's latest note may be lost. That is all.
            lock = poll(lambda: try_lock(self._path.with_name(".lock")), LOCK_WAIT_SECONDS, None, pause=0.05)
        try:
            spans = read_spans(self._path)
            yield spans, time.time()
            if spans:
                with suppress(SettingsError):
                    write_document(self._path, {"spans": list(map(vars, spans))})
        finally:
            if lock:
                lock.close()


def _is_restarted(spans: Collection[Span], node: Node) -> bool:
    return all(span.began < node.launched.timestamp() for span in spans if span.node == node.id)


def _note_nodes(spans: list[Span], nodes: Iterable[Node], now: float) -> dict[str, Span]:
    """Bring the spans up to date with the state of these nodes, and return those of the ones that bill, by id."""
    latest, up = {span.node: span for span in spans}, {}
    for node in nodes:
        span, began = latest.get(node.id), node.launched.timestamp()
        is_restarted = bool(span and began > span.began)  # A launch time is that of the latest start.
        if span and span.gone is None and (is_restarted or not node.bills):
            span.gone = began if is_restarted else now
        if not span or is_restarted:
            gone = None if node.bills else now
            span = Span(node=node.id, hourly_cost=node.hourly_cost, began=began, seen=began, gone=gone)
            span.idle_seconds = None if node.bills else 0  # Nothing tells for how long it ran.
            spans.append(span)
        elif span.gone is not None and node.bills:  # An earlier listing lacked it.
            span = Span(node=node.id, hourly_cost=node.hourly_cost, began=now, seen=now, idle_seconds=span.idle_seconds)
            spans.append(span)
        if node.bills:
            span.seen = now
            up[node.id] = span
    return up
