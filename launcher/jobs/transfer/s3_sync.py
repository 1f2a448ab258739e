"""The nodes' own traffic with S3, through payload/s3.py: logs out. staging.py brings data in."""

import shlex
from collections.abc import Sequence

from launcher.concurrency import in_parallel
from launcher.errors import StorageError
from launcher.planning.plans import Plan, task_environment
from launcher.remote.job_folder import JobFolder, TaskStart
from launcher.remote.lease import Lease
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.state.output import job_output
from launcher.types import NEVER, Slot, Task, is_s3, split_name


class S3Sync:
    """Builds the commands by which nodes send their logs to S3."""

    def __init__(self, plan: Plan, record: JobRecord) -> None:
        job = plan.settings.job
        self._plan = plan
        self._record = record
        self.output = job_output(job.output, record) if job.output and is_s3(job.output) else None
        """The job's place in S3, if it has one."""

    def check_command(self, lease: Lease) -> str | None:
        """Return the command that writes a first object, to show that the node may."""
        return s3_command(lease, "push", lease.path, self.output, "no") if self.output else None

    def sidecars(
        self, attempt: int, shells: Sequence[Shell], checkpoint_sidecars: Sequence[TaskStart]
    ) -> list[TaskStart]:
        """Return the tasks that send the logs. Each ends after its node's tasks and checkpoint sidecar."""
        if not self.output:
            return []
        is_all = not (self._plan.transfers.downloads or self._plan.workload.preparation().leaves_tables)
        awaited: dict[str, list[str]] = {shell.node.name: [] for shell in shells}
        tasks: list[Slot | Task] = [*self._plan.workload.slots, *(sidecar.task for sidecar in checkpoint_sidecars)]
        for task in tasks:
            awaited[task.node].append(f"attempt-{attempt}/{task.name}")

        def sidecar(shell: Shell) -> TaskStart:
            node = shell.node.name
            task = Task(name=setup_step_name("s3_sync", node), node=node, argv=(), kind="sidecar", progress=NEVER)
            return TaskStart(task, self._script(shell, "carry", "yes" if is_all else "no", *awaited[node]))

        return list(map(sidecar, shells))

    def flush(self, shells: Sequence[Shell]) -> None:
        def push(shell: Shell) -> None:
            done = self.flushing_folder(shell).run(self._script(shell, "finish"))
            if done.exit_code:
                raise StorageError(str(shell.failed("send its last output to S3", done.exit_code, done.stderr)))

        if self.output:
            in_parallel(push, shells)

    def flushing_folder(self, shell: Shell) -> JobFolder:
        """Return a folder for the last scripts, which a `cancel` that is still stopping the job does not end."""
        return JobFolder(shell, f"{self._record.job}-flush")

    def in_job_environment(self, shell: Shell, command: str) -> str:
        """Return a script in which `command` has the job's $job_python and credentials, and its $own_folder."""
        folder = shlex.quote(JobFolder(shell, self._record.job).path)
        if region := _in_region(shell):
            command = f"export {region}\n{command}"
        # The script starts in the node's home, and the environment may then leave it.
        return f'own_folder="$PWD"/{folder}\n{task_environment(self._plan).script(command, {})}'

    def _script(self, shell: Shell, verb: str, *more: str) -> str:
        is_first = shell.node.name == self._plan.nodes[0]
        arguments = shlex.join([str(self.output), "yes" if is_first else "no", *more])
        command = f'exec "$job_python" -u "$own_folder/s3.py" {verb} "$own_folder" {arguments}'
        return self.in_job_environment(shell, command)


def setup_step_name(what: str, node: str) -> str:
    role, index = split_name(node)
    return f"{what}_{role}/{index}"


def s3_command(lease: Lease, *arguments: str) -> str:
    return f"{_in_region(lease.folder.shell)} {shlex.join(['python', f'{lease.path}/s3.py', *arguments])}"


def _in_region(shell: Shell) -> str:
    """Return the variable that names the node's region, since a private subnet may reach no other endpoint."""
    return f"AWS_DEFAULT_REGION=${{AWS_DEFAULT_REGION:-{shlex.quote(shell.node.region)}}}" if shell.node.region else ""
