"""A job's checkpoints in S3: each node's snapshots, and the merged folder that users read."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import IO, Any, Dict, Iterable, Iterator, List, Optional, Tuple

from . import merging
from .merging import BY_NODE, CHECKPOINTS, FOREVER, LINK, NO_INDEX, SYNC, UNHASHED, Entry, Files, Index, parse_index
from .stores import Store

# s3.py lies beside this package, in the job's folder.
s3: Any = __import__("s3")
LISTING = "checkpoints.json"


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except s3.S3_ERRORS as error:
        raise OSError(s3.explain(doing, error)) from error


def locate(url: str) -> Tuple[str, str]:
    bucket, _, key = url[len("s3://") :].partition("/")
    return bucket, key


@contextmanager
def open_object(url: str) -> Iterator[IO[bytes]]:
    bucket, key = locate(url)
    with explained(f"read {url}"):
        yield s3.client.get_object(Bucket=bucket, Key=key)["Body"]


def read_json(url: str) -> Any:
    bucket, key = locate(url)
    with explained(f"read {url}"), suppress(s3.client.exceptions.NoSuchKey):
        return json.load(s3.client.get_object(Bucket=bucket, Key=key)["Body"])
    return None


def write_json(url: str, document: Any) -> None:
    bucket, key = locate(url)
    with explained(f"write to {url}"):
        s3.client.put_object(Bucket=bucket, Key=key, Body=json.dumps(document).encode())


class BucketStore(Store):
    """A file goes into the first free slot for its name, so storage is bounded even if nothing may be deleted."""

    poll_seconds = 2  # S3 bills by the request.

    def __init__(self, url: str, node: str) -> None:
        self._url = url
        self._node = node
        self._places: List[str] = []

    def own_index(self) -> Optional[Index]:
        index = self.safe_index(self._node)
        self._places = list(index.places.values()) if index else []
        return index

    def safe_index(self, node: str) -> Optional[Index]:
        document = read_json(f"{self._url}/{SYNC}/indexes/{node}")
        return parse_index(document) if document else None

    def put(self, name: str, content: str, source: IO[bytes], taken: Iterable[str]) -> str:
        slots = (f"{self._url}/{SYNC}/{self._node}/{slot}/{name}" for slot in itertools.count())
        place = next(slot for slot in slots if slot not in taken)
        # boto3 closes what it has uploaded, and the caller must still see whether the file has changed.
        kept_open = SimpleNamespace(read=source.read, seek=source.seek, tell=source.tell, close=lambda: None)
        with explained(f"write to {place}"):
            s3.client.upload_fileobj(kept_open, *locate(place), Config=s3.IN_ONE_PIECE)
        return place

    def write_index(self, index: Index) -> None:
        write_json(f"{self._url}/{SYNC}/indexes/{self._node}", index)
        unused, self._places = set(self._places) - set(index.places.values()), list(index.places.values())
        with suppress(*s3.S3_ERRORS):
            for bucket, key in map(locate, unused):
                s3.client.delete_object(Bucket=bucket, Key=key)


def indexes_at(url: str) -> Dict[str, Index]:
    """Return an index for each node of the job. It is empty if the node has sent none."""
    with explained(f"read {url}"):
        nodes = [found.name for found in s3.list_objects(f"{url}/{SYNC}/indexes")]
    with ThreadPoolExecutor(s3.THREADS) as pool:
        documents = {node: pool.submit(read_json, f"{url}/{SYNC}/indexes/{node}") for node in nodes}
    sent = {node: parse_index(document.result()) for node, document in documents.items()}
    return {**{node: NO_INDEX for index in sent.values() for node in index.nodes}, **sent}


def places_in(indexes: Dict[str, Index]) -> Dict[str, str]:
    return {content: place for index in indexes.values() for content, place in index.places.items()}


def publish(url: str) -> None:
    """Copy the latest set that all nodes have sent to `checkpoints/`. The copies are made inside S3."""
    indexes = indexes_at(url)
    common = merging.latest_common(indexes, set(indexes)).values()
    paths, places = merging.lay_out(merging.merge(snapshot.files for snapshot in common)), places_in(indexes)
    if not paths:
        return
    before = read_json(f"{url}/{LISTING}") or {}
    contents = {path: entry.content for path, entry in paths.items()}
    due = [path for path in paths if paths[path].is_file and before.get("contents", {}).get(path) != contents[path]]
    if due and before:  # Until the copies are all made, nobody may take the folder for a whole set.
        kept = {path: content for path, content in before.get("contents", {}).items() if path not in due}
        write_json(f"{url}/{LISTING}", {**before, "contents": kept, "final": False})
    for path in sorted(due, key=lambda path: paths[path].mtime_ns):
        bucket, key = locate(places[contents[path]])
        with explained(f"write to {url}/{path}"):
            s3.client.copy({"Bucket": bucket, "Key": key}, *locate(f"{url}/{path}"), Config=s3.IN_ONE_PIECE)
    listing = {
        "format": 1,
        "files": sorted(merging.origin_of(path)[1] for path in paths if path.startswith(f"{CHECKPOINTS}/")),
        "contents": contents,
        "times": {path: entry.mtime_ns for path, entry in paths.items()},
        "final": all(snapshot.until == FOREVER for snapshot in common),
    }
    if listing != before:
        write_json(f"{url}/{LISTING}", listing)


def earlier_job(url: str) -> Tuple[List[Files], Dict[str, str]]:
    """Return the folders of a job to resume from, and the URL of each content."""
    listing, indexes = read_json(f"{url}/{LISTING}") or {}, indexes_at(url)
    common = merging.latest_common(indexes, set(indexes))
    if common and not listing.get("final"):
        return [snapshot.files for snapshot in common.values()], places_in(indexes)
    contents = listing.get("contents", {})
    current = {*contents, *(f"{CHECKPOINTS}/{name}" for name in listing.get("files", []))}
    found = {path: (content, 0, 0) for path, content in contents.items() if content.startswith(LINK)}
    for top in (CHECKPOINTS, BY_NODE):
        with explained(f"read {url}"):
            for item in s3.list_objects(f"{url}/{top}"):
                path = f"{top}/{item.name}"
                if path not in found and (path in current or not listing):
                    found[path] = (f"{UNHASHED}s3://{locate(url)[0]}/{item.key}", item.size, item.modified_ns)
    folders: Dict[str, Files] = {}
    for path, (content, size, modified_ns) in found.items():
        node, name = merging.origin_of(path)
        mtime_ns = listing.get("times", {}).get(path, modified_ns)
        folders.setdefault(node, {})[name] = Entry(content, size, mtime_ns, 0o644, node, 0)
    if not folders and places_in(indexes):
        sys.exit(f"No checkpoint under {url} is whole: a node's part is missing. The rest is in {url}/{SYNC}.")
    if not folders:
        sys.exit(f"There is nothing under {url}/{CHECKPOINTS}. --resume takes OUTPUT/RUN/JOB.")
    unhashed = [content for content, _, _ in found.values() if content.startswith(UNHASHED)]
    return list(folders.values()), {content: content[len(UNHASHED) :] for content in unhashed}
