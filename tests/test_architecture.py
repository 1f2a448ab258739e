"""docs/architecture.md is true: its paths exist, and its example workload runs."""

import re
import shutil
import subprocess
import sys

from tests.helpers import REPOSITORY

PAGE = (REPOSITORY / "docs/architecture.md").read_text()


def test_every_path_exists():
    paths = set(re.findall(r"`([\w/]+(?:/|\.py|\.sh))`", PAGE))

    assert len(paths) > 40
    assert {path for path in paths if not any((REPOSITORY / top / path).exists() for top in ("launcher", "."))} == set()


def test_the_example_workload_needs_only_its_folder_and_an_entry_in_the_registry(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("launcher", "ami", "patches"):
        shutil.copytree(REPOSITORY / folder, checkout / folder)
    (checkout / "launcher/workloads/sheep").mkdir()
    for path, source in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", PAGE):
        (checkout / path).write_text(source)
    registry = checkout / "launcher/workloads/registry.py"
    registered = registry.read_text().replace("import cnn,", "import sheep, cnn,")
    registry.write_text(registered.replace("triton.SPEC", "triton.SPEC, sheep.SPEC"))
    command = re.search(r"(?m)^launcher .*--workload=sheep[^#]*", PAGE)[0]

    done = subprocess.run([sys.executable, "-m", *command.split()], cwd=checkout, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert re.search(r"sheep/sec +10\.00", done.stdout)
