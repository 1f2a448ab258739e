"""The launcher's requests: run_checkpoints.py VERB, with the details as JSON on standard input."""

import fcntl
import json
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any, Dict

from . import restoring
from .folder import Folder, scan, unlink
from .merging import ALL_SENT, SPARES, SYNC, parse_files
from .snapshots import Recorder, Sidecar
from .stores import DiskStore, Peers, indexes_on_disk

Request = Dict[str, Any]


def describe(folder: Folder, request: Request) -> None:
    """Print what this node has, and what it can see of the others."""
    indexes = indexes_on_disk(folder.job_folder)
    own = indexes[folder.node].snapshots if folder.node in indexes else []
    answer: Request = {
        "files": folder.entries(own[-1].files if own else {}),
        "baseline": folder.baseline,
        "private": folder.private,
        "spares": [path.name for path in folder.job_folder.glob(f"{SPARES}/*")],
        "generation": folder.generation,
        "indexes": indexes,
        "is_new": folder.is_new(),
        "shared_for": folder.shared_for,
        "folders_changed": scan(folder.path).folders_changed,
    }
    if request.get("output"):
        from .bucket import indexes_at

        answer["indexes"] = indexes_at(request["output"])
    print("launcher-checkpoints", json.dumps(answer))


def describe_earlier_job(folder: Folder, request: Request) -> None:
    from .bucket import earlier_job

    print("launcher-checkpoints", json.dumps(earlier_job(request["url"])))


def serve(folder: Folder, request: Request) -> None:
    peers_in(request).serve(folder.node, folder.job_folder)
    threading.Event().wait()


def build_draft(folder: Folder, request: Request) -> None:
    (folder.job_folder / SYNC).mkdir(exist_ok=True)
    with (folder.job_folder / SYNC / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A broken connection may have left an earlier call running.
        files, sources, peers = parse_files(request["files"]), request["sources"], peers_in(request)
        private = {node: parse_files(own) for node, own in request["private"].items()}
        restoring.build_draft(folder, files, private, sources, request["generation"], request["attempt"], peers)
        for path, entry in parse_files(request["strays"]).items():
            restoring.download(path, entry, sources[entry.content], folder.job_folder / path, folder, peers)


def offer(folder: Folder, request: Request) -> None:
    """Fill a folder with links to the files that the launcher wants, so that it can fetch them in one go."""
    outbox = folder.job_folder / SYNC / "outbox"
    restoring.remove(outbox)
    outbox.mkdir()
    for name, place in request["files"].items():
        (outbox / name).symlink_to(folder.job_folder / place)


def keep_copies(folder: Folder, request: Request) -> None:
    """Run beside the node's tasks, and keep its snapshots in S3 or else on its own disk and the next node's."""
    peers, job_folder, url = peers_in(request), folder.job_folder, request["output"]
    nodes = list(peers.addresses)
    tasks = [job_folder / task for task in request["tasks"]]
    if url:
        from .bucket import BucketStore, publish

        recorder = Recorder(folder, BucketStore(url, folder.node), request["attempt"], nodes)
        publishing = partial(publish, url) if folder.node == nodes[0] else None
        Sidecar(recorder, tasks).run(publishing, (job_folder / ALL_SENT).touch)
    else:
        peers.serve(folder.node, job_folder)
        recorder = Recorder(folder, DiskStore(job_folder, folder.node, peers), request["attempt"], nodes)
        mirror = partial(DiskStore(job_folder, peers.neighbour(folder.node, -1), peers).mirror, folder.baseline)
        Sidecar(recorder, tasks).run(mirror, lambda: None)


def send_the_rest(folder: Folder, request: Request) -> None:
    """Send the folder to S3 as the job has left it."""
    from .bucket import BucketStore, publish

    # The empty folder of a replacement must not become the last snapshot of the node that was lost.
    if not (folder.is_new() or (folder.job_folder / ALL_SENT).exists()):
        recorder = Recorder(folder, BucketStore(request["output"], folder.node), request["attempt"], request["nodes"])
        if not recorder.look(0):
            sys.exit("some process still writes to the checkpoint folder.")
        recorder.end(True)
    try:
        if request["publishes"]:
            publish(request["output"])
        if not folder.is_new():
            (folder.job_folder / ALL_SENT).touch()
    except OSError:
        unlink(folder.job_folder / ALL_SENT)
        raise


def peers_in(request: Request) -> Peers:
    return Peers(request["addresses"], request["token"])


def main() -> None:
    verbs = [describe, describe_earlier_job, serve, build_draft, restoring.commit, offer, keep_copies, send_the_rest]
    by_name = {verb.__name__: verb for verb in verbs}
    job_folder, request = Path(sys.argv[0]).absolute().parent, json.load(sys.stdin)
    try:
        by_name[sys.argv[1]](Folder(job_folder, request["node"]), request)
    except OSError as error:
        sys.exit(str(error))
