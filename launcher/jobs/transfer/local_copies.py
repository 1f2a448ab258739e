"""Write a downloaded file to the user's LOCAL without losing what was there."""

import filecmp
import secrets
import shutil
from datetime import datetime
from pathlib import Path

from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult


def place_file(source: Path, target: Path, record: JobRecord, result: JobResult) -> Path | None:
    """Replace `target` at once. A file that was edited since the job began stays beside it, and is returned.

    An older one moves into the job's folder, under `replaced/`.
    """
    target = target.resolve()
    edit = None
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"{target} is not a plain file")
    if target.exists() and filecmp.cmp(source, target, shallow=False):
        return None
    draft = target.with_name(f".launcher.{secrets.token_hex(8)}")
    try:
        shutil.copy(source, draft)
        if target.exists():
            if target.stat().st_ctime >= datetime.fromisoformat(str(result.started)).timestamp():
                edit = kept = _unused(target.with_name(f"{target.name}.local-{record.job}"))
            else:
                kept = _unused(record.folder / "replaced" / target.relative_to(target.anchor))
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(target, kept)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return edit


def _unused(path: Path) -> Path:
    return path.with_name(f"{path.name}-{secrets.token_hex(2)}") if path.exists() else path
