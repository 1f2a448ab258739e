"""When a trial is stopped, and which rate it then has."""

import random

import pytest

import launcher
from launcher.jobs import trial
from launcher.jobs.trial import is_steady
from launcher.recommending.outcomes import outcomes_of, unit_of
from launcher.recommending.shapes import Shape
from launcher.state.result import JobResult
from tests.helpers import ENDLESS, job_processes, script, started

LIGHTNING = """
import time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        time.sleep(0.1)
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

lightning.Trainer(max_epochs=1, accelerator="cpu").fit(Model(), torch.utils.data.DataLoader(torch.ones(99999, 4)))
"""


def readings_until_steady(rates):
    return next((count for count in range(1, len(rates) + 1) if is_steady(rates[:count], [1])), None)


def only_trial(**settings):
    answer = launcher.recommend(**{"provider": "local", "num_workers": 1, **settings}).to_dict()
    (result,) = answer["trials"]
    return answer, result


def test_a_rate_is_steady_only_after_its_warm_up_and_later_if_it_is_noisy():
    noise = random.Random(1)
    assert readings_until_steady([100] * 50) == 10
    assert readings_until_steady([1, 5, 20, 40, *[100] * 50]) == 13
    assert 30 < readings_until_steady([noise.gauss(100, 8) for _ in range(500)]) < 500


def test_a_rate_that_keeps_climbing_is_not_steady():
    assert readings_until_steady([100 + step for step in range(200)]) is None


def test_a_mean_since_the_start_is_steady_only_once_its_warm_up_no_longer_shows():
    means = [100 * seconds / (seconds + 2) for seconds in range(1, 400)]
    assert (is_steady([4] * 20, means[:20]), is_steady([4] * 400, means)) == (False, True)


def test_an_evaluation_before_the_training_is_not_measured():
    evaluates = "for n in $(seq 40); do echo eval rate 3000; sleep 0.03; done"
    command = f"{evaluates}; while :; do echo rate 1000; sleep 0.02; done"
    assert only_trial(command=command, metric=r"rate (\d+)")[1]["throughput"] == 1000


def test_a_benchmark_goes_on_until_its_slowest_worker_has_a_rate(local):
    tasks = {"worker/0": ENDLESS, "worker/1": [["sleep", 1.5], *ENDLESS]}
    assert only_trial(num_workers=2, workload_args=script(tasks))[1]["throughput"] == 100 + 101


def test_training_before_the_only_reading_is_no_start_up():
    _, result = only_trial(command="sleep 2; echo rate 5; sleep 0.7", metric=r"rate (\d+)")
    assert result["trial"]["startup_seconds"] < result["seconds"] - 2.5


@pytest.mark.slow
def test_a_default_lightning_script_is_read_while_it_runs(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setattr(trial, "LONGEST_SECONDS", 2)
    (tmp_path / "fit.py").write_text(LIGHTNING)
    answer, result = only_trial(upload=tmp_path / "fit.py", command="python fit.py", start_timeout=200)
    assert (result["log_format"], answer["unit"], 0 < answer["best"]["throughput"] <= 10.5) == (
        "Lightning",
        "batches/s",
        True,
    )


def test_a_trainer_that_logs_tokens_is_counted_in_tokens():
    metrics = "{'loss': 1.0, 'epoch': 0.1, 'train_tokens_per_second': 32000.0}"
    bar = rf"""echo "{metrics}"; printf ' 1%%| | %d/99999 [00:01<10:00,  4.00it/s]\n' $n"""
    answer, _ = only_trial(command=f"for n in $(seq 99999); do {bar}; sleep 0.02; done")
    assert (answer["best"]["throughput"], answer["unit"]) == (32000, "tokens/s")


@pytest.mark.parametrize(
    ("rates", "scope", "counted", "unit"),
    [((4, 3.5), None, [4, 7], "batches/s"), ((4, 7), None, [4, 7], "steps/s"), ((4, 3), "cluster", [4, 3], "steps/s")],
)
def test_steps_add_up_over_devices_unless_they_share_one_batch(rates, scope, counted, unit):
    known = {"status": "succeeded", "unit": "steps/s", "settings": {"metric_scope": scope}}
    results = {
        Shape("a", size): JobResult(throughput=rate, throughput_per_device=rate, devices=size, **known)
        for size, rate in enumerate(rates, 1)
    }
    assert ([outcome.throughput for outcome in outcomes_of(results).values()], unit_of(results)) == (counted, unit)


def test_a_trial_that_is_stopped_has_succeeded_and_left_nothing(training, tmp_path, home):
    (tmp_path / "model.bin").write_text("mine")
    _, result = only_trial(**training, output=tmp_path / "output", download=f"model.bin:{tmp_path}/model.bin")
    assert (result["status"], result["failure"], result["throughput"]) == ("succeeded", None, 100)
    assert (result["trial"]["stopped"], 0 < result["trial"]["startup_seconds"] < result["seconds"]) == ("steady", True)
    assert ((tmp_path / "model.bin").read_text(), (tmp_path / "output").exists()) == ("mine", False)
    assert (list(home.rglob("weights")), job_processes(result["job"]), launcher.status(provider="local")) == (
        [],
        {},
        [],
    )


def test_what_a_program_prints_while_it_is_stopped_does_not_count():
    last_words = "echo 'Traceback (most recent call last)'; echo rate 7; exit 1"
    command = f'trap "{last_words}" TERM; while :; do echo rate 50; sleep 0.02; done'
    assert only_trial(command=command, metric=r"rate (\d+)")[1]["throughput"] == 50


def test_a_rate_that_never_settles_is_taken_with_a_wider_range(monkeypatch):
    monkeypatch.setattr(trial, "LONGEST_SECONDS", 1)
    answer, result = only_trial(
        command="for n in $(seq 9 9999); do echo rate $n; sleep 0.1; done", metric=r"rate (\d+)"
    )
    assert (result["trial"]["stopped"], answer["best"]["high"] / answer["best"]["low"] > 1.2) == ("unsteady", True)
    assert "did not become steady" in str(answer["notes"])


@pytest.mark.parametrize("command", ["sleep 600", "true"])
def test_a_command_without_a_rate_ends_the_search(command):
    answer, result = only_trial(command=command, num_workers=[1, 2], start_timeout=2)
    assert (answer["best"], result["status"]) == (None, "failed")
    assert "--metric reads the rate" in answer["shapes"][0]["reason"]


def test_a_trainer_that_reports_steps_is_counted_in_the_batches_of_all_devices():
    bar = r"""echo "{'loss': 1.0, 'epoch': 0.1}"; printf ' 1%%| | %d/99999 [00:01<10:00,  4.00it/s]\n' $n"""
    answer, result = only_trial(command=f"for n in $(seq 99999); do {bar}; sleep 0.02; done", num_workers=2, work=28800)
    assert (result["throughput"], result["unit"]) == (4, "steps/s")
    assert (answer["best"]["throughput"], answer["unit"]) == (8, "batches/s")
    assert "28,800 batches" in answer["answer"]


def test_a_benchmark_is_stopped_with_the_sum_of_its_workers_and_writes_no_checkpoint(local):
    flags = ["--train_dir", "/mine", "--save_model_secs=5", "--display_every=1"]
    _, result = only_trial(num_workers=2, workload_args=[*flags, *script({"worker/0": ENDLESS, "worker/1": ENDLESS})])
    given = started(result["tasks"][0]["log"])["flags"]
    assert (result["throughput"], result["unit"]) == (100 + 101, "images/s")
    assert {"train_dir", "mine", "save_model_secs", "display_every"} & given.keys() == {"display_every"}


def test_a_benchmark_that_finishes_first_has_its_total(local):
    _, result = only_trial(num_workers=2)
    assert (result["throughput"], result["trial"]["stopped"]) == (201, None)


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["cnn", "torch"])
def test_the_bundled_benchmarks_are_stopped_too(workload, monkeypatch):
    if workload == "torch":
        pytest.importorskip("transformers")
    monkeypatch.setattr(trial, "LONGEST_SECONDS", 0)
    monkeypatch.setattr(trial, "FEWEST_READINGS", 2)
    _, result = only_trial(workload=workload, batch_size=2, num_batches=10**7, num_warmup_batches=1)
    assert (result["status"], bool(result["trial"]["stopped"]), result["unit"]) == ("succeeded", True, "images/s")


def test_a_rate_on_burst_bandwidth_is_cut_to_what_the_network_sustains():
    usage = {"sent_mbit": 3000, "received_mbit": 10, "is_timed": True, "samples": 30, "tasks": {}, "gpus": []}
    node = {"hardware": {"ps/0": {"baseline_gbit": 0.75}}, "telemetry": {"ps/0": usage}}
    (outcome,) = outcomes_of({Shape("a", 1): JobResult(status="succeeded", throughput=800, **node)}).values()
    assert (outcome.throughput, outcome.sustained) == (800, 200)
