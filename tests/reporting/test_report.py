"""What `report` makes of it."""

import csv
import re
import sys
from datetime import date

import pytest

import launcher
from tests.helpers import cli
from tests.reporting.logs import OOM, log_text, write_logs

NASTY = "=<script>alert(1)</script>$_{x$,"


def test_repeats_scale_against_their_own_kind_and_failures_count_for_nothing(tmp_path):
    logs = [
        log_text(90),
        log_text(110),
        log_text(1, ending=OOM),
        log_text(300, gpus=4),
        log_text(400, gpus=4, workers=2),
    ]
    logs += [log_text(999, gpus=2, batch=128), log_text(1, model="vgg16", ending=OOM)]
    report = launcher.report(write_logs(tmp_path / "logs", *logs))
    figures = [[row[name] for name in ("repeats", "mean", "speedup", "efficiency")] for row in report.rows]
    assert figures == [
        *[[2, 100, 1, 1]] * 3,
        [1, 300, 3, 0.75],
        [1, 400, 4, 0.5],
        [1, 999, None, None],
        [0, None, None, None],
    ]
    assert report.rows[0]["stdev"] == pytest.approx(14.142, abs=1e-3)
    assert re.search(r"resnet50 .* 100.00 +14.14 +2 .* 1 failed \(oom\)", str(report))
    assert re.search(r"vgg16 .* - +0 +failed \(oom\)", str(report))


def test_another_workers_log_is_no_repeat(tmp_path):
    logs = write_logs(tmp_path / "logs", log_text(200, workers=2), log_text(202, workers=2).replace("task:0", "task:1"))
    assert {(row["repeats"], row["mean"]) for row in launcher.report(logs).rows} == {(1, 200)}


@pytest.fixture
def lambda_logs(tmp_path):
    runs = [
        ("fp32", 1, "resnet50", 100),
        ("fp32", 2, "resnet50", 180.6),
        ("fp16", 1, "resnet50", 250),
        ("fp32", 1, "vgg16", 0),
    ]
    for precision, gpus, model, rate in runs:
        folder = tmp_path / f"logs/{NASTY.replace('/', '')}.logs/syn-replicated-{precision}-{gpus}gpus/{model}-64"
        text = log_text(rate, model=model, gpus=gpus, stamp=1600000000) if rate else OOM
        heat = "".join(f"{1600000000 + at}, 7.0, {95 if at < 1 else 60}, 90, \n" for at in range(-4, 100, 2))
        for kind, content in {"throughput": text, "thermal": heat}.items():
            (folder / kind).mkdir(parents=True)
            (folder / kind / "1").write_text(content)
    return tmp_path / "logs"


def test_every_form_is_written_and_names_stay_text(lambda_logs, tmp_path):
    write_logs(lambda_logs / "more", log_text(5, model=NASTY), log_text(9, model=NASTY, gpus=2))
    out = tmp_path / "out"
    done = cli(
        "report",
        lambda_logs,
        f"--html={out}/r.html",
        f"--csv={out}/r.csv",
        f"--png={out}",
        f"--lambda_csv={out}",
        "--k80",
    )
    assert (done.returncode, done.stdout.count("GPU 1 reached 90 °C"), "GPU 0 reached" in done.stdout) == (0, 1, False)
    page = (out / "r.html").read_text()
    assert ("<script" in page, "&lt;script&gt;" in page, re.findall(r'(?:src|href)="(?!data:)', page)) == (
        False,
        True,
        [],
    )
    assert {path.name for path in out.glob("*.png")} == {"losses.png", "scaling.png", "throughput.png", "timeline.png"}
    assert page.count("data:image/png") == 4

    def table(name):
        return list(csv.DictReader((out / name).read_text().splitlines()))

    assert [row["images_per_sec"] for row in table("r.csv")] == ["250.0", "100.0", "", "180.6", "5.0", "9.0"]
    assert table("r.csv")[-1]["model"] == f"'{NASTY}"
    name = NASTY.replace("/", "")
    wide = [
        [row[column] for column in ("name_gpu", "num_gpu", "resnet50", "vgg16", "alexnet")]
        for row in table("tf-train-throughput-fp32.csv")
    ]
    assert wide == [[f"'{name}", "1", "100", "failed", ""], [f"2x {name}", "2", "181", "", ""]]
    assert [row["resnet50"] for row in table("tf-train-bs-fp32.csv")] == ["64", "128"]
    assert [row["resnet50"] for row in table("tf-train-throughput-fp16.csv")] == ["250"]


def test_a_notebook_shows_the_charts_or_says_what_they_need(tmp_path, monkeypatch):
    logs = write_logs(tmp_path / "logs", log_text(100))
    assert "data:image/png" in launcher.report(logs)._repr_html_()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "install matplotlib" in launcher.report(logs)._repr_html_()
    with pytest.raises(launcher.SettingsError, match="pip install matplotlib"):
        launcher.report(logs).write_html(tmp_path / "r.html")


def test_jobs_that_are_tuned_otherwise_are_no_repeats(local):
    results = [
        launcher.launch(num_ps=0, env={"TF_XLA_FLAGS": flags, "TOKEN": token}) for flags, token in ("a1", "a2", "b3")
    ]
    assert [row["repeats"] for row in launcher.report(results).rows] == [2, 2, 1]


def test_a_log_is_not_taken_for_the_output(tmp_path):
    logs = write_logs(tmp_path / "logs", log_text(100), log_text(100))
    assert cli("report", "--csv", logs / "0.log", logs / "1.log").returncode == 2
    assert len(list(csv.DictReader(cli("report", logs, "--csv").stdout.splitlines()))) == 2


def test_text_and_page_name_the_rate_as_the_workload_does(local, tmp_path):
    result = launcher.launch(command="echo rate 7", metric=r"rate (\d+)")
    page = launcher.report(result)._repr_html_()
    assert (">throughput</th>" in page, "images/sec" in page) == (True, False)
    assert ("throughput" in str(launcher.report(result)), "images/sec" in str(launcher.report(result))) == (True, False)
    logs = write_logs(tmp_path / "logs", log_text(100))
    assert ">images/sec</th>" in launcher.report(logs)._repr_html_()
    assert re.search(r"throughput +unit.* 7.00 .* 100.00 +images/sec", str(launcher.report(result, logs)), re.DOTALL)
    names = [path.name for path in launcher.report(result, logs).write_png(tmp_path)]
    assert names == ["throughput.png", "throughput-2.png"], "one axis for each unit"


def test_the_page_opens_with_its_conclusion_and_keeps_long_commands_out_of_the_table(local):
    commands = [f"true {'--a-long-flag ' * 20}; echo rate {rate}" for rate in (7, 9)]
    page = launcher.report([launcher.launch(command=text, metric=r"rate (\d+)") for text in commands])._repr_html_()
    opening, table, rest = re.split("</?table", page)
    assert re.search(rf"Fastest: 9.00 .*Made on {date.today().year}-", opening, re.DOTALL)
    assert ("a-long-flag" in table, "command=[2] 9" in table, f"[2] {commands[1]}" in rest) == (False, True, True)


def test_it_says_why_no_wide_table_was_written(local, tmp_path):
    launcher.launch(run="plain", command="echo rate 7", metric=r"rate (\d+)")
    assert "--lambda_csv wrote nothing" in cli("report", "plain", f"--lambda_csv={tmp_path / 'wide'}").stderr
