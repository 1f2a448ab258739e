"""The real sampler, with stand-ins for the GPU tools; and what rests on it: copies and `batch_size=auto`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import launcher
from launcher.workloads.benchmark.models import batch_for_memory
from tests.helpers import REPOSITORY, cli, eventually, install_program, script, started
from tests.rigs.gpu_tools import NO_ALGORITHM, install_tensorflow

pytestmark = [pytest.mark.usefixtures("telemetry"), pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]
OLD_NVIDIA_SMI = """case $* in *clocks_event_reasons*) echo 'Field is not a valid field to query.'; exit 2 ;; esac
echo 'index, uuid, name, driver_version, temperature.gpu, utilization.gpu [%], memory.total [MiB], power.draw [W]'
while :; do
  echo '0, GPU-a, Tesla T4, 470.1, 99, 0 %, 15360 MiB, 9.5 W'
  echo '1, GPU-b, NVIDIA A100, 470.1, 91, 98 %, 81920 MiB, [N/A]'
  case $* in *--loop-ms*) sleep 0.1 ;; *) exit ;; esac
done"""
AMD_METRIC = {"gpu_data": [{"gpu": 1, "usage": "N/A", "temperature": {"edge": "N/A", "hotspot": {"value": 91}}}]}
AMD_STATIC = [{"gpu": 1, "asic": {"market_name": "MI300X"}, "driver": {"version": "6.8"}}]
ROCM = {"card1": {"Card series": "MI200", "Temperature (Sensor edge) (C)": "91.0"}, "system": {"Driver version": "6.3"}}
TOOLS = {
    "nvidia-smi": OLD_NVIDIA_SMI,
    "rocm-smi": f"echo 'WARNING: no data'; echo '{json.dumps(ROCM)}'",
    "amd-smi": f"[ $1 = static ] && echo '{json.dumps(AMD_STATIC)}' || echo '{json.dumps(AMD_METRIC)}'",
}
SAMPLED = script(
    {"worker/0": [["await_sampler"], ["steps", 20, 0.1], ["total"]], "ps/0": [["await_sampler"], ["serve"]]}
)


@pytest.fixture
def gpu(local, tmp_path, monkeypatch):
    """Settings for a job on this machine's second GPU, as the stand-ins for TensorFlow and the tool see it."""
    install_tensorflow(tmp_path, 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    for tool in TOOLS:
        install_program(tmp_path / "bin", tool, "exit 9")
    return {"device": "gpu", "activate": f"export PYTHONPATH='{tmp_path}'", "sample_seconds": 0.2}


@pytest.mark.parametrize(
    ("tool", "name", "driver"),
    [("nvidia-smi", "NVIDIA A100", "470.1"), ("rocm-smi", "MI200", "6.3"), ("amd-smi", "MI300X", "6.8")],
)
def test_the_jobs_own_gpu_is_recorded_and_found_hot(gpu, tmp_path, tool, name, driver):
    install_program(tmp_path / "bin", tool, TOOLS[tool])
    result = launcher.launch(num_ps=0, workload_args=SAMPLED, **gpu)
    assert ([card["name"] for card in result.hardware["worker/0"]["gpus"]], result.versions["driver"]) == (
        [name],
        driver,
    )
    assert [(finding.kind, "GPU 1 of worker/0 reached 91 °C" in finding.message) for finding in result.findings] == [
        ("hot_gpu", True)
    ]
    assert launcher.report(result, thermal_threshold=95).rows[0]["findings"] == []


@pytest.mark.parametrize("behaviour", ["exit 9", "echo '{ , garbage'"])
def test_a_broken_tool_fails_no_job(gpu, tmp_path, behaviour):
    install_program(tmp_path / "bin", "nvidia-smi", behaviour)
    result = launcher.launch(num_ps=0, batch_size="auto", **gpu)
    assert (result.status, result.findings, result.settings["batch_size"]) == ("succeeded", [], 64)


def test_every_node_is_sampled_and_a_healthy_job_gets_no_finding(anywhere):
    result = launcher.launch(sample_seconds=0.2, workload_args=SAMPLED)
    assert ([task.name for task in result.tasks], result.findings) == (["worker/0", "ps/0"], [])
    for node in ("worker/0", "ps/0"):
        usage = result.telemetry[node]
        assert usage["cpu_percent"] > 0 and usage["peak_memory_mib"] > 0
        assert result.hardware[node]["cores"] == len(os.sched_getaffinity(0))
    assert result.hardware["ps/0"].get("baseline_gbit") == {"ec2": 0.75, "local": None}[anywhere]


def test_a_bug_in_the_findings_is_shown_and_costs_neither_the_result_nor_money(ec2, monkeypatch):
    monkeypatch.setattr("launcher.jobs.analysis.bottlenecks", None)
    result = launcher.launch(num_ps=0, down=True)
    assert (result.status, result.images_per_sec, ec2.instances()) == ("succeeded", 100.5, [])
    (row,) = launcher.report("default").rows
    (finding,) = row["findings"]
    assert (row["images_per_sec"], finding["kind"]) == (100.5, "internal_error")
    assert "TypeError at analysis.py" in finding["message"]


def test_the_summary_names_a_nan_loss_and_the_record_the_commit(local):
    git = ["git", "-C", local.parents[1], "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Stand in"], ["rev-parse", "HEAD"]):
        commit = subprocess.run([*git, *words], check=True, capture_output=True, text=True).stdout.strip()
    lost = "400\timages/sec: 100.0 +/- 0.1 (jitter = 0.2)\tnan"
    done = cli("--num_ps=0", "--", *script({"worker/0": [["steps"], ["say", lost], ["total"]]}))
    assert (done.returncode, "The loss of worker/0 was nan at step 400" in done.stdout) == (0, True)
    assert launcher.status("default")[0].job.versions["benchmark"] == commit


@pytest.mark.slow
def test_the_sampler_takes_under_a_hundredth_of_a_core(tmp_path):
    (tmp_path / "worker/0").mkdir(parents=True)
    (tmp_path / "worker/0/log").touch()
    command = [sys.executable, "-I", "-S", REPOSITORY / "launcher/payload/sampler.py", tmp_path, "1", "worker/0"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as sampler:
        for _ in range(3):
            sampler.stdout.readline()
        began, spent = time.monotonic(), sum(sampler.cpu_times()[:2])
        for _ in range(8):
            sampler.stdout.readline()
        share = (sum(sampler.cpu_times()[:2]) - spent) / (time.monotonic() - began)
        (tmp_path / "worker/0/exit").touch()
        eventually(lambda: sampler.poll() == 0)
    assert share < 0.01


def test_copies_share_one_gpu_and_a_late_one_spoils_their_sum(gpu):
    work = [["steps", 15, 0.1], ["total"]]
    late = {"copy/0": work, "copy/1": [["sleep", 5], *work], "copy/2": [["steps", 15, 0.1], ["total", 99]]}
    result = launcher.launch(copies=3, gpu_fraction=0.2, workload_args=script(late), **gpu)
    assert (result.images_per_sec, result.copies["scores"], result.gpus) == (300, [100.5, 100.5, 99], 1)
    assert (len(result.nodes), result.copies["overlap_seconds"], result.copies["stdev"]) == (1, 0, 0.87)
    assert [finding.kind for finding in result.findings] == ["little_overlap"]
    for given in (started(task.log) for task in result.tasks):
        assert (given["env"]["CUDA_VISIBLE_DEVICES"], given["flags"]["gpu_memory_frac_for_testing"]) == ("1", "0.2")


@pytest.mark.slow
def test_copies_of_the_bundled_benchmark_are_timed_together():
    result = launcher.launch(provider="local", copies=2, num_batches=200)
    assert result.images_per_sec == pytest.approx(sum(task.images_per_sec for task in result.tasks))
    assert result.copies["overlap_seconds"] > 0


@pytest.mark.parametrize(
    ("settings", "why"), [({"num_workers": 2}, "share one node"), ({"gpu_fraction": 0.3}, "cannot each have 0.3")]
)
def test_copies_that_cannot_be_are_refused(local, settings, why):
    with pytest.raises(launcher.SettingsError, match=why):
        launcher.plan(copies=4, **settings)


def test_auto_starts_from_the_gpus_memory_and_halves_beyond_max_attempts(gpu, tmp_path):
    install_program(tmp_path / "bin", "nvidia-smi", OLD_NVIDIA_SMI)
    flags = script({"worker/0": [["fit", 120], ["steps"], ["total"]]})
    result = launcher.launch(num_ps=0, batch_size="auto", max_attempts=1, workload_args=flags, **gpu)
    logs = sorted(Path(result.tasks[0].log).parents[2].glob("attempt-*/worker/0.log"))
    assert [started(log)["flags"]["batch_size"] for log in logs] == ["424", "212", "106"]
    assert (result.settings["batch_size"], [failure.kind for failure in result.retried]) == (106, ["oom", "oom"])


def test_cudnn_without_room_halves_the_batch(local):
    flags = script({"worker/0@1": [["say", NO_ALGORITHM], ["exit", 1]]})
    assert launcher.launch(num_ps=0, batch_size="auto", workload_args=flags).settings["batch_size"] == 16


def test_halving_ends_at_one(local):
    with pytest.raises(launcher.JobFailed, match="out of memory") as raised:
        launcher.launch(num_ps=0, batch_size=2, halve_on_oom=True, workload_args=script({"worker/0": [["fit", 0]]}))
    assert (raised.value.result.attempts, raised.value.result.settings["batch_size"]) == (2, 1)


@pytest.mark.parametrize(
    ("model", "mib", "precision", "batch"),
    [
        ("resnet50", 6078, "fp32", 32),
        ("resnet152", 6078, "fp16", 32),
        ("alexnet", 6078, "fp32", 256),
        ("vgg16", 100, "fp32", 1),
    ],
)
def test_the_first_batch_size_follows_the_memory(model, mib, precision, batch):
    assert batch_for_memory(model, mib, precision) == batch
