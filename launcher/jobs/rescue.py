"""Get all of a running job's output off some of its nodes, so that they can be replaced."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.concurrency import in_parallel
from launcher.errors import NodeError, StorageError
from launcher.events import Note, Phase
from launcher.jobs.checkpoints.downloading import CheckpointDownload
from launcher.jobs.checkpoints.sharing import CheckpointSync, Rescued, send_the_rest
from launcher.jobs.fleet import Fleet
from launcher.jobs.journal import Journal
from launcher.jobs.recovery import fetch_logs
from launcher.jobs.transfer.downloads import OWN_TABLES, Downloads
from launcher.jobs.transfer.s3_sync import S3Sync
from launcher.jobs.transfer.unfetched import OWN_CHECKPOINTS
from launcher.payload.checkpoints.merging import CHECKPOINTS, SYNC
from launcher.payload.checkpoints.stores import Peers
from launcher.providers.base import TaskNetwork
from launcher.remote import files
from launcher.remote.lease import Lease
from launcher.state.home import explained_file_errors
from launcher.types import Node
from launcher.workloads.base import TABLES, NodeFacts


def rescue_nodes(fleet: Fleet, journal: Journal, network: TaskNetwork, nodes: Sequence[Node]) -> Rescued:
    """Save what only these nodes have, and record that. Return where the job's checkpoints are now."""
    plan, record, names = fleet.plan, journal.record, [node.name for node in nodes]
    leases = [fleet.leases[name] for name in names]
    plan.report(Phase(f"Saving the output of {', '.join(names)}"))
    pending = {node: paths for node, paths in journal.result.pending_downloads.items() if node not in names}
    rescued: Rescued = "elsewhere"
    with explained_file_errors():
        if any(OWN_CHECKPOINTS in journal.result.pending_downloads.get(name, []) for name in names):
            rescued = _save_checkpoints(fleet, journal, network, names)
        in_parallel(lambda lease: _download(fleet, journal, lease), leases)
        in_parallel(lambda lease: fetch_logs(record, lease.folder), leases)
    S3Sync(plan, record).flush([lease.folder.shell for lease in leases])
    if rescued == "here":  # Without the others' parts, the nodes that are left have nothing to add.
        pending = {node: [path for path in paths if path != OWN_CHECKPOINTS] for node, paths in pending.items()}
    # A task that hangs in the driver survives SIGKILL, and so its log has no end to wait for.
    tasks = [replace(task, log_complete=True) if task.node in names else task for task in journal.result.tasks]
    journal.update(tasks=tasks, pending_downloads={node: paths for node, paths in pending.items() if paths})
    return rescued


def _save_checkpoints(fleet: Fleet, journal: Journal, network: TaskNetwork, leaving: Sequence[str]) -> Rescued:
    """Send the checkpoints to S3 or to the nodes that stay. This computer's link is slow, so it comes last."""
    plan, record, result = fleet.plan, journal.record, journal.result
    holders = plan.checkpoint_nodes
    shells = [fleet.leases[name].folder.shell for name in holders]
    s3, download = S3Sync(plan, record), CheckpointDownload(record, result)
    if s3.output:
        send_the_rest(plan, record, result.attempts, shells)
        download.fetch_set_aside(shells)
        return "elsewhere"
    # What only one node is to get back, such as its random state, is kept by the next one.
    ring = Peers({name: [] for name in holders}, token="")
    if not any(ring.neighbour(name, 1) in leaving for name in leaving if name in holders):
        with suppress(NodeError, StorageError):
            facts = dict(zip(holders, in_parallel(lambda name: _facts(fleet.leases[name]), holders), strict=True))
            CheckpointSync(plan, network, s3, fleet, facts, result.attempts + 1).restore()
            download.fetch_set_aside([shell for shell in shells if shell.node.name in leaving])
            return "elsewhere"
    download.fetch(shells, holders)
    return "here" if (record.folder / CHECKPOINTS).exists() else "elsewhere"


def _facts(lease: Lease) -> NodeFacts:
    """Return what sharing checkpoints needs. After an attach, nothing else is known, and a probe would now fail."""
    shell = lease.folder.shell
    python = shell.check("find its Python", f"cat {shlex.quote(f'{lease.path}/{SYNC}/python')}").decode()
    address = str(shell.node.private_address)
    return NodeFacts(address=address, home="", folder=lease.path, python=python, plain_python=python, versions={})


def _download(fleet: Fleet, journal: Journal, lease: Lease) -> None:
    """Fetch a node's downloads into a folder of their own, which those of its replacement do not overwrite."""
    record, shell = journal.record, lease.folder.shell
    pending = journal.result.pending_downloads.get(shell.node.name, [])
    if OWN_TABLES in pending:
        files.fetch(shell, f"{lease.path}/{TABLES}/*.csv", record.folder)
    remotes = [remote for remote in pending if remote not in (OWN_CHECKPOINTS, OWN_TABLES)]
    downloads, name = Downloads(record, remotes), f"{shell.node.name}-{shell.node.id}"
    for remote in remotes:
        files.fetch(shell, remote, downloads.folder(name, remote))
    if any(downloads.matches(name, remote) for remote in remotes):
        fleet.plan.report(Note(f"The downloads of {shell.node.name} so far: {record.folder / 'downloads' / name}"))
