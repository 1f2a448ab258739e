"""Only the same work is averaged, and a sweep runs again what has changed."""

import json
import re
import subprocess

import pytest

import launcher
from tests.helpers import cli, output, write
from tests.reporting.logs import log_text, write_logs

JOB = {"command": "sh train.sh", "metric": r"rate (\d+)", "upload": "."}


@pytest.fixture
def project(local, tmp_path, monkeypatch):
    folder = write(tmp_path / "project", {"train.sh": "echo rate ${bs:-100}\n"})
    monkeypatch.chdir(folder)
    return folder


def git(*words):
    command = ["git", "-c", "user.name=me", "-c", "user.email=me@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_edited_code_is_no_repeat_and_the_report_says_what_differed(project):
    git("init"), git("add", "."), git("commit", "-m", "first")
    first = launcher.launch(**JOB)
    launcher.report(first).write_html("report.html")
    launcher.report(first).write_png("charts")
    (project / "result.json").write_text(json.dumps(first.to_dict()))
    again = launcher.launch(**JOB)
    (project / "train.sh").write_text("echo rate 200\n")
    edited = launcher.launch(**JOB)
    assert (first.inputs["commit"], again.inputs["dirty"], edited.inputs["dirty"]) == (
        git("rev-parse", "HEAD"),
        False,
        True,
    )
    assert [row["mean"] for row in launcher.report("default").rows if row["job"] != edited.job] == [100, 100]
    assert [row["repeats"] for row in launcher.report(first, again, edited).rows] == [2, 2, 1]
    text = cli("report", first.job, edited.job).stdout
    assert f"uploads: {first.inputs['uploads']} -> {edited.inputs['uploads']}" in text
    assert launcher.history().jobs[-1]["changed"] == ["uploads", "dirty"]
    assert launcher.report(first, baseline=edited.job).regressions, "a baseline compares across versions"


@pytest.mark.parametrize("name", ["a.out", "settings.json"])
def test_a_file_that_only_looks_like_output_counts(project, name):
    digests = set()
    for size in (8, 64):
        (project / name).write_text(json.dumps({"format": 1, "bs": size}))
        (project / name).chmod(0o755)
        digests.add(launcher.launch(**JOB).inputs["uploads"])
    assert len(digests) == 2


def test_where_an_upload_goes_counts(project):
    assert len({launcher.launch(command="true", upload=f"train.sh:{name}").inputs["uploads"] for name in "ab"}) == 2


def test_a_parameter_hides_no_setting_and_shows_no_secret(project):
    given = {"params": ["command=train", "T=abcd1234xyz"], "env": "HF_TOKEN=abcd1234xyz", "metric": r"(\d+)"}
    results = [launcher.launch(command=f"echo {rate}", **given) for rate in (10, 90)]
    assert [row["mean"] for row in launcher.report(results).rows] == [10, 90]
    assert "abcd1234xyz" not in json.dumps(results[0].to_dict())


def test_variables_and_setup_keep_jobs_apart_and_credentials_do_not(project):
    changes = [
        {"env": "BS=8"},
        {"env": ["BS=8", "HF_TOKEN=rotated", "WANDB_KEY=rotated"]},
        {"env": "BS=64"},
        {"env": "BS=8", "setup": "true"},
    ]
    results = [launcher.launch(**JOB, **change) for change in changes]
    report = launcher.report(results)
    assert ([row["repeats"] for row in report.rows], "BS=#" in str(report)) == ([2, 2, 1, 1], True)
    with pytest.raises(launcher.SettingsError, match=r"nothing can be compared.*BS=#.*baseline has.*BS=#"):
        launcher.report(results[2], baseline=results[0])


def test_a_sweep_runs_again_when_its_code_changes_but_not_when_its_file_does(project):
    def jobs(values):
        (project / "study.yaml").write_text(json.dumps({**JOB, "params": {"bs": values}}))
        return {result.cell["bs"]: (result.job, result.throughput) for result in launcher.sweep("study.yaml")}

    first, more = jobs([8, 32]), jobs([8, 32, 64])
    assert ([rate for _, rate in more.values()], first.items() <= more.items()) == ([8, 32, 64], True)
    (project / "train.sh").write_text("echo rate ${bs}0\n")
    assert "have changed for 3 cells" in cli("sweep", "study.yaml", "--dry_run").stdout
    assert [rate for _, rate in jobs([8, 32]).values()] == [80, 320]
    assert re.search(r"bs=8 (?s:.*)bs=32 ", cli("report", "sweep-study").stdout)


@pytest.mark.parametrize(("upload", "runs_again"), [(".", True), (None, False)])
def test_a_cell_of_the_release_runs_again_only_if_it_has_uploads(project, home, upload, runs_again):
    study = {"command": "true", "upload": upload, "setup": "true", "env": "BS=8"}
    (first,) = launcher.sweep(study)
    for path in [*home.glob("runs/*/*/result.json"), *home.glob("sweeps/*/cells/*.json")]:
        path.write_text(
            json.dumps({name: value for name, value in json.loads(path.read_text()).items() if name != "inputs"})
        )
    assert (launcher.sweep(study)[0].job != first.job) == runs_again


def test_parameters_stay_text_and_combine_with_cells_exclusions_and_flags(project):
    study = {
        "command": 'echo "$bs|$model|$lr"',
        "params": {"bs": [8, 32], "lr": "1e-3"},
        "cells": [{"params": {"model": "a b; $(id)"}}, {"params": {"model": "010"}}],
        "exclude": [{"params": {"bs": 32, "model": "010"}}],
    }
    results = launcher.sweep(study, params="lr=0.10")
    assert [output(result) for result in results] == ["8|a b; $(id)|0.10\n", "8|010|0.10\n", "32|a b; $(id)|0.10\n"]
    assert launcher.report(results).rows[1]["options"] == {
        "command": study["command"],
        "bs": "8",
        "model": "010",
        "lr": "0.10",
    }


@pytest.mark.parametrize(
    ("study", "why"),
    [
        ({"command": "true", "params": {"batch-size": [1, 2]}}, "use only letters"),
        ({"command": "true", "params": {"RANK": 1}}, "sets RANK itself"),
        ({"command": "true", "params": {"bs": 1}, "env": "bs=2"}, "given twice"),
        ({"command": "true", "params": [1, 2]}, "must give each name its values"),
        ({"params": {"bs": [1, 2]}}, "does not use params"),
    ],
)
def test_a_parameter_that_cannot_be_passed_is_refused(project, study, why):
    with pytest.raises(launcher.SettingsError, match=why):
        launcher.sweep(study, dry_run=True)


def test_logs_with_one_banner_and_unlike_rates_are_not_averaged(tmp_path):
    report = launcher.report(write_logs(tmp_path / "logs", log_text(300), log_text(700)))
    assert ([row["mean"] for row in report.rows], "not averaged" in str(report)) == ([300, 700], True)


def test_totals_without_a_banner_are_not_averaged(tmp_path):
    tails = [log_text(rate).partition("==========")[2] for rate in (100, 101)]
    assert [row["mean"] for row in launcher.report(write_logs(tmp_path / "logs", "".join(tails))).rows] == [100, 101]


@pytest.mark.parametrize(
    ("total", "devices", "batch", "findings"), [(1000, 4, 1024, []), (500, 2, None, ["inconsistent_banner"])]
)
def test_a_banner_that_contradicts_itself_is_checked_against_the_rates(tmp_path, total, devices, batch, findings):
    text = log_text(500, gpus=2, batch=256, ending=f"total images/sec: {total}").replace("512 global", "1024 global")
    (row,) = launcher.report(write_logs(tmp_path / "logs", text)).rows
    assert (row["throughput"], row["devices"], row["global_batch"]) == (total, devices, batch)
    assert [finding["kind"] for finding in row["findings"]] == findings


def test_a_name_of_both_a_sweep_and_a_run_is_not_resolved_silently(project):
    launcher.sweep({"command": "echo rate 1", "metric": JOB["metric"]}, run="lab")
    assert not launcher.report("lab").notes
    launcher.launch(run="lab", **JOB)
    done = cli("report", "lab", "--json")
    assert "lab is taken as a sweep. It is also a run with 1 more job" in done.stderr
    assert "lab is taken as a sweep" in str(launcher.report("lab"))
