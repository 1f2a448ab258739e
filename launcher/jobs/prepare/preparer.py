"""Get each node ready for a job: its image, uploads, setup, the patch, the node probe, and S3."""

import posixpath
import shlex
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.resources import files as package_files
from pathlib import Path

from launcher.concurrency import Interrupted, Once, in_parallel
from launcher.errors import LauncherError
from launcher.events import Alert, Note
from launcher.jobs.checkpoints.program import program_files
from launcher.jobs.fleet import Fleet
from launcher.jobs.prepare.node_probe import NodeProbe
from launcher.jobs.prepare.patching import PatchOutcome, patch_sources
from launcher.jobs.prepare.setup_steps import SetupStep, run_setup_step
from launcher.jobs.transfer.s3_sync import S3Sync
from launcher.jobs.transfer.uploads import Uploader
from launcher.planning.plans import Plan, task_environment
from launcher.planning.transfers import HOME
from launcher.remote import files
from launcher.remote.lease import Lease
from launcher.remote.shell import Completed
from launcher.state.job_record import JobRecord
from launcher.types import gpus_seen, plural
from launcher.workloads.base import NodeFacts, SourcePatch

PHASE = "Preparing nodes"
PROGRAMS = ("closed_pipes.sh", "confine.py", "run_command.sh", "s3.py", "sampler.py")
"""The files of payload/ that every job has in its folder."""


class Preparer:
    """Runs each step once on each node. The steps' logs go into the folder of `attempt`."""

    def __init__(self, plan: Plan, fleet: Fleet, record: JobRecord, attempt: int) -> None:
        self._plan = plan
        self._fleet = fleet
        self._record = record
        self._attempt = attempt
        self._report = plan.report
        self._environment = task_environment(plan)
        self._s3 = S3Sync(plan, record)
        self._preparation = plan.workload.preparation()
        self._cleanups = ExitStack()
        self._once = Once()
        self._machine_locks: dict[str | None, threading.Lock] = {}

    def close(self) -> None:
        self._cleanups.close()

    def begin(self, lease: Lease) -> None:
        """Do on one node what `prepare` will need, up to the first step that runs as a task on all."""
        with suppress(Exception):  # `prepare` raises it.
            self._unpack(lease)
            if self._image_script(lease) or self._preparation.setup:
                return
            self._send(lease)
            if not self._plan.settings.job.setup:
                self._patch(lease)
                self._facts(lease)

    def prepare(self) -> dict[str, NodeFacts]:
        """Prepare every node, and return their facts by node id."""
        leases = self._leases
        self._fleet.run_parallel(self._unpack, leases)
        self._set_up_image()
        self._install_tools()
        self._set_up(self._upload())
        self._patch_all()
        try:
            facts = self._fleet.run_parallel(self._facts, leases, PHASE)
        except Exception:
            with suppress(LauncherError, Interrupted):  # A probe may hang; the first error is the one to tell.
                in_parallel(lambda lease: lease.folder.stop(lease.holder), leases)
            raise
        in_s3 = partial(SetupStep, environment=self._environment, failure_kind="storage_error")
        self._run(in_s3(name="output", phase="Checking the output in S3", command=self._s3.check_command))
        self._run(in_s3(name="data", phase="Staging data from S3", command=self._s3.stage_command))
        return {lease.folder.shell.node.id: found for lease, found in zip(leases, facts, strict=True)}

    @property
    def _leases(self) -> list[Lease]:
        return [self._fleet.leases[node.name] for node in self._fleet.nodes]

    def _run(self, step: SetupStep) -> None:
        run_setup_step(step, self._plan, self._record, self._attempt, self._leases)

    def _machine_lock(self, lease: Lease) -> threading.Lock:
        """Return the lock for changing a node's files, which nodes at one address share."""
        return self._machine_locks.setdefault(lease.folder.shell.node.private_address, threading.Lock())

    def _unpack(self, lease: Lease) -> None:
        def pack() -> bytes:
            payload = package_files("launcher").joinpath("payload")
            programs = {name: (payload / name).read_bytes() for name in PROGRAMS}
            if self._preparation.checkpoint_nodes:
                programs.update(program_files())
            return files.archive_of({**self._preparation.files, **programs})

        self._once(("unpack", lease), lambda: files.unpack(lease.folder.shell, lease.path, self._once("pack", pack)))

    def _set_up_image(self) -> None:
        step = SetupStep(
            name="image",
            phase="Installing TensorFlow and the benchmark",
            command=self._image_script,
            environment=replace(self._environment, python="python3", activate=None, folder=HOME),
            advice="The same command again goes on from there.",
            once_for="",
            undoes=("image", "setup"),
        )
        self._run(step)

    def _image_script(self, lease: Lease) -> str | None:
        is_wanted = any(slot.needs_image_setup for slot in self._plan.workload.slots)
        return self._plan.provider.setup_script(lease.folder.shell.node) if is_wanted else None

    def _install_tools(self) -> None:
        step = SetupStep(
            name="tools",
            phase=f"Installing what {self._plan.workload.name} needs",
            command=lambda _: self._preparation.setup,
            environment=replace(self._environment, python="python3", activate=None, folder=HOME),
        )
        self._run(step)

    def _uploaders(self) -> list[Uploader]:
        uploads = self._plan.transfers.uploads
        return self._once("uploaders", lambda: [Uploader(upload, self._scratch(), uploads) for upload in uploads])

    def _scratch(self) -> Path:
        return Path(self._cleanups.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def _send(self, lease: Lease) -> None:
        def send() -> None:
            with self._machine_lock(lease):
                for uploader in self._uploaders():
                    uploader.send(lease.folder.shell)

        self._once(("send", lease), send)

    def _upload(self) -> list[Uploader]:
        if uploaders := self._uploaders():
            self._fleet.run_parallel(self._send, self._leases, "Uploading")
        for uploader in uploaders:
            for event in uploader.outcome():
                self._report(event)
        return uploaders

    def _set_up(self, uploaders: Sequence[Uploader]) -> None:
        # The marks of finished setups on the nodes are digests of this text.
        script = " && ".join(f'"$0" -ec {shlex.quote(text)}' for text in self._plan.settings.job.setup)
        # So that `pip install -r requirements.txt` runs again when that file changes.
        named = [
            checksum.sha256
            for uploader in uploaders
            for name, checksum in uploader.checksums.items()
            if posixpath.basename(name) in script
        ]
        step = SetupStep(
            name="setup",
            phase="Running the setup",
            command=lambda _: script,
            steps=self._plan.settings.job.setup,
            environment=replace(self._environment, may_be_missing=True),
            advice="Fix --setup, and launch again.",
            once_for=repr([self._environment.python, self._environment.activate, self._environment.folder, named]),
            undoes=("setup",),
        )
        self._run(step)

    def _patch(self, lease: Lease) -> PatchOutcome | None:
        def apply(patch: SourcePatch) -> PatchOutcome:
            folder = self._plan.transfers.from_home(patch.folder)
            with self._machine_lock(lease):
                return patch_sources(lease.folder.shell, patch._replace(folder=folder))

        patch = self._preparation.patch
        return self._once(("patch", lease), lambda: apply(patch)) if patch else None

    def _patch_all(self) -> None:
        name = self._plan.workload.name
        if self._preparation.patch:
            for outcome, count in Counter(filter(None, self._fleet.run_parallel(self._patch, self._leases))).items():
                text = f"{name} on {plural(count, 'node')}: {outcome}"
                self._report(Alert(text) if outcome.skipped else Note(text))

    def _facts(self, lease: Lease) -> NodeFacts:
        facts = self._once(("probe", lease), lambda: self._probe(lease))
        has_output = bool(self._plan.settings.job.output)
        return replace(facts, staged_data=self._s3.staged_folder(lease), has_output=has_output)

    def _probe(self, lease: Lease) -> NodeFacts:
        node, preparation = lease.folder.shell.node, self._preparation
        seconds = self._plan.settings.job.start_timeout
        probe = NodeProbe(
            node=node.name,
            kind=node.type,
            address=str(node.private_address),
            folder=lease.path,
            gpus=gpus_seen(self._plan.workload.slots, node.name),
            preparation=preparation,
        )
        script = replace(self._environment, may_be_missing=not preparation.probe).script(probe.script, {})
        try:
            (done,) = in_parallel(lease.folder.run, [script], timeout=seconds)
        except TimeoutError:
            done = Completed(1, b"", f"It gave no answer within {seconds:g} s (--start_timeout).")
        facts = probe.facts(done.exit_code, done.stdout, done.stderr)
        baseline = self._plan.provider_plan.baseline_gbit.get(node.type)
        return replace(facts, hardware={**facts.hardware, "baseline_gbit": baseline}) if baseline else facts
