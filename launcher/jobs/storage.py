"""The nodes' own traffic with S3, through payload/s3.py: data in, logs and checkpoints out."""

import hashlib
import posixpath
import re
import shlex
from collections.abc import Sequence

from launcher.core import NEVER, Task, is_s3, split_name
from launcher.errors import StorageError
from launcher.planning.plans import Plan, data_readers, task_environment
from launcher.records.job_record import JobRecord
from launcher.records.output import job_output
from launcher.remote.job_folder import JobFolder
from launcher.remote.lease import Lease
from launcher.remote.shell import Shell
from launcher.waiting import in_parallel
from launcher.workloads.base import CHECKPOINTS


class Storage:
    """Its commands are shell text for a task of the node."""

    def __init__(self, plan: Plan, record: JobRecord) -> None:
        job = plan.settings.job
        self._plan = plan
        self._record = record
        self._data = plan.settings.benchmark.data_dir if is_s3(plan.settings.benchmark.data_dir) else None
        self._output = job_output(job.output, record) if job.output and is_s3(job.output) else None
        self._earlier = job.resume.rstrip("/") if job.resume and is_s3(job.resume) else None

    def staged_folder(self, lease: Lease) -> str | None:
        """It outlasts the job, and keeps the URL's words: tf_cnn_benchmarks tells the data set by them."""
        if not self._data:
            return None
        url = self._data.rstrip("/")
        name = f"{re.sub(r'[^A-Za-z0-9]+', '_', url[5:])[-100:]}-{hashlib.sha256(url.encode()).hexdigest()[:8]}"
        return posixpath.normpath(f"{lease.path}/../../data/{name}")

    def stage_command(self, lease: Lease) -> str | None:
        readers, name = data_readers(self._plan), lease.folder.shell.node.name
        if not (self._data and name in readers):
            return None
        share = (str(readers.index(name)), str(len(readers))) if self._plan.settings.job.share_data else ("0", "1")
        return _command(lease, "stage", self._data, str(self.staged_folder(lease)), *share)

    def check_command(self, lease: Lease) -> str | None:
        """Writes a first object, and gets the checkpoints back to a node that takes a lost one's place."""
        commands = [_command(lease, "push", lease.path, self._output, "no")] if self._output else []
        sources = [f"{url}/{CHECKPOINTS}" if url else "" for url in (self._output, self._earlier)]
        if any(sources) and self._is_first(lease.folder.shell):
            commands.append(_command(lease, "restore", f"{lease.path}/{CHECKPOINTS}", *sources))
        return " && ".join(commands) or None

    def start_couriers(self, attempt: int, leases: Sequence[Lease]) -> None:
        def start(lease: Lease) -> None:
            node = lease.folder.shell.node.name
            own = [f"attempt-{attempt}/{slot.name}" for slot in self._plan.workload.slots if slot.node == node]
            task = Task(name=chore_name("courier", node), node=node, argv=(), kind="aside", progress=NEVER)
            lease.folder.start(lease.holder, attempt, task, self._script(lease.folder.shell, "carry", *own), ())

        in_parallel(start, leases if self._output else [], impatient=self._plan.provider.interrupt)

    def flush(self, shells: Sequence[Shell]) -> None:
        def push(shell: Shell) -> None:
            # Under a name of its own, or a `cancel` that is still stopping the job would end it too.
            done = JobFolder(shell, f"{self._record.job}-flush").run(self._script(shell, "finish"))
            if done.exit_code:
                raise StorageError(str(shell.failed("send its last output to S3", done.exit_code, done.stderr)))

        in_parallel(push, shells if self._output else [])

    def _script(self, shell: Shell, verb: str, *more: str) -> str:
        folder = shlex.quote(JobFolder(shell, self._record.job).path)
        arguments = shlex.join([str(self._output), "yes" if self._is_first(shell) else "no", *more])
        # The script starts in the node's home, and the environment may then leave it.
        command = f'{_in_region(shell)} exec "$job_python" -u "$own_folder/s3.py" {verb} "$own_folder" {arguments}'
        return f'own_folder="$PWD"/{folder}\n{task_environment(self._plan).script(command, {})}'

    def _is_first(self, shell: Shell) -> bool:
        return shell.node.name == self._plan.nodes[0]


def chore_name(what: str, node: str) -> str:
    role, index = split_name(node)
    return f"{what}_{role}/{index}"


def _command(lease: Lease, *arguments: str) -> str:
    return f"{_in_region(lease.folder.shell)} {shlex.join(['python', f'{lease.path}/s3.py', *arguments])}"


def _in_region(shell: Shell) -> str:
    """A private subnet may reach no endpoint but its region's."""
    return f"AWS_DEFAULT_REGION=${{AWS_DEFAULT_REGION:-{shlex.quote(shell.node.region)}}}" if shell.node.region else ""
