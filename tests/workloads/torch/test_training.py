"""The torch workload with real PyTorch: its arithmetic, and the way from an empty account to a report."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
from launcher.workloads.torch.models import MODELS
from tests.helpers import REPOSITORY, cli, output
from tests.rigs.mirror import TORCH_PINS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="`scripts/test --all` installs PyTorch"),
]


def test_two_workers_at_batch_b_give_the_weights_of_one_at_2b(tmp_path):
    program = Path(__file__).with_name("train_both_ways.py")
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    found = json.loads(subprocess.check_output([sys.executable, program, tmp_path], env=env))

    assert len(found["cases"]) == 4
    for name, case in found["cases"].items():
        # These are distances between the weights' changes, so they are not small merely because the steps are.
        assert case["same_start"] and case["two_ranks"] < 1e-4 and case["half_the_batch"] > 0.1, name
        *timed, compute_only = case["collectives"]
        assert all(timed) and not compute_only and math.isfinite(case["compute_only_loss"]), name
    assert set(found["compiled_attention"]) == {True}  # Anything else rules out a GPU's flash kernel.
    for name, counted in found["counts"].items():
        assert counted == {what: getattr(MODELS[name], what) for what in counted}


@pytest.mark.timeout(600)
def test_from_an_empty_account_to_training_on_a_built_image(bare_ec2, monkeypatch, capsys):
    monkeypatch.delenv("AMI")
    done = cli("ami", "build", "--workload=torch", "--worker_type=c5.large")
    assert done.returncode == 0, done.stderr
    (image,) = json.loads(cli("ami", "list", "--json").stdout)
    assert (image["torch"], image["tensorflow"]) == (TORCH_PINS["torch"], None)

    settings = {"worker_type": "c5.large", "num_workers": 2, "env": {"OMP_NUM_THREADS": "1"}}
    steps = {"num_warmup_batches": 1, "num_batches": 4}
    result = launcher.launch(model="llama-tiny", strategy="fsdp", batch_size=2, workload="torch", **settings, **steps)
    assert {node["image"] for node in result.nodes} == {image["id"]}
    assert "Installing" not in capsys.readouterr().err
    assert (result.unit, result.devices, result.images_per_sec) == ("tokens/s", 2, None)
    times = result.step_time
    assert result.throughput == pytest.approx(2 * 2 * 128 / times["step_ms"] * 1000, rel=1e-3)
    assert times["compute_ms"] + times["communication_ms"] == pytest.approx(times["step_ms"], abs=0.002)
    assert list(times["compute_ms_by_task"]) == ["worker/0", "worker/1"]
    assert "exposed communication" in output(result) and "exposed communication" in result._repr_html_()
