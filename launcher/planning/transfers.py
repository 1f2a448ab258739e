"""The checks on what goes to the nodes and what comes back."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from launcher.errors import Problems, SettingsError
from launcher.settings.groups import ON_NODE, JobSettings
from launcher.types import is_s3

HOME = "."
MOST_SCRIPT_KIB = 64
"""A script travels as one argument, and Linux allows twice that."""


class Upload(NamedTuple):
    source: Path
    target: str
    is_data: bool = False
    """Then git is not asked, links are followed, and the target is the launcher's own copy, which is overwritten."""


class Download(NamedTuple):
    remote: str
    local: str | None
    """A final slash asks for a folder."""


@dataclass(frozen=True, kw_only=True)
class Transfers:
    workdir: str = HOME
    """Where tasks start. All other remote paths here start in the node's home."""
    uploads: Sequence[Upload] = field(default_factory=list)
    downloads: Sequence[Download] = field(default_factory=list)

    def from_home(self, path: str) -> str:
        return _from_home(self.workdir, path)


def plan_transfers(run: str, job: JobSettings, more_uploads: Sequence[str], problems: Problems) -> Transfers:
    # Files that were given no place must not land among, and replace, those in someone's home.
    workdir = f"launcher-work/{run}" if any(map(_is_only_local, job.upload)) else HOME
    uploads, downloads = [], []
    for text in [*job.upload, *more_uploads]:
        with problems.noted():
            uploads.append(parse_upload(text, workdir)._replace(is_data=text in more_uploads))
    # A link from an earlier launch must be gone before its replacement comes, or that would be written through it.
    uploads = sorted(uploads, key=lambda upload: any(replaced_link(other, upload) for other in uploads))
    for text in job.download:
        with problems.noted():
            downloads.append(parse_download(text, workdir))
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
    """Return the link in `folder`, if any, in whose place on the node `upload` puts the files that it leads to."""
    place = Path(upload.target)
    if upload.source.is_file() and upload.target.endswith("/"):
        place /= upload.source.name
    if Path(folder.target) not in place.parents:
        return None
    link = folder.source / place.relative_to(folder.target)
    return link if link.is_symlink() and os.path.realpath(link) == os.path.realpath(upload.source) else None


def _is_only_local(text: str) -> bool:
    """Whether an upload gives no REMOTE. A colon is part of the name if there is such a file or folder."""
    return ":" not in text or os.path.lexists(os.path.expanduser(text))  # noqa: PTH111


def parse_download(text: str, workdir: str = HOME) -> Download:
    remote, has_local, local = text.partition(":")
    if not remote.strip("/~") or (has_local and not local):
        raise SettingsError(f"download={text} must have the form REMOTE or REMOTE:LOCAL, such as out:./results.")
    if posixpath.basename(remote.rstrip("/")) == ".." or set("*?") & set(posixpath.dirname(remote.rstrip("/"))):
        raise SettingsError(f"download={text}: only the last part of REMOTE may have wildcards, and it cannot be `..`.")
    path = f"{writable_path(f'download={text}', local)}{'/' * local.endswith('/')}" if local else None
    return Download(_from_home(workdir, remote.rstrip("/")), path)


def writable_path(what: str, text: str, *, is_folder: bool = False) -> Path:
    path = Path(text).expanduser().absolute()
    if "://" in text:
        raise SettingsError(f"{what}: that is not a path on this computer{' or an s3:// URL' * is_folder}.")
    above = next(each for each in [*[path] * is_folder, *path.parents] if os.path.lexists(each))
    if not (path.is_dir() and os.access(path, os.W_OK)) and not (above.is_dir() and os.access(above, os.W_OK)):
        raise SettingsError(f"{what}: {above} is not a folder that you can write to.")
    return path


def local_output(job: JobSettings) -> str | None:
    if not job.output or is_s3(job.output):
        return job.output
    return str(writable_path(f"output={job.output}", job.output, is_folder=True))


def local_resume(job: JobSettings) -> str | None:
    if not job.resume or is_s3(job.resume):
        return job.resume
    folder = Path(job.resume).expanduser().absolute()
    if not any(folder.glob("checkpoints/*")):
        raise SettingsError(f"resume={job.resume}: there is nothing in {folder}/checkpoints. Name OUTPUT/RUN/JOB.")
    return str(folder)


def local_data(text: str | None) -> str | None:
    return text if not text or is_s3(text) or text.startswith(ON_NODE) else str(Path(text).expanduser().resolve())


def script_text(name: str, text: str) -> str:
    """The content of the file, if the text names one on this computer."""
    # Unlike Path's, these two take any text.
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if not os.path.isfile(path):  # noqa: PTH113
        return text
    try:
        with path.open("rb") as file:
            content = file.read(MOST_SCRIPT_KIB * 1024 + 1)
        script = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{name}={text}: cannot read it as a shell script ({error}).") from error
    interpreter = script.partition("\n")[0] if script.startswith("#!") else "sh"
    if len(content) > MOST_SCRIPT_KIB * 1024 or "\0" in script or "sh" not in interpreter:
        raise SettingsError(
            f"{name}={text} is not a shell script of up to {MOST_SCRIPT_KIB} KiB. "
            "Upload it, and give a command that runs it."
        )
    return script.replace("\r\n", "\n")


def _from_home(workdir: str, path: str) -> str:
    """`/./` marks where the user's own words begin."""
    return path if workdir == HOME or path.startswith(("/", "~")) else f"{workdir}/./{path}"
