"""A node's record of the files that the launcher wrote there, which tells them from those that a job wrote."""

import hashlib
import json
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from launcher.remote import files
from launcher.remote.files import LINK, PathState
from launcher.remote.job_folder import node_folder
from launcher.remote.shell import Shell
from launcher.state.home import FORMAT

MEMOS = ".launcher-node/uploads"
"""This is outside the node's folder, because uploads to a host outlast `terminate`."""


class Memo:
    """What one upload last wrote into `folder`, an absolute path without links. `key` tells it from other uploads."""

    def __init__(self, shell: Shell, folder: str, key: Sequence[str]) -> None:
        self._shell = shell
        self._folder = folder
        self._name = f"{digest([str(shell.stable_address), *key])}.json"
        # Release 0.1.0 kept its memos in the node's own folder.
        self._name_in_node_folder = f"{digest(key)}.json"
        self._node_folder = f"{node_folder(shell.node)}/uploads"

    def read(self) -> dict[str, PathState]:
        older = self._documents(self._node_folder, self._name_in_node_folder)
        if not (document := next(self._documents(MEMOS, self._name), None) or next(older, None)):
            return {}
        executable = set(document.get("executable", ()))
        return {name: PathState(content, name in executable) for name, content in document["files"].items()}

    def write(self, entries: Mapping[str, PathState]) -> None:
        document = {
            "format": FORMAT,
            "folder": self._folder,
            "files": {name: entry.content for name, entry in entries.items()},
            "executable": [name for name, entry in entries.items() if entry.is_executable],
        }
        files.put(self._shell, f"{MEMOS}/{self._name}", files.File(json.dumps(document).encode()))

    def is_uploaded(self, name: str, found: PathState) -> bool:
        """Return whether any upload, or the patch, left exactly this at that path."""
        return any(is_as_sent(found, content) for content in self._all_sent.get(posixpath.join(self._folder, name), ()))

    @cached_property
    def _all_sent(self) -> dict[str, list[str]]:
        sent: dict[str, list[str]] = {}
        for document in [*self._documents(MEMOS, "*.json"), *self._documents(self._node_folder, "*.json")]:
            for name, content in document["files"].items():
                sent.setdefault(posixpath.join(document.get("folder", self._folder), name), []).append(content)
        return sent

    def _documents(self, memos: str, pattern: str) -> Iterator[dict[str, Any]]:
        for stored in files.get(self._shell, memos, pattern).values():
            with suppress(ValueError):  # Without a memo, every file on the node counts as a job's and is kept.
                yield json.loads(stored.content)


def is_as_sent(found: PathState, content: str) -> bool:
    """Return whether a path still holds what was sent. A memo of release 0.1.0 does not say where a link led."""
    return found.content == content or (content == LINK and found.is_link)


def digest(words: Sequence[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]
