"""The Python interface to launching. It only delegates."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from launcher.core import Node, split_name
from launcher.errors import CloudError, JobCancelled, LauncherError, SettingsError
from launcher.events import Alert
from launcher.jobs.fleet import Fleet, end_nodes
from launcher.jobs.salvage import check_logs_are_home, open_shells
from launcher.jobs.supervisor import Supervisor
from launcher.planning.plans import Plan, make_plan
from launcher.providers.base import Provider
from launcher.providers.choose import choose_provider
from launcher.records.logs import read_log
from launcher.records.result import Result
from launcher.reports.progress import Progress
from launcher.settings.load import load_settings
from launcher.waiting import Background, Interrupt, Interrupted, in_parallel

IDENTIFYING = ("run", "owner", "provider", "region", "profile")


class Job:
    """A job under way, from `Cluster.start`. Python waits for it before exiting."""

    def __init__(self, plan: Plan) -> None:
        self._supervisor = Supervisor(plan)
        self._work = Background(self._run, plan.provider.interrupt)

    @property
    def id(self) -> str:
        return self._supervisor.record.job

    def logs(self, task: str | None = None, *, follow: bool = False) -> Iterator[str]:
        """A task's lines so far, worker 0's unless named. With `follow`, all its lines until the job ends."""
        return read_log(self._supervisor.record, task, follow=follow)

    def wait(self) -> Result:
        """The result. Raises JobFailed if the job failed or was cancelled. Ctrl-C stops the job."""
        return self._work.wait()

    def cancel(self) -> Result:
        """Stop the job's tasks if they still run, and return its result, whatever that is."""
        self._supervisor.cancel()
        with suppress(LauncherError):
            self.wait()
        return self._supervisor.result

    def _run(self) -> Result:
        supervisor = self._supervisor
        try:
            return supervisor.run()
        except Interrupted:
            # The caller who pressed Ctrl-C gets KeyboardInterrupt; this is for any later `wait`.
            error = JobCancelled()
            error.result = supervisor.result
            raise error from None
        finally:
            if supervisor.still_billing:
                supervisor.plan.provider.report(Alert(supervisor.still_billing))


@dataclass(frozen=True)
class CommandOutput:
    node: str
    exit_code: int
    output: str
    """Standard output and standard error together."""


class Cluster:
    """A run's nodes, for several jobs. Takes the same keywords as `launch`; the constructor does nothing.

    As a context manager it brings the nodes up, and on exit ends its jobs and the nodes that it created.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._fleets: list[Fleet] = []
        self._jobs: list[Job] = []

    def up(self) -> "Cluster":
        """Reuse or create the nodes, and return once all of them answer."""
        plan = _plan(self._settings)
        fleet = Fleet(plan)
        self._fleets.append(fleet)

        def bring_up() -> None:
            with closing(fleet):
                fleet.bring_up(None)

        Background(bring_up, plan.provider.interrupt).wait()
        return self

    def start(self, **settings: Any) -> Job:
        """Check the settings, which add to the cluster's, then start a job without waiting for it."""
        if fixed := [name for name in IDENTIFYING if name in settings]:
            raise SettingsError(f"A job cannot change its cluster's {', '.join(fixed)}. Give that to Cluster().")
        job = Job(_plan({**self._settings, **settings}))
        self._jobs.append(job)
        self._fleets.append(job._supervisor.fleet)
        return job

    def exec(self, command: str) -> list[CommandOutput]:
        """Run a shell command on every running node, and return what each printed."""
        provider = self._provider()
        nodes = sorted(provider.own_nodes(), key=lambda node: split_name(node.name))
        with open_shells(provider, nodes) as shells:
            if not shells:
                raise CloudError(f"Run {provider.run.run} has no running nodes {provider.where}. Call up() first.")
            # In a subshell, so that death by a signal comes back as an exit code.
            done = in_parallel(lambda shell: shell.run(f"exec 2>&1; (eval {shlex.quote(command)}); exit $?"), shells)
        return [
            CommandOutput(shell.node.name, each.exit_code, each.stdout.decode(errors="replace"))
            for shell, each in zip(shells, done, strict=True)
        ]

    def terminate(self) -> list[Node]:
        """End this cluster's jobs and all the run's nodes, whoever created them. Returns the nodes."""
        for job in self._jobs:
            job.cancel()
        provider = self._provider()
        known = [node for fleet in self._fleets for node in fleet.created]
        nodes = list({node.id: node for node in [*known, *provider.own_nodes()]}.values())
        end_nodes(provider, nodes)
        self._fleets, self._jobs = [], []
        return [node.terminated() for node in nodes]

    def __enter__(self) -> "Cluster":
        try:
            return self.up()
        except KeyboardInterrupt:  # It may come just too late for the rollback.
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        for job in self._jobs:
            job.cancel()
        if created := [node for fleet in self._fleets for node in fleet.created]:
            provider = self._provider()
            check_logs_are_home(provider, [job._supervisor.result for job in self._jobs])
            end_nodes(provider, created)
        self._fleets, self._jobs = [], []

    def _provider(self) -> Provider:
        settings = load_settings(self._settings)
        return choose_provider(settings, Progress(quiet=settings.job.quiet), Interrupt())


def launch(**settings: Any) -> Result:
    """Get or reuse the nodes, run one job and return its result. The keywords are the command line's flags."""
    return Job(_plan(settings)).wait()


def _plan(keywords: Mapping[str, Any]) -> Plan:
    settings = load_settings(keywords)
    return make_plan(settings, Progress(quiet=settings.job.quiet), Interrupt())
