"""The hosts provider, the local provider and the sampler find the same GPUs."""

import ast
import os
import subprocess
import sys

import pytest

from launcher.providers.local.provider import this_computer, visible_gpus
from launcher.telemetry.gpu_list import list_gpus
from launcher.telemetry.gpu_tools import parse_gpus
from tests.helpers import REPOSITORY, install_program
from tests.rigs.gpu_tools import AMD, BROKEN_NVIDIA, ROCM, nvidia

WARNING = "echo 'WARNING: infoROM is corrupted at gpu 0000:00:1E.0'"
NO_HANDLE = "echo 'Unable to determine the device handle for GPU 0000:00:1F.0'"
LOST_GPU = f"{NO_HANDLE}; exit 15"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs the stand-ins, with failing ones for the other tools, and returns a Shell."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)

    def install(tools):
        for tool in ("nvidia-smi", "rocm-smi", "amd-smi"):
            install_program(tmp_path / "bin", tool, tools.get(tool, "exit 9"))
        return this_computer(tmp_path)

    return install


@pytest.mark.parametrize(
    ("tools", "devices"),
    [
        pytest.param({"nvidia-smi": f"{nvidia(2)}; {WARNING}"}, ["GPU-0", "GPU-1"], id="a warning is no GPU"),
        pytest.param({"nvidia-smi": f"{nvidia(1)}; {WARNING}; exit 14"}, ["GPU-0"], id="exit code 14 only warns"),
        pytest.param({"rocm-smi": f"{ROCM}; exit 14"}, [], id="only for nvidia-smi"),
        pytest.param({"nvidia-smi": f"{NO_HANDLE}; {nvidia(1)}; {NO_HANDLE}"}, ["GPU-0"], id="no handle is no GPU"),
        pytest.param({"nvidia-smi": f"{nvidia(1)}; echo '1, GPU-1, T4, [GPU is lost]'"}, ["GPU-0"], id="lost"),
        pytest.param({"nvidia-smi": BROKEN_NVIDIA, "rocm-smi": ROCM}, ["0", "1"], id="AMD GPUs count"),
        pytest.param({"rocm-smi": "echo '{}'", "amd-smi": AMD}, ["0"], id="an empty list is passed over"),
        pytest.param({"rocm-smi": f"echo '[WARNING] old' >&2; {ROCM}"}, ["0", "1"], id="standard error is no GPU"),
        pytest.param({"nvidia-smi": f"{nvidia(1)}; {LOST_GPU}"}, [], id="a tool that fails lists none"),
    ],
)
def test_all_find_the_same_gpus(install, tools, devices):
    shell = install(tools)
    printed = subprocess.check_output([sys.executable, "-IS", REPOSITORY / "launcher/payload/hardware.py", "gpus"])
    sampled = parse_gpus(ast.literal_eval(printed.decode())["gpus"])
    assert [gpu.uuid or str(gpu.number) for gpu in sampled] == devices
    assert list_gpus(shell)[0] == sampled
    assert visible_gpus(shell, {})[0] == devices


def test_the_problem_quotes_the_line_about_the_gpu_that_failed(install):
    _, problem = list_gpus(install({"nvidia-smi": f"{nvidia(4)}; {LOST_GPU}"}))
    assert problem.startswith("nvidia-smi: Unable to determine the device handle for GPU 0000:00:1F.0; rocm-smi: no")


def test_a_machine_whose_only_gpu_is_lost_has_a_problem(install):
    gpus, problem = list_gpus(install({"nvidia-smi": f"{nvidia(0)}; echo '0, GPU-0, T4, [GPU is lost]'"}))
    assert (gpus, "GPU is lost" in problem) == ([], True)


def test_the_users_choice_of_amd_gpus_is_honoured(install):
    assert visible_gpus(install({"rocm-smi": ROCM}), {"HIP_VISIBLE_DEVICES": "1"}) == (["1"], None)
