"""Decide which files of an upload leave this computer, and tell the user about those that do not."""

import os
import posixpath
import re
import shlex
import subprocess
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import SettingsError
from launcher.events import Alert
from launcher.planning.transfers import Upload, replaced_link
from launcher.state.home import launcher_home

SECRET_PATHS = """
    .env .env.* *.env .envrc .netrc .git-credentials .pypirc .pgpass .vault-token
    .aws .azure .kube .config/gcloud .config/gh .docker/config.json .s3cfg .boto
    huggingface/token huggingface/stored_tokens .huggingface/token kaggle.json
    .ssh .gnupg id_rsa id_dsa id_ecdsa id_ed25519 *.ppk *.p12 *.pfx
""".split()  # noqa: SIM905
"""Each is matched against the end of a path, in lower case."""
TEMPLATE_WORDS = {"example", "sample", "template", "dist"}
"""A file such as `.env.example` shows which variables there are, and has no values."""
SECRET_CONTENTS = (
    re.compile(rb"-----begin [a-z ]*private key(?: block)?-----[\s\S]{1,200}?[a-z0-9+/]{60}"),
    re.compile(rb"aws_secret_access_key[\"']?\s*[=:]\s*[\"']?(?![a-z0-9+/]*example)[a-z0-9+/]{40}"),
    re.compile(rb"access key id,secret access key\s+akia"),
    re.compile(rb"client-key-data: *[a-z0-9+/]{60}"),
    re.compile(rb":_authtoken=[\w-]{20}"),
)
"""These are in lower case too. Each starts with fixed text, which is many times faster to find than a choice."""
LARGEST_SECRET_BYTES = 32 * 1024
_SECRET_PATH = re.compile(
    "/(?:{})$".format("|".join(re.escape(pattern).replace(r"\*", "[^/]*") for pattern in SECRET_PATHS))
)
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
"""Git sets these for its hooks, where they would stand for another repository than the folder's."""
MOST_NAMES_SHOWN = 20


class UploadContents:
    """What an upload consists of, by name within it. `others` are all the uploads of the job."""

    def __init__(self, upload: Upload, others: Sequence[Upload] = ()) -> None:
        self.files: dict[str, Path] = {}
        self.links: dict[str, str] = {}
        """Each link has the text that it gets on the node."""
        self.empty_folders: list[str] = []
        self.ignored: list[str] = []
        self.secrets: list[str] = []
        self._upload = upload
        self._others = [other for other in others if other != upload]
        self._own_folder = launcher_home().resolve()
        self.source = source = upload.source
        self._with_secrets = _has_secret_name(source)
        with explained_upload_errors(source):
            if source.is_dir():
                is_in_repository = any((folder / ".git").exists() for folder in source.parents)
                self._walk(source, _ignored_in(source) if is_in_repository and not upload.is_data else None)
            else:
                self.files[source.name] = source

    def alerts(self) -> Iterator[Alert]:
        """Name what a job may miss: the secrets that are held back, and the links whose targets are not sent."""
        source = self.source
        named = {other.source for other in self._others}
        if secrets := [name for name in self.secrets if source / name not in named]:
            yield Alert(
                f"{source}: held back, because they may be secret: {some_names(secrets)}. "
                f"To send one, add it by name: {self._flag_for(secrets[0])}"
            )
        if loose := [name for name in self.links if not self._leads_to_an_upload(name)]:
            shown = some_names([f"{name} -> {self.links[name]}" for name in loose])
            yield Alert(
                f"{source}: these links lead to files that are not uploaded, and work only on nodes that have them: "
                f"{shown}. To send the files in a link's place, add it by name: {self._flag_for(loose[0])}"
            )

    def _walk(self, folder: Path, ignored: set[Path] | None) -> None:
        """Add the folder's contents. `ignored` is None until there is a reason to ask git."""
        paths = sorted(folder.iterdir())
        names = {path.name for path in paths}
        if not self._upload.is_data and (".git" in names or (ignored is None and ".gitignore" in names)):
            ignored = _ignored_in(folder)
        for path in paths:
            name = str(path.relative_to(self.source))
            if path.name == ".git" or path == self._own_folder:  # That has the SSH key.
                continue
            # On macOS, git composes accents that the file system may keep apart.
            if ignored and (path in ignored or Path(unicodedata.normalize("NFC", str(path))) in ignored):
                self.ignored.append(name)
            elif path.is_symlink() and not self._upload.is_data:
                self._add_link(name, path)
            elif self._is_secret(path):
                self.secrets.append(name)
            elif path.is_file():
                self.files[name] = path
            elif path.is_dir() and any(path.iterdir()):
                self._walk(path, ignored)
            elif path.is_dir():
                self.empty_folders.append(name)

    def _is_secret(self, path: Path) -> bool:
        return not self._with_secrets and (_has_secret_name(path) or (path.is_file() and _has_secret_content(path)))

    def _add_link(self, name: str, path: Path) -> None:
        if any(replaced_link(self._upload, other) == path for other in self._others):
            return
        text, real = str(path.readlink()), Path(os.path.realpath(path))
        if _leaves(name, text) and real.is_relative_to(self.source):
            text = os.path.relpath(real, path.parent)  # The folder has another path on the node.
        self.links[name] = text

    def _leads_to_an_upload(self, name: str) -> bool:
        source, text = self.source, self.links[name]
        real = Path(os.path.realpath(source / name))
        if real.is_relative_to(source):
            inside = real.relative_to(source)
            left_out = {*self.ignored, *self.secrets}
            if not any(str(part) in left_out for part in (inside, *inside.parents)):
                return True
        destination = Path(posixpath.normpath(posixpath.join(self._upload.target, posixpath.dirname(name), text)))
        return any(
            real.is_relative_to(other.source) and destination.is_relative_to(posixpath.normpath(other.target))
            for other in self._others
        )

    def _flag_for(self, name: str) -> str:
        target = self._upload.target
        remote = posixpath.normpath(posixpath.join(target.partition("/./")[2] or target, name))
        return "--upload=" + shlex.quote(f"{self.source / name}:{remote}")


def upload_alerts(uploads: Sequence[Upload]) -> list[Alert]:
    return [alert for upload in uploads for alert in UploadContents(upload, uploads).alerts()]


def some_names(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES_SHOWN
    return ", ".join(names[:MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


@contextmanager
def explained_upload_errors(source: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot upload {source}: {error}.") from error


def _leaves(name: str, text: str) -> bool:
    """Whether the link's text is absolute, or climbs out of the uploaded folder."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), text)).split("/")[0] in ("", "..")


def _has_secret_name(path: Path) -> bool:
    return bool(_SECRET_PATH.search(str(path).lower())) and not TEMPLATE_WORDS & set(path.name.lower().split("."))


def _has_secret_content(path: Path) -> bool:
    """Whether this small file has a private key, an AWS key or a registry's token in it."""
    if path.stat().st_size > LARGEST_SECRET_BYTES:
        return False
    content = path.read_bytes().lower()
    return any(pattern.search(content) for pattern in SECRET_CONTENTS)


def _ignored_in(folder: Path) -> set[Path]:
    """Return the ignored files and folders, without looking into submodules and other nested repositories.

    Outside a repository only the folder's own .gitignore files count. That also holds for a folder that its
    repository ignores, since it was asked for in spite of that.
    """
    root = _repository_of(folder)
    if root and not _is_ignored(folder, root):
        return _list_ignored(folder, root)
    with tempfile.TemporaryDirectory() as empty:
        git(folder, "init", "--quiet", "--bare", "--template=", empty)
        options = [f"--git-dir={empty}", "--work-tree=.", "-c", f"core.excludesFile={os.devnull}"]
        return _list_ignored(folder, folder, *options)


def _repository_of(folder: Path) -> Path | None:
    try:
        way_up = git(folder, "rev-parse", "--show-cdup")
    except SettingsError as error:
        if "not a git repository" in str(error):
            return None
        raise
    return (folder / way_up.strip()).resolve()


def _is_ignored(folder: Path, root: Path) -> bool:
    if folder == root:
        return False
    return bool(git(root, "check-ignore", "--no-index", f"./{folder.relative_to(root)}", may_find_nothing=True))


def _list_ignored(folder: Path, root: Path, *options: str) -> set[Path]:
    # Unlike `ls-files --directory`, this does not hide an ignored file inside an untracked folder before git 2.32.
    status = ["status", "--porcelain", "-z", "--ignored=matching", "--untracked-files=all"]
    output = git(folder, *options, *status, "--no-renames", "--ignore-submodules=all", ".")
    return {root / row.removeprefix("!! ") for row in output.split("\0") if row.startswith("!! ")}


def git(folder: Path, *arguments: str, may_find_nothing: bool = False) -> str:
    env = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, env={**env, "LC_ALL": "C"}, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError as error:
        raise SettingsError(
            f"Cannot upload {folder} without git, which tells what is ignored there. Install git, or upload the "
            "files by name."
        ) from error
    if done.returncode and not (may_find_nothing and done.returncode == 1):
        cause = done.stderr.decode(errors="replace").strip()
        raise SettingsError(f"Cannot upload {folder}, because git cannot tell what is ignored there:\n{cause}")
    return os.fsdecode(done.stdout)
