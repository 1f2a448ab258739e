"""Decide, from what each node has, which files make up the job's checkpoint folder."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from launcher.errors import StorageError
from launcher.payload.checkpoints import merging
from launcher.payload.checkpoints.merging import CHECKPOINTS, SPARES, Files, Index, Merged
from launcher.types import is_s3


class Holdings(NamedTuple):
    """What one node has."""

    files: Files
    baseline: Files
    generation: int
    indexes: dict[str, Index]
    is_new: bool
    """Whether it has had no part in the job yet."""
    private: dict[str, Files]
    """By node, the versions that only that node got when the folder was last shared."""
    spares: list[str]
    """The contents of those of which this node has a copy."""
    shared_for: int = 0
    """The attempt for which the folder was last shared."""
    folders_changed: float = 0
    """When a name was last added or removed."""

    @classmethod
    def parse(cls, node: str, answer: Mapping[str, Any]) -> "Holdings":
        try:
            indexes = {writer: merging.parse_index(index) for writer, index in answer["indexes"].items()}
            files, baseline = merging.parse_files(answer["files"]), merging.parse_files(answer["baseline"])
            private = {writer: merging.parse_files(own) for writer, own in answer.get("private", {}).items()}
            for entry in [*files.values(), *baseline.values()]:
                merging.node_order(entry.writer)
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"The list of checkpoints on {node} is damaged ({error}).") from error
        return cls(
            files=files,
            baseline=baseline,
            generation=answer["generation"],
            indexes=indexes,
            is_new=answer["is_new"],
            private=private,
            spares=answer.get("spares", []),
            shared_for=answer.get("shared_for", 0),
            folders_changed=answer.get("folders_changed", 0),
        )


class Choice(NamedTuple):
    merged: Merged
    sources: dict[str, list[tuple[str, str]]]
    """By content, the nodes that have it with its path in their job folder. The node of an s3:// URL is empty."""
    lost: dict[str, Files]
    """The nodes that wrote checkpoints and have gone, each with the files of its last snapshot."""
    is_from_snapshots: bool = False

    def left_out(self, node: str, files: Files) -> Files:
        """Return those of a node's files that are no part of the chosen set, and that it must keep."""
        return {
            name: entry
            for name, entry in files.items()
            if self.lost
            and (entry.writer == node or (entry.writer in self.lost and not self.merged))
            and entry.content in self.sources
            and all(chosen.content != entry.content for chosen in self.merged.get(name, []))
        }


def choose(nodes: Mapping[str, Holdings], took_part: Collection[str] = (), attempt: int = 0) -> Choice:
    """Take what the nodes have now, unless one that may have written checkpoints has gone.

    Then its last copy may be a save behind, so all go back to the latest moment of which everything is left.
    `attempt` is the last one that began, and `took_part` names its nodes.
    """
    present = [holdings for holdings in nodes.values() if not holdings.is_new]
    sources, indexes = _sources(nodes), {}
    for node, holdings in nodes.items():
        for writer, index in holdings.indexes.items():
            if writer == node or writer not in indexes:
                indexes[writer] = index
    writers = merging.writers_in(indexes.values()).union(*(holdings.private for holdings in present))
    gone = writers.union(took_part) - {node for node in nodes if not nodes[node].is_new}
    last = {node: indexes[node].snapshots[-1] for node in indexes if indexes[node].snapshots}
    # A node that was seen to have written nothing, and later than any other wrote, has no part in any save.
    seen_until = {node: snapshot.until for node, snapshot in last.items() if snapshot.attempt >= attempt}
    latest_write = max(map(_latest_write, present), default=0)
    if not gone & writers and all(latest_write <= seen_until.get(node, 0) for node in gone):
        return Choice(merging.merge(holdings.files for holdings in present), sources, {})

    lost = {node: last[node].files if node in last else {} for node in sorted(gone, key=merging.node_order)}
    writers |= {entry.writer for holdings in present for entry in holdings.files.values()}
    common = merging.latest_common(indexes, writers | gone).values()
    snapshots = [snapshot.files for snapshot in common]
    baselines = [files for holdings in present for files in (holdings.baseline, *holdings.private.values())]
    # What was shared for an attempt is later than any snapshot of the attempts before it.
    is_stale = any(snapshot.attempt < holdings.shared_for for snapshot in common for holdings in present)
    for folders in (baselines, snapshots) if is_stale else (snapshots, baselines):
        merged = merging.merge(folders)
        if folders and all(entry.content in sources for found in merged.values() for entry in found if entry.is_file):
            return Choice(merged, sources, lost, is_from_snapshots=folders is snapshots)
    return Choice({}, sources, lost)


def _sources(nodes: Mapping[str, Holdings]) -> dict[str, list[tuple[str, str]]]:
    sources: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for node, holdings in nodes.items():
        for name, entry in holdings.files.items():
            if entry.is_file:
                sources[entry.content].append((node, f"{CHECKPOINTS}/{name}"))
        for content in holdings.spares:
            sources[content].append((node, f"{SPARES}/{content}"))
        for index in holdings.indexes.values():
            for content, place in index.places.items():
                sources[content].append(("" if is_s3(place) else node, place))
    return sources


def _latest_write(holdings: Holdings) -> float:
    """Return when the folder last changed, or 0 if it is as it was last shared."""
    times = [entry.mtime_ns / 1e9 for name, entry in holdings.files.items() if entry != holdings.baseline.get(name)]
    # A save may be committed by a rename, which keeps the times of its files.
    return max(*times, holdings.folders_changed) if times else 0
