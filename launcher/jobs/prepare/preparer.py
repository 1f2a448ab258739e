"""Get each node ready for a job: its volumes, image, uploads, setup, the patch, the node probe, and S3."""

import posixpath
import shlex
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from launcher.concurrency import Interrupted, Once, in_parallel
from launcher.errors import LauncherError
from launcher.events import Alert, Note
from launcher.jobs.fleet import Fleet
from launcher.jobs.prepare.image_steps import ImageSteps
from launcher.jobs.prepare.node_probe import NodeProbe
from launcher.jobs.prepare.patching import PatchOutcome, patch_sources
from launcher.jobs.prepare.pipeline import Halt, Pipeline, Stage, Step
from launcher.jobs.prepare.setup_step import SetupStep
from launcher.jobs.prepare.step_tasks import StepTasks
from launcher.jobs.programs import job_programs
from launcher.jobs.transfer.s3_sync import S3Sync
from launcher.jobs.transfer.staging import Staging
from launcher.jobs.transfer.uploads import Uploader
from launcher.jobs.volumes import MOUNTING, Mounter, needs_upload
from launcher.planning.inputs import job_inputs
from launcher.planning.plans import Plan, task_environment
from launcher.planning.transfers import HOME, Upload
from launcher.planning.volume_paths import shared_checkpoints
from launcher.remote import files
from launcher.remote.lease import Lease
from launcher.remote.shell import Completed
from launcher.settings.volumes import volume_at, volumes_of
from launcher.state.identity import Inputs
from launcher.state.job_record import JobRecord
from launcher.types import Node, gpus_seen, is_s3, plural, split_name
from launcher.workloads.base import NodeFacts
from launcher.workloads.registry import WORKLOADS

ABANDON_SECONDS = 15
"""How long a node that does not answer may hold up a rollback."""


class Preparer:
    """Takes each node through the steps once, as soon as it can. The steps' logs go into the folder of `attempt`."""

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
        self._mounter = Mounter(plan)
        self._staging = Staging(plan)
        self._cleanups = ExitStack()
        self._once = Once()
        self._halt = Halt(plan.interrupt)
        self._tasks = StepTasks(plan, record, attempt, self._halt)
        self._is_abandoned = False
        self._check: Callable[[], None] = lambda: None
        self._patched: list[PatchOutcome] = []
        self._being_probed: set[Lease] = set()
        self._facts: dict[str, NodeFacts] = {}
        self.inputs: Inputs = {}
        """As they were when they were sent, which may be minutes after the launch."""

    def begin(self, lease: Lease) -> None:
        """Prepare one node as far as it can go while others still boot. If that fails, `prepare` raises the error."""
        self._pipeline(lease).begin(lease)

    def prepare(self, check: Callable[[], None] = lambda: None) -> dict[str, NodeFacts]:
        """Prepare every node, and return their facts by node id. With --check, `check` comes before any probe."""
        leases = [self._fleet.leases[node.name] for node in self._fleet.nodes]
        self._check = check
        try:
            self._pipeline(leases[0]).finish(leases)
        except Exception:
            self._tasks.stop()
            with suppress(LauncherError, Interrupted):  # A probe may hang; the first error is the one to tell.
                in_parallel(lambda lease: lease.folder.stop(lease.holder), list(self._being_probed))
            raise
        return self._facts

    def abandon(self) -> None:
        """Stop what `begin` has started, because the nodes are about to be rolled back."""
        self._is_abandoned = True
        self._tasks.stop(ABANDON_SECONDS)

    def close(self) -> None:
        with self._cleanups:
            self._tasks.stop(0 if self._is_abandoned else None)

    def _pipeline(self, lease: Lease) -> Pipeline:
        """Return the one pipeline of all nodes, which are of the same kind as this one."""
        return self._once("pipeline", lambda: Pipeline(self._plan, self._stages(lease.folder.shell.node), self._halt))

    def _stages(self, node: Node) -> list[Stage]:
        """Return all steps in order. Nodes wait for each other only for --check, and where they may share files."""
        job, uploads = self._plan.settings.job, self._plan.transfers.uploads
        may_share_home = not node.bills  # An instance that was made for the run has a disk of its own.
        uploads_to_volume = any(volume_at(self._plan.settings, upload.target) for upload in uploads)
        stages = [Stage(self._steps_before_setup())]
        if uploads_to_volume or (may_share_home and (uploads or self._preparation.setup)):
            stages.append(Stage([]))
        stages[-1].steps.extend(self._setup_steps())
        if job.check:
            stages.append(Stage([], before=lambda: self._check()))
        elif job.setup and (may_share_home or volumes_of(self._plan.settings)):  # One node may install for all.
            stages.append(Stage([]))
        stages[-1].steps.extend(self._steps_after_setup())
        return [stage for stage in stages if stage.steps]

    def _steps_before_setup(self) -> list[Step]:
        """Return the steps that mount, install what the machine's image lacks, pull the job's image, and upload."""
        bare = replace(self._environment, python="python3", activate=None, folder=HOME, container=None)
        image = SetupStep(
            name="image",
            phase=f"Installing {self._framework}",
            command=self._image_script,
            environment=bare,
            advice="The same command again goes on from there.",
            once_for="",
            undoes=("image", "python", "setup"),
        )
        python = SetupStep("python", "Making a Python environment", self._python_script, bare, once_for="")
        phase = f"Installing what {self._plan.workload.name} needs"
        tools = SetupStep("tools", phase, lambda _: self._preparation.setup, bare)
        steps = [
            Step("volumes", self._mount, takes_turns=False),
            Step("programs", self._unpack, takes_turns=False),
            self._as_task("image", lambda: image),
            self._as_task("python", lambda: python),
            self._as_task("tools", lambda: tools),
        ]
        if self._image:
            steps.append(self._as_task("pull", self._image.pull))
        return [*steps, Step("upload", self._send, summarize=self._report_uploads)]

    def _setup_steps(self) -> list[Step]:
        has_setup = bool(self._plan.settings.job.setup)
        steps = [self._as_task("setup", self._setup)] if has_setup and not self._is_in_image else []
        if image := self._image:

            def prepare() -> SetupStep:
                setup = self._setup() if has_setup and self._is_in_image else None
                return image.prepare(setup, self._preparation.patch)

            steps.append(self._as_task("container", prepare)._replace(summarize=image.report_differences))
        return steps

    def _steps_after_setup(self) -> list[Step]:
        in_s3 = partial(SetupStep, environment=self._environment, failure_kind="storage_error")
        return [
            Step("patch", self._patch, summarize=self._report_patches),
            Step("probe", self._learn_facts, takes_turns=False),
            self._as_task("output", lambda: in_s3("output", "Checking the output in S3", self._s3.check_command)),
            self._as_task("data", lambda: in_s3("data", "Staging data from S3", self._staging.command)),
            Step("data folder", self._find_data),
        ]

    def _as_task(self, name: str, create: Callable[[], SetupStep]) -> Step:
        """Return a step that runs as a task. It is created when the first node gets there."""

        def run(lease: Lease) -> None:
            self._tasks.run(self._once(("step", name), create), lease, partial(self._announce, lease, name))

        return Step(name, run)

    def _announce(self, lease: Lease, step: str, phase: str) -> bool:
        return self._pipeline(lease).progress.announce(step, phase)

    def _mount(self, lease: Lease) -> None:
        if self._mounter.volumes:
            self._announce(lease, "volumes", MOUNTING)
            self._mounter.mount(lease.folder.shell)

    def _unpack(self, lease: Lease) -> None:
        """Give a job that was taken over this release's programs. A launch sends them with the lease."""
        if not lease.programs:
            files.unpack(lease.folder.shell, lease.path, self._once("programs", lambda: job_programs(self._plan)))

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
            return [self._uploader(upload) for upload in uploads]

        uploads = self._plan.transfers.uploads
        return self._once("uploaders", create)

    def _uploader(self, upload: Upload) -> Uploader:
        plan = self._plan
        nodes = sum(needs_upload(plan, self._record, node, upload.target) for node in plan.nodes)
        return self._cleanups.enter_context(closing(Uploader(upload, self._scratch(), plan.transfers.uploads, nodes)))

    def _scratch(self) -> Path:
        return Path(self._cleanups.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def _send(self, lease: Lease) -> None:
        for uploader in self._uploaders():
            self._announce(lease, "upload", "Uploading")
            if needs_upload(self._plan, self._record, lease.folder.shell.node.name, uploader.target):
                uploader.send(lease.folder.shell)

    def _report_uploads(self) -> None:
        for uploader in self._uploaders():
            for event in uploader.outcome():
                self._plan.report(event)

    def _setup(self) -> SetupStep:
        # The marks of finished setups on the nodes are digests of this text.
        script = " && ".join(f'"$0" -ec {shlex.quote(text)}' for text in self._plan.settings.job.setup)
        # So that `pip install -r requirements.txt` runs again when that file changes.
        uploaded = [file for uploader in self._uploaders() for file in uploader.files.items()]
        named = [state.content for name, state in uploaded if posixpath.basename(name) in script]
        if "NNODES" in script:
            named.append(str(self._plan.settings.run.num_workers))
        job = self._plan.settings.job
        return SetupStep(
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

    @property
    def _is_in_image(self) -> bool:
        return bool(self._environment.container and self._environment.container.has_setup)

    def _setup_variables(self, node: str) -> dict[str, str]:
        role, index = split_name(node)
        variables = {"LAUNCHER_ROLE": role, "LAUNCHER_INDEX": str(index)}
        variables["NNODES"] = str(self._plan.settings.run.num_workers)
        return {**variables, "NODE_RANK": str(index)} if role == "worker" else variables

    def _patch(self, lease: Lease) -> None:
        if patch := self._preparation.patch:
            folder = self._plan.transfers.from_home(patch.folder)
            self._patched.append(patch_sources(lease.folder.shell, patch._replace(folder=folder)))

    def _report_patches(self) -> None:
        for outcome, count in Counter(filter(None, self._patched)).items():
            text = f"{self._plan.workload.name} on {plural(count, 'node')}: {outcome}"
            self._plan.report(Alert(text) if outcome.skipped else Note(text))

    def _learn_facts(self, lease: Lease) -> None:
        self._announce(lease, "probe", "Preparing nodes")
        self._being_probed.add(lease)
        self._facts[lease.folder.shell.node.id] = self._probe(lease)
        self._being_probed.remove(lease)

    def _find_data(self, lease: Lease) -> None:
        node = lease.folder.shell.node
        self._facts[node.id] = replace(self._facts[node.id], staged_data=self._staging.folder(lease))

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
