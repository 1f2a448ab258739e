"""Parse and check the uploads and downloads of a job."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from launcher.errors import Problems, SettingsError
from launcher.settings.groups import JobSettings

HOME = "."


class Upload(NamedTuple):
    source: Path
    target: str
    is_data: bool = False
    """For data, git is not asked, links are followed, and the target, the launcher's own copy, is overwritten."""


class Download(NamedTuple):
    remote: str
    local: str | None
    """A final slash asks for a folder."""


@dataclass(frozen=True, kw_only=True)
class Transfers:
    workdir: str = HOME
    """Where tasks start. All other remote paths here start in the node's home."""
    uploads: Sequence[Upload] = ()
    downloads: Sequence[Download] = ()

    def from_home(self, path: str) -> str:
        return _from_home(self.workdir, path)


def plan_transfers(run: str, job: JobSettings, more_uploads: Sequence[str], problems: Problems) -> Transfers:
    # Files that were given no target must not land among, and replace, those in someone's home.
    workdir = f"launcher-work/{run}" if any(map(_is_only_local, job.upload)) else HOME
    uploads, downloads = [], []
    for text in [*job.upload, *more_uploads]:
        with problems.noted():
            uploads.append(parse_upload(text, workdir)._replace(is_data=text in more_uploads))
    # A link from an earlier launch must be gone before its replacement comes, or that would be written through it.
    uploads = sorted(uploads, key=lambda upload: any(replaced_link(other, upload) for other in uploads))
    for text in job.download:
        with problems.noted():
            downloads.append(_parse_download(text, workdir))
    return Transfers(workdir=workdir, uploads=uploads, downloads=downloads)


def parse_upload(text: str, workdir: str = HOME) -> Upload:
    source, target = (text, "./") if _is_only_local(text) else text.rsplit(":", 1)
    if not (source and target):
        raise SettingsError(f"upload={text} must have the form LOCAL or LOCAL:REMOTE, such as ./code:~/code.")
    path = Path(source).expanduser()
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()  # A link keeps its own name.
    if not (path.is_file() or path.is_dir()):
        whole = "" if source == text else f", and none called {text}"
        raise SettingsError(f"upload={text}: there is no file or folder {path}{whole}.")
    return Upload(path, _from_home(workdir, target))


def replaced_link(folder: Upload, upload: Upload) -> Path | None:
    """Return the link in `folder`, if any, that `upload` replaces on the node with the files that it leads to."""
    target = Path(upload.target)
    if upload.source.is_file() and upload.target.endswith("/"):
        target /= upload.source.name
    if Path(folder.target) not in target.parents:
        return None
    link = folder.source / target.relative_to(folder.target)
    return link if link.is_symlink() and os.path.realpath(link) == os.path.realpath(upload.source) else None


def _is_only_local(text: str) -> bool:
    """Whether an upload gives no REMOTE. A colon is part of the name if there is such a file or folder."""
    return ":" not in text or os.path.lexists(os.path.expanduser(text))  # noqa: PTH111


def _parse_download(text: str, workdir: str) -> Download:
    remote, has_local, local = text.partition(":")
    if not remote.strip("/~") or (has_local and not local):
        raise SettingsError(f"download={text} must have the form REMOTE or REMOTE:LOCAL, such as out:./results.")
    if posixpath.basename(remote.rstrip("/")) == ".." or set("*?") & set(posixpath.dirname(remote.rstrip("/"))):
        raise SettingsError(f"download={text}: only the last part of REMOTE may have wildcards, and it cannot be `..`.")
    path = str(writable_path(f"download={text}", local)) if local else None
    if local.endswith("/"):
        path = f"{path}/"
    return Download(_from_home(workdir, remote.rstrip("/")), path)


def writable_path(what: str, text: str, *, is_folder: bool = False) -> Path:
    path = Path(text).expanduser().absolute()
    if "://" in text:
        alternative = " or an s3:// URL" if is_folder else ""
        raise SettingsError(f"{what}: that is not a path on this computer{alternative}.")
    folders = [path, *path.parents] if is_folder else path.parents
    above = next(folder for folder in folders if os.path.lexists(folder))
    if not (path.is_dir() and os.access(path, os.W_OK)) and not (above.is_dir() and os.access(above, os.W_OK)):
        raise SettingsError(f"{what}: {above} is not a folder that you can write to.")
    return path


def _from_home(workdir: str, path: str) -> str:
    """Return the path as seen from the home. `/./` marks where the part that the user gave begins."""
    return path if workdir == HOME or path.startswith(("/", "~")) else f"{workdir}/./{path}"
