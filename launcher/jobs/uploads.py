"""Send a file or folder to nodes: only what git would not ignore, and only what a node lacks."""

import hashlib
import json
import os
import re
import tarfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.planning.transfers import Upload
from launcher.records.home import FORMAT, launcher_home
from launcher.remote import files
from launcher.remote.job_folder import node_folder
from launcher.remote.shell import CHUNK, Shell

LINK = "link"


class Rules(NamedTuple):
    """One .gitignore."""

    folder: Path
    patterns: Any


class Sender:
    """Lists and reads the source once. `scratch` is a folder for archives, which nodes that lack the same share."""

    def __init__(self, upload: Upload, scratch: Path) -> None:
        self.source, self._target, self._is_data = upload
        self.ignored = 0
        self.sent: set[str] = set()
        self._scratch = scratch
        self._lock = threading.Lock()
        self._is_folder = self.source.is_dir()
        with self._explained():
            paths = list(self._walk(self.source, _rules_above(self.source))) if self._is_folder else [self.source]
            self._paths = {str(path.relative_to(self.source) if self._is_folder else path.name): path for path in paths}
            self.checksums = {
                name: _checksum(path)
                for name, path in self._paths.items()
                if path.is_file() and not (self._is_folder and self._is_link(path))
            }

    def send(self, shell: Shell) -> None:
        with self._explained():
            if self._is_folder:
                self._send_folder(shell)
            elif files.checksum(shell, self._target, self.source.name) != self.checksums[self.source.name]:
                files.put_local_file(shell, self._target, self.source)
                self.sent.add(self.source.name)

    def _send_folder(self, shell: Shell) -> None:
        memos, memo = f"{node_folder(shell.node)}/uploads", f"{_digest([str(self.source), self._target])}.json"
        stored = files.get(shell, memos, memo).get(memo)
        earlier = json.loads(stored.content)["files"] if stored else {}
        links = {name: LINK for name, path in self._paths.items() if self._is_link(path)}
        # First, or what has taken a link's place would be compared and written through it.
        if unlinked := [name for name, kind in earlier.items() if kind == LINK and name not in links]:
            files.remove(shell, self._target, unlinked)
        present = files.checksums(shell, self._target, {*self.checksums, *earlier})
        # Only what an earlier upload put there, and nobody has changed since, goes when it has gone here.
        gone = [
            name for name, found in present.items() if name not in self.checksums and found.sha256 == earlier.get(name)
        ]
        if gone:
            files.remove(shell, self._target, gone)
        lacking = [name for name in self._paths if name not in present or present[name] != self.checksums.get(name)]
        archive = self._archive(lacking)
        files.unpack(shell, self._target, lambda: archive.open("rb"))
        self.sent.update(self.checksums.keys() & lacking)
        document = {
            "format": FORMAT,
            "files": {**{name: each.sha256 for name, each in self.checksums.items()}, **links},
        }
        if document["files"] != earlier:
            files.put(shell, f"{memos}/{memo}", files.File(json.dumps(document).encode()))

    def _archive(self, names: Sequence[str]) -> Path:
        path = self._scratch / _digest([str(self.source), *names])
        with self._lock:
            if not path.exists():
                draft = path.with_suffix(".draft")
                with tarfile.open(draft, "w", dereference=self._is_data) as archive:
                    for name in names:
                        archive.add(self._paths[name], name, recursive=False)
                draft.replace(path)
        return path

    def _walk(self, folder: Path, above: Sequence[Rules]) -> Iterator[Path]:
        """Files, links and empty folders."""
        rules = [*above, *_rules_in(folder)]
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir() and not self._is_link(path)
            if path.name == ".git" or path == launcher_home().resolve():  # That has the SSH key.
                continue
            if not self._is_data and _is_ignored(path, rules):
                self.ignored += 1
            elif is_folder and any(path.iterdir()):
                yield from self._walk(path, rules)
            elif is_folder or path.is_file() or self._is_link(path):
                yield path

    def _is_link(self, path: Path) -> bool:
        return path.is_symlink() and not self._is_data

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise SettingsError(f"Cannot upload {self.source}: {error}.") from error


def _rules_in(folder: Path) -> list[Rules]:
    import pathspec

    path = folder / ".gitignore"
    lines = path.read_text("utf-8-sig", "surrogateescape").splitlines() if path.is_file() else []
    valid: list[Any] = []
    for line in lines:
        with suppress(ValueError, re.error):  # As for git, a pattern that makes no sense matches nothing.
            valid += pathspec.GitIgnoreSpec.from_lines([line]).patterns
    return [Rules(folder, pathspec.GitIgnoreSpec(valid))] if valid else []


def _rules_above(source: Path) -> list[Rules]:
    """Those of its repository, unless they ignore the folder itself: then it was asked for in spite of them."""
    root = next((folder for folder in (source, *source.parents) if (folder / ".git").exists()), source)
    rules = [each for folder in reversed(source.parents) if folder.is_relative_to(root) for each in _rules_in(folder)]
    return [] if _is_ignored(source, rules) else rules


def _is_ignored(path: Path, rules: Sequence[Rules]) -> bool:
    slash = "/" * (path.is_dir() and not path.is_symlink())
    verdicts = (each.patterns.check_file(f"{path.relative_to(each.folder)}{slash}").include for each in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _checksum(path: Path) -> files.Checksum:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(CHUNK):
            digest.update(data)
    return files.Checksum(digest.hexdigest(), bool(path.stat().st_mode & 0o100))


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]
