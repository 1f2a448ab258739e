"""Start-up stays quick and has no side effects. The tests ask what is loaded and touched, and never time it."""

import json
import subprocess
import sys

import pytest

import launcher

WATCHER = """
import atexit, importlib.machinery, json, os, sys

MODULE_SUFFIXES = tuple(importlib.machinery.all_suffixes())
seen = {"read": [], "changed": [], "connected": [], "started": []}

def audit(event, arguments):
    if event == "open":
        path, _, flags = arguments
        if isinstance(path, int):  # A pipe, or a file that was opened before.
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            seen["changed"].append(str(path))
        elif not (str(path).endswith(MODULE_SUFFIXES) or path in sys.path):
            seen["read"].append(str(path))
    elif event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.chmod"):
        seen["changed"].append(str(arguments[0]))
    elif event.startswith("socket."):
        seen["connected"].append(event)
    elif event in ("subprocess.Popen", "os.system", "os.fork", "os.exec", "os.posix_spawn"):
        seen["started"].append(str(arguments[0]))

before = set(sys.modules)
atexit.register(lambda: print(json.dumps({**seen, "modules": sorted(set(sys.modules) - before)})))
sys.addaudithook(audit)
"""
SLOW_LIBRARIES = {
    "boto3",
    "botocore",
    "cryptography",
    "fabric",
    "IPython",
    "kubernetes",
    "matplotlib",
    "numpy",
    "pandas",
    "paramiko",
    "rich",
    "tensorflow",
    "tritonclient",
    "yaml",
}


def watch(program):
    """Run the program in a new Python. Return what it read, changed, connected to, started and imported."""
    # -B, or Python itself would write its byte code.
    output = subprocess.check_output([sys.executable, "-B", "-c", WATCHER + program], text=True)
    seen = json.loads(output.splitlines()[-1])
    seen["packages"] = {module.partition(".")[0] for module in seen["modules"]} - sys.stdlib_module_names
    return seen


def watch_command(line):
    return watch(f"from launcher.cli.main import main; assert main({line.split()}) == 0")


def test_the_package_alone_loads_none_of_its_modules():
    assert [module for module in watch("import launcher")["modules"] if module.startswith("launcher.")] == []


def test_the_public_names_load_no_slow_library_and_touch_nothing():
    seen = watch("from launcher import *")
    assert "launcher.jobs.supervisor" in seen["modules"]
    assert not seen["packages"] & {*SLOW_LIBRARIES, "pydantic"}
    assert [*seen["read"], *seen["changed"], *seen["connected"], *seen["started"]] == []


@pytest.mark.parametrize("line", ["--help", "infer --help", "ami build --help", "--version"])
def test_help_loads_no_library_and_nothing_that_runs_jobs(line):
    seen = watch_command(line)
    assert seen["packages"] == {"launcher"}
    assert not [module for module in seen["modules"] if module.startswith(("launcher.api", "launcher.jobs"))]
    assert [*seen["changed"], *seen["connected"], *seen["started"]] == []


@pytest.mark.parametrize("line", ["status --provider=local", "plan --provider=local --command=true"])
def test_a_local_command_that_only_looks_needs_no_cloud_library_and_changes_nothing(line, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"  # For the unnamed files that hold a child process's errors.
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    seen = watch_command(line)
    assert not seen["packages"] & SLOW_LIBRARIES
    assert [path for path in seen["changed"] if not path.startswith(str(scratch))] == []
    assert [*scratch.iterdir(), *seen["connected"]] == []


def test_the_public_names_are_listed_for_completion():
    assert set(launcher.__all__) <= set(dir(launcher))
    assert not hasattr(launcher, "lunch")
