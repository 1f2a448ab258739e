"""What a notebook is shown of a Cluster, a Job and a Result, and a result's steps."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import launcher
from launcher.display.summaries import summarise_plan
from launcher.state.result import TaskResult
from launcher.types import Failure
from tests.helpers import cli, eventually, script

MARKUP = "<img src=x onerror=alert(1)>"


def shown(thing):
    return repr(thing) + thing._repr_html_()


def step_line(step, loss="2.500"):
    return f"{step}\timages/sec: 100.0 +/- 0.1 (jitter = 0.2)\t{loss}"


def result_with_log(folder, text, **task):
    log = folder / "attempt-1/worker/0.log"
    log.parent.mkdir(parents=True)
    log.write_text(text)
    tasks = [TaskResult(name="worker/0", exit_code=None, images_per_sec=None, log=str(log), **task)]
    return launcher.Result(run="r", job="j", status="running", workload="cnn", attempts=1, tasks=tasks)


@pytest.mark.slow
def test_a_retried_job_shows_its_rates_and_gives_the_steps_of_all_attempts(local, monkeypatch):
    first = {"worker/0@1": [["say", step_line(7)], ["say", step_line(7)], ["die"]], "worker/1@1": [["hang"]]}
    with launcher.Cluster(run="study", num_workers=2, ssh_key_passphrase="hunter2") as cluster:
        assert "3 nodes" in shown(cluster)
        job = cluster.start(model="vgg16", workload_args=script(first))
        result = job.wait()
        for thing in (cluster, job, result):
            assert all(words in shown(thing) for words in ("<table", "study", job.id, "vgg16", "201.00", "worker/1"))
            assert "hunter2" not in shown(thing)
    assert "no nodes" in shown(cluster)
    assert repr(result) == f"<Result of job {job.id} of run study: succeeded, 201.00 images/sec>"

    monkeypatch.setenv("LAUNCHER_HOME", "/elsewhere")
    steps = result.steps()[["task", "attempt", "step", "images_per_sec", "loss"]]
    last = [[f"worker/{index}", 2, step, 100 + index, 2.5] for index in (0, 1) for step in (100, 200, 300)]
    assert steps.to_numpy().tolist() == [["worker/0", 1, 7, 100, 2.5]] * 2 + last
    shutil.rmtree(Path(result.tasks[0].log).parents[2] / "attempt-1")
    assert len(result.steps()) == len(last)


@pytest.mark.slow
def test_a_detached_job_shows_its_end_and_outlives_a_damaged_record(local, home):
    job = launcher.Cluster(detach=True).start(workload_args=script({"worker/0": [["steps", 3, 0.2], ["total"]]}))
    eventually(lambda: "succeeded" in repr(job))
    job.wait()
    (home / f"runs/default/{job.id}/result.json").write_text("{")
    assert job.id in shown(job)
    shutil.rmtree(home / "runs/default" / job.id)


@pytest.mark.slow
def test_showing_a_cluster_asks_aws_nothing(ec2):
    with launcher.Cluster(num_ps=0) as cluster:
        (instance,) = ec2.ids("worker")
        calls = len(ec2.control("history")["calls"])
        assert instance in shown(cluster)
        assert len(ec2.control("history")["calls"]) == calls


def test_a_cluster_shows_no_secret_and_does_not_check_its_settings(home):
    secrets = {"env": {"TOKEN": "hunter2"}, "ssh_key_passphrase": "hunter2", "ssh_key_pasphrase": "hunter2"}
    cluster = launcher.Cluster(run=MARKUP, num_workers=-1, config="absent.yaml", **secrets)
    assert "hunter2" not in shown(cluster)
    assert ("<img" in cluster._repr_html_(), "&lt;img" in cluster._repr_html_()) == (False, True)
    assert not home.exists()


def test_a_result_shows_what_it_has_as_text():
    bare = launcher.Result(run="r", job="j", status="failed")
    assert "failed" in bare._repr_html_()
    assert not any(words in shown(bare) for words in ("None", "images/sec", "model"))

    task = TaskResult(name=MARKUP, exit_code=0, images_per_sec=None, log="log")
    failure = Failure("task_died", None, f"It died. {MARKUP}", (f"\x1b[31m{MARKUP}",))
    settings = {"model": MARKUP, "batch_size": 1, "env": {"TOKEN": "hunter2"}}
    page = replace(
        bare, workload="cnn", tasks=[task], failure=failure, settings=settings, billing_nodes=2
    )._repr_html_()
    assert page.count("&lt;img") == 4
    assert not any(words in page for words in ("<img", "\x1b", "hunter2", "None"))
    assert "billing: 2 nodes" in page


def test_half_a_number_is_no_step(tmp_path):
    result = result_with_log(tmp_path, f"{step_line(1, 'nan')}\n{step_line(10, '1')}", log_complete=False)
    assert (result.steps().step.tolist(), result.steps().loss.isna().all()) == ([1], True)


def test_no_steps_are_an_empty_frame_of_the_same_shape(tmp_path):
    empty = launcher.Result(status="failed").steps()
    assert empty.empty
    assert empty.dtypes.equals(result_with_log(tmp_path, step_line(1)).steps().dtypes)


def test_steps_say_what_is_missing(tmp_path, monkeypatch):
    result = result_with_log(tmp_path, step_line(1))
    Path(result.tasks[0].log).unlink()
    with pytest.raises(launcher.LauncherError, match="Cannot read the log"):
        result.steps()
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(launcher.LauncherError, match=r"needs pandas.*pip install pandas"):
        result.steps()


def test_a_commands_small_rate_is_shown_whole_and_has_steps():
    result = launcher.launch(provider="local", command="echo 0.002 it/s; echo 0.004 it/s", metric=r"(\S+) it/s")
    assert ">0.004</td>" in shown(result)
    assert repr(result).endswith("succeeded, throughput 0.004>")
    assert "succeeded, throughput 0.004" in cli("status", "default").stdout
    assert result.steps().images_per_sec.tolist() == [0.002, 0.004]


def test_a_plan_is_readable_and_its_text_stays_text(local):
    plan = launcher.plan(command="echo '<b>' s3cr3t-value", env={"TOKEN": "s3cr3t-value"}, num_workers=2)
    assert repr(plan).startswith("<Plan of run default: 2 workers, 0 GPUs; command: echo '<b>'")
    assert "&lt;b&gt;" in plan._repr_html_()
    assert "s3cr3t" not in repr(plan) + plan._repr_html_()


def test_a_plan_shows_its_requests_only_on_demand(ec2):
    plan = launcher.plan()
    assert "Would request 2 new nodes" in summarise_plan(plan)
    assert "TagSpecifications" not in summarise_plan(plan)
    assert "TagSpecifications" in summarise_plan(plan, details=True)
