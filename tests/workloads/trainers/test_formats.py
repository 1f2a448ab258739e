"""Each trainer's output gives its rate. The lines here are made up in the trainers' formats."""

import json

import pytest

import launcher
from tests.helpers import REPOSITORY

PUBLISHED = REPOSITORY.parent / "shared/data/trainer-logs"
NAMES = {"hf-trainer": "hugging face trainer", "mllog": "mlperf"}


def titan(step, tps, mfu="38.00%", kind="step"):
    colours = f"\x1b[31m{kind}: {step:2}  \x1b[32mloss:  7.1000  grad_norm:  1.2000  memory: 40.00GiB(50.00%)"
    return f"[titan] 2026-01-01 - root - INFO - {colours}  \x1b[34mtps: {tps:,}  tflops: 376.00  mfu: {mfu}\x1b[39m"


def megatron(step, ms, more=""):
    times = f"elapsed time per iteration (ms): {ms:.1f} |{more} learning rate: 1.0E-05 | global batch size:   512 |"
    return f" [2026-01-01 00:00:00] iteration {step:8}/     500 | consumed samples: {step * 512} | {times}"


def nemo(step, seconds):
    counts = f"global_batch_size: 128 | global_step: {step} | reduced_train_loss: 11.03"
    return f"Training epoch 0, iteration {step}/99 | {counts} | train_step_timing in s: {seconds} | val_loss: 4.1"


def deepspeed(step, rate):
    steps = f"epoch=0/micro_step={step}/global_step={step}"
    return f"[INFO] [timer.py:264:stop] {steps}, RunningAvgSamplesPerSec=50.5, CurrSamplesPerSec={rate}, Mem=1GB"


def timm(epoch, index, rate, mean):
    times = f"Time: 0.250s, {rate:7.2f}/s  (0.256s, {mean:7.2f}/s)"
    return f"Train: {epoch} [{index:4}/625 (  8%)]  Loss: 6.10 (6.30)  {times}  LR: 1.000e-02"


def bar(name, done, total, time, speed):
    return f"{name}{100 * done // total:3}%|##  | {done}/{total} [{time}<00:06, {speed}]"


def keras(done, time, more=""):
    return f"\x1b[1m{done}/400\x1b[0m \x1b[32m━━━━\x1b[0m \x1b[1m0s\x1b[0m {time}/step - loss: 0.5{more}\b\b\b"


def mllog(seconds, key, value=None, **metadata):
    return ":::MLLOG " + json.dumps({"time_ms": seconds * 1000, "key": key, "value": value, "metadata": metadata})


def mlperf_epoch(number, began, seconds):
    keys = {began: "epoch_start", began + seconds: "eval_start", began + seconds + 30: "epoch_stop"}
    return [mllog(time, key, epoch_num=number) for time, key in keys.items()]


def summary(steps):
    rates = {"train_samples_per_second": steps * 0.08, "train_steps_per_second": steps / 100}
    return str({"train_runtime": 100.0, **rates})


NCCL_HEADER = "#   size   count   type   redop   root   time   algbw   busbw #wrong   time   algbw   busbw #wrong"
TRACEBACK = "Traceback (most recent call last):"
HF_LOSS = "{'loss': 2.5, 'learning_rate': 1e-05, 'epoch': 0.1}"
LOGS = {
    "HF 5": (["{'train_runtime': '12.5', 'train_samples_per_second': '1.234e+04', 'epoch': '1'}"], 12340, "samples/s"),
    "HF's table": (
        ["  train_runtime = 0:02:00.50", "  train_samples_per_second =  53.1", "  eval_samples_per_second =  400.2"],
        53.1,
        "samples/s",
    ),
    "HF, with a noisy end": (
        [
            summary(1000),
            "Exception ignored in: <function __del__>",
            TRACEBACK,
            "Killed by a cat",
            "exited with exit code 0",
        ],
        80,
        "samples/s",
    ),
    "HF on DeepSpeed": ([deepspeed(10, 7), deepspeed(20, 7), summary(1000)], 80, "samples/s"),
    "HF 4, resumed": (
        [
            bar("", 0, 1000, "00:00", "?it/s"),
            bar("", 751, 1000, "00:02", "375.50it/s"),
            summary(1000),
            bar("", 1000, 1000, "01:40", " 2.50it/s"),
        ],
        20,
        "samples/s",
    ),
    "HF 4, stopped early": (
        [bar("", 1, 1000, "00:01", " 1.00it/s"), bar("", 500, 1000, "01:40", " 5.00it/s"), summary(1000)],
        40,
        "samples/s",
    ),
    "HF, cut short": ([HF_LOSS.replace("}", ", 'train_tokens_per_second': '953.7'}")], 953.7, "tokens/s"),
    "torchtitan": (
        [
            "Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]",
            titan(1, 150),
            titan(10, 6500),
            titan(20, 6400),
            titan(20, 30000, kind="validate step"),
            titan(30, 6600, mfu="N/A"),
        ],
        8 * 6500,
        "tokens/s",
    ),
    "torchtitan, restarted": (
        ["Building device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=8, cp=1, tp=1, ep=4"]
        + [titan(step, 900) for step in range(1, 30)]
        + [titan(11, 10), titan(12, 100), titan(13, 100), titan(12, 100)],
        1600,
        "tokens/s",
    ),
    "Megatron": ([megatron(1, 44000), megatron(2, 1000), megatron(3, 800), megatron(4, 2000)], 512, "samples/s"),
    "Megatron, resumed on fewer GPUs": (
        [
            *(megatron(step, 1000) for step in range(1, 9)),
            "using world size: 4,",
            megatron(9, 9000),
            megatron(10, 2000),
        ],
        256,
        "samples/s",
    ),
    "Megatron, resumed after a crash": (
        [*(megatron(step, 1000) for step in range(1, 9)), TRACEBACK, megatron(9, 9000), megatron(10, 2000)],
        256,
        "samples/s",
    ),
    "NeMo 1": (
        [
            f"Epoch 0: : 2%|# | {step}/128 [00:47<49:46, global_step={step}.0, consumed_samples={samples}, "
            "train_step_timing in s=4.0]"
            for step, samples in enumerate(["99712.0", "99840.0", "99968.0", "1e+5", "1e+5"])
        ],
        32,
        "samples/s",
    ),
    "Megatron in seconds": ([megatron(2, 4).replace("(ms)", "(s)")], 128, "samples/s"),
    "NeMo": (
        [nemo(0, 60), bar("Epoch 0: ", 2, 99, "00:08", " 0.25it/s"), nemo(1, 4), nemo(2, 4), nemo(3, 5)],
        32,
        "samples/s",
    ),
    "DeepSpeed": ([deepspeed(10, 9), deepspeed(20, 92.0), deepspeed(30, 91), deepspeed(40, 95)], 92, "samples/s"),
    "timm": (
        [timm(0, 600, 1900, 900), timm(1, 0, 100, 100), timm(1, 624, 2048, 2000), timm(2, 0, 150, 150)],
        2000,
        "images/s",
    ),
    "timm's only epoch": ([timm(0, 0, 13, 13), timm(0, 50, 2000, 500), timm(0, 100, 2100, 800)], 2050, "images/s"),
    "Lightning": (
        [bar(f"Epoch {epoch}: ", 100, 100, "00:10", f"{rate}it/s") for epoch, rate in [(0, 4.01), (1, 10.01), (1, 7.5)]]
        + [bar("Validation DataLoader 0: ", 9, 10, "00:01", "99.00it/s")],
        10.01,
        "batches/s",
    ),
    "Lightning, slowly": ([bar("Epoch 3: ", 40, 100, "02:40", " 4.00s/it")], 0.25, "batches/s"),
    "Lightning after compiling": (
        [bar("Epoch 0: ", 1, 101, "00:50", " 0.02it/s"), bar("Epoch 0: ", 101, 101, "01:40", " 1.01it/s")],
        2,
        "batches/s",
    ),
    "Lightning, validating within an epoch": (
        [
            bar("Epoch 0: ", 10, 20, "00:01", "10.00it/s"),
            bar("Validation DataLoader 0: ", 9, 10, "00:01", " 9.00it/s"),
            bar("Epoch 0: ", 20, 20, "00:03", " 6.67it/s"),
        ],
        10,
        "batches/s",
    ),
    "Lightning 1 without a length": (["Epoch 0: : 200it [00:20, 10.00it/s, loss=1, v_num=0]"], 10, "batches/s"),
    "a bar like Lightning's": (
        [bar("Epoch 1: ", 500, 500, "01:40", " 5.00it/s"), bar("Epoch 1: ", 50, 50, "00:01", "40.00it/s")],
        5,
        "batches/s",
    ),
    "Lightning with Rich": (["Epoch 2/2  ━━━━╸━━ 20/20 0:00:01 • 0:00:00 18.81it/s v_num: 0"], 18.81, "batches/s"),
    "Keras 3": (
        [
            "Epoch 1/2",
            keras(400, "90ms"),
            "Epoch 2/2",
            keras(399, "40ms"),
            keras(400, "50ms", " - val_loss: 0.4"),
            keras(400, "2ms"),
        ],
        25,
        "steps/s",
    ),
    "Keras, one epoch": ([keras(400, "500us"), keras(400, "100us")], 2000, "steps/s"),
    "Keras, evaluating first": ([keras(400, "2ms"), keras(400, "50ms")], 20, "steps/s"),
    "Keras, evaluating in a callback and at the end": (
        [
            *("Epoch 1/2", "40/40 - 0s - 2ms/step - loss: 0.1", "20/20 - 2s - 90ms/step - loss: 0.2"),
            *("Epoch 2/2", "40/40 - 0s - 2ms/step - loss: 0.1", "20/20 - 1s - 50ms/step - loss: 0.2"),
            "9000/9000 - 18s - 2ms/step - loss: 0.1",
        ],
        20,
        "steps/s",
    ),
    "Keras 2.3, quietly": (["Epoch 1/1", "400/400 - 16s - loss: 0.5 - accuracy: 0.9"], 25, "steps/s"),
    "Keras 2, quietly": (["Epoch 1/1", "400/400 - 12s - loss: 0.5 - 12s/epoch - 25ms/step"], 40, "steps/s"),
    "Keras, in samples": (
        ["Train on 60000 samples", "Epoch 1/1", "60000/60000 [======] - 5s 80us/step - loss: 0.5"],
        12500,
        "samples/s",
    ),
    "MLPerf": (
        [mllog(0, "train_samples", 1000), *mlperf_epoch(1, 0, 50), *mlperf_epoch(2, 100, 10)],
        100,
        "samples/s",
    ),
    "MLPerf with a rate": (
        [mllog(0, "train_samples", 1000), *mlperf_epoch(1, 0, 50), mllog(99, "tracked_stats", {"throughput": 30.5})],
        30.5,
        "samples/s",
    ),
    "MLPerf in blocks": (
        [mllog(0, "block_start", samples_count=384), mllog(8, "block_stop", samples_count=768)],
        48,
        "samples/s",
    ),
    "nccl-tests": (
        [
            NCCL_HEADER,
            "  1048576  262144  float  sum  -1  50.0  20.97  39.32  0  50.0  20.97  39.00  0",
            "  8  2  float  sum  -1  16.0  0.00  0.00  0  16.0  0.00  0.00  0",
            "# Avg bus bandwidth    : 19.6",
        ],
        39.32,
        "GB/s",
    ),
}
NO_RATE = {
    "a plain bar": [bar("Downloading: ", 5, 10, "00:01", " 5.00it/s"), "step 10: 400 samples/s"],
    "HF's evaluation": ["{'eval_runtime': 1.5, 'eval_samples_per_second': 400.2}"],
    "HF without its summary": [HF_LOSS, bar("", 10, 1000, "00:02", " 5.00it/s")],
    "Keras' prediction": ["20/20 ━━━━━━━━ 0s 2ms/step"],
    "a line that is cut": [titan(10, 6500).partition("500")[0]],
    "MLPerf within an epoch": [
        mllog(0, "train_samples", 1000),
        mllog(0, "epoch_start", epoch_num=1),
        mllog(5, "eval_start", epoch_num=0.05),
    ],
    "wrong sums": [NCCL_HEADER, "  1048576  262144  float  sum  -1  50.0  20.97  39.32  7  50.0  20.97  39.00  0"],
    "wrong sums, in old words": [
        NCCL_HEADER,
        "  8  2  float  sum  -1  1  2  3  0  1  2  3  0",
        "# Out of bounds values : 8",
    ],
    "no bandwidth": [NCCL_HEADER, "  8  2  float  sum  -1  0.0  inf  -nan  0  0.0  inf  -nan  0"],
    "a program's own bars": [bar(f"{word} Epoch 1: ", 50, 50, "00:01", "40.00it/s") for word in ("Train", "Val")],
    "a crash": [titan(1, 100), titan(2, 100), TRACEBACK, "RuntimeError: it broke"],
}
FORMS = {
    "plain": lambda lines: "\n".join(lines).encode(),
    "srun on Windows": lambda lines: "".join(f" 3: {line}\r\n" for line in lines).encode("utf-16"),
    "mpirun": lambda lines: "".join(f"[1,0]<stdout>:{line}\n" for line in lines).encode("utf-8-sig"),
    "pdsh": lambda lines: "".join(f"node-1: [rank0]:{line}\n" for line in lines).encode(),
    "redrawn": lambda lines: "\r".join(lines).encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_its_rate_however_it_was_saved(tmp_path, name, form):
    lines, rate, unit = LOGS[name]
    (tmp_path / "train.log").write_bytes(FORMS[form](lines))
    (row,) = launcher.report(tmp_path).rows
    assert (row["throughput"], row["unit"]) == (pytest.approx(rate), unit)
    assert row["images_per_sec"] == (rate if unit == "images/s" else None)


@pytest.mark.parametrize("name", NO_RATE)
def test_other_output_gives_no_number(tmp_path, name):
    (tmp_path / "other.log").write_text("\n".join(NO_RATE[name]))
    (tmp_path / "good.log").write_text(summary(1000))
    rows = launcher.report(tmp_path).rows
    assert [row["throughput"] or row["throughput_per_device"] for row in rows if row["status"] == "succeeded"] == [80]


def test_published_logs_give_their_values():
    if not PUBLISHED.is_dir():
        pytest.skip("other people's logs are not part of this repository")
    for log in json.loads((PUBLISHED / "expected.json").read_text())["logs"]:
        (row,) = launcher.report(PUBLISHED / log["file"]).rows
        is_per_device = log["scope"] == "per-device"
        assert row["throughput_per_device" if is_per_device else "throughput"] == pytest.approx(log["throughput"], 1e-3)
        assert (row["unit"], row["log_format"].lower()) == (
            log["unit"].split()[0],
            NAMES.get(log["format"], log["format"]),
        )
        assert row["throughput_range"] == (
            pytest.approx(ends, 1e-3) if (ends := log["also"].get("plausible_range")) else None
        )
        if is_per_device:  # The excerpt does not say on how many.
            assert (row["throughput"], row["mean"], row["mfu"]) == (None, None, 0.3973)


def test_a_rounded_rate_shows_its_range(tmp_path):
    (tmp_path / "a.log").write_text(keras(400, "2ms"))
    assert "rounded: 400.00 to 666.67" in str(launcher.report(tmp_path))


def test_logs_of_trainers_are_never_averaged_or_scaled(tmp_path):
    for name, size in {"a": 4, "b": 4, "c": 8}.items():
        (tmp_path / f"{name}.log").write_text(f"using world size: {size}, data-parallel-size: 1\n{megatron(1, 1000)}")
    assert [(row["repeats"], row["efficiency"]) for row in launcher.report(tmp_path).rows] == [(1, None)] * 3


def test_megatron_is_read_and_shown_from_the_last_node(local, capsys):
    lines = "\n".join(megatron(step, 1000) for step in (1, 2, 3))
    command = f"if [ $RANK = 0 ]; then echo 'using world size: 16,'; else echo '{lines}'; fi"
    result = launcher.launch(command=command, num_workers=2)
    assert (result.throughput, result.throughput_per_device, result.log_format) == (512, 32, "Megatron")
    assert capsys.readouterr().err.count("worker/1 |  [2026") == 3
    assert list(result.steps()["step"]) == [1, 2, 3]


def test_a_rate_per_device_is_multiplied_by_the_jobs_gpus_and_gives_the_mfu(ec2, monkeypatch):
    monkeypatch.delenv("LAUNCHER_DEVICE")
    cluster = {"worker_type": "g4dn.12xlarge", "num_workers": 2}
    result = launcher.launch(command=f"echo '{titan(10, 1000)}'", **cluster)
    assert (result.throughput, result.throughput_per_device, result.images_per_sec) == (8000, 1000, None)
    assert (result.unit, result.metric_scope, result.mfu) == ("tokens/s", "device", 0.38)
    result = launcher.launch(command=f"echo '{titan(10, 1000)}'", flops_per_unit=13e9, **cluster)
    assert (result.tflops_per_device, result.mfu) == (13, 0.2)
    report = launcher.report(result)
    assert report.rows[0]["dollars_per_million"] == pytest.approx(result.hourly_cost / 3600 / 8000 * 1e6)
    assert (report.rows[0]["dollars_per_million_images"], "$/million tokens" in str(report)) == (None, True)
