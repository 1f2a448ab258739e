"""A job from its plan to its record: nodes, preparation, attempts, and `down`."""

import json
import shlex
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

import tenacity

from launcher.core import FAILURE_KINDS, Failure, plural
from launcher.errors import JobCancelled, JobFailed, LauncherError, RunBusy, command_hint
from launcher.events import Alert, Note
from launcher.jobs.attempt import Attempt
from launcher.jobs.fleet import Fleet
from launcher.jobs.prepare import prepare_nodes
from launcher.jobs.salvage import check_logs_are_home
from launcher.planning.plans import Plan
from launcher.records.job_record import JobRecord
from launcher.records.result import Result, Status, TaskResult
from launcher.remote import files
from launcher.waiting import Interrupted
from launcher.workloads.base import NodeFacts, Rates, Seat

MOST_LOGS_LISTED = 32


class Supervisor:
    """Creating one makes the job's local record; `run` does everything else."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.fleet = Fleet(plan)
        self.record = JobRecord.new(plan.provider.run.run)
        self.result = Result(
            run=self.record.run,
            job=self.record.job,
            status="running",
            provider=plan.provider.name,
            workload=plan.workload.name,
            settings=dict(plan.workload.settings),
            gpus=plan.gpus,
            started=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        )
        self._report = plan.provider.report
        self._interrupt = plan.provider.interrupt
        self._cancelled = False
        self._attempts: list[Attempt] = []
        self._began = time.monotonic()
        self._lock = self.record.lock()

    @property
    def still_billing(self) -> str | None:
        """What the user must know on leaving: what still costs money, and how to end it."""
        if not self.result.billing_nodes:
            return None
        run, nodes = self.record.run, plural(self.result.billing_nodes, "node")
        return (
            f"Still running and billing {self.plan.provider.where}: {nodes} of run {run}.\n"
            f"To end the run: {command_hint('terminate', f'--run={run}')}"
        )

    def cancel(self) -> None:
        self._cancelled = True
        self._interrupt.set()

    def run(self) -> Result:
        """The result of a job that succeeded. Else raises Interrupted, or an error that carries the result."""
        error: Exception | None = None
        rates = None
        with self._lock:
            try:
                with closing(self.fleet):
                    rates = self._run_job()
            except Exception as raised:
                error = JobCancelled() if self._cancelled and isinstance(raised, Interrupted) else raised
            self._conclude(rates, error)
            down = self.plan.job.down and self.fleet.nodes and not isinstance(error, RunBusy)
            for step in [self._update, self._down, self._count_billing] if down else [self._count_billing]:
                try:
                    step()
                except LauncherError as later:
                    # Nodes that were meant to end and did not matter more than why the job failed.
                    if isinstance(error, LauncherError):
                        self._report(Alert(str(error)))
                    error = later
        if isinstance(error, LauncherError):
            error.result = self.result
        if error:
            raise error
        return self.result

    def _run_job(self) -> Rates:
        plan = self.plan
        self._report(Note(f"Job {self.record.job}, {plan.workload.summary}"))
        self._update()
        self.fleet.bring_up(self.record.job)
        described = ("name", "id", "type", "zone", "image", "public_address", "private_address")
        self._update(nodes=[{key: getattr(node, key) for key in described} for node in self.fleet.nodes])
        facts = prepare_nodes(plan, self.fleet)
        self._update(versions=dict(facts[plan.workload.slots[0].node].versions))
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_worth_retrying),
            stop=tenacity.stop_after_attempt(plan.job.max_attempts),
            wait=tenacity.wait_exponential(max=30),
            sleep=self._interrupt.sleep,
            before_sleep=self._announce_retry,
            reraise=True,
        )
        with plan.provider.task_network(plan.workload.slots) as enter:
            return retrying(lambda: self._next_attempt(facts).run(enter))

    def _next_attempt(self, facts: Mapping[str, NodeFacts]) -> Attempt:
        plan, slots = self.plan, self.plan.workload.slots
        ports = plan.provider.ports(len(slots))
        seats = [Seat(slot=slot, node=facts[slot.node], port=port) for slot, port in zip(slots, ports, strict=True)]
        attempt = Attempt(len(self._attempts) + 1, plan, plan.workload.tasks(seats), self.fleet.leases, self.record)
        self._attempts.append(attempt)
        self._update(attempts=attempt.number, tasks=self._task_results({}))
        # The nodes get the record too: the job is theirs, whatever becomes of this computer.
        shared = files.File(json.dumps(self.result.to_dict()).encode())
        leases = list(self.fleet.leases.values())
        self.fleet.each(lambda lease: files.put(lease.folder.shell, f"{lease.path}/job.json", shared), leases)
        logs = [f"  tail -f {shlex.quote(task.log)}" for task in self.result.tasks]
        if len(logs) > MOST_LOGS_LISTED:
            logs[1:-1] = [f"  ... and {len(logs) - 2} more like these"]
        self._report(Note("\n".join([f"Attempt {attempt.number} of {plan.job.max_attempts}. Logs:", *logs])))
        return attempt

    def _announce_retry(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, JobFailed)
        self._update(retried=[*self.result.retried, error.failure])
        pause = state.upcoming_sleep
        self._report(Alert(f"Attempt {state.attempt_number} failed: {error}\nRetrying in {pause:g} s."))

    def _update(self, **changes: Any) -> None:
        self.result = replace(self.result, **changes)
        self.record.write(self.result)

    def _task_results(self, rates: Mapping[str, float], *, over: bool = False) -> list[TaskResult]:
        return [
            TaskResult(
                name=each.task.name,
                node=each.task.node,
                exit_code=each.exit_code,
                images_per_sec=rates.get(each.task.name),
                log=str(each.path),
                log_complete=each.ended or (over and not each.spawned),
            )
            for attempt in self._attempts[-1:]
            for each in attempt.followers
        ]

    def _conclude(self, rates: Rates | None, error: Exception | None) -> None:
        status: Status = "succeeded"
        failure = None
        if isinstance(error, Interrupted):
            status = "interrupted"
        elif isinstance(error, JobCancelled):
            status = "cancelled"
        elif error:
            status = "failed"
            failure = (
                error.failure if isinstance(error, LauncherError) else Failure("internal_error", None, repr(error))
            )
        self.result = replace(
            self.result,
            status=status,
            failure=failure,
            images_per_sec=rates.cluster if rates else None,
            tasks=self._task_results(rates.tasks if rates else {}, over=True),
            seconds=round(time.monotonic() - self._began, 2),
        )

    def _down(self) -> None:
        earlier = (result for _, result in JobRecord.history(self.record.run) if result.job != self.record.job)
        check_logs_are_home(self.plan.provider, [self.result, *earlier])
        self.fleet.end_run()

    def _count_billing(self) -> None:
        self._update(billing_nodes=self.fleet.count_billing())


def _is_worth_retrying(error: BaseException) -> bool:
    return type(error) is JobFailed and FAILURE_KINDS[error.failure.kind].retry
