"""A sweep's nodes: what they have cost, and ending those that it no longer needs."""

import math
import threading
import time
from collections.abc import Collection, Mapping

from launcher.concurrency import Interrupt
from launcher.errors import command_hint
from launcher.events import Alert, Listener, Note
from launcher.jobs.termination import NodesKept, end_nodes, end_run
from launcher.providers.base import Provider
from launcher.providers.registry import create_provider
from launcher.settings.groups import Settings
from launcher.state.sweep_record import SweepRecord
from launcher.types import Node, plural


class SweepNodes:
    """`runs` has the settings that reach each run. No interrupt stops its calls. Any thread may use it."""

    def __init__(self, record: SweepRecord, runs: Mapping[str, Settings], report: Listener) -> None:
        self._record = record
        self._settings = runs
        self._report = report
        self._providers: dict[str, Provider] = {}
        self._lock = threading.RLock()

    @property
    def spent(self) -> float:
        billing = list(self._record.billing.values())
        return self._record.cost + sum(
            float(each["price"]) * (time.time() - each["counted"]) / 3600 for each in billing
        )

    def forget_other_runs(self) -> None:
        """Those that the command before had and that today's settings do not reach."""
        record = self._record
        for run, known in list(record.runs.items()):
            if run not in self._settings or known["place"] != self._place(run):
                hint = command_hint(
                    "terminate", f"--run={run}", *(f"--{name}={value}" for name, value in known["place"].items())
                )
                self._report(Alert(f"Nodes from this sweep's earlier settings may still bill. To end them: {hint}"))
                del record.runs[run]
        record.billing = {key: each for key, each in record.billing.items() if each["run"] in record.runs}

    def save(self) -> None:
        with self._lock:
            self._record.write()

    def enter(self, run: str) -> None:
        """Before the sweep launches anything there."""
        with self._lock:
            if run not in self._record.runs:
                before = [node.id for node in self._provider(run).own_nodes()]
                self._record.runs[run] = {"place": self._place(run), "before": before}
            self.count(run)

    def count(self, run: str) -> list[Node]:
        """Bring the cost up to date from the nodes that exist, which it returns."""
        with self._lock:
            record, nodes, now = self._record, self._provider(run).own_nodes(), time.time()
            if run not in record.runs:  # The sweep has just left it.
                return nodes
            known = {key: each for key, each in record.billing.items() if each["run"] == run}
            billing = {key: each for key, each in record.billing.items() if key not in known}
            added = 0.0
            for node in (node for node in nodes if node.bills and node.hourly_cost):
                first_seen = now if node.id in record.runs[run]["before"] else 0
                since = max(known.pop(node.id, {}).get("counted", first_seen), node.launched.timestamp())
                added += (node.hourly_cost or 0) * max(now - since, 0)
                billing[node.id] = {"run": run, "price": node.hourly_cost, "counted": now}
            # One that went while nobody looked is taken to have run until its idle switch stopped it.
            idle_seconds = self._settings[run].limits.idle_minutes * 60 or math.inf
            added += sum(each["price"] * min(now - each["counted"], idle_seconds) for each in known.values())
            record.billing, record.cost = billing, round(record.cost + added / 3600, 6)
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
            record.runs.pop(run, None)
            record.billing = {key: each for key, each in record.billing.items() if each["run"] != run}
            record.write()

    def _place(self, run: str) -> dict[str, str]:
        return {name: value for name, value in self._provider(run).location().key.items() if value}

    def _provider(self, run: str) -> Provider:
        if run not in self._providers:
            self._providers[run] = create_provider(self._settings[run], self._report, Interrupt())
        return self._providers[run]
