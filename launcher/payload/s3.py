"""A node's own traffic with S3. Runs on any Python 3 that has boto3.

s3.py stage URL FOLDER INDEX COUNT          copy this worker's share of the data
s3.py restore FOLDER OWN EARLIER            fill an empty folder from the job's own URL, else an earlier job's
s3.py push JOB_FOLDER URL FIRST             send the logs and, if FIRST is yes, the checkpoints and the record
s3.py finish JOB_FOLDER URL FIRST           push, and leave a mark that all has been sent
s3.py carry JOB_FOLDER URL FIRST TASK...    push again and again, and finish once these tasks have ended
"""

import json
import os
import re
import shutil
import signal
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, Dict, Iterator, List, NamedTuple, Tuple

try:
    import boto3
    from boto3.exceptions import Boto3Error
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
except ImportError:
    sys.exit(f"{sys.executable} has no boto3, which a node needs for S3. Add --setup='python -m pip install boto3'.")

THREADS = 16
PUSH_SECONDS = 2
SETTLE_SECONDS = 1
"""A checkpoint that is younger may be half written."""
MOST_HELD_OPEN = 256
SPARE_BYTES = 2**29
SHARE_MARK = ".launcher-share"
IMAGE = re.compile(r"\.(jpe?g|png|bmp|gif|webp)$", re.IGNORECASE)
SHARD = re.compile(r"(?<!\.data)-\d+-of-\d+(\.(gz|parquet|arrow|jsonl?))?$|\.tfrecords?\b|\d\.tar$")
TROUBLE = (BotoCoreError, Boto3Error, ClientError, OSError)
IN_ONE_PIECE = TransferConfig(multipart_threshold=2**32)
"""The parts of an upload that is cut short would stay in the bucket, unlisted and billing."""

client = boto3.client("s3", config=Config(max_pool_connections=THREADS * 4, retries={"mode": "standard"}))


class Object(NamedTuple):
    name: str
    """Below the URL."""
    key: str
    size: int
    etag: str


def split_url(url: str) -> Tuple[str, str]:
    bucket, _, prefix = url[len("s3://") :].rstrip("/").partition("/")
    return bucket, prefix and prefix + "/"


def list_objects(url: str) -> Iterator[Object]:
    bucket, prefix = split_url(url)
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for each in page.get("Contents", []):
            parts = [part for part in each["Key"][len(prefix) :].split("/") if part not in ("", ".")]
            if parts and ".." not in parts and not each["Key"].endswith("/"):
                yield Object("/".join(parts), each["Key"], each["Size"], each["ETag"])


def share_of(objects: List[Object], index: int, count: int) -> List[Object]:
    """Images and shards are dealt out in turn. All else goes to everyone, and so does a set that is too small."""
    sets: Dict[str, Dict[str, List[Object]]] = defaultdict(lambda: defaultdict(list))
    for each in objects:
        if IMAGE.search(each.name):  # An image and its mask, in another folder, stay together.
            sets["images"][Path(each.name).stem].append(each)
        elif SHARD.search(each.name):
            sets[re.sub(r"\d+", "", each.name)][each.name].append(each)
    dealt = [list(members.values()) for members in sets.values() if len(members) >= count]
    others = {each for hands in dealt for number, hand in enumerate(hands) if number % count != index for each in hand}
    return [each for each in objects if each not in others]


def stage(url: str, place: str, index: str, count: str) -> None:
    folder, memo = Path(place), Path(place + ".json")
    objects = list(list_objects(url))
    if not objects:
        sys.exit(f"There is nothing under {url}.")
    share = share_of(objects, int(index), int(count))
    known = json.loads(memo.read_text())["etags"] if memo.exists() else {}
    current = {each.name: each.etag for each in share if known.get(each.name) == each.etag and _has(folder, each)}
    for path in list(folder.rglob("*"))[::-1]:
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
        elif not path.is_dir() and str(path.relative_to(folder)) not in current:
            path.unlink()
    # Every class folder exists on every worker, so that all number the classes alike.
    for parent in {(folder / each.name).parent for each in objects}:
        parent.mkdir(parents=True, exist_ok=True)
    print(f"This worker's share of {url}: {len(share)} of {len(objects)} files, {len(current)} of them here already")
    # Before the copy, so that one that is cut short can go on: a file gets its name only once it is whole.
    write_json(memo, {"format": 1, "etags": {each.name: each.etag for each in share}})
    download(url, [each for each in share if each.name not in current], folder)
    if len(share) < len(objects):
        (folder / SHARE_MARK).touch()


def write_json(path: Path, document: Any) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(document))
    draft.replace(path)


def _has(folder: Path, wanted: Object) -> bool:
    path = folder / wanted.name
    return path.is_file() and path.stat().st_size == wanted.size


def download(url: str, objects: List[Object], folder: Path) -> None:
    total, free = sum(each.size for each in objects), shutil.disk_usage(str(folder)).free
    if total and total + SPARE_BYTES > free:
        sys.exit(
            f"This node needs {(total + SPARE_BYTES) / 1e9:.1f} GB for {url}, and has {free / 1e9:.1f} GB free. "
            "Launch new nodes with a larger --disk_gb, or more workers to share the data."
        )
    bucket, remaining, lock = split_url(url)[0], iter(objects), threading.Lock()
    done, failed = [0], threading.Event()

    def count(size: int) -> None:
        with lock:
            done[0] += size

    def work() -> None:
        for each in remaining:
            if failed.is_set():
                return
            try:
                (folder / each.name).parent.mkdir(parents=True, exist_ok=True)
                client.download_file(bucket, each.key, str(folder / each.name), Callback=count)
            except TROUBLE as error:
                failed.set()
                sys.exit(explain(f"read s3://{bucket}/{each.key}", error))

    with ThreadPoolExecutor(THREADS) as pool:
        workers = [pool.submit(work) for _ in range(THREADS)]
        while wait(workers, timeout=5).not_done:
            print(f"{done[0] / 1e6:,.1f} of {total / 1e6:,.1f} MB")
    for worker in workers:
        worker.result()
    print(f"Copied {len(objects)} files, {total / 1e6:,.1f} MB")


def current_checkpoints(url: str) -> List[Object]:
    """Without those that the task had deleted again."""
    bucket, prefix = split_url(url)
    objects = list(list_objects(url))
    try:
        current = set(json.load(client.get_object(Bucket=bucket, Key=prefix.rstrip("/") + ".json")["Body"])["files"])
    except client.exceptions.NoSuchKey:
        return objects
    return [each for each in objects if each.name in current]


def restore(place: str, own: str, earlier: str) -> None:
    folder, draft = Path(place), Path(place + ".draft")
    if folder.is_dir() and any(folder.iterdir()):
        return
    for url in filter(None, [own, earlier]):
        objects = current_checkpoints(url)
        if objects:
            print(f"Restoring {url}")
            draft.mkdir(exist_ok=True)
            download(url, objects, draft)
            draft.replace(folder)
            return
    if earlier:
        sys.exit(f"There is nothing under {earlier}. --resume takes OUTPUT/RUN/JOB.")


def push(place: str, url: str, first: str, settle_seconds: float = 0) -> None:
    """Sends what has changed since the last time."""
    folder, (bucket, prefix) = Path(place), split_url(url)
    memo = folder / "pushed.json"
    pushed: Any = json.loads(memo.read_text()) if memo.exists() else {"format": 1, "versions": {}, "checkpoints": []}

    def send(name: str, source: BinaryIO) -> None:
        version = version_of(source)
        if pushed["versions"].get(name) == version:
            return
        if name == "result.json":
            put_json(name, {key: value for key, value in json.load(source).items() if key != "launch"})
        else:
            client.upload_fileobj(source, bucket, prefix + name, Config=IN_ONE_PIECE)
        pushed["versions"][name] = version
        write_json(memo, pushed)

    def send_path(name: str, path: Path) -> None:
        # From an open file, which stays one version even if it is replaced meanwhile.
        with suppress(FileNotFoundError), path.open("rb") as source:
            send(name, source)

    def put_json(name: str, document: Any) -> None:
        client.put_object(Bucket=bucket, Key=prefix + name, Body=json.dumps(document, indent=2).encode())

    for log in folder.glob("attempt-*/*/*/log"):
        send_path(f"{log.parent.relative_to(folder)}.log", log)
    if first != "yes":
        return
    ages = checkpoint_ages(folder / "checkpoints")
    settled = []
    for name, source in settled_files(folder / "checkpoints", ages, settle_seconds):
        send(f"checkpoints/{name}", source)
        settled.append(name)
    # The earlier ones count until those that replace them are all there.
    current = sorted(settled if len(settled) == len(ages) else {*settled, *pushed["checkpoints"]})
    if current and current != pushed["checkpoints"]:
        put_json("checkpoints.json", {"format": 1, "files": current})
        pushed["checkpoints"] = current
        write_json(memo, pushed)
    send_path("result.json", folder / "job.json")


def version_of(source: BinaryIO) -> List[int]:
    details = os.fstat(source.fileno())
    return [details.st_size, details.st_mtime_ns]


def settled_files(folder: Path, ages: Dict[str, float], seconds: float) -> Iterator[Tuple[str, BinaryIO]]:
    """A young file settles while held open, or one that is replaced more often than that would never be sent."""
    young = [name for name, age in ages.items() if 0 <= age < seconds]
    with ExitStack() as stack:
        held = []
        for name in young[:MOST_HELD_OPEN]:
            with suppress(FileNotFoundError):
                source = stack.enter_context((folder / name).open("rb"))
                held.append((name, source, version_of(source)))
        for name in (name for name, age in ages.items() if not 0 <= age < seconds):
            with suppress(FileNotFoundError), (folder / name).open("rb") as source:
                yield name, source
        time.sleep(seconds if held else 0)
        yield from ((name, source) for name, source, version in held if version_of(source) == version)


def checkpoint_ages(folder: Path) -> Dict[str, float]:
    """The oldest first, so that a file which points to others follows them."""
    changed = {}
    for parent, _, names in os.walk(str(folder)):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                changed[str(path.relative_to(folder))] = path.stat().st_mtime
    return {name: time.time() - changed[name] for name in sorted(changed, key=changed.__getitem__)}


def finish(place: str, url: str, first: str) -> None:
    push(place, url, first)
    Path(place, "pushed-all").touch()


def carry(place: str, url: str, first: str, *tasks: str) -> None:
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    with suppress(FileNotFoundError):
        Path(place, "pushed-all").unlink()
    complaint = None
    while True:
        is_last, began = stopped.is_set(), time.monotonic()
        try:
            if all(Path(place, task, "exit").exists() for task in tasks):
                return finish(place, url, first)
            push(place, url, first, SETTLE_SECONDS)
        except TROUBLE as error:
            if str(error) != complaint:
                print(explain(f"write to {url}", error))
            complaint = str(error)
        if is_last:
            return None
        # S3 cannot append, so a growing log is sent whole. This keeps that to a fifth of the time.
        stopped.wait(max(PUSH_SECONDS, 4 * (time.monotonic() - began)))


def explain(doing: str, error: Any) -> str:
    advice = ""
    if isinstance(error, NoCredentialsError):
        advice = " On EC2, launch with --instance_profile. Elsewhere, give the node AWS credentials."
    elif re.search(r"AccessDenied|Forbidden", str(error)):
        advice = " Let the node's role (--instance_profile) list the bucket, and get and put these objects."
    return f"Could not {doing}: {error}.{advice}"


if __name__ == "__main__":
    verb, arguments = sys.argv[1], sys.argv[2:]
    verbs: Dict[str, Any] = {"stage": stage, "restore": restore, "push": push, "finish": finish, "carry": carry}
    try:
        verbs[verb](*arguments)
    except TROUBLE as error:
        where = next(each for each in arguments if each.lower().startswith("s3://"))
        sys.exit(explain(f"{'write to' if verb in ('push', 'finish') else 'read'} {where}", error))
