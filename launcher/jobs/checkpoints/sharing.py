"""Give every node the whole checkpoint folder before an attempt, and keep copies of it during the attempt."""

import math
import secrets
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from launcher.concurrency import in_parallel
from launcher.errors import LauncherError, StorageError
from launcher.events import Alert, Note, Phase
from launcher.jobs.checkpoints import on_volume, program
from launcher.jobs.checkpoints.choosing import Choice, Holdings, choose
from launcher.jobs.fleet import Fleet
from launcher.jobs.transfer.s3_sync import S3Sync, setup_step_name
from launcher.jobs.transfer.uploads import pack
from launcher.jobs.transfer.volume_output import OUTPUT
from launcher.payload.checkpoints import merging
from launcher.payload.checkpoints.folder import scan
from launcher.payload.checkpoints.merging import ALL_SENT, BY_NODE, CHECKPOINTS, SET_ASIDE, SYNC, Files
from launcher.planning.plans import Plan
from launcher.planning.volume_paths import output_folder, path_on_volume
from launcher.providers.base import TaskNetwork
from launcher.remote import files
from launcher.remote.job_folder import JobFolder, TaskStart
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.types import NEVER, Task, is_s3, plural
from launcher.workloads.base import NodeFacts

SIDECAR = "checkpoints"
Rescued = Literal["here", "elsewhere"]
"""Where the checkpoints went before nodes were replaced: to this computer, or to the other nodes, S3 or a volume."""


class CheckpointSync:
    """The checkpoints of one attempt. Files go from node to node or through S3, never by way of this computer."""

    def __init__(
        self, plan: Plan, network: TaskNetwork, s3: S3Sync, fleet: Fleet, facts: Mapping[str, NodeFacts], attempt: int
    ) -> None:
        self._plan = plan
        self._fleet = fleet
        self._facts = facts
        self._attempt = attempt
        self._network = network
        self._s3 = s3
        self._resume = plan.settings.job.resume
        self._rescued: Rescued | None = None
        self._nodes = plan.checkpoint_nodes
        self._output_on_volume = output_folder(plan.settings, self._folder(plan.nodes[0]).job)
        if self._output_on_volume:  # One node puts them there for all.
            del self._nodes[1:]
        self._uses_s3 = bool(self._s3.output) or is_s3(self._resume)
        self._has_python = self._uses_s3 or all(facts[node].plain_python for node in self._nodes)

    def restore(self, rescued: Rescued | None = None) -> None:
        """Give each node the files of all, or those of the job to resume from."""
        self._rescued = rescued
        own_folder = JobRecord.named(self._plan.run, self._folder(self._plan.nodes[0]).job).folder
        if (own_folder / CHECKPOINTS).exists():  # They were rescued, now or earlier, and are the later ones.
            self._resume = str(own_folder)
        if not self._output_on_volume:
            if self._has_python:
                self._fleet.run_parallel(self._prepare_program, self._nodes)
            self._restore_on_nodes()
            return
        on_volume.make_output_folder(self._plan, self._fleet, self._output_on_volume)
        if self._nodes and not on_volume.has_checkpoints(self._folder(self._nodes[0])):
            self._restore_on_nodes()
            on_volume.begin_checkpoints(self._folder(self._nodes[0]))

    def _restore_on_nodes(self) -> None:
        if not self._nodes or (self._attempt == 1 and not self._resume):
            return
        if self._s3.output:
            self._fleet.run_parallel(self._unmark_sent, self._nodes)
        if len(self._nodes) == 1 and not self._uses_s3:
            if self._resume and not self._has_files():
                self._bring_earlier(self._resume)
            return
        if not self._has_python:
            if self._resume or self._has_files():
                raise StorageError(
                    "The nodes need Python 3 to share their checkpoints, and without that the workers would start "
                    "from different ones. Choose an image that has it, or name it with --python."
                )
            return
        holdings = self._describe()
        choice = choose(holdings, self._nodes if self._attempt > 1 else (), self._attempt - 1)
        if self._rescued == "here":  # This computer has all, so what is left on the nodes makes way for that.
            choice = Choice({}, {}, choice.lost)
        if choice.lost and not self._rescued:
            self._plan.report(Alert(_describe_loss(choice)))
        self._share(choice, holdings)
        if self._resume and not choice.merged:
            if is_s3(self._resume):
                self._share(self._earlier_job(self._resume.rstrip("/")), self._describe())
            else:
                self._bring_earlier(self._resume)
                holdings = self._describe()
                self._share(choose(holdings), holdings)

    def age(self) -> float:
        """Return how many seconds ago the newest restored file was written. It is infinite if there is none."""
        with suppress(LauncherError, ValueError, IndexError):
            folder = self._folder(self._nodes[0])
            above = f"{folder.path}/{OUTPUT}" if self._output_on_volume else folder.path
            newest = f"find {shlex.quote(above)}/{CHECKPOINTS}/ -type f -exec stat -c %Y {{}} + | sort -n | tail -n 1"
            now, written = map(int, folder.shell.check("look at the checkpoints", f"date +%s; {newest}").split())
            return now - written
        return math.inf

    def sidecars(self, task_ports: Sequence[int]) -> list[TaskStart]:
        """Return the tasks that keep copies of each node's checkpoints."""
        if not (self._s3.output or (len(self._nodes) > 1 and self._has_python)):
            return []
        request = {**self._peers(task_ports), "output": self._s3.output, "attempt": self._attempt}
        own: dict[str, list[str]] = {}
        for slot in self._plan.workload.slots:
            own.setdefault(slot.node, []).append(f"attempt-{self._attempt}/{slot.name}")
        sidecars = [
            self._sidecar(node, SIDECAR, "keep_copies", {**request, "tasks": own[node]}) for node in self._nodes
        ]
        # Those that use S3 have the job's secrets, and cannot run in a private network of the tasks.
        return [sidecar._replace(waits=not self._uses_s3) for sidecar in sidecars]

    def _prepare_program(self, node: str) -> None:
        """Store the node's Python and volumes, for a launcher that knows nothing of the job's settings."""
        folder, python = self._folder(node), self._facts[node].plain_python or ""
        sync = shlex.quote(f"{folder.path}/{SYNC}")
        folder.shell.check("note the Python", f"mkdir -p {sync} && printf %s {shlex.quote(python)} >{sync}/python")
        on_volume.note_shared_volumes(self._plan.settings, folder)

    def _unmark_sent(self, node: str) -> None:
        """Do this before the folder changes, since the next sidecar may never get as far."""
        folder = self._folder(node)
        folder.shell.check("mark the checkpoints as unsent", f"rm -f {shlex.quote(folder.path)}/{ALL_SENT}")

    def _describe(self) -> dict[str, Holdings]:
        def describe(node: str) -> Holdings:
            output = self._s3.output if node == self._nodes[0] else None
            return Holdings.parse(node, self._call(node, "list the checkpoints", "describe", {"output": output}))

        return dict(zip(self._nodes, self._fleet.run_parallel(describe, self._nodes), strict=True))

    def _earlier_job(self, url: str) -> Choice:
        folders, urls = self._call(self._nodes[0], f"resume from {url}", "describe_earlier_job", {"url": url})
        # Whoever wrote them in that job, its generations mean nothing in this one.
        merged = {
            name: [entry._replace(generation=0) for entry in entries]
            for name, entries in merging.merge(map(merging.parse_files, folders)).items()
        }
        return Choice(merged, {content: [("", place)] for content, place in urls.items()}, lost={})

    def _share(self, choice: Choice, holdings: Mapping[str, Holdings]) -> None:
        if not (choice.merged or choice.lost or any(held.files for held in holdings.values())):
            return
        peers, leases = self._peers(), [self._fleet.leases[node] for node in self._nodes]
        generations = [entry.generation for entries in choice.merged.values() for entry in entries]
        generation = 1 + max(*generations, *(held.generation for held in holdings.values()), 0)

        private: dict[str, Files] = {}
        for name, entries in choice.merged.items():
            for entry in entries:
                if entry.is_private and entry.is_file and entry.writer in self._nodes:
                    private.setdefault(entry.writer, {})[name] = entry

        def build_draft(node: str) -> None:
            # A writer that this job does not have leaves its files in the care of the first node.
            view = {
                name: entry if entry.writer in self._nodes else entry._replace(writer=self._nodes[0])
                for name, entry in merging.view_of(node, choice.merged).items()
            }
            strays = self._strays(choice) if node == self._nodes[0] else {}
            needed = [entry for part in (view, strays, *private.values()) for entry in part.values() if entry.is_file]
            sources = {entry.content: choice.sources[entry.content] for entry in needed}
            draft = {"files": view, "strays": strays, "private": private, "sources": sources, "generation": generation}
            self._call(node, "gather the checkpoints", "build_draft", {**peers, **draft, "attempt": self._attempt})

        def commit(node: str) -> None:
            left_out = choice.left_out(node, holdings[node].files)
            kept = {name: f"{SET_ASIDE}/attempt-{self._attempt - 1}/{name}" for name in left_out}
            self._call(node, "replace the checkpoints", "commit", {"set_aside": kept})

        def build_drafts() -> None:
            try:
                if len(self._nodes) > 1:
                    server = f"{SIDECAR}_server_{secrets.token_hex(2)}"  # A task's name can be used only once.
                    self._fleet.run_parallel(lambda node: self._start(node, server, "serve", peers), self._nodes)
                self._fleet.run_parallel(build_draft, self._nodes, "Sharing the checkpoints")
            finally:
                in_parallel(lambda lease: lease.folder.stop(lease.holder), leases)

        try:
            build_drafts()
        except StorageError:  # A server may have been killed. Nothing is in place yet, so it is safe to repeat.
            build_drafts()
        # New nodes come last: while there is one, a launcher that takes over makes the same choice again.
        for is_new in (False, True):
            self._fleet.run_parallel(commit, [node for node in self._nodes if holdings[node].is_new == is_new])
        if shared := [entry for entry in merging.view_of(self._nodes[0], choice.merged).values() if entry.content]:
            size = sum(entry.size for entry in shared) / 1e6
            self._plan.report(Note(f"Checkpoints: {plural(len(shared), 'file')}, {size:,.1f} MB, on every node"))

    def _strays(self, choice: Choice) -> Files:
        """Return the copies of lost nodes' files that are newer than the chosen set, by the path to keep them at."""
        return {
            f"{SET_ASIDE}/attempt-{self._attempt - 1}-of-{node.replace('/', '-')}/{name}": entry
            for node, last in choice.lost.items()
            for name, entry in choice.left_out(node, last).items()
        }

    def _bring_earlier(self, resume: str) -> None:
        """Give the nodes the checkpoints of a job whose output is on a volume, or on this computer."""
        if earlier_job := path_on_volume(resume):
            self._plan.report(Phase("Copying the checkpoints to resume from"))
            on_volume.copy_earlier_checkpoints(self._plan.settings, self._folder(self._nodes[0]), earlier_job)
        else:
            self._upload(Path(resume))

    def _upload(self, job_folder: Path) -> None:
        """Send the shared files to the first node, and each other node the versions that are its own."""
        sources = {node: job_folder / BY_NODE / node for node in self._nodes[1:]}
        sources = {node: source for node, source in sources.items() if source.is_dir()}
        sources[self._nodes[0]] = job_folder / CHECKPOINTS

        def send(node: str) -> None:
            folder = self._folder(node)
            draft = f"{folder.path}/{SYNC}/resume"
            folder.shell.check("clear an earlier upload", f"rm -rf {shlex.quote(draft)}")
            with tempfile.NamedTemporaryFile() as packed:
                archive = Path(packed.name)
                _pack(sources[node], archive)
                files.unpack(folder.shell, draft, lambda: archive.open("rb"))

        def put_in_place(node: str) -> None:
            script = f"[ ! -d {SYNC}/resume ] || {{ rm -rf {CHECKPOINTS} && mv {SYNC}/resume {CHECKPOINTS}; }}"
            folder = self._folder(node)
            folder.shell.check("place the checkpoints", f"cd {shlex.quote(folder.path)} && {{ {script}; }}")

        self._fleet.run_parallel(send, list(sources), "Uploading the checkpoints")
        self._fleet.run_parallel(put_in_place, list(sources))

    def _has_files(self) -> bool:
        def has_files(node: str) -> bool:
            folder = self._folder(node)
            path = shlex.quote(f"{folder.path}/{CHECKPOINTS}")
            return bool(folder.shell.check("look for checkpoints", f"[ ! -d {path} ] || ls -A {path}"))

        return any(self._fleet.run_parallel(has_files, self._nodes))

    def _peers(self, taken: Sequence[int] = ()) -> dict[str, Any]:
        ports = sorted(set(self._network.ports(len(self._nodes) + len(taken))) - set(taken))[: len(self._nodes)]
        addresses = {node: (self._facts[node].address, port) for node, port in zip(self._nodes, ports, strict=True)}
        return {"addresses": addresses, "token": secrets.token_hex(16)}

    def _folder(self, node: str) -> JobFolder:
        return self._fleet.leases[node].folder

    def _call(self, node: str, doing: str, verb: str, request: Mapping[str, Any]) -> Any:
        return program.run(self._folder(node), doing, self._script(node, verb, request))

    def _start(self, node: str, name: str, verb: str, request: Mapping[str, Any]) -> None:
        lease = self._fleet.leases[node]
        lease.folder.start(lease.holder, self._attempt, [self._sidecar(node, name, verb, request)])

    def _sidecar(self, node: str, name: str, verb: str, request: Mapping[str, Any]) -> TaskStart:
        task = Task(name=setup_step_name(name, node), node=node, argv=(), kind="sidecar", progress=NEVER)
        return TaskStart(task, self._script(node, verb, request))

    def _script(self, node: str, verb: str, request: Mapping[str, Any]) -> str:
        folder, request = self._folder(node), {**request, "node": node}
        if self._uses_s3:
            return _with_boto3(self._s3, folder.shell, verb, request)
        python = f"{shlex.quote(str(self._facts[node].plain_python))} -I -S"
        return program.command(python, shlex.quote(folder.path), verb, request)


def send_the_rest(plan: Plan, record: JobRecord, attempt: int, shells: Sequence[Shell]) -> None:
    """Have the nodes send to S3 what their sidecars have not, and then merge it all there."""
    s3, nodes = S3Sync(plan, record), plan.checkpoint_nodes
    holders = [shell for shell in shells if s3.output and shell.node.name in nodes]

    def send(shell: Shell) -> None:
        request = {"node": shell.node.name, "nodes": nodes, "output": s3.output, "attempt": attempt}
        script = _with_boto3(s3, shell, "send_the_rest", {**request, "publishes": shell is holders[0]})
        entry_point = shlex.quote(f"{JobFolder(shell, record.job).path}/{program.ENTRY_POINT}")
        script = f"[ -f {entry_point} ] || exit 0\n{script}"  # A job of release 0.1.0 sends them with its logs.
        program.run(s3.flushing_folder(shell), "send its checkpoints to S3", script)

    in_parallel(send, holders[1:])
    in_parallel(send, holders[:1])


def _with_boto3(s3: S3Sync, shell: Shell, verb: str, request: Mapping[str, Any]) -> str:
    return s3.in_job_environment(shell, program.command('"$job_python"', '"$own_folder"', verb, request))


def _pack(folder: Path, archive: Path) -> None:
    """Pack the files with their times and links, since programs find their latest checkpoint by those."""
    try:
        found = scan(folder).files
        pack(archive, folder, found, {name: file.link for name, file in found.items() if file.link})
    except OSError as error:
        raise StorageError(f"Could not pack {folder} for the nodes: {error}.") from error


def _describe_loss(choice: Choice) -> str:
    lost = ", ".join(choice.lost)
    if choice.is_from_snapshots:
        outcome = "The job goes on from the latest checkpoint of which all nodes' files were copied in time."
    else:
        outcome = (
            "No checkpoint of the last attempt was copied whole in time, so that attempt's work is done again. "
            f"The logs {SIDECAR}_worker/N name anything that held the copies up."
        )
    return f"{lost} was lost with its checkpoints. {outcome} Later files are kept in {SET_ASIDE}."
