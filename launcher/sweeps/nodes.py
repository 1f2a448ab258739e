"""A sweep's nodes: what they have cost, and ending those that it no longer needs."""

import math
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from launcher.concurrency import Interrupt
from launcher.errors import command_hint
from launcher.events import Alert, Listener, Note
from launcher.jobs.cost import Charge, accrued
from launcher.jobs.spend import ledger_of
from launcher.jobs.termination import NodesKept, end_nodes, end_run
from launcher.providers.registry import create_provider
from launcher.settings.groups import Settings
from launcher.state.sweep_record import BillingNode, SweepRecord
from launcher.types import Node, plural


class SweepNodes:
    """`runs` has the settings of each run. No interrupt stops its calls. Any thread may use it."""

    def __init__(self, record: SweepRecord, runs: Mapping[str, Settings], report: Listener) -> None:
        self._record = record
        self._settings = runs
        self._report = report
        self._provider = cache(lambda run: create_provider(runs[run], report, Interrupt()))
        self._lock = threading.RLock()

    @property
    def spent(self) -> float:
        return self._record.cost + accrued(_charges(self._record.billing.values()), self._last_billed(time.time()))

    def forget_other_runs(self) -> None:
        """Forget the runs of the previous command that this one's settings do not lead to, with a warning."""
        for run, known in list(self._record.runs.items()):
            if run not in self._settings or known["place"] != self._location(run):
                flags = [f"--{name}={value}" for name, value in known["place"].items()]
                hint = command_hint("terminate", f"--run={run}", *flags)
                self._report(Alert(f"Nodes from this sweep's earlier settings may still bill. To end them: {hint}"))
                self._forget(run)

    def save(self) -> None:
        with self._lock:
            self._record.write()

    def enter(self, run: str) -> None:
        """Record the nodes that a run has, before the sweep launches anything in it."""
        with self._lock:
            if run not in self._record.runs:
                before = [node.id for node in self._provider(run).own_nodes()]
                self._record.runs[run] = {"place": self._location(run), "before": before}
            self.count(run)

    def count(self, run: str) -> list[Node]:
        """Bring the cost up to date from the nodes that exist, which it returns."""
        with self._lock:
            record, nodes, now = self._record, self._provider(run).own_nodes(), time.time()
            if run not in record.runs:  # The sweep has just left it.
                return nodes
            known = {node_id: node for node_id, node in record.billing.items() if node["run"] == run}
            billing = {node_id: node for node_id, node in record.billing.items() if node_id not in known}
            added = 0.0
            for node in nodes:
                if node.bills and node.hourly_cost:
                    first_seen = now if node.id in record.runs[run]["before"] else 0
                    counted = known.pop(node.id)["counted"] if node.id in known else first_seen
                    added += accrued([Charge.of(node, counted)], now)
                    billing[node.id] = BillingNode(run=run, price=node.hourly_cost, counted=now)
            # A node that went while nobody looked is taken to have run until its idle switch or deadline stopped it.
            idle_seconds = math.inf if record.busy_until else self._settings[run].limits.idle_minutes * 60 or math.inf
            ends = self._ends(run) if known else {}
            for node_id, gone in known.items():
                added += accrued(_charges([gone]), self._last_billed(ends.get(node_id, now)), max_seconds=idle_seconds)
            record.billing, record.cost = billing, round(record.cost + added, 6)
            record.write()
            return nodes

    def release(self, run: str, needed: Collection[str]) -> None:
        """End all but those with the `needed` names, those that were there before, and those with unfetched output."""
        provider, record = self._provider(run), self._record
        with self._lock:
            nodes = self.count(run)
            foreign = [] if self._settings[run].job.down and not needed else record.runs[run]["before"]
            ours = [node for node in nodes if node.name not in needed and node.id not in foreign]
            try:
                if not needed and len(ours) == len(nodes):
                    ended = end_run(provider, self._report, ours)
                else:
                    ended = end_nodes(provider, self._report, ours) if ours else []
            except NodesKept:
                self.count(run)
                raise
            if ended:
                self._report(Note(f"Terminated {plural(len(ended), 'node')} that no later cell needs."))
                self.count(run)
            if needed:
                return
            if kept := [node for node in nodes if node.bills and node.id in foreign]:
                were_there = f"{plural(len(kept), 'node')} of run {run}, from before the sweep"
                self._report(Alert(f"Still running and billing: {were_there}. {provider.how_to_end(kept)}"))
            self._forget(run)
            record.write()

    def _last_billed(self, latest: float) -> float:
        return min(latest, self._record.busy_until or math.inf)

    def _ends(self, run: str) -> dict[str, float]:
        """Return when the launcher has ended nodes, by id. So the sweep's cost is the same as that of its runs."""
        ledger = ledger_of(self._provider(run), run)
        return {span.node: span.seen for span in (ledger.latest_spans() if ledger else []) if span.gone == span.seen}

    def _forget(self, run: str) -> None:
        del self._record.runs[run]
        self._record.billing = {key: node for key, node in self._record.billing.items() if node["run"] != run}

    def _location(self, run: str) -> dict[str, str]:
        return {name: value for name, value in self._provider(run).location().key.items() if value}


def _charges(nodes: Iterable[BillingNode]) -> list[Charge]:
    return [Charge(node["price"], node["counted"]) for node in nodes]
