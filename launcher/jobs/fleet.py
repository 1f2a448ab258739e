"""A run's nodes in use: brought up, connected and leased, or rolled back."""

import resource
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from launcher.core import Node, plural
from launcher.errors import LauncherError, RunBusy, command_hint
from launcher.events import Alert, Note, Phase
from launcher.jobs.salvage import fetch_missing_logs, open_shells
from launcher.planning.plans import Plan
from launcher.providers.base import Provider
from launcher.records.places import forget_place, save_place
from launcher.remote.job_folder import JobFolder, cancel_jobs
from launcher.remote.lease import Lease
from launcher.remote.shell import Shell
from launcher.waiting import in_parallel

Item = TypeVar("Item")
Value = TypeVar("Value")

SPARE_NODE_SECONDS = 20


class Fleet:
    def __init__(self, plan: Plan) -> None:
        self.provider = plan.provider
        self.nodes: list[Node] = []
        self.created: list[Node] = []
        """What this launch added to the run and did not roll back."""
        self.leases: dict[str, Lease] = {}
        self._reused = plan.reused
        self._shells: dict[str, Shell] = {}
        self._holder = secrets.token_hex(8)
        self._known = list(plan.reused)

    def bring_up(self, job: str | None) -> None:
        """Return once every node answers and, given a job, is leased for it and cleared of earlier ones.

        If the nodes never get ready, those that were created are terminated.
        """
        provider = self.provider
        _raise_descriptor_limit()
        if job and (lead := next((node for node in self._reused if node.state == "running"), None)):
            provider.report(Phase("Checking that the run is free"))
            self.each(lambda node: self._lease(node, job), [lead])
        save_place(provider.run.run, provider.place())
        try:
            self._known = self.nodes = provider.acquire()
            self.each(lambda shell: shell.connect(), [self._shell(node) for node in self.nodes], "Connecting")
        except BaseException:
            self._roll_back()
            raise
        self.created = provider.created()
        if job:
            try:
                # The first node decides between two launches, so that they cannot each win some.
                self.each(lambda node: self._lease(node, job), self.nodes[:1])
                self.each(lambda node: self._lease(node, job), self.nodes[1:])
            except RunBusy:
                self.created = []  # The other launch is using them.
                raise
            if self._reused:
                self._clear_earlier_jobs()

    def each(self, work: Callable[[Item], Value], items: Sequence[Item], phase: str | None = None) -> list[Value]:
        """Do a step of the launch on all items at once, and give up on all if one fails."""

        def progress(done: int, total: int) -> None:
            if phase:
                self.provider.report(Phase(phase, done, total))

        return in_parallel(work, items, impatient=self.provider.interrupt, progress=progress)

    def close(self) -> None:
        in_parallel(Lease.release, list(self.leases.values()))
        for shell in list(self._shells.values()):
            shell.close()

    def end_run(self) -> None:
        """Terminate all the run's nodes. The known ones go first, so that a failed listing cannot save them."""
        self.provider.release(self.nodes)
        self._known = self.created = []
        self.provider.report(Note(f"Terminated {plural(len(self.nodes), 'node')}."))
        ended = {node.id for node in self.nodes}
        end_nodes(self.provider, [node for node in self.provider.own_nodes() if node.id not in ended])

    def count_billing(self) -> int:
        try:
            nodes = self.provider.own_nodes()
        except LauncherError:
            nodes = self._known
        return sum(node.bills for node in nodes)

    def _clear_earlier_jobs(self) -> None:
        """Leasing has cleared this job's nodes. Clear the run's others too, and fetch what nobody has fetched."""
        provider = self.provider
        try:
            spare = [node for node in provider.own_nodes() if node.id not in self._shells]
            with open_shells(provider, spare) as shells:
                in_parallel(cancel_jobs, [shells], impatient=provider.interrupt, timeout=SPARE_NODE_SECONDS)
                fetch_missing_logs(provider.run.run, [*self._shells.values(), *shells])
        except (LauncherError, TimeoutError) as error:
            cause = str(error) or "A node that this job does not use is out of reach."
            provider.report(Alert(f"An earlier job may have left tasks or unfetched output. {cause}"))

    def _shell(self, node: Node) -> Shell:
        if node.id not in self._shells:
            self._shells[node.id] = self.provider.shell(node)
        return self._shells[node.id]

    def _lease(self, node: Node, job: str) -> None:
        if node.name not in self.leases:
            # Work that goes on at the first node is a job. Work that goes on only elsewhere is its wreck.
            is_first = not self.leases
            self.leases[node.name] = Lease(JobFolder(self._shell(node), job), self._holder)
            self.leases[node.name].take(spare_work=is_first)

    def _roll_back(self) -> None:
        provider = self.provider
        self.nodes = []  # They were never ours to use, so `down` leaves the reused ones alone.
        try:
            created = provider.created()
            self._known = [*self._reused, *created]
            if created:
                provider.report(Alert(f"Rolling back the {plural(len(created), 'node')} that this launch created."))
            end_nodes(provider, created)
            self._known = list(self._reused)
        except LauncherError as error:
            hint = command_hint("terminate", f"--run={provider.run.run}")
            provider.report(Alert(f"The rollback is incomplete. {error}\nTo finish it: {hint}"))


def _raise_descriptor_limit() -> None:
    """Each node takes a few descriptors, and macOS starts with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 10240)
    with suppress(ValueError, OSError):
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def end_nodes(provider: Provider, nodes: Sequence[Node]) -> None:
    """Terminate some nodes of the provider's run and, if they were its last, remove what was made for it."""
    provider.release(nodes)
    if nodes:
        provider.report(Note(f"Terminated {plural(len(nodes), 'node')}."))
    provider.tidy(run=provider.run.run, key_name=None, owner=provider.run.owner)
    if not provider.own_nodes():
        forget_place(provider.run.run, provider.place())
