"""The gate passes only what is shown to be no worse."""

import json

import pytest

import launcher
from tests.helpers import cli, write
from tests.reporting.logs import OOM, log_text, write_logs


def failures(tmp_path, before, now, **options):
    def text(log):
        return log if isinstance(log, str) else log_text(log or 1, ending=None if log else OOM)

    before, now = (write_logs(tmp_path / name, *map(text, logs)) for name, logs in {"a": before, "b": now}.items())
    return "\n".join(launcher.report(now, baseline=before, **options).regressions)


@pytest.mark.parametrize(
    ("before", "now", "tolerance", "why"),
    [
        ([100], [97], None, ""),
        ([100], [90], None, "-10.0% where the limit is 5.0%"),
        ([100], [150], None, ""),
        ([100, 100.2, 99.8], [97, 97.1, 96.9], None, "-3.0% where the limit is 2.0%"),
        ([100, 103, 97], [99, 102, 96], None, ""),
        ([100, 120, 80], [90, 70, 100], None, "inconclusive"),
        ([100, 120, 80], [300, 320, 280], None, ""),
        ([100], [110, 50, 80], None, "-20.0% where the limit is 5.0%"),
        ([100], [140, 60, 100], None, "inconclusive"),
        ([100, 120, 80], [80], 2, "-20.0% where the limit is 2.0%"),
        ([100, 101, 99], [100, 101, 99], 2, ""),
        ([100, 110, 90], [100, 110, 90], 2, "inconclusive"),
        ([100, 110, 90], [100, 110, 90], 25, ""),
        ([100], [98], 2, ""),
        ([100], [100], 0, ""),
        ([100], [None], None, "failed (oom)"),
        ([100, 101, 99], [100, None, None], None, "2 failed (oom)"),
    ],
)
def test_a_drop_or_too_much_noise_fails(tmp_path, before, now, tolerance, why):
    found = failures(tmp_path, before, now, tolerance=tolerance)
    assert why in found if why else not found


@pytest.mark.parametrize("instead", [[], [log_text(10, model="vgg16", batch=32)]], ids=["gone", "half the batch"])
def test_a_missing_row_fails(tmp_path, instead):
    found = failures(tmp_path, [100, log_text(50, model="vgg16")], [100, *instead])
    assert found.startswith("vgg16, batch 64") and "missing" in found


@pytest.mark.parametrize(
    "wreck",
    [log_text(1, batch=1, ending=OOM), "", "F tensorflow/core/a.cc:1] Check failed", "bash: python: command not found"],
)
def test_a_failure_that_matches_nothing_fails(tmp_path, wreck):
    assert len(failures(tmp_path, [100], [100, wreck]).splitlines()) == 1


def test_trainers_logs_are_matched_by_their_file_names(tmp_path):
    def logs(folder, **rates):
        return write(tmp_path / folder, {f"{name}.log": f"train_samples_per_second = {rates[name]}" for name in rates})

    report = launcher.report(logs("now", small=100, large=5), baseline=logs("before", small=100, large=10, other=1))
    assert [message.split(".log: ")[1][:18] for message in report.regressions] == [
        "5.00 against 10.00",
        "missing, although ",
    ]


@pytest.mark.parametrize(
    ("before", "now", "why"),
    [
        ({"1/logs": 100, "8/logs": 800}, {"1/logs": 100, "8/logs": 200}, "200.00 against 800.00"),
        ({"1/logs": 100, "8/logs": 800}, {"1/logs": 100}, "8/logs/train.log: missing"),
        ({"1/logs": 100, "2/logs": 200}, {"1/logs": 100, "8/logs": 800}, "2/logs/train.log: missing"),
        ({".": 100, "8": 800}, {".": 100, "8": 800}, None),
        ({"1": 100}, {"1": 100, "new": 5}, None),
    ],
)
def test_logs_of_one_name_are_matched_by_their_folders(tmp_path, before, now, why):
    for side, rates in {"before": before, "now": now}.items():
        write(tmp_path / side, {f"{name}/train.log": f"train_samples_per_second = {rates[name]}" for name in rates})
    found = launcher.report(tmp_path / "now", baseline=tmp_path / "before").regressions
    assert [why in message for message in found] == ([True] if why else [])


def stored_jobs(path, *jobs):
    usual = {"format": 1, "path": "", "source": "job", "status": "succeeded", "variables": {}, "findings": []}
    rows = [{**usual, "job": job, "started": f"2026-01-0{job}", "throughput": rate, **more} for job, rate, more in jobs]
    path.write_text(json.dumps(rows))
    return path


OLD = [(str(job), 100, {}) for job in range(1, 6)]
BS_8, BS_64 = ({"variables": {"BS": size}, "model": "b"} for size in ("8", "64"))


@pytest.mark.parametrize(
    ("before", "now", "why"),
    [
        (OLD, [*OLD, ("6", 90, {})], "90.00 against 100.00"),
        ([*OLD[:1], ("6", 97, {})], [("6", 97, {})], "97.00 against 100.00"),
        (OLD, OLD, None),
        ([("1", 800, {"uploads": "a"}), ("2", 100, {"uploads": "b"})], [("3", 200, {"uploads": "c"})], "2 versions"),
        ([("1", 800, {"uploads": "a"}), ("2", 100, {"uploads": "b"})], [("3", 100, {"uploads": "b"})], None),
        (
            [("1", 1, {"variables": None}), ("2", 8, BS_8), ("3", 64, BS_64)],
            [("4", 1, {"variables": {"A": "1"}}), ("5", 8, BS_8)],
            "BS=64: missing",
        ),
    ],
)
def test_a_job_is_compared_with_the_right_jobs(tmp_path, before, now, why):
    before, now = stored_jobs(tmp_path / "before.json", *before), stored_jobs(tmp_path / "now.json", *now)
    found = launcher.report(now, baseline=before, tolerance=2).regressions
    assert [why in message for message in found] == ([True] if why else [])


@pytest.mark.parametrize("field", ["images_per_sec", "throughput"])
@pytest.mark.parametrize("rate", ["n/a", float("nan"), float("inf"), -1, 0, True, [1]])
def test_a_stored_rate_that_is_no_number_is_refused(tmp_path, field, rate):
    logs = write_logs(tmp_path / "logs", log_text(100))
    rows = [{**row, field: rate} for row in launcher.report(logs).rows]
    (tmp_path / "baseline.json").write_text(json.dumps(rows))
    with pytest.raises(launcher.SettingsError, match=r"baseline.json: .* of resnet50.* which is no rate"):
        launcher.report(logs, baseline=tmp_path / "baseline.json")


def test_the_command_exits_with_1_for_a_regression_and_2_for_nothing_to_compare(tmp_path):
    before, now = write_logs(tmp_path / "before", log_text(100)), write_logs(tmp_path / "now", log_text(80))
    (tmp_path / "baseline.json").write_text(cli("report", before, "--json").stdout)
    done = cli("report", now, "--baseline", tmp_path / "baseline.json", "--json")
    assert (done.returncode, len(json.loads(done.stdout)), "-20.0%" in done.stderr) == (1, 1, True)
    assert cli("report", now, f"--baseline={before}", "--tolerance=25").returncode == 0
    assert cli("report", write_logs(tmp_path / "other", log_text(80, batch=8)), f"--baseline={before}").returncode == 2
