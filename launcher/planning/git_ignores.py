"""Ask git which files of a folder it ignores."""

import os
import subprocess
import tempfile
from pathlib import Path

from launcher.errors import SettingsError

REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
"""Git sets these for its hooks, where they would stand for another repository than the folder's."""


def ignored_in(folder: Path) -> set[Path]:
    """Return the ignored files and folders, without looking into submodules and other nested repositories.

    Outside a repository only the folder's own .gitignore files count. That also holds for a folder that its
    repository ignores, since it was asked for in spite of that.
    """
    root = _repository_of(folder)
    if root and not _is_ignored(folder, root):
        return _list_ignored(folder, root)
    with tempfile.TemporaryDirectory() as empty:
        _git(folder, "init", "--quiet", "--bare", "--template=", empty)
        options = [f"--git-dir={empty}", "--work-tree=.", "-c", f"core.excludesFile={os.devnull}"]
        return _list_ignored(folder, folder, *options)


def _repository_of(folder: Path) -> Path | None:
    try:
        way_up = _git(folder, "rev-parse", "--show-cdup")
    except SettingsError as error:
        if "not a git repository" in str(error):
            return None
        raise
    return (folder / way_up.strip()).resolve()


def _is_ignored(folder: Path, root: Path) -> bool:
    if folder == root:
        return False
    return bool(_git(root, "check-ignore", "--no-index", f"./{folder.relative_to(root)}", may_find_nothing=True))


def _list_ignored(folder: Path, root: Path, *options: str) -> set[Path]:
    # Unlike `ls-files --directory`, this does not hide an ignored file inside an untracked folder before git 2.32.
    status = ["status", "--porcelain", "-z", "--ignored=matching", "--untracked-files=all"]
    output = _git(folder, *options, *status, "--no-renames", "--ignore-submodules=all", ".")
    return {root / row.removeprefix("!! ") for row in output.split("\0") if row.startswith("!! ")}


def _git(folder: Path, *arguments: str, may_find_nothing: bool = False) -> str:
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
