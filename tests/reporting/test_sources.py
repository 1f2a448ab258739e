"""What `report` reads."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.reporting.bare_logs import parse_logs, read_text
from launcher.reporting.lambda_files import parse_thermal
from launcher.telemetry.gpu_tools import parse_gpus
from tests.helpers import REPOSITORY
from tests.reporting.logs import OOM, log_text

PUBLIC = REPOSITORY.parent / "shared/data/public-logs"
RECORDED = REPOSITORY / "tests/workloads/benchmark/recorded_logs"


def public(kind):
    if not PUBLIC.is_dir():
        pytest.skip("other people's logs are not part of this repository")
    described = json.loads((PUBLIC / "expected.json").read_text())
    return [
        (PUBLIC / name, file["expected"], file["origin"]["path"])
        for name, file in described.items()
        if file["kind"] == kind
    ]


def test_public_logs_give_their_values_bare_and_in_lambdas_folders(tmp_path):
    for path, expected, origin in public("tf_cnn_benchmarks log"):
        (row,) = launcher.report(path).rows
        assert row["status"] == expected["status"].replace("ok", "succeeded")
        same = {"images_per_sec": "total_images_per_sec", "batch_size": "per_device_batch"}
        same.update((name, name) for name in ("tensorflow", "model", "variable_update", "global_batch", "devices"))
        assert {name: row[name] for name in same} == {name: expected[key] for name, key in same.items()}
        assert row["mode"] == {"training": "train", "forward only": "inference", None: None}[expected["mode"]]
        assert expected["error"] in row["failure"]["lines"][0] if expected["error"] else not row["failure"]
        (_, steps), last = next(parse_logs("", read_text(path))), expected["last_step"]
        assert len(steps) == expected["step_lines"]
        if last:
            assert [*map(str, steps[-1][1][:5]), steps[-1][0]] == [
                *map(str, list(last.values())[:-1]),
                last["unix_time"],
            ]
        assert [finding["kind"] for finding in row["findings"]] == (
            ["nan_loss"] if last and last["loss"] == "nan" else []
        )

        (tmp_path / origin).parent.mkdir(parents=True)
        (row,) = launcher.report(shutil.copy(path, tmp_path / origin)).rows
        assert expected["from_path"] == {
            **{name: row[name] for name in ("variable_update", "precision", "distortions", "model")},
            **{"data": row["data"].replace("synthetic", "syn"), "gpus": row["devices"], "batch": row["batch_size"]},
            "inference": row["mode"] == "inference",
        }
        assert (row["system"], row["images_per_sec"]) == (Path(origin).parts[1][:-5], expected["total_images_per_sec"])


def test_public_thermal_logs_give_their_values():
    for path, expected, _ in public("thermal log"):
        samples, gpus = parse_thermal(read_text(path)), launcher.report(path).rows[0]["gpus"]
        rates = [sample.images_per_sec for sample in samples]
        assert expected == {
            **{"samples": len(samples), "gpus": len(gpus), "first_time": samples[0].time},
            **{"duration_s": samples[-1].time - samples[0].time, "blank_throughput_samples": rates.count(None)},
            **{"first_throughput": rates[0], "last_throughput": rates[-1]},
            "max_temp_per_gpu": [gpu["peak_temperature"] for gpu in gpus],
        }


def test_public_tables_are_read_and_written_again(tmp_path):
    for path, expected, _ in public("summary csv"):
        report = launcher.report(path)
        assert len(report.rows) == expected["rows"] * (len(expected["columns"]) - 2)
        report.write_lambda_csv(tmp_path)
        header, *rows = (line.split(",") for line in (tmp_path / path.name).read_text().splitlines())
        assert (header, len(rows)) == (expected["columns"], expected["rows"])
        for name, cells in expected["sample_rows"].items():
            assert [sorted(name.split()), *map(str, cells.values())] in [
                [sorted(row[0].split()), *row[1:]] for row in rows
            ]


def test_public_output_of_gpu_tools_gives_its_values():
    ((path, expected, _),) = public("nvidia-smi csv")
    columns = ("temperature.gpu", "utilization.gpu", "memory.total", "memory.used", "power.draw")
    for gpu, row in zip(parse_gpus(read_text(path)), expected["rows"], strict=True):
        got = [gpu.temperature, gpu.utilisation, gpu.memory_mib, gpu.memory_used_mib, gpu.power_w]
        assert got == [row[name]["value"] for name in columns]
        assert (gpu.name, gpu.clock_mhz, gpu.is_split) == (row["name"], row["clocks.current.sm"]["value"], True)
    ((path, expected, _),) = public("rocm-smi json")
    (gpu,) = parse_gpus(read_text(path))
    name, edge, _junction, *others = expected["card0"].values()
    assert [gpu.name, gpu.temperature, gpu.power_w, gpu.utilisation, gpu.memory_mib * 2**20] == [name, edge, *others]


def test_recorded_cluster_logs_give_their_total_or_their_failure():
    for name, expected in json.loads((RECORDED / "expected.json").read_text()).items():
        (row,) = launcher.report(RECORDED / name).rows
        kind = expected["failure_kind"]
        assert row["images_per_sec"] == (None if kind else expected["total_images_per_sec"]), name
        assert (row["failure"] or {}).get("kind") == (None if str(kind).startswith("hang") else kind), name


def on_every_line(change):
    return lambda text: "".join(f"{change(number, line)}\n" for number, line in enumerate(text.splitlines())).encode()


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "colour": on_every_line(lambda _, line: f"\x1b[1;32m{line}\x1b[0m"),
    "kubectl": on_every_line(lambda at, line: f"[pod/bench-0-x7k/main] 2026-01-02T03:04:{at:02}.{at * 7}Z {line}"),
    "syslog": on_every_line(lambda at, line: f"Dec  5 10:00:{at:02} host python[12]: {line}"),
    "seconds": on_every_line(lambda at, line: f"{1700000000 + at} {line}"),
    "numbered": on_every_line(lambda at, line: f"{at:6}\t{line}"),
    "compose": on_every_line(lambda _, line: f"\x1b[36mbench_1  |\x1b[0m {line}"),
}


@pytest.mark.parametrize("ending", [None, OOM, ""], ids=["whole", "oom", "cut"])
@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, form, ending):
    path, text = tmp_path / "a.log", log_text(200, workers=2, gpus=2, ending=ending)
    path.write_text(text)
    (plain,) = launcher.report(path).rows
    assert (plain["status"], plain["devices"]) == ({None: "succeeded", OOM: "failed", "": "incomplete"}[ending], 4)
    path.write_bytes(SAVED[form](text))
    assert launcher.report(tmp_path).rows == [plain]


def test_runs_in_one_file_are_told_apart_and_mixed_ones_give_no_number(tmp_path):
    first, second = log_text(100), log_text(50, model="vgg16").replace("T4", "V100")
    (tmp_path / "a").write_text(first + second)
    rows = [(row["model"], row["system"], row["images_per_sec"]) for row in launcher.report(tmp_path).rows]
    assert rows == [("resnet50", "Tesla T4", 100), ("vgg16", "Tesla V100", 50)]
    (tmp_path / "a").write_text("".join(map(str.__add__, first.splitlines(True), second.splitlines(True))))
    assert not any(row["images_per_sec"] for row in launcher.report(tmp_path).rows)


@pytest.mark.parametrize("total", ["0.00", "-5.00", "nan", "400.00"])
def test_a_total_that_cannot_be_right_is_a_failure(tmp_path, total):
    (tmp_path / "a").write_text(log_text(100, ending=f"total images/sec: {total}"))
    (row,) = launcher.report(tmp_path).rows
    assert (row["status"], row["images_per_sec"], row["failure"]["kind"]) == ("failed", None, "bogus_result")


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("notes.txt", b"\x00\xff no log", "holds no job"),
        ("result.json", b'{"format": 1, "tas', "Cannot read .*result.json"),
        ("result.json", b'{"format": 9}', "newer launcher"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, why):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(launcher.SettingsError, match=why):
        launcher.report(tmp_path / name)
    with pytest.raises(launcher.SettingsError, match="no file, folder, sweep or run nowhere"):
        launcher.report("nowhere")
