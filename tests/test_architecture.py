"""docs/architecture.md is true: its paths exist, and its example workload runs."""

import base64
import io
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from tests.helpers import REPOSITORY

PAGE = (REPOSITORY / "docs/architecture.md").read_text()
COMMAND = re.search(r"(?m)^launcher .*--workload=sheep[^#]*", PAGE)[0]


def test_every_path_exists():
    paths = set(re.findall(r"`([\w/]+(?:/|\.py|\.sh))`", PAGE))

    assert len(paths) > 40
    assert {path for path in paths if not any((REPOSITORY / top / path).exists() for top in ("launcher", "."))} == set()


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source with the page's files, and its entry in the registry."""
    checkout = tmp_path / "checkout"
    for folder in ("launcher", "ami", "patches"):
        shutil.copytree(REPOSITORY / folder, checkout / folder)
    for path, source in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", PAGE):
        (checkout / path).parent.mkdir(exist_ok=True)
        (checkout / path).write_text(source)
    registry = checkout / "launcher/workloads/registry.py"
    registered = registry.read_text().replace("launcher.workloads import ", "launcher.workloads import sheep, ")
    registry.write_text(registered.replace("triton.SPEC", "triton.SPEC, sheep.SPEC"))
    return checkout


def run_in(checkout, command):
    done = subprocess.run([sys.executable, "-m", *command.split()], cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_workload_needs_only_its_folder_and_an_entry_in_the_registry(checkout):
    assert re.search(r"sheep/s +10\.00", run_in(checkout, COMMAND))


def test_the_example_program_reaches_the_nodes_and_an_export(checkout):
    methods = re.search(r"(?s)```python\n(from .*?)```", PAGE)[1]
    with (checkout / "launcher/workloads/sheep/workload.py").open("a") as workload:
        workload.write(methods.replace("Sheep(Workload)", "Sheep(Sheep)"))

    assert re.search(r"sheep/s +8\.00", run_in(checkout, COMMAND))
    objects = yaml.safe_load_all(run_in(checkout, "launcher export kubernetes --image=image --workload=sheep"))
    (archive,) = [item["binaryData"]["programs.zip"] for item in objects if item["kind"] == "ConfigMap"]
    assert "launcher/payload/sheep/__main__.py" in zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))).namelist()
