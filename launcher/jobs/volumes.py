"""Mount the volumes on machines. A pod has them from its start."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from launcher.concurrency import Once, in_parallel
from launcher.errors import StorageError
from launcher.events import Phase
from launcher.planning.plans import Plan
from launcher.remote import files
from launcher.remote.job_folder import node_folder
from launcher.remote.shell import Shell, despite_drops
from launcher.settings.groups import ContainerSettings
from launcher.settings.volumes import FILE_SYSTEMS, INSTANCE_STORE, Volume, is_shared, volumes_of
from launcher.state.job_record import JobRecord
from launcher.types import Node

MOUNT_TYPES = {"efs": "nfs4", "fsx": "lustre"}
MOUNTING = "Mounting the volumes"
MOUNT_SECONDS = 90
"""How long a file system has to answer. Installing its client may take the rest of `start_timeout`."""
SCRIPT = "volumes.sh"
"""In a node's folder. It mounts what the latest job had."""


def handles(plan: Plan, node: str, path: str) -> bool:
    """Return whether this node takes part in an upload to or a download from a path. On a shared volume, one does."""
    return node == plan.nodes[0] or not is_shared(plan.settings, path)


def needs_upload(plan: Plan, record: JobRecord, node: str, target: str) -> bool:
    """Return whether to upload to this node. Once tasks have run, a shared volume has the files, and their work."""
    if is_shared(plan.settings, target) and (result := record.read()) and result.attempts:
        return False
    return handles(plan, node, target)


class Mounter:
    """Mounts a job's volumes, node by node."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._once = Once()
        self.volumes = volumes_of(plan.settings) if plan.settings.node_kind == "machine" else []

    def mount(self, shell: Shell) -> None:
        lines = [files.script("packages.sh"), files.script(SCRIPT)]
        for volume in self.volumes:
            calls = "; ".join(self._calls(volume, shell.node))
            lines.append(f"if is_wanted {shlex.quote(volume.path)}; then {calls}; fi")
        files.put(shell, f"{node_folder(shell.node)}/{SCRIPT}", files.File("\n".join(lines).encode()))
        _run_script(shell, "", self._plan.settings.job.start_timeout)

    def _calls(self, volume: Volume, node: Node) -> Iterator[str]:
        """Yield the commands that set up a volume with the functions of volumes.sh."""
        plan = self._plan
        if volume.kind in FILE_SYSTEMS:
            what = [volume.source, MOUNT_TYPES[volume.kind], self._source(volume, node)]
            mode = "ro" if volume.is_read_only else "rw"
            seconds = min(MOUNT_SECONDS, plan.settings.job.start_timeout / 2)
            yield shlex.join(["mount_file_system", str(volume), *what, volume.path, mode, f"{seconds:g}"])
            return
        is_on_instance_store = PurePosixPath(volume.source).is_relative_to(INSTANCE_STORE)
        if is_on_instance_store and (script := plan.provider.instance_store_script(node)):
            yield shlex.join(["use_instance_store", str(volume), volume.source, script])
        yield shlex.join(["check_folder", str(volume), volume.source])
        # A container binds the folder itself, but files are transferred outside it.
        transfers = plan.transfers
        paths = [
            *(upload.target for upload in transfers.uploads),
            *(download.remote for download in transfers.downloads),
        ]
        if not plan.settings.of(ContainerSettings).image or any(map(volume.holds, paths)):
            yield shlex.join(["link_folder", str(volume), volume.source, volume.path])

    def _source(self, volume: Volume, node: Node) -> str:
        """Return what `mount` takes for a file system. The provider is asked once for each zone."""
        return self._once((volume, node.zone), lambda: self._plan.provider.mount_sources(volume, [node])[node.id])


def mount_volumes(plan: Plan, shells: Sequence[Shell]) -> None:
    """Return once every node has every volume. Each attempt needs that anew, because a restart undoes it."""

    def progress(done: int, total: int) -> None:
        plan.report(Phase(MOUNTING, done, total))

    mounter = Mounter(plan)
    if mounter.volumes:
        in_parallel(mounter.mount, shells, fail_fast=plan.interrupt, progress=progress)


def mount_again(shell: Shell, path: str) -> None:
    """Mount the volume that the node had at this path, if any, as it may have been restarted since."""
    if path.startswith("/"):
        _run_script(shell, path, 2 * MOUNT_SECONDS)


def _run_script(shell: Shell, path: str, seconds: float) -> None:
    script = shlex.quote(f"{node_folder(shell.node)}/{SCRIPT}")
    command = f"[ ! -f {script} ] || sh {script} {shlex.quote(path)}"
    try:
        (done,) = in_parallel(despite_drops, [lambda: shell.run(command)], timeout=seconds)
    except TimeoutError:
        why = "A file system does not answer, or installing its client hangs"
        raise StorageError(f"The volumes of {shell.node.name} were not mounted within {seconds:g} s. {why}.") from None
    if done.exit_code:
        raise StorageError(f"On {shell.node.name}, {done.stderr.strip() or 'the volumes could not be mounted.'}")
