"""A run's nodes in use: brought up, connected and leased, or rolled back."""

import gzip
import resource
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import tenacity

from launcher.concurrency import Interrupted, Item, Value, in_parallel, retrying
from launcher.errors import CloudError, LauncherError, NodeLost, RunBusy, command_hint
from launcher.events import Alert, Note, Phase
from launcher.jobs.programs import job_programs
from launcher.jobs.recovery import settle_earlier_jobs
from launcher.jobs.spend import ledger_of
from launcher.jobs.termination import describe_ending, end_for_replacement, end_nodes
from launcher.planning.plans import Plan
from launcher.providers.base import PartlyAcquired
from launcher.remote.job_folder import JobFolder
from launcher.remote.lease import Lease
from launcher.remote.shell import NoShell, Shell
from launcher.state.ledger import Ledger
from launcher.state.locations import save_location
from launcher.types import Node, plural

RIVAL_SECONDS = 10
"""How long a launch that lost the first node gets to release the others."""


class Fleet:
    """The nodes of one launch, with their shells and leases."""

    def __init__(self, plan: Plan) -> None:
        self.provider = plan.provider
        self.plan = plan
        self.nodes: list[Node] = []
        """Those in use. A lost one is missing until it has been replaced."""
        self.was_up = False
        self.created: list[Node] = []
        """What this launch added to the run and did not roll back."""
        self.leases: dict[str, Lease] = {}
        self.closed = threading.Event()
        self.refusal: BaseException | None = None
        """Why the provider gave it no nodes, once all that was made for them has been ended.

        A node that was lost is no refusal: someone may have meant the launch to end.
        """
        self._on_acquired: Callable[[Sequence[Node]], None] = lambda created: None
        self._shells: dict[str, Shell] = {}
        self._holder = secrets.token_hex(8)
        self._has_won = False
        self._known = {node.id: node for node in (*plan.provider_plan.reused, *plan.provider_plan.spare)}
        """The run's nodes as last seen, for when they cannot be listed."""

    def move_to(self, plan: Plan, on_acquired: Callable[[Sequence[Node]], None]) -> None:
        """Follow another candidate's plan. If `on_acquired` raises, the new nodes that it is given are rolled back."""
        self.plan, self.provider, self._on_acquired = plan, plan.provider, on_acquired
        self._known = {node.id: node for node in (*plan.provider_plan.reused, *plan.provider_plan.spare)}

    def bring_up(
        self,
        job: str | None,
        on_early: Callable[[Lease], None] = lambda _: None,
        stop_early: Callable[[], None] = lambda: None,
    ) -> None:
        """Return once every node answers and, given a job, is leased for it and cleared of earlier ones.

        If the nodes never get ready, those that were created are terminated. A later call replaces lost nodes.
        `on_early` may be called for a node of a new run while others still boot. It is not waited for.
        `stop_early` ends what that began, before a rollback.
        """
        provider = self.provider
        _raise_descriptor_limit()
        lead = next((node for node in self.plan.reused if node.state == "running"), None)
        if job and lead and not self.was_up:
            self.plan.report(Phase("Checking that the run is free"))
            self._lease_all([lead], job, self._programs)
        if not self.was_up:
            provider.finish_removals()
        save_location(provider.run, provider.location())
        request = self.plan.provider_plan
        if self.plan.candidates and not self.was_up:
            request = replace(request, may_wait=False)
        try:
            nodes, created, are_booting = provider.acquire(request, job, self.nodes)
        except PartlyAcquired as partly:
            is_undone = self._roll_back(job, partly.created, partly.doubt)
            if is_undone and not (self.was_up or isinstance(partly.cause, RunBusy | NodeLost)):
                self.refusal = partly.cause
            raise partly.cause from partly.cause.__cause__
        self._note_up(nodes)
        has_limits = False
        try:
            if not self.was_up:
                self._on_acquired(created)
            shells = [self._shell(node) for node in nodes]
            is_new = not (self.was_up or self._known) and len(created) == len(nodes)
            if job and is_new and are_booting:
                has_limits = self._connect_and_begin(shells, job, on_early)
            else:
                self.run_parallel(lambda shell: shell.connect(), shells, "Connecting")
        except BaseException:
            stop_early()
            self._roll_back(job, created)
            raise
        self._known.update((node.id, node) for node in nodes)
        is_first = not self.was_up
        self.use(nodes)
        self.created += created
        if self._ledger and not job:
            self._ledger.note_booted(created)
        if job:
            try:
                self._lease_all(nodes, job, self._programs)
            except RunBusy:
                self.created = []  # The other launch is using them.
                raise
            provider.assign(nodes, job)
        spare = self.plan.provider_plan.spare if is_first else []
        if not has_limits:
            provider.set_limits(shells, spare)
        if is_first and (self.plan.reused or spare):
            settle_earlier_jobs(self.plan, job, shells)

    def _connect_and_begin(self, shells: Sequence[Shell], job: str, on_early: Callable[[Lease], None]) -> bool:
        """Connect, and lease each node and put it to work while the others boot. Return whether the limits are set.

        Only a failure to connect is raised. The usual steps repeat whatever else failed, and report it.
        """

        def set_limits() -> bool:
            with suppress(LauncherError, Interrupted):
                self.provider.set_limits(shells)
                return True
            return False

        def begin(lease: Lease) -> None:
            lease.folder.shell.connect()
            with suppress(LauncherError, Interrupted):
                lease.take("any")  # Another launch that has been here first wins.
                threading.Thread(target=on_early, args=[lease], daemon=True).start()

        leases = [Lease(JobFolder(shell, job), self._holder, self._programs) for shell in shells]
        steps: list[Callable[[], object]] = [set_limits, partial(self.run_parallel, begin, leases, "Connecting")]
        try:
            has_limits, _ = self.run_parallel(lambda step: step(), steps)
        except BaseException:
            in_parallel(Lease.release, leases)
            raise
        self.leases.update((lease.folder.shell.node.name, lease) for lease in leases if lease.path)
        return bool(has_limits)

    def use(self, nodes: list[Node]) -> None:
        """Count these nodes as up, without connecting to them."""
        self.nodes = nodes
        self.was_up = True

    def take_over(self, job: str) -> None:
        """Lease the nodes of a job that is under way. One that has ended since gets a lease that raises its loss."""
        _raise_descriptor_limit()
        self.use(self.plan.reused)
        ended = [node for node in self.nodes if node.ended]
        losses = self.provider.losses(ended) if ended else {}
        for node in ended:
            losses.setdefault(node.id, NodeLost(f"{node.name} ({node.id}) is gone."))
        while left := [node for node in self.nodes if node.id not in losses]:
            try:
                self._lease_all(left, job)
                break
            except NodeLost:  # The others' tasks must still be stopped.
                if not (newly_lost := self.provider.losses(left)):
                    raise
                losses.update(newly_lost)
                in_parallel(Lease.release, list(self.leases.values()))
                self.leases.clear()
        for node in self.nodes:
            if node.id in losses:
                self.leases[node.name] = Lease(JobFolder(NoShell(node, losses[node.id]), job), self._holder)

    def drop_lost(self) -> list[NodeLost]:
        """Stop using the nodes that have stopped or ended, and return why each did."""
        losses = self.provider.losses(self.nodes or [lease.folder.shell.node for lease in self.leases.values()])
        if self._ledger and losses:
            self._ledger.note_ended([node for node in self.nodes if node.id in losses], time.time())
        self._drop(losses)
        return list(losses.values())

    def retire(self, nodes: Sequence[Node]) -> None:
        """End these nodes, so that the next `bring_up` replaces them. Raise NodesKept if one has unsaved output.

        Call `bring_up` without waiting: if it fails, it removes the leftovers of a run that has no node left.
        """
        self.plan.interrupt.check()
        ids = {node.id for node in nodes}
        try:
            end_for_replacement(self.provider, nodes)
        except CloudError:
            with suppress(CloudError):  # Some may have ended.
                self.drop_lost()
            raise
        self._drop(ids)
        self.created = [node for node in self.created if node.id not in ids]

    def _drop(self, ids: Collection[str]) -> None:
        self.nodes = [node for node in self.nodes if node.id not in ids]
        for name, lease in list(self.leases.items()):
            if lease.folder.shell.node.id in ids:
                lease.folder.shell.close()
                self.leases.pop(name).release()
        for node_id in ids:
            self._shells.pop(node_id, None)
            self._known.pop(node_id, None)

    def diagnose(self) -> list[NodeLost]:
        """Return an error for each running node that is to blame for a failed task."""
        return list(filter(None, in_parallel(self.provider.diagnose, self.running_shells())))

    def run_parallel(self, work: Callable[[Item], Value], items: Sequence[Item], phase: str = "") -> list[Value]:
        """Do a step of the launch on all items at once, and give up on all if one fails."""

        def progress(done: int, total: int) -> None:
            if phase:
                self.plan.report(Phase(phase, done, total))

        return in_parallel(work, items, fail_fast=self.plan.interrupt, progress=progress)

    def running_shells(self) -> list[Shell]:
        return [self._shell(node) for node in self.nodes if node.state == "running"]

    def close(self) -> None:
        self.closed.set()
        in_parallel(Lease.release, list(self.leases.values()))
        for shell in list(self._shells.values()):
            shell.close()

    def end_run(self, job: str) -> None:
        """End the run's nodes, but none that a later job made while this launcher was out of touch."""

        def others() -> list[Node]:
            return [node for node in self.provider.own_nodes() if node.job_time <= job]

        ended = end_nodes(self.provider, self.plan.report, self.nodes, more=others)
        self._known.clear()
        self.created = []
        self.plan.report(Note(describe_ending(self.provider, ended)))

    def count_billing(self) -> int:
        """Return how many of the run's nodes cost money. If they cannot be listed, say how to end them."""
        try:
            listed = self.provider.own_nodes()
            nodes = [node for node in listed if node.bills]
            if self._ledger:
                self._ledger.note_listing(listed)
        except LauncherError as error:
            if nodes := [node for node in self._known.values() if node.bills]:
                self.plan.report(Alert(f"{error}\n{self.provider.how_to_end(nodes)}"))
        return len(nodes)

    @cached_property
    def _programs(self) -> bytes:
        return gzip.compress(job_programs(self.plan), 6)

    @property
    def _ledger(self) -> Ledger | None:
        return ledger_of(self.provider, self.provider.run)

    def _note_up(self, nodes: Sequence[Node]) -> None:
        limits = self.plan.settings.limits
        deadline = limits.max_hours and self.plan.began.timestamp() + 3600 * limits.max_hours
        if ledger := self._ledger:
            ledger.note_up(nodes, 60 * limits.idle_minutes, deadline)

    def _shell(self, node: Node) -> Shell:
        if node.id not in self._shells:
            gpus = sum(slot.gpus for slot in self.plan.provider_plan.slots if slot.node == node.name)
            self._shells[node.id] = self.provider.shell(node, gpus)
        return self._shells[node.id]

    def _lease_all(self, nodes: Sequence[Node], job: str, programs: bytes = b"") -> None:
        def new_leases(due: Sequence[Node]) -> list[Lease]:
            """Register the leases before any thread takes one, so that `close` finds them after an interrupt."""
            for node in due:
                self.leases[node.name] = Lease(JobFolder(self._shell(node), job), self._holder, programs)
            return [self.leases[node.name] for node in due]

        due = [node for node in nodes if node.name not in self.leases]
        # The first node decides between two launches, so that they cannot each win some.
        # An earlier job that still works there keeps the run. One that works only elsewhere is broken, and is stopped.
        if due and due[0] == nodes[0] and not (self._has_won and self.leases):
            self.run_parallel(lambda lease: lease.take("work"), new_leases([due.pop(0)]))
        self._has_won = True
        # The launch that lost may have leased the others early, and is about to release them.
        is_busy = tenacity.retry_if_exception(lambda error: type(error) is RunBusy)
        while_busy = retrying(RIVAL_SECONDS, self.plan.interrupt, longest_pause=1, retry=is_busy)
        self.run_parallel(lambda lease: while_busy.copy()(lease.take, "nothing"), new_leases(due))

    def _roll_back(self, job: str | None, created: list[Node], doubt: LauncherError | None = None) -> bool:
        """End the nodes that this launch created, and return whether that is known to have worked."""
        provider = self.provider
        try:
            if doubt:
                raise doubt
            created = provider.successors(created)
            self._known.update((node.id, node) for node in created)
            if created:
                with suppress(CloudError):  # A second launch may have begun its job on them meanwhile.
                    taken = {node.id for node in provider.own_nodes() if node.job not in (None, job)}
                    created = [node for node in created if node.id not in taken]
            if created:
                self.plan.report(Alert(f"Rolling back the {plural(len(created), 'node')} that this launch created."))
                if ledger := self._ledger:
                    ledger.note_booted(created)
            for node in end_nodes(provider, self.plan.report, created, force=True):
                del self._known[node.id]
        except LauncherError as error:
            hint = command_hint("terminate", f"--run={provider.run}")
            self.plan.report(Alert(f"The rollback is incomplete. {error}\nTo finish it: {hint}"))
            return False
        return True


def _raise_descriptor_limit() -> None:
    """Allow more open files: each node takes a few, and macOS starts with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 10240)
    with suppress(ValueError, OSError):
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
