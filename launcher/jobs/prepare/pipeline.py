"""Take each machine through a list of steps at its own pace. The first failure stops all of them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from launcher.concurrency import Interrupt, Interrupted, Once, in_parallel
from launcher.errors import JobCancelled, LauncherError, RunBusy
from launcher.events import Alert, Listener, Phase
from launcher.planning.plans import Plan
from launcher.remote.lease import Lease

Machine = tuple[Lease, ...]
"""The nodes at one address."""


class Step(NamedTuple):
    name: str
    work: Callable[[Lease], object]
    takes_turns: bool = True
    """Whether the nodes of one machine do it one after another, as they may install into the same place."""
    summarize: Callable[[], None] = lambda: None
    """Tells the user what the step did on all nodes together."""


class Stage(NamedTuple):
    """Steps that no node begins before all nodes have finished the stage before."""

    steps: list[Step]
    before: Callable[[], None] = lambda: None
    """What is done in between, on all nodes together."""


class Halt(Interrupt):
    """Ends the steps when it is set, and also when the whole launch is interrupted."""

    def __init__(self, launch: Interrupt) -> None:
        super().__init__()
        self._launch = launch

    def sleep(self, seconds: float) -> None:
        self._launch.check()
        super().sleep(seconds)


class Pipeline:
    def __init__(self, plan: Plan, stages: Sequence[Stage], halt: Halt) -> None:
        self._plan = plan
        self._stages = stages
        self._halt = halt
        self._once = Once()
        self._failures: list[Exception] = []
        self._early: set[Lease] = set()
        self.progress = Progress([step for stage in stages for step in stage.steps], plan.report)

    def begin(self, lease: Lease) -> None:
        """Do the first stage on a node that has answered while others may still boot. `finish` raises its error."""
        self._early.add(lease)
        with suppress(Exception):
            self._run(0, (lease,))

    def finish(self, leases: Sequence[Lease]) -> None:
        """Return once all these nodes have done all steps, or raise the first failure without waiting for the rest."""
        by_address: dict[str | None, list[Lease]] = {}
        for lease in leases:
            by_address.setdefault(lease.folder.shell.node.private_address, []).append(lease)
        machines = [tuple(machine) for machine in by_address.values()]
        try:
            self._halt.check()
            self.progress.show(len(leases))
            for number, stage in enumerate(self._stages):
                stage.before()
                in_parallel(partial(self._run, number), machines, fail_fast=self._halt)
        except Interrupted:
            self._plan.interrupt.check()
            if self._failures:
                raise self._failures[0] from self._failures[0].__cause__
            raise
        finally:
            self.progress.close()

    def _run(self, stage: int, machine: Machine) -> None:
        def run_steps() -> None:
            try:
                for step in self._stages[stage].steps:
                    self._run_step(step, machine)
            except Interrupted:
                raise
            except Exception as error:
                self._fail(error)
                raise Interrupted from error

        self._once((stage, machine), run_steps)

    def _run_step(self, step: Step, machine: Machine) -> None:
        def run(lease: Lease) -> None:
            self._halt.check()
            step.work(lease)
            self.progress.count(step.name)

        if step.takes_turns or len(machine) == 1:
            for lease in machine:
                run(lease)
        else:
            in_parallel(run, machine, fail_fast=self._halt)

    def _fail(self, error: Exception) -> None:
        was_halted = self._halt.is_set()
        self._failures.append(error)
        self._halt.set()
        is_news = isinstance(error, LauncherError) and not isinstance(error, JobCancelled | RunBusy)
        others_boot = not self.progress.is_shown and len(self._early) < len(self._plan.nodes)
        if is_news and others_boot and not was_halted and error is self._failures[0]:
            self._plan.report(Alert(f"{error}\nAll preparation has been stopped. Waiting for the other nodes to boot."))


class Progress:
    """Reports the step of the slowest node as the phase, with the number of nodes that are past it."""

    def __init__(self, steps: Sequence[Step], report: Listener) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._left = list(steps)
        self._done = dict.fromkeys((step.name for step in steps), 0)
        self._titles: dict[str, str] = {}
        self._nodes = 0

    @property
    def is_shown(self) -> bool:
        return bool(self._nodes)

    def announce(self, step: str, title: str) -> bool:
        """Note that a node has work in this step, and return whether it is the first. Other steps are never shown."""
        with self._lock:
            if is_first := step not in self._titles:
                self._titles[step] = title
                self._update(step)
        return is_first

    def count(self, step: str) -> None:
        with self._lock:
            self._done[step] += 1
            self._update(step)

    def show(self, nodes: int) -> None:
        """Begin to report. Until now, the phase was that of the boot."""
        with self._lock:
            self._nodes = nodes
            self._update(self._left[0].name)

    def close(self) -> None:
        """Report no more, but tell what some nodes did in steps that others never finished."""
        with self._lock:
            left, self._left = self._left, []
        for step in left:
            if self._done[step.name]:
                step.summarize()

    def _update(self, changed: str) -> None:
        if not (self.is_shown and self._left and self._left[0].name == changed):
            return
        while self._left:
            name = self._left[0].name
            if name in self._titles:
                self._report(Phase(self._titles[name], self._done[name], self._nodes))
            if self._done[name] < self._nodes:
                return
            self._left.pop(0).summarize()
