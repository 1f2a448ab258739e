"""Get each node ready for a job: uploads, the workload's files, the patch, and a look at its Python."""

import json
import shlex
import shutil
import tarfile
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from launcher.core import Failure, plural
from launcher.errors import JobFailed, LauncherError, SettingsError
from launcher.events import Alert, Note
from launcher.jobs.fleet import Fleet
from launcher.jobs.mend import MendOutcome, mend_sources
from launcher.planning.plans import Plan, Upload
from launcher.remote import files
from launcher.remote.job_folder import Environment
from launcher.remote.lease import Lease
from launcher.remote.shell import Completed, Shell
from launcher.waiting import Interrupted, in_parallel
from launcher.workloads.base import NodeFacts


def prepare_nodes(plan: Plan, fleet: Fleet, leases: Sequence[Lease]) -> dict[str, NodeFacts]:
    """The facts of each of these nodes, by id."""
    preparation = plan.workload.preparation()
    probe = package_files("launcher").joinpath("payload").joinpath("probe.py").read_bytes()
    archive = files.archive_of({**preparation.files, "probe.py": probe})
    # Nodes at one address share their files, so they take turns at changing them.
    turns = {node.private_address: threading.Lock() for node in fleet.nodes}
    outcomes: list[MendOutcome] = []

    def prepare(lease: Lease) -> NodeFacts:
        shell = lease.folder.shell
        with turns[shell.node.private_address]:
            for send in senders:
                send(shell)
            if preparation.mending:
                outcomes.append(mend_sources(shell, preparation.mending))
        files.unpack(shell, lease.path, archive)
        return _examine(plan, lease)

    with ExitStack() as scratch:
        senders = [_sender(upload, scratch) for upload in plan.uploads]
        try:
            facts = fleet.each(prepare, leases, "Preparing nodes")
        except Exception:
            with suppress(LauncherError, Interrupted):  # A probe may hang; the first error is the one to tell.
                in_parallel(lambda lease: lease.folder.stop(lease.holder), leases)
            raise
    report = plan.provider.report
    for outcome, count in Counter(outcomes).items():
        text = f"{plan.workload.name} on {plural(count, 'node')}: {outcome}"
        report(Alert(text) if outcome.skipped else Note(text))
    if not outcomes:
        report(Note(f"{plan.workload.name} is already compatible: nothing to patch"))
    return {lease.folder.shell.node.id: found for lease, found in zip(leases, facts, strict=True)}


def _sender(upload: Upload, scratch: ExitStack) -> Callable[[Shell], None]:
    """Reads the source now, so that all nodes get the same."""
    source, target = upload
    copy = Path(scratch.enter_context(tempfile.TemporaryDirectory())) / (source.name or "root")
    try:
        if source.is_file():
            shutil.copy(source, copy)
            return lambda shell: files.put_local_file(shell, target, copy)
        with tarfile.open(copy, "w") as archive:
            # Not the folder itself, whose mode would replace the target's: sshd refuses an open home.
            for child in source.iterdir():
                archive.add(child, child.name)
    except OSError as error:
        raise SettingsError(f"Cannot upload {source}: {error}.") from error
    return lambda shell: files.unpack(shell, target, lambda: copy.open("rb"))


def _examine(plan: Plan, lease: Lease) -> NodeFacts:
    node = lease.folder.shell.node
    gpus = sum(slot.gpus for slot in plan.workload.slots if slot.node == node.name)
    # The memo lies above the job folders, so that a node's GPUs are checked once and not for every job.
    arguments = shlex.join([f"{lease.path}/probe.py", str(gpus), f"{lease.path}/../../gpus-seen"])
    environment = Environment(plan.settings.job.python, plan.settings.job.activate)
    script = environment.script(f'exec "$job_python" {arguments}', {})
    try:
        (done,) = in_parallel(lease.folder.run, [script], timeout=plan.settings.job.start_timeout)
    except TimeoutError:
        done = Completed(1, b"", f"It gave no answer within {plan.settings.job.start_timeout:g} s (--start_timeout).")
    lines = tuple(line[:400] for line in done.stderr.splitlines() if line.strip())[-8:]
    if done.exit_code:
        message = (
            f"The Python environment of {node.name} does not work. "
            "Mend it, or choose another with --activate or --python."
        )
        raise JobFailed(Failure("fatal_environment_error", node.name, message, lines))
    found: dict[str, Any] = json.loads(done.stdout.rpartition(b"launcher-probe ")[2].splitlines()[0])
    if found["gpus"] < gpus:
        message = (
            f"TensorFlow sees {found['gpus']} of the {plural(gpus, 'GPU')} that {node.name} ({node.type}) should "
            f"have, and would silently measure the CPU: {found['gpu_problem']}.\n"
            f"Mend the environment of {found['python']}, or measure the CPU on purpose with --device=cpu."
        )
        raise JobFailed(Failure("fatal_environment_error", node.name, message, lines))
    return NodeFacts(
        address=str(node.private_address),
        home=found["home"],
        folder=lease.path,
        python=found["python"],
        versions=found["versions"],
    )
