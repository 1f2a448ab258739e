"""What a bare simulated image has in place of the internet: a git repository for GitHub, and wheels for PyPI.

The wheels hold no code. They lead to the packages of the Python that runs the rig, so TensorFlow is real.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
SETUP = (REPOSITORY / "ami/setup.sh").read_text()
URL, COMMIT = (re.search(rf"BENCHMARKS_{name}:=(.*)}}", SETUP)[1] for name in ("REPO", "COMMIT"))
CONSTRAINTS = (REPOSITORY / "ami/constraints.txt").read_text().strip()
PINS = dict(re.findall(r"(?m)^(\S+)==(\S+)", CONSTRAINTS))
TORCH_PINS = dict(re.findall(r"(?m)^(\S+)==(\S+)", (REPOSITORY / "ami/constraints_torch.txt").read_text()))
OLDER_TENSORFLOW = "2.19.1"
UV = Path(sys.executable).with_name("uv")
UV_VERSION = re.search(r"uv==([\d.]+)", (REPOSITORY / "ami/uv_install.py").read_text())[1]


def make_bare_home(home):
    wheels, repository = home / "mirror/wheels", home / "mirror/benchmarks"
    wheels.mkdir(parents=True)
    for version in (PINS["tensorflow"], OLDER_TENSORFLOW):
        for name in ("tensorflow", "tensorflow_cpu"):
            write_wheel(wheels, name, version, {"rig.pth": _path_file()})
    # This one is installed last. Once pip sees the rig's packages, it holds their versions against the constraints.
    write_wheel(wheels, "transformers", TORCH_PINS["transformers"], {"rig.pth": _path_file()})
    for name, version in [
        *((package, PINS[package]) for package in ("tf-keras", "boto3", "pillow")),
        ("tf-keras", "2.19.0"),
        ("torch", TORCH_PINS["torch"]),
    ]:
        write_wheel(wheels, name.replace("-", "_"), version, {f"{name.replace('-', '_')}_marker.py": ""})
    if UV.exists():
        write_uv_wheel(wheels)
    (home / ".config/pip").mkdir(parents=True)
    (home / ".config/pip/pip.conf").write_text("[global]\nno-index = true\nfind-links = ~/mirror/wheels\n")
    # Relative to the checkout, because a node's home differs with the isolation.
    (home / ".gitconfig").write_text(f'[url "../../mirror/benchmarks"]\ninsteadOf = {URL}\n')
    if upstream := os.environ.get("TF_BENCHMARKS_DIR"):
        _git(home, "clone", "--bare", "--no-local", Path(upstream).expanduser(), repository)
        return
    program = repository / "scripts/tf_cnn_benchmarks/tf_cnn_benchmarks.py"
    program.parent.mkdir(parents=True)
    shutil.copy(REPOSITORY / "tests/rigs/stand_in_benchmark.py", program)
    # No commit can be given the pinned one's id, so a branch has it for a name.
    for words in (["init", "-b", "master"], ["add", "."], ["commit", "-m", "Stand in"], ["branch", COMMIT]):
        _git(repository, *words)


def add_environment(home):
    """The setup script takes it for its own and skips pip, which costs more than all else in a build."""
    (home / "launcher-env/bin").mkdir(parents=True)
    (home / "launcher-env/bin/activate").touch()
    (home / "launcher-env/made-from").write_text(f"tensorflow[and-cuda]=={PINS['tensorflow']}\n{CONSTRAINTS}")


def write_uv_wheel(folder):
    """It leads to the real uv, which scripts/test installs."""
    write_wheel(folder, "uv", UV_VERSION, {f"uv-{UV_VERSION}.data/scripts/uv": f'#!/bin/sh\nexec "{UV}" "$@"\n'})


def _path_file():
    """Lead to the rig's packages. Python does not read the .pth files among those."""
    packages = Path(sysconfig.get_path("purelib"))
    return "\n".join([str(packages), *(path.read_text() for path in packages.glob("rig_lean_imports.pth"))])


def _git(folder, *words):
    identity = ["-c", "user.name=rig", "-c", "user.email=rig@example.invalid"]
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(["git", *identity, *words], cwd=folder, env=environment, check=True, capture_output=True)


def write_wheel(folder, name, version, contents):
    info = f"{name}-{version}.dist-info"
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nProvides-Extra: and-cuda\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in {**contents, **{f"{info}/{key}": value for key, value in metadata.items()}}.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, text)
