"""Real TensorFlow, over real SSH, as a user would run it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import launcher
from tests.helpers import REPOSITORY, WAITS_IN_FIRST_ATTEMPT, cli, job_processes, log_containing
from tests.payload.lab import NETS
from tests.rigs.isolation import ForbiddenConnection, check_destination
from tests.rigs.simulated_ec2 import upstream_program


@pytest.mark.timeout(600)
def test_the_headline_command_trains_on_the_simulated_ec2(simulated_ec2, telemetry, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TF_BENCHMARKS_DIR"}
    # Twelve TensorFlows at once would starve the tests that run beside this one.
    door = ["nice", "-n5", sys.executable, "-c", "from tests.rigs.command import main; main()"]
    command = [*door, sys.executable, "-m", "launcher", "--num_workers=8", "--num_ps=4", "--json"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "LAUNCHER_WORKLOAD=cnn" in done.stderr
    result = json.loads(done.stdout)
    rates = [task["images_per_sec"] for task in result["tasks"] if task["name"].startswith("worker/")]
    assert (result["attempts"], len(rates), len({node["id"] for node in result["nodes"]})) == (1, 8, 12)
    assert result["images_per_sec"] == pytest.approx(sum(rates), rel=0.3)
    assert len(result["telemetry"]) == len(result["hardware"]) == 12


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["cnn", pytest.param("tf_cnn_benchmarks", marks=pytest.mark.upstream)])
def test_a_job_survives_the_death_of_a_ps(plain_ec2, home, tmp_path, workload):
    (tmp_path / "net.py").write_text(NETS.read_text() + WAITS_IN_FIRST_ATTEMPT)
    size = {"cnn": {"model": f"{tmp_path}/net.py:plain"}, "tf_cnn_benchmarks": {"num_workers": 2}}[workload]
    job = launcher.Cluster(workload=workload, num_batches=60, **size).start()
    log_containing(home, "worker/0", "images/sec")
    max(job_processes(job.id)["ps/0"], key=lambda process: process.memory_info().rss).kill()
    result = job.wait()
    assert [(failure.kind, failure.task) for failure in result.retried] == [("task_died", "ps/0")]
    assert result.images_per_sec > 0


@pytest.mark.upstream
@pytest.mark.parametrize(
    "settings",
    [
        {"num_ps": 0},
        {"variable_update": "replicated", "num_gpus": 2},
        {"variable_update": "parameter_server"},
        {"num_workers": 2, "workload_args": "--cross_replica_sync=False"},
        {"num_workers": 2, "variable_update": "distributed_all_reduce"},
        {"num_workers": 2, "variable_update": "collective_all_reduce"},
    ],
    ids=str,
)
def test_upstream_trains_in_every_mode(plain_ec2, settings):
    result = launcher.launch(num_batches=30, batch_size=8, **settings)
    assert (result.status, result.attempts, result.workload) == ("succeeded", 1, "tf_cnn_benchmarks")


@pytest.mark.upstream
def test_upstream_refuses_a_flag_on_the_local_provider(tmp_path):
    shutil.copytree(upstream_program(), tmp_path / "scripts/tf_cnn_benchmarks")
    done = cli("--provider=local", f"--benchmarks_dir={tmp_path}", "--", "--no_such_flag")
    assert done.returncode == 1
    assert "refused its flags.\n  | FATAL Flags parsing error: Unknown command line flag" in done.stderr


@pytest.mark.slow
def test_a_wheel_has_everything(local, tmp_path, monkeypatch):
    monkeypatch.delenv("LAUNCHER_BENCHMARKS_DIR")
    source = tmp_path / "source"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    shutil.rmtree(source)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    (local / "variable_mgr.py").write_text("xrange(1)\n")
    # Without `site`, the editable install of the checkout is out of sight.
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    for flags, expected in [([f"--benchmarks_dir={local}"], "patched variable_mgr.py"), (["--num_ps=0"], "cnn: tiny")]:
        command = [sys.executable, "-S", "-m", "launcher", *flags]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, expected in done.stderr) == (0, True), done.stderr


@pytest.mark.parametrize("host", ["203.0.113.7", "example.invalid"])
def test_the_suite_refuses_other_destinations(host):
    # The check alone: no socket is opened.
    with pytest.raises(ForbiddenConnection):
        check_destination(host)
    check_destination("127.0.0.1")
