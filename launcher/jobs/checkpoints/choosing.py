"""Decide, from what each node has, which files make up the job's checkpoint folder."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher.core import is_s3
from launcher.errors import StorageError
from launcher.payload.checkpoints.merging import (
    CHECKPOINTS,
    Files,
    Index,
    Merged,
    latest_common,
    merge,
    node_order,
    parse_files,
    parse_index,
    writers_in,
)


class Holdings(NamedTuple):
    """What one node has."""

    files: Files
    baseline: Files
    generation: int
    indexes: dict[str, Index]
    is_new: bool
    """Whether it has had no part in the job yet."""

    @classmethod
    def parse(cls, node: str, answer: Mapping[str, Any]) -> "Holdings":
        try:
            indexes = {writer: parse_index(index) for writer, index in answer["indexes"].items()}
            files, baseline = parse_files(answer["files"]), parse_files(answer["baseline"])
            for entry in [*files.values(), *baseline.values()]:
                node_order(entry.writer)
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"The list of checkpoints on {node} is damaged ({error}).") from error
        return cls(files, baseline, answer["generation"], indexes, answer["is_new"])


class Choice(NamedTuple):
    merged: Merged
    sources: dict[str, list[tuple[str, str]]]
    """By content, the nodes that have it with its path in their job folder. The node of an s3:// URL is empty."""
    lost: dict[str, Files]
    """The nodes that wrote checkpoints and have gone, each with the files of its last snapshot."""
    is_from_snapshots: bool = False

    def left_out(self, node: str, files: Files) -> Files:
        """Return those of a node's files that it wrote, that still exist, and that are no part of the chosen set."""
        return {
            name: entry
            for name, entry in files.items()
            if self.lost
            and entry.writer == node
            and entry.content in self.sources
            and all(chosen.content != entry.content for chosen in self.merged.get(name, []))
        }


def choose(nodes: Mapping[str, Holdings]) -> Choice:
    """Take what the nodes have now, unless one that wrote checkpoints has gone.

    Then its last copy may be a save behind, so all go back to the latest moment of which everything is left.
    """
    present = {node: holdings for node, holdings in nodes.items() if not holdings.is_new}
    sources: dict[str, list[tuple[str, str]]] = defaultdict(list)
    indexes: dict[str, Index] = {}
    for node, holdings in nodes.items():
        for name, entry in holdings.files.items():
            if entry.is_file:
                sources[entry.content].append((node, f"{CHECKPOINTS}/{name}"))
        for writer, index in holdings.indexes.items():
            if writer == node or writer not in indexes:
                indexes[writer] = index
            for content, place in index.places.items():
                sources[content].append(("" if is_s3(place) else node, place))
    writers = writers_in(indexes.values())
    lost: dict[str, Files] = {}
    for node in sorted(writers - present.keys(), key=node_order):
        lost[node] = indexes[node].snapshots[-1].files if node in indexes and indexes[node].snapshots else {}
    if not lost:
        return Choice(merge(holdings.files for holdings in present.values()), sources, lost)
    writers |= {entry.writer for holdings in present.values() for entry in holdings.files.values()}
    snapshots = [snapshot.files for snapshot in latest_common(indexes, writers).values()]
    for folders in (snapshots, [holdings.baseline for holdings in present.values()]):
        merged = merge(folders)
        if folders and all(entry.content in sources for found in merged.values() for entry in found if entry.is_file):
            return Choice(merged, sources, lost, is_from_snapshots=folders is snapshots)
    return Choice({}, sources, lost)
