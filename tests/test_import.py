"""`import launcher` is quick, and touches neither network nor disk."""

import json
import subprocess
import sys

import launcher

WATCHED_IMPORT = """
import importlib.machinery, json, os, sys

MODULES = tuple(importlib.machinery.all_suffixes())
touched = []

def audit(event, arguments):
    if event == "open":
        path, _, flags = arguments
        is_module = str(path).endswith(MODULES) or path in sys.path
        if not is_module or flags & (os.O_WRONLY | os.O_RDWR):
            touched.append(f"open {path}")
    elif event.startswith(("socket.", "subprocess.", "os.", "shutil.", "tempfile.")) and event != "os.listdir":
        touched.append(event)

sys.addaudithook(audit)
from launcher import *
print(json.dumps(touched))
"""


def run(program):
    # -B, or Python itself would write its byte code.
    return subprocess.check_output([sys.executable, "-B", "-c", program], text=True)


def test_importing_every_public_name_only_reads_modules(home):
    assert json.loads(run(WATCHED_IMPORT)) == []
    assert not home.exists()


def test_the_import_takes_under_300_ms_of_processor_time():
    program = "import time; began = time.process_time(); import launcher; print(time.process_time() - began)"
    assert float(run(program)) < 0.3


def test_help_loads_no_library():
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from launcher.cli.main import main"
    loaded = run(f"{program}; main(['--help'])").splitlines()[-1].split()
    assert "launcher.cli.arguments" in loaded
    assert not {"boto3", "paramiko", "pydantic", "rich", "tenacity", "yaml"} & set(loaded)


def test_the_public_names_load_nothing_of_notebooks_and_are_offered_for_completion():
    program = "from launcher import *; import sys; print({'IPython', 'pandas'} & set(sys.modules))"
    assert run(program) == "set()\n"
    assert set(launcher.__all__) <= set(dir(launcher))
    assert not hasattr(launcher, "lunch")
