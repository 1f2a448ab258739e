"""Get each node ready for a job: its image, uploads, setup, the patch, the node probe, and S3."""

import posixpath
import shlex
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.resources import files as package_files
from itertools import zip_longest
from pathlib import Path

from launcher.concurrency import Interrupted, Once, in_parallel
from launcher.errors import LauncherError
from launcher.events import Alert, Note
from launcher.jobs.attempt import Attempt, TaskPolicy
from launcher.jobs.checkpoints.program import program_files
from launcher.jobs.fleet import Fleet
from launcher.jobs.prepare.image_steps import ImageSteps
from launcher.jobs.prepare.node_probe import NodeProbe
from launcher.jobs.prepare.patching import PatchOutcome, patch_sources
from launcher.jobs.prepare.setup_step import SetupStep
from launcher.jobs.transfer.s3_sync import S3Sync
from launcher.jobs.transfer.staging import Staging
from launcher.jobs.transfer.uploads import Uploader
from launcher.jobs.volumes import needs_upload, volumes_to_mount
from launcher.planning.inputs import job_inputs
from launcher.planning.plans import Plan, task_environment
from launcher.planning.transfers import HOME
from launcher.planning.volume_paths import shared_checkpoints
from launcher.remote import files
from launcher.remote.container import container_files
from launcher.remote.lease import Lease
from launcher.remote.shell import Completed
from launcher.state.identity import Inputs
from launcher.state.job_record import JobRecord
from launcher.types import Failure, Task, gpus_seen, is_s3, plural, split_name
from launcher.workloads.base import NodeFacts, SourcePatch
from launcher.workloads.logs import TailReader, describe_exit
from launcher.workloads.registry import WORKLOADS

PROGRAMS = (
    *("closed_pipes.sh", "confine.py", "nccl_log.sh", "run_command.sh", "s3.py"),
    *("dump_stacks.py", "ranks.py", "sampler.py", "stack_samples.py"),
)
"""The files of payload/ that every job has in its folder."""


class Preparer:
    """Runs each step once on each node. The steps' logs go into the folder of `attempt`."""

    def __init__(self, plan: Plan, fleet: Fleet, record: JobRecord, attempt: int) -> None:
        self._plan = plan
        self._fleet = fleet
        self._record = record
        self._attempt = attempt
        self._environment = task_environment(plan)
        self._s3 = S3Sync(plan, record)
        self._preparation = plan.workload.preparation()
        self._framework = WORKLOADS[plan.workload.name].framework
        container = self._environment.container
        self._image = container and ImageSteps(plan, self._environment, container)
        self._cleanups = ExitStack()
        self._once = Once()
        self._machine_locks: dict[str | None, threading.Lock] = {}
        self.inputs: Inputs = {}
        """As they were when they were sent, which may be minutes after the launch."""

    def close(self) -> None:
        self._cleanups.close()

    def begin(self, lease: Lease) -> None:
        """Do on one node what `prepare` will need, up to the first step that runs as a task on all."""
        with suppress(Exception):  # `prepare` raises it.
            self._unpack(lease)
            if self._image or self._provider_script(lease) or self._preparation.setup:
                return
            if volumes_to_mount(self._plan):  # An upload may go onto one.
                return
            self._send(lease)
            if not self._plan.settings.job.setup:
                self._patch(lease)
                self._facts(lease)

    def prepare(self, after_setup: Callable[[], None] = lambda: None) -> dict[str, NodeFacts]:
        """Prepare every node, and return their facts by node id. `after_setup` is called before they are probed."""
        leases = self._leases
        self._fleet.run_parallel(self._unpack, leases)
        self._install()
        self._set_up(self._upload())
        after_setup()
        if self._preparation.patch:
            for outcome, count in Counter(filter(None, self._fleet.run_parallel(self._patch, leases))).items():
                text = f"{self._plan.workload.name} on {plural(count, 'node')}: {outcome}"
                self._plan.report(Alert(text) if outcome.skipped else Note(text))
        try:
            facts = self._fleet.run_parallel(self._facts, leases, "Preparing nodes")
        except Exception:
            with suppress(LauncherError, Interrupted):  # A probe may hang; the first error is the one to tell.
                in_parallel(lambda lease: lease.folder.stop(lease.holder), leases)
            raise
        in_s3 = partial(SetupStep, environment=self._environment, failure_kind="storage_error")
        self._run(in_s3("output", "Checking the output in S3", self._s3.check_command))
        staging = Staging(self._plan)
        self._run(in_s3("data", "Staging data from S3", staging.command))
        folders = self._fleet.run_parallel(staging.folder, leases)
        facts = [replace(found, staged_data=folder) for found, folder in zip(facts, folders, strict=True)]
        return {lease.folder.shell.node.id: found for lease, found in zip(leases, facts, strict=True)}

    @property
    def _leases(self) -> list[Lease]:
        return [self._fleet.leases[node.name] for node in self._fleet.nodes]

    def _run(self, step: SetupStep) -> None:
        record, attempt = self._record, self._attempt

        class StepLog(TailReader):
            def explain_exit(self, exit_code: int | None) -> Failure:
                advice = f"{step.advice} Its log: {record.log_path(attempt, self.task)}".strip()
                message = f"{self.task} {describe_exit(exit_code)}. {advice}"
                return Failure(step.failure_kind, self.task, message, self.last_lines)

        leases = self._leases
        by_machine: dict[str | None, list[Task]] = {}
        for lease, task in zip(leases, self._fleet.run_parallel(step.due_task, leases), strict=True):
            if task:
                by_machine.setdefault(lease.folder.shell.node.private_address, []).append(task)
        if by_machine:
            self._plan.report(Note(f"Logs of the {step.name} step: {record.folder}/attempt-{attempt}/{step.name}_*"))
        policy = TaskPolicy(step.phase, StepLog, step.environment, counts_tasks=True, has_ranks=False)
        # Nodes on one machine take turns, as they may install into the same place.
        for wave in zip_longest(*by_machine.values()):
            tasks = list(filter(None, wave))
            own = {task.node: self._fleet.leases[task.node] for task in tasks}
            Attempt(attempt, self._plan, policy, tasks, own, record).run(lambda: None, lambda _: False)

    def _machine_lock(self, lease: Lease) -> threading.Lock:
        """Return the lock for changing a node's files, which nodes at one address share."""
        return self._machine_locks.setdefault(lease.folder.shell.node.private_address, threading.Lock())

    def _unpack(self, lease: Lease) -> None:
        def pack() -> bytes:
            payload = package_files("launcher").joinpath("payload")
            programs = {name: (payload / name).read_bytes() for name in PROGRAMS}
            programs["hook/sitecustomize.py"] = (payload / "site_hook.py").read_bytes()
            if self._preparation.checkpoint_nodes:
                programs.update(program_files())
            if self._image:
                programs.update(container_files())
            return files.archive_of({**self._preparation.files, **programs})

        self._once(("unpack", lease), lambda: files.unpack(lease.folder.shell, lease.path, self._once("pack", pack)))

    def _install(self) -> None:
        """Install what the machine's image lacks and what the workload needs, and pull the job's image."""
        bare = replace(self._environment, python="python3", activate=None, folder=HOME, container=None)
        phase = f"Installing {self._framework}"
        advice = "The same command again goes on from there."
        undoes = ("image", "python", "setup")
        self._run(SetupStep("image", phase, self._image_script, bare, advice=advice, once_for="", undoes=undoes))
        self._run(SetupStep("python", "Making a Python environment", self._python_script, bare, once_for=""))
        phase = f"Installing what {self._plan.workload.name} needs"
        self._run(SetupStep("tools", phase, lambda _: self._preparation.setup, bare))
        if self._image:
            self._run(self._image.pull())

    def _provider_script(self, lease: Lease) -> str | None:
        """Return the script that gives a bare node the workload's framework."""
        return self._plan.provider.setup_script(lease.folder.shell.node, self._framework)

    def _image_script(self, lease: Lease) -> str | None:
        is_wanted = any(slot.needs_image_setup for slot in self._plan.provider_plan.slots)
        return self._provider_script(lease) if is_wanted else None

    def _python_script(self, lease: Lease) -> str | None:
        """Return the script for a bare node that needs no framework, but a Python for a command or for S3."""
        uses_s3 = self._s3.output or self._plan.workload.staged_data or is_s3(self._plan.settings.job.resume)
        if self._image_script(lease) or not (uses_s3 if self._image else self._plan.workload.commands):
            return None
        return self._provider_script(lease) and files.script("packages.sh") + files.script("plain_python.sh")

    def _uploaders(self) -> list[Uploader]:
        def create() -> list[Uploader]:
            self.inputs = job_inputs(self._plan.settings, self._plan.transfers)
            return [Uploader(upload, self._scratch(), uploads) for upload in uploads]

        uploads = self._plan.transfers.uploads
        return self._once("uploaders", create)

    def _scratch(self) -> Path:
        return Path(self._cleanups.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def _send(self, lease: Lease) -> None:
        def send() -> None:
            with self._machine_lock(lease):
                for uploader in self._uploaders():
                    if needs_upload(self._plan, self._record, lease.folder.shell.node.name, uploader.target):
                        uploader.send(lease.folder.shell)

        self._once(("send", lease), send)

    def _upload(self) -> list[Uploader]:
        if uploaders := self._uploaders():
            self._fleet.run_parallel(self._send, self._leases, "Uploading")
        for uploader in uploaders:
            for event in uploader.outcome():
                self._plan.report(event)
        return uploaders

    def _set_up(self, uploaders: Sequence[Uploader]) -> None:
        # The marks of finished setups on the nodes are digests of this text.
        script = " && ".join(f'"$0" -ec {shlex.quote(text)}' for text in self._plan.settings.job.setup)
        # So that `pip install -r requirements.txt` runs again when that file changes.
        uploaded = [file for uploader in uploaders for file in uploader.files.items()]
        named = [state.content for name, state in uploaded if posixpath.basename(name) in script]
        if "NNODES" in script:
            named.append(str(self._plan.settings.run.num_workers))
        job = self._plan.settings.job
        step = SetupStep(
            name="setup",
            phase="Running the setup",
            command=lambda _: script,
            steps=job.setup,
            environment=replace(self._environment, may_be_missing=True),
            advice="Fix --setup, and launch again.",
            once_for=repr([job.python, job.activate, self._environment.folder, named]),
            undoes=("setup",),
            variables=self._setup_variables,
        )
        if not self._is_in_image:
            self._run(step)
        if self._image:
            self._run(self._image.prepare(step if job.setup and self._is_in_image else None, self._preparation.patch))
            self._image.report_differences()

    @property
    def _is_in_image(self) -> bool:
        return bool(self._environment.container and self._environment.container.has_setup)

    def _setup_variables(self, node: str) -> dict[str, str]:
        role, index = split_name(node)
        variables = {"LAUNCHER_ROLE": role, "LAUNCHER_INDEX": str(index)}
        variables["NNODES"] = str(self._plan.settings.run.num_workers)
        return {**variables, "NODE_RANK": str(index)} if role == "worker" else variables

    def _patch(self, lease: Lease) -> PatchOutcome | None:
        def apply(patch: SourcePatch) -> PatchOutcome:
            folder = self._plan.transfers.from_home(patch.folder)
            with self._machine_lock(lease):
                return patch_sources(lease.folder.shell, patch._replace(folder=folder))

        patch = self._preparation.patch
        return self._once(("patch", lease), lambda: apply(patch)) if patch else None

    def _facts(self, lease: Lease) -> NodeFacts:
        return self._once(("probe", lease), lambda: self._probe(lease))

    def _probe(self, lease: Lease) -> NodeFacts:
        node, preparation = lease.folder.shell.node, self._preparation
        seconds = self._plan.settings.job.start_timeout
        probe = NodeProbe(
            node=node.name,
            kind=node.type,
            address=str(node.private_address),
            folder=lease.path,
            gpus=0 if preparation.checks_gpus else gpus_seen(self._plan.workload.slots, node.name),
            preparation=preparation,
        )
        if self._is_in_image:
            in_image = partial(self._environment.container_script, shell=lease.folder.shell, job_path=lease.path)
            probe = replace(probe, in_environment=partial(in_image, variables={}))
        script = replace(self._environment, may_be_missing=not preparation.probe).script(probe.script, {})
        try:
            (done,) = in_parallel(lease.folder.run, [script], timeout=seconds)
        except TimeoutError:
            done = Completed(1, b"", f"It gave no answer within {seconds:g} s (--start_timeout).")
        facts = probe.facts(done.exit_code, done.stdout, done.stderr)
        if baseline := self._plan.provider_plan.baseline_gbit.get(node.type):
            facts = replace(facts, hardware={**facts.hardware, "baseline_gbit": baseline})
        facts = replace(facts, efa_interfaces=node.efa_interfaces)
        if self._image:
            facts = replace(facts, versions={**facts.versions, "container": self._image.ids[node.name]})
        has_output = bool(self._plan.settings.job.output)
        return replace(
            facts, shared_checkpoints=shared_checkpoints(self._plan.settings, self._record.job), has_output=has_output
        )
