"""From the matches of --metric to a throughput."""

import random
import time

import pytest

import launcher
from launcher.planning.load import with_defaults
from launcher.state.lines import LONGEST_LINE, LineSplitter
from launcher.types import Rate
from launcher.workloads.command.workload import Command
from launcher.workloads.rates import peak_tflops, rate_fields
from tests.helpers import cli

README = r"(\S+) samples/sec"
TRACEBACK = "Traceback (most recent call last):"


def rates_of(metric, *logs, **settings):
    workload = Command(with_defaults({"command": "true", "metric": metric, "num_workers": len(logs), **settings}), 0)
    readers = {slot.name: workload.reader(slot.name) for slot in workload.slots}
    for reader, lines in zip(readers.values(), logs, strict=True):
        for line in lines:
            reader.feed(line)
    return workload.rates(readers)


def printed(*rates):
    return [f"{rate} samples/sec" for rate in rates]


@pytest.mark.parametrize(
    ("metric", "lines", "rate"),
    [
        (README, printed(400, 18000, 18200, 18300, 18100, 21667), 18200),
        (README, printed(10, 20, 30, 100, 102), 101),
        (README, printed(10, 42), 42),
        (README, printed(1234567.89), 1234567.89),
        (README, printed(0, "?", 5, 7, 7), 7),
        (README, [*printed(5, 7, 7), *["eval: 90 samples/sec"] * 9, "[Validation] 90 samples/sec"], 7),
        *(
            (README, [*printed(5), *[line] * 5], 7)
            for line in ("loss=1 val_loss=2 7 samples/sec", "7 samples/sec (best val: 0.4)", "/val/a 7 samples/sec")
        ),
        *(
            (README, ["train: loss 0.5, 7 samples/sec", f"{label} 90 samples/sec"] * 5, 7)
            for label in (
                "eval: loss 0.4,",
                "Test: acc 91",
                "step 5 val_loss=1",
                "val_epoch 1:",
                "Eval-epoch 1",
                "val:",
            )
        ),
        (README, [*printed(*[90] * 9), TRACEBACK, *printed(1, 7, 7), TRACEBACK], 7),
        (r"([\d.]+) tok/s", ["1.5e+04 tok/s"], 15000),
        (r"rate ([\d.]+)", ["rate 2.5 tokens/s", "rate 2.5it/s"], 2.5),
        (README, [*["warm-up 5 samples/sec"] * 9, *printed(7, 7)], 7),
        (README, ["test: 90 samples/sec"], 90),
        (r"per_second=(\d+)", ["train_samples_per_second=7", "eval_samples_per_second=90"], 7),
        (r"(\S+) it/s", ["3 it/s\r5.5 it/s\r5.5 it/s", "done"], 5.5),
        (r"(\S+) it/s", ["\x1b[2K12.5 it/s"], 12.5),
        (r"(\S+) it/s", ["9 it/s\x1b[1G12.5 it/s\x1b(B"], 12.5),
        (r"rate: \S+", ["\x1b[1mrate: \x1b[32m1,234.5\x1b[0m"], 1234.5),
        (r"rate=(\S+)", ["rate=2.5e3, loss=1"], 2500),
        (r"a=(\d+)|b=(\d+)", ["a=1 b=2"], 2),
        (r"(\d+) it/s", ["1,012.5 it/s"], 1012.5),
        (r"rate (\d+)", ["rate 12.5."], 12.5),
        (r",(\d+),", ["10,250,3"], 250),
        (r"(?P<step>\d+): (\d+)", ["3: 400"], 400),
        (r"rate=(\S+)", ["rate=12,5"], None),
        (r"rate=(\S+)", ["rate=7", "rate=nan"], None),
        (r"rate=(\S+)", ["rate=0"], None),
        *(
            (r"(.*) it/s", [f"{text} it/s"], None)
            for text in ("12.5k", "3.4 M", "2.5B", "2 billion", "12_345", "1.2.3")
        ),
        *((r"rate ([\d.]+)", [f"rate {text}"], None) for text in ("2.5B", "2.5m", "2.5 million", "12.5ktok/s")),
        (README, printed(950, 990, "1.2k", "1.1k"), None),
        (r"rate=(\S+)", ["rate=-3"], None),
        (r"step \d+: \d+", ["step 3: 400"], None),
        (r"rate=(\S+)", ["nothing"], None),
    ],
)
def test_a_metric_gives_the_steady_median_or_a_warning(metric, lines, rate):
    rates = rates_of(metric, lines)
    assert (rates.rate and rates.rate.value, bool(rates.warning)) == (rate, rate is None)


def test_the_spread_is_that_of_the_steady_part():
    noise = random.Random(1)
    rate = rates_of(README, printed(*[700] * 20, *(round(noise.gauss(1000, 10), 1) for _ in range(400)))).rate
    assert (rate.value, rate.stdev, rate.readings) == (pytest.approx(1000, abs=2), pytest.approx(10, abs=1), 400)


@pytest.mark.parametrize(
    ("scope", "throughput", "per_device", "efficiency"),
    [(None, 100, None, None), ("cluster", 100, 25, 0.5), ("worker", 240, 60, 1.2), ("device", 480, 120, 1.2)],
)
def test_the_scope_decides_the_clusters_rate(local, scope, throughput, per_device, efficiency):
    settings = {"command": "echo $((100 + 40 * RANK)) samples/sec", "metric": README, "metric_scope": scope}
    one, two = (launcher.launch(num_workers=count, device="cpu", num_gpus=2, **settings) for count in (1, 2))
    assert (two.throughput, two.images_per_sec, two.throughput_per_device) == (throughput, throughput, per_device)
    assert ([task.throughput for task in two.tasks], two.metric_scope) == ([100, 140], scope or "ambiguous")
    report = launcher.report(one, two)
    assert (report.rows[1]["efficiency"], "ambiguous" in str(report)) == (efficiency, scope is None)


def test_the_unit_reaches_the_summary_the_report_and_the_steps(local):
    command = "for step in 100 200 300; do echo step $step loss 0.5 $((step + 5000)) tok/s; done"
    done = cli("--run=lm", f"--command={command}", r"--metric=(\d+) tok/s", "--unit=tokens")
    assert ("tokens/s    5250.00 for the whole cluster" in done.stdout, "images" in done.stdout) == (True, False)
    result = launcher.attach("lm").wait()
    assert (result.throughput, result.unit, result.images_per_sec, result.readings) == (5250, "tokens/s", None, 2)
    steps = result.steps()
    assert (list(steps["step"]), list(steps["throughput"]), set(steps["loss"])) == (
        [100, 200, 300],
        [5100, 5200, 5300],
        {0.5},
    )
    assert steps["images_per_sec"].isna().all()
    report = launcher.report(result)
    for text in (str(report), report.to_csv(), report._repr_html_(), result._repr_html_(), repr(result)):
        assert ("tokens/s" in text, "images/s" in text) == (True, False)


def test_steps_without_a_number_are_not_given_one(local):
    assert launcher.launch(command="echo 7 samples/sec", metric=README).steps()["step"].isna().all()


def test_only_the_last_attempt_counts(local):
    command = "[ -e once ] || { touch once; yes 9 samples/sec | head -n 20; exit 1; }; echo 7 samples/sec"
    assert launcher.launch(command=command, metric=README, max_attempts=2).throughput == 7


@pytest.mark.parametrize("filler", [b"=", b"7 ", b"12345678,", "é".encode(), b"1%|# |\r"])
@pytest.mark.parametrize("offset", range(-12, 4, 3))
def test_a_number_at_the_cut_of_a_long_line_is_never_shortened(filler, offset):
    before = (filler * LONGEST_LINE)[: (LONGEST_LINE + offset) // len(filler) * len(filler)]
    lines = LineSplitter().feed(before + b" rate=123456.78 " + filler * 3000 + b"\n")
    assert (len(lines), rates_of(r"rate=(\S+)", lines).rate.value) == (2, 123456.78)


@pytest.mark.parametrize("metric", [README, r"(.*) samples/sec", r"([\w.]+) samples/sec"])
def test_a_long_word_costs_no_reading(metric):
    rates = rates_of(metric, [*["x" * 60_000] * 20, *printed(12.5)])
    assert (rates.rate.value, rates.warning) == (12.5, None)


def test_a_line_that_takes_too_long_is_skipped_and_a_hopeless_pattern_is_given_up():
    rates = rates_of(r"(a+)+ (\d+)$|rate (\d+)", ["a" * 60, "rate 7"])
    assert (rates.rate.value, "too slow for 1 line" in rates.warning) == (7, True)
    rates = rates_of(r"(a+)+ (\d+)$|rate (\d+)", ["rate 7", *["a" * 60] * 1000])
    assert (rates.rate, "too slow" in rates.warning) == (None, True)


@pytest.mark.slow
def test_a_flood_of_matches_is_read_quickly(local):
    began = time.process_time()
    result = launcher.launch(command="seq -f 'step %.0f of many: 1234.5 samples/sec' 750000", metric=README)
    assert (result.throughput, result.readings) == (1234.5, 749_999)
    assert time.process_time() - began < 8


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [("NVIDIA L4", 121), ("NVIDIA L40S", 362), ("NVIDIA A10", None), ("NVIDIA H100 PCIe", 756), ("p5en.48xlarge", 989)],
)
def test_a_gpu_is_known_by_its_whole_name(gpu, peak):
    assert peak_tflops(gpu) == peak


def test_the_mfu_of_llama_3_is_what_its_log_says():
    rate = Rate(value=6785, unit="tokens/s", scope="device")
    assert rate_fields(rate, 4, 32, peak_tflops("NVIDIA H100 80GB HBM3"), 57.9e9)["mfu"] == pytest.approx(
        0.397, abs=1e-3
    )
    assert rate_fields(rate, 4, 32, None, 57.9e9)["mfu"] is None
    assert rate_fields(rate, 4, 32, 989, 57.9e12)["mfu"] is None
