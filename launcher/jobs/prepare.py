"""Get each node ready for a job: its image, uploads, setup, the patch, a look at its Python, and S3."""

import posixpath
import shlex
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files as package_files
from pathlib import Path
from typing import TypeVar

from launcher.core import is_s3, plural
from launcher.errors import LauncherError
from launcher.events import Alert, Note
from launcher.jobs.chores import Chore, run_chore
from launcher.jobs.examine import examine
from launcher.jobs.fleet import Fleet
from launcher.jobs.mend import mend_sources
from launcher.jobs.storage import Storage
from launcher.jobs.uploads import Sender
from launcher.planning.plans import Plan, task_environment
from launcher.planning.transfers import HOME, Upload
from launcher.records.job_record import JobRecord
from launcher.remote import files
from launcher.remote.lease import Lease
from launcher.waiting import Interrupted, in_parallel
from launcher.workloads.base import CHECKPOINTS, Mending, NodeFacts, Preparation

Value = TypeVar("Value")
PROGRAMS = ("probe.py", "run_command.sh", "s3.py", "sampler.py")
PHASE = "Preparing nodes"


class Preparer:
    """`attempt` is the folder for the logs of its steps."""

    def __init__(self, plan: Plan, fleet: Fleet, record: JobRecord, attempt: int) -> None:
        self._plan = plan
        self._fleet = fleet
        self._record = record
        self._attempt = attempt
        self._leases = [fleet.leases[node.name] for node in fleet.nodes]
        self._report = plan.provider.report
        self._environment = task_environment(plan)
        self._storage = Storage(plan, record)
        self._turns = {node.private_address: threading.Lock() for node in fleet.nodes}

    def prepare(self) -> dict[str, NodeFacts]:
        """The facts of each node, by id."""
        preparation, leases = self._plan.workload.preparation(), self._leases
        payload = package_files("launcher").joinpath("payload")
        archive = files.archive_of({**preparation.files, **{name: (payload / name).read_bytes() for name in PROGRAMS}})
        self._fleet.each(lambda lease: files.unpack(lease.folder.shell, lease.path, archive), leases)
        self._set_up_image()
        self._set_up(self._upload())
        if preparation.mending:
            self._mend(preparation.mending)
        elif preparation.needs_python:
            self._report(Note(f"{self._plan.workload.name} is already compatible: nothing to patch"))
        try:
            facts = self._fleet.each(lambda lease: self._facts(preparation, lease), leases, PHASE)
        except Exception:
            with suppress(LauncherError, Interrupted):  # A probe may hang; the first error is the one to tell.
                in_parallel(lambda lease: lease.folder.stop(lease.holder), leases)
            raise
        for name, phase, command in [
            ("output", "Checking the output in S3", self._storage.check_command),
            ("data", "Staging data from S3", self._storage.stage_command),
        ]:
            self._run(
                Chore(
                    name=name, phase=phase, command=command, environment=self._environment, failure_kind="storage_error"
                )
            )
        return {lease.folder.shell.node.id: found for lease, found in zip(leases, facts, strict=True)}

    def _run(self, chore: Chore) -> None:
        run_chore(chore, self._plan, self._record, self._attempt, self._leases)

    def _in_turns(self, work: Callable[[Lease], Value], phase: str | None = None) -> list[Value]:
        """Nodes at one address share their files, so they take turns at changing them."""

        def in_turn(lease: Lease) -> Value:
            with self._turns[lease.folder.shell.node.private_address]:
                return work(lease)

        return self._fleet.each(in_turn, self._leases, phase)

    def _set_up_image(self) -> None:
        chore = Chore(
            name="image",
            phase="Installing TensorFlow and the benchmark",
            command=lambda lease: self._plan.provider.setup_script(lease.folder.shell.node),
            environment=replace(self._environment, python="python3", activate=None, folder=HOME),
            failure_kind="setup_failed",
            advice="The same command again goes on from there.",
            once_for="",
            undoes=("image", "setup"),
        )
        self._run(chore)

    def _upload(self) -> list[Sender]:
        resume, first = self._plan.settings.job.resume, self._fleet.leases[self._plan.nodes[0]]
        with tempfile.TemporaryDirectory() as scratch:
            senders = [Sender(upload, Path(scratch)) for upload in self._plan.transfers.uploads]
            for sender in senders:
                self._in_turns(lambda lease: sender.send(lease.folder.shell), "Uploading")  # noqa: B023
                ignored = f"; {sender.ignored} left out by .gitignore" if sender.ignored else ""
                counts = f"{len(sender.sent)} of {plural(len(sender.checksums), 'file')}"
                self._report(Note(f"{sender.source}: sent {counts}{ignored}"))
            folder = f"{first.path}/{CHECKPOINTS}"
            if resume and not is_s3(resume):
                is_new = first.folder.shell.check("look for checkpoints", f"[ -d {shlex.quote(folder)} ] || echo new")
                if is_new:
                    Sender(Upload(Path(resume, CHECKPOINTS), folder), Path(scratch), minds_git=False).send(
                        first.folder.shell
                    )
        return senders

    def _set_up(self, senders: Sequence[Sender]) -> None:
        # Each in a shell of its own, so that none can hide its failure or end the others.
        script = " && ".join(f'"$0" -ec {shlex.quote(each)}' for each in self._plan.settings.job.setup)
        # So that `pip install -r requirements.txt` runs again when that file changes.
        named = [
            checksum.sha256
            for sender in senders
            for name, checksum in sender.checksums.items()
            if posixpath.basename(name) in script
        ]
        chore = Chore(
            name="setup",
            phase="Running the setup",
            command=lambda _: script,
            environment=replace(self._environment, may_be_missing=True),
            failure_kind="setup_failed",
            advice="Mend --setup, and launch again.",
            once_for=repr([self._environment.python, self._environment.activate, self._environment.folder, named]),
            undoes=("setup",),
        )
        self._run(chore)

    def _mend(self, mending: Mending) -> None:
        mending = mending._replace(folder=self._plan.transfers.from_home(mending.folder))
        outcomes = self._in_turns(lambda lease: mend_sources(lease.folder.shell, mending))
        for outcome, count in Counter(outcomes).items():
            text = f"{self._plan.workload.name} on {plural(count, 'node')}: {outcome}"
            self._report(Alert(text) if outcome.skipped else Note(text))

    def _facts(self, preparation: Preparation, lease: Lease) -> NodeFacts:
        staged, has_output = self._storage.staged_folder(lease), bool(self._plan.settings.job.output)
        return replace(examine(self._plan, preparation, lease), staged_data=staged, has_output=has_output)
