import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.jobs.judge import judge
from tests.rigs.forked_cli import ForkedCli

REPOSITORY = Path(__file__).parents[1]
CLI_SECONDS = 240
FORKED_CLI = ForkedCli()
ENDLESS = [["steps", 100000, 0.05]]
WAITS_IN_FIRST_ATTEMPT = """
import builtins, os, time

def print_or_wait(*words, show=print, **options):
    show(*words, **options)
    if words[0].startswith("30\\t") and "/attempt-1/" in os.environ["LAUNCHER_TASK_TOKEN"]:
        time.sleep(600)

builtins.print = print_or_wait
"""
"""For the end of a model's file: its workers stop at step 30."""


def forget_settings(delete):
    """Those of the developer. The look-up of the caller's address stays pointed at loopback."""
    unprefixed = ("AMI", "KEY_NAME", "SSH_KEY_PATH", "SECURITY_GROUP", "LIMIT_TO_KEY")
    for name in list(os.environ):
        if (name.startswith("LAUNCHER_") and name != "LAUNCHER_ADDRESS_SERVICE") or name in unprefixed:
            delete(name)


def make_checkout(root):
    """A benchmarks checkout whose program is the stand-in. Returns the program's folder."""
    folder = root / "scripts/tf_cnn_benchmarks"
    folder.mkdir(parents=True)
    shutil.copy(REPOSITORY / "tests/rigs/stand_in_benchmark.py", folder / "tf_cnn_benchmarks.py")
    (folder / "variable_mgr.py").write_text("def unique(names):\n  return set(names)\n")
    return folder


def script(tasks):
    """The flags that make the stand-in's tasks do something else."""
    return [f"--script={json.dumps(tasks)}"]


def install_program(folder, name, text):
    """A shell script, for a folder that the test puts on PATH."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def output(result, task=0):
    return Path(result.tasks[task].log).read_text()


def started(log):
    """What a stand-in task was started with."""
    line = next(line for line in Path(log).read_bytes().splitlines() if line.startswith(b"started "))
    return json.loads(line.removeprefix(b"started "))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert asked < deadline, "it never came true"
        time.sleep(min(0.02 + 8 * (time.monotonic() - asked), 0.4))  # A costly question must not starve the answer.


def stall_only_after(monkeypatch, *last_lines):
    """Hold back --stall_timeout until each task has printed one of these, as a busy machine can delay any."""

    def patient_judge(tasks, timeouts, *more):
        is_due = all(set(task.reader.last_lines) & set(last_lines) for task in tasks)
        return judge(tasks, timeouts if is_due else timeouts._replace(stall=None), *more)

    monkeypatch.setattr("launcher.jobs.attempt.judge", patient_judge)


def log_containing(home, task, text, attempt=1):
    """Waits until some job's log of the task has the text, and returns its path."""
    pattern = f"runs/*/*/attempt-{attempt}/{task}.log"
    return eventually(lambda: next((log for log in home.glob(pattern) if text.encode() in log.read_bytes()), None), 200)


def job_processes(job):
    """The live processes of a job, on any simulated or local node, by task name."""
    found = {}
    for process in psutil.process_iter(["environ"]):
        token = (process.info["environ"] or {}).get("LAUNCHER_TASK_TOKEN", "")
        if f"/{job}/" in token:
            found.setdefault(token.split("/", 3)[3], []).append(process)
    return found


def kill_at_once(processes):
    """All are frozen first, so that none sees another end: a task's keeper would record an exit code."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)


def job_of(log):
    return Path(log).parents[2].name


def start_cli(*words, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "launcher", *map(str, words)], **{**pipes, **options})


def finish(process):
    stdout, stderr = process.communicate(timeout=CLI_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def cli(*words, **options):
    """Run a command to its end. With `options` for Popen, it gets a new interpreter, as with `start_cli`."""
    forked = None if options else FORKED_CLI.run(list(map(str, words)), CLI_SECONDS)
    return forked or finish(start_cli(*words, **options))


def keeps(stored, opened):
    """Whether a document has all that was stored. At any depth, it may have more fields."""
    if isinstance(stored, dict):
        return all(name in opened and keeps(value, opened[name]) for name, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(opened) and all(map(keeps, stored, opened))
    return stored == opened
