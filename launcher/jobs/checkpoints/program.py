"""Calls to payload/checkpoints, the program that handles checkpoints on a node."""

import json
import re
import shlex
from collections.abc import Mapping
from importlib.resources import files as package_files
from typing import Any

from launcher.errors import StorageError
from launcher.remote.job_folder import JobFolder

PACKAGE = "launcher_checkpoints"
ENTRY_POINT = "run_checkpoints.py"


def program_files() -> dict[str, bytes]:
    """Return the program's files by their names in a job's folder."""
    sources = package_files("launcher").joinpath("payload").joinpath("checkpoints").iterdir()
    package = {f"{PACKAGE}/{source.name}": source.read_bytes() for source in sources if source.name.endswith(".py")}
    lines = ["import os, sys", "sys.path.insert(0, os.path.dirname(__file__))", f"from {PACKAGE}.__main__ import main"]
    return {**package, ENTRY_POINT: "\n".join([*lines, "main()\n"]).encode()}


def command(python: str, folder: str, verb: str, request: Mapping[str, Any]) -> str:
    """Return shell text that runs the program. `python` and `folder` are shell text too."""
    # A built-in printf has no limit on its arguments, and a here-document would need room on the disk.
    return f"printf %s {shlex.quote(json.dumps(request))} | {python} {folder}/{ENTRY_POINT} {verb}; exit"


def run(folder: JobFolder, doing: str, script: str) -> Any:
    """Run a script that calls the program, and return the program's answer, if it gives one."""
    done = folder.run(script)
    if done.exit_code:
        raise StorageError(str(folder.shell.failed(doing, done.exit_code, done.stderr)))
    answer = re.search(rb"launcher-checkpoints (.*)", done.stdout)
    return json.loads(answer[1]) if answer else None
