"""What a job is given besides its settings. Two jobs repeat each other only if this is the same."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from launcher.errors import SettingsError
from launcher.planning.transfers import Transfers
from launcher.planning.upload_contents import UploadContents, explained_upload_errors, git
from launcher.providers.lookups import AFRESH, Lookups
from launcher.remote.files import sha256_of
from launcher.settings.groups import ContainerSettings, Settings
from launcher.settings.volumes import volumes_of
from launcher.state.identity import Inputs, variable_digests
from launcher.types import is_s3, short_digest
from launcher.workloads.registry import WORKLOADS

BY_PRODUCTS = (".log", ".out", ".pyc")
OWN_OUTPUT = re.compile(
    rb'\s*$|\s*(\[\s*)?\{\s*"format": \d+,\s*"(run|path|answer)": |path,source,status,|name_gpu,'
    rb"|<!doctype html>\n.*default-src 'none'; img-src|\x89PNG(?s:.*)Software\0launcher"
    rb"|The \w+ way to train \d|No shape with a known rate|There is no recommendation\.|All checks passed\. Nothing was"
)
"""How the launcher's own files and answers begin. A file that its output is redirected to is empty at first."""


def job_inputs(settings: Settings, transfers: Transfers, lookups: Lookups = AFRESH) -> Inputs:
    """Return the job's inputs as they are on this computer now."""
    question = (
        "uploads",
        *transfers.uploads,
        *transfers.downloads,
        settings.run.run,
        settings.files,
        settings.job.output,
    )
    inputs = lookups.get(question, lambda: _upload_inputs(settings, transfers)).copy()
    if settings.job.setup or settings.job.activate:
        inputs["setup"] = short_digest(repr([settings.job.setup, settings.job.activate]), 12)
    # A pod has its image in the record, and so has a workload that chooses one.
    is_recorded = settings.node_kind == "container" or ContainerSettings in WORKLOADS[settings.job.workload].settings
    if (image := settings.of(ContainerSettings).image) and not is_recorded:
        inputs["image"] = image
    if settings.node_kind == "machine" and (volumes := volumes_of(settings)):
        inputs["volume"] = " ".join(map(str, volumes))
    if variables := variable_digests(settings.job.env):
        inputs["env"] = variables
    return inputs


def _upload_inputs(settings: Settings, transfers: Transfers) -> Inputs:
    if not (uploads := transfers.uploads):
        return {}
    is_input = _input_filter(settings, transfers)
    run = f"/{settings.run.run}/"  # It is part of the default target, but the same files are the same in any run.
    listing = [
        (upload.target.replace(run, "/"), _listing(UploadContents(upload, uploads), is_input)) for upload in uploads
    ]
    inputs: Inputs = {"uploads": short_digest(repr(listing), 12)}
    if states := list(_git_states([upload.source for upload in uploads], is_input)):
        inputs["commit"] = "+".join(dict.fromkeys(commit for commit, _ in states))
        inputs["dirty"] = any(is_dirty for _, is_dirty in states)
    return inputs


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. It is read again only if it has changed, as a sweep asks for every cell."""
    details = path.stat()
    return _digest(path, details.st_ino, details.st_size, details.st_mtime_ns, details.st_ctime_ns)


@lru_cache(100_000)
def _digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return sha256_of(file)


def _input_filter(settings: Settings, transfers: Transfers) -> Callable[[Path], bool]:
    """Leave out what the launcher itself reads or writes, or `--upload=.` would never be the same twice."""
    output = None if is_s3(settings.job.output) else settings.job.output
    named = filter(None, [*settings.files, output, *(download.local for download in transfers.downloads)])
    sources = [upload.source for upload in transfers.uploads]
    own = [Path(os.path.realpath(name)) for name in named]
    own = [path for path in own if not any(source.is_relative_to(path) for source in sources)]

    def is_input(path: Path) -> bool:
        if path in sources:
            return True
        if any(map(path.is_relative_to, own)):
            return False
        if path.suffix in BY_PRODUCTS:
            return os.access(path, os.X_OK) and path.suffix == ".out"  # A compiler calls its program a.out.
        with suppress(OSError):
            if path.suffix in (".json", ".csv", ".html", ".png", ".txt"):
                with path.open("rb") as file:
                    return not OWN_OUTPUT.match(file.read(300))
        return True

    return is_input


def _listing(contents: UploadContents, is_input: Callable[[Path], bool]) -> list[tuple[str, str]]:
    with explained_upload_errors(contents.source):
        files = [(name, file_digest(path)) for name, path in contents.files.items() if is_input(path)]
    return [*files, *contents.links.items()]


def _git_states(sources: Sequence[Path], is_input: Callable[[Path], bool]) -> Iterator[tuple[str, bool]]:
    """Yield the commit of each upload that is in a repository, and whether the upload differs from it."""
    for source in sources:
        folder, name = (source, ".") if source.is_dir() else (source.parent, source.name)
        if not any((above / ".git").exists() for above in (folder, *folder.parents)):
            continue
        with suppress(SettingsError):  # There may be no git, or no commit yet. The digest tells enough.
            if not git(folder, "ls-files"):  # It only lies below a repository, such as that of a home folder.
                continue
            root, commit = git(folder, "rev-parse", "--show-toplevel", "HEAD").rstrip("\n").rsplit("\n", 1)
            status = ["--literal-pathspecs", "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all"]
            changed = [Path(root, row[3:]) for row in git(folder, *status, "--", name).split("\0") if row]
            yield commit, any(map(is_input, changed))
