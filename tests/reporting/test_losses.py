"""The split of a row's gap to ideal scaling. scripts/diagnosis-trials checks it against real training."""

import csv
import json
import re

import pytest

import launcher
from launcher.reporting.losses import CAUSES, split_gap
from launcher.telemetry.time_use import time_use
from tests.reporting.logs import log_text, write_logs
from tests.telemetry.nodes import workers

ALONE = {"phases": "oooooooopp", "task": {"running": 1, "waiting": 0}}
"""A step takes 100 ms. In the rows below it takes 200 ms, so half of the ideal rate is lost."""
WAITS = {"phases": "oooopppppp", "task": {"running": 0.5, "waiting": 0}}
SHARED = {"hardware": {"cores": 2, "machine": "one"}, "cpu_percent": 100}
ON_GPU = {"gpu": {"busy": "98 %"}, "phases": "ooooooooop"}


@pytest.fixture
def report(tmp_path):
    def make(*row, base=ALONE, efficiency=0.5, steps=(None, None)):
        for nodes, rate, step in zip(
            [workers(base), workers(*row)], [100, 100 * len(row) * efficiency], steps, strict=True
        ):
            result = {
                **{"format": 1, "job": f"job-{len(nodes)}", "status": "succeeded", "failure": None, "tasks": []},
                **{"workload": "command", "settings": {"num_workers": len(nodes)}, "step_time": step},
                **{"throughput": rate, "unit": "samples/s", "metric_scope": "cluster"},
                "nodes": [{"name": node.name, "private_address": node.address} for node in nodes],
                "hardware": {node.name: node.hardware for node in nodes},
                "telemetry": {node.name: node.usage for node in nodes},
            }
            (tmp_path / f"{len(nodes)}.json").write_text(json.dumps(result))
        return launcher.report(tmp_path / "1.json", tmp_path / f"{len(row)}.json")

    return make


def split(report):
    losses = report.rows[-1]["losses"]
    return {cause: round(losses[cause], 1) for cause in CAUSES if losses[cause] >= 0.05}


@pytest.mark.parametrize(
    ("row", "expected", "advice"),
    [
        ([{**WAITS, "unsent": {"worker/1": 0.5}}, WAITS], {"communication": 0.5}, "faster network"),
        ([*({**WAITS, "unsent": {f"worker/{n}": 0.5}} for n in (1, 2)), WAITS], {"communication": 0.5}, "of worker/1"),
        ([WAITS, WAITS], {"communication": 0.5}, "faster network"),
        ([WAITS, {**WAITS, "phases": "ooooooooop"}, WAITS], {"slowest_node": 0.5}, "wait for worker/1"),
        ([WAITS, WAITS, {**WAITS, "task": {"running": 0.5, "waiting": 0.5}}], {"slowest_node": 0.5}, "worker/2"),
        ([WAITS, {**WAITS, "phases": "iiiiioooop"}], {"input": 0.5}, "input of worker/1"),
        ([{**WAITS, "phases": "iiiiioooop"}] * 2, {"input": 0.5}, "the input with"),
        ([{**WAITS, "phases": "iiiooooppp"}] * 2, {"input": 0.3, "communication": 0.2}, "the input with"),
        ([{**WAITS, "task": {"running": 0.5, "waiting": 0.4}, **SHARED}] * 4, {"contention": 0.5}, "cores and memory"),
        ([{**ALONE, **SHARED, "cpu_percent": 50}] * 2, {"contention": 0.5}, "cores and memory"),
        ([ALONE] * 2, {"unexplained": 0.5}, "same work"),
    ],
)
def test_the_gap_goes_to_the_planted_cause(report, row, expected, advice):
    made = report(*row)
    assert (split(made), advice in made.rows[-1]["losses"]["advice"]) == (expected, True)
    assert made.rows[0]["losses"] is None


def test_input_that_is_as_slow_in_the_base_costs_no_efficiency(report):
    row = {**WAITS, "phases": "iioopppppp"}
    assert split(report(row, row, base={**ALONE, "phases": "iiiioooopp"})) == {"communication": 0.5}


def test_time_in_tensorflow_is_communication_only_with_a_backlog(report):
    base, row = {**ALONE, "phases": "f"}, {**WAITS, "phases": "f"}
    assert split(report(row, row, base=base)) == {"unexplained": 0.5}
    assert split(report(row, {**row, "unsent": {"worker/0": 0.4}}, base=base)) == {"communication": 0.5}


def test_without_stacks_or_a_backlog_no_cause_is_guessed(report):
    made = report(*[{**WAITS, "phases": ""}] * 2)
    assert (split(made), made.rows[-1]["losses"]["confidence"]) == ({"unexplained": 0.5}, "low")


def test_on_gpus_only_idle_time_counts_as_input_and_the_rest_is_inferred(report):
    loads = {"gpu": {"busy": "80 %"}, "phases": "iiiiiiooop"}
    made = report(loads, loads, base=ON_GPU)
    assert (split(made), made.rows[-1]["losses"]["confidence"]) == ({"input": 0.2, "communication": 0.3}, "medium")


@pytest.mark.parametrize(("first_ms", "cause"), [(140, "unexplained"), (100, "slowest_node")])
def test_a_workload_that_times_its_compute_settles_the_communication(report, first_ms, cause):
    alone = {"step_ms": 100, "compute_ms_by_task": {"worker/0": 100}}
    two = {"step_ms": 200, "compute_ms_by_task": {"worker/0": first_ms, "worker/1": 142}}
    assert split(report(ON_GPU, ON_GPU, base=ON_GPU, steps=(alone, two))) == {"communication": 0.3, cause: 0.2}


@pytest.mark.parametrize("efficiency", [0.2, 0.5, 0.99, 1.2])
def test_the_shares_add_up_to_the_gap(report, efficiency):
    losses = report(WAITS, {**WAITS, "phases": "iiiiioooop"}, efficiency=efficiency).rows[-1]["losses"]
    assert sum(losses[cause] for cause in CAUSES) == pytest.approx(max(1 - efficiency, 0), abs=0.001)


def test_every_form_has_the_split_and_the_json_reads_back(report, tmp_path):
    made = report({**WAITS, "unsent": {"worker/1": 0.5}}, WAITS)
    assert "50% communication (high confidence, ±4 points)" in str(made)
    assert 'alt="Lost efficiency"' in made._repr_html_()
    assert [row["loss_communication"] for row in csv.DictReader(made.to_csv().splitlines())] == ["", "0.5"]
    (tmp_path / "saved.json").write_text(json.dumps(made.rows))
    again = launcher.report(tmp_path / "saved.json").rows[-1]
    assert (again["losses"], again["findings"]) == (made.rows[-1]["losses"], made.rows[-1]["findings"])


def test_a_repeat_without_stacks_changes_no_share():
    sampled, blind = (time_use(workers({**ALONE, "phases": phases})) for phases in ("iiiioooopp", ""))
    row = time_use(workers(*[{**WAITS, "phases": "iioopppppp"}] * 2))
    assert split_gap(0.5, [row], [sampled, blind], is_synthetic=False).shares["input"] == 0


def test_a_saved_report_with_a_damaged_time_use_is_refused(report, tmp_path):
    rows = report(WAITS, WAITS).rows
    rows[1]["time_use"]["input"] = None
    (tmp_path / "saved.json").write_text(json.dumps(rows))
    with pytest.raises(launcher.SettingsError, match="Cannot read"):
        launcher.report(tmp_path / "saved.json")


def test_a_row_with_as_many_devices_as_its_base_is_split_too(tmp_path):
    logs = log_text(800, gpus=8, workers=2), log_text(400, gpus=4, workers=4), log_text(1500, gpus=8, workers=4)
    rows = launcher.report(write_logs(tmp_path / "logs", *logs)).rows
    assert [row["losses"] and row["losses"]["unexplained"] for row in rows] == [None, 0.5, 0.0625]


@pytest.mark.parametrize(("rate", "findings"), [(116, ["poor_scaling"]), (300, [])])
def test_a_row_below_70_percent_never_has_no_findings(tmp_path, rate, findings):
    made = launcher.report(write_logs(tmp_path / "logs", log_text(100), log_text(rate, gpus=4)))
    assert [finding["kind"] for finding in made.rows[-1]["findings"]] == findings
    assert ("No findings" in made._repr_html_(), "% unexplained (low confidence)" in str(made)) == (not findings, True)


@pytest.mark.parametrize(
    ("kind", "repeats", "shown"),
    [
        ("hot_gpu", [["GPU 0", "GPU 1"], ["GPU 0", "GPU 1"]], ["GPU 0", "GPU 1"]),
        ("hot_gpu", [["GPU 1"], ["GPU 0", "GPU 1"]], ["GPU 1", "GPU 0"]),
        ("split_batch", [["Model a", "Model b"], ["Model a", "Model b"]], ["Model a", "Model b"]),
    ],
)
def test_like_findings_are_all_shown_within_a_job_and_once_for_its_repeats(tmp_path, kind, repeats, shown):
    def row(number, parts):
        findings = [{"kind": kind, "subject": "worker/0", "message": f"{part} reached {number}."} for part in parts]
        usual = {"format": 1, "path": "", "source": "job", "status": "succeeded", "variables": {}, "throughput": 100}
        return {**usual, "job": str(number), "findings": findings}

    (tmp_path / "rows.json").write_text(json.dumps([row(*repeat) for repeat in enumerate(repeats)]))
    assert re.findall(r"(\w+ \w) reached", str(launcher.report(tmp_path / "rows.json"))) == shown
