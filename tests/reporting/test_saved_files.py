"""Logs and tables as people have them give the right figures, or a refusal that says why."""

import pytest

import launcher
from tests.helpers import REPOSITORY
from tests.reporting.logs import log_text, write_logs

COLLECTED = REPOSITORY.parent / "shared/data/failing-inputs"
HEADER = "name_gpu,num_gpu,alexnet,resnet50"


def figures(path, *names):
    return [tuple(row[name] for name in names) for row in launcher.report(path).rows]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("v112", [("inference", 1, 1000), ("train", 1, 300)]),
        ("horovod_mpirun.log", [("train", 4, 800)]),
        ("horovod_per_rank", [("train", 4, 800)]),
        ("eval.log", [("evaluation", 1, 997.6)]),
        ("train_and_eval.log", [("train and evaluate", 1, None)]),
        ("pasted_tails.log", [(None, 1, 117.6), (None, 1, 900), (None, 1, 80)]),
        ("spaces_collapsed.log", [("train", 1, 299.5)]),
        ("german.csv", [(None, 1, 5665), (None, 1, 426.5)]),
        ("quoted.csv", [(None, 1, 426)]),
    ],
)
def test_collected_files_give_their_values(name, rows):
    if not COLLECTED.is_dir():
        pytest.skip("these files are not part of this repository")
    assert figures(COLLECTED / name, "status", "mode", "devices", "mean") == [("succeeded", *row) for row in rows]


@pytest.mark.parametrize(
    ("spelling", "mode"),
    [("BenchmarkMode.FORWARD_ONLY", "inference"), ("forward-only", "inference"), ("BenchmarkMode.TRAIN", "train")],
)
def test_a_mode_is_read_in_every_spelling(tmp_path, spelling, mode):
    assert figures(write_logs(tmp_path / "logs", log_text(100).replace("training", spelling)), "mode") == [(mode,)]


def test_an_evaluation_has_a_total_without_steps(tmp_path):
    banner = log_text(1).partition("Running")[0]
    evaluation = banner.replace("training", "BenchmarkMode.EVAL") + "10\t990.0 examples/sec\ntotal images/sec: 997.60\n"
    both = log_text(300, ending="Done with training\nAccuracy @ 1 = 0.01").replace(
        "training\nB", "training + evaluation\nB"
    )
    assert figures(write_logs(tmp_path / "logs", evaluation, both), "status", "mean") == [
        ("succeeded", 997.6),
        ("succeeded", None),
    ]


def horovod(total):
    return log_text(total / 2, gpus=2, ending=f"total images/sec: {total}").replace("replicated", "horovod")


def test_the_ranks_of_horovod_are_one_run(tmp_path):
    mixed = "".join(map(str.__add__, horovod(800).splitlines(True), horovod(799.9).splitlines(True)))
    one_after_another = horovod(810) + horovod(809.9)
    assert figures(write_logs(tmp_path / "mpirun", mixed + mixed), "throughput", "repeats") == [(800, 2)] * 2
    assert figures(write_logs(tmp_path / "cat", one_after_another), "throughput") == [(810,)]
    assert figures(write_logs(tmp_path / "ranks", *map(horovod, [800, 799.9, 801, 801])), "throughput") == [
        (800,),
        (801,),
    ]


@pytest.mark.parametrize("space", [" ", "\t", "\xa0"])
def test_a_log_from_a_web_page_keeps_its_banner(tmp_path, space):
    lines = (line.replace(":  ", ":\0", 1).split() for line in log_text(100).splitlines())
    text = "".join(" ".join(words).replace("\0 ", "\0").replace("\0", space) + "\n" for words in lines)
    assert figures(write_logs(tmp_path / "logs", text), "model", "batch_size", "mean") == [("resnet50", 64, 100)]


def test_a_pasted_command_tells_what_a_banner_does_not(tmp_path):
    runs = [
        f"$ python tf_cnn_benchmarks.py --model=resnet50 {flag}\n{log_text(100)}"
        for flag in ("", "--use_fp16", "--xla")
    ]
    assert figures(write_logs(tmp_path / "logs", "".join(runs)), "precision", "repeats") == [
        ("fp32", 1),
        ("fp16", 1),
        ("fp32", 1),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\nCard,1,5665,426.5",
        '"name_gpu","num_gpu","alexnet","resnet50"\r\n"Card","1","5,665","426.5"\r\n,,,\r\n',
        "sep=;\nname_gpu;num_gpu;alexnet;resnet50\nCard;1;5.665;426,5",
        "Our results,,,\n\nName_GPU, Num_GPU, alexnet, resnet50\nCard, 1.0, 5665.0, 426.50",
        "\tname_gpu\tnum_gpu\talexnet\tresnet50\r\tCard\t1\t5\u202f665\t426,5",
        f'{HEADER}\nCard,1,5.665,"426,5"',
    ],
)
def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(tmp_path, text, encoding):
    (tmp_path / "TABLE.CSV").write_bytes(text.encode(encoding))
    assert figures(tmp_path / "TABLE.CSV", "system", "model", "mean") == [
        ("Card", "alexnet", 5665),
        ("Card", "resnet50", 426.5),
    ]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("name_gpu;num_gpu;alexnet\nCard;1;5.665", "5.665 is ambiguous"),
        (f"{HEADER}\nCard,1,5,665,426", "more cells than the header"),
        (f'{HEADER}\nCard,1,"56,5",42.5', "decimal point and some a comma"),
        (f"{HEADER}\nCard,1,5.67E+03,426", "'5.67E\\+03' is not a plain number"),
        ("name_gpu,num_gpu,,alexnet\nCard,1,5,665", "more cells than the header has names"),
        (";name_gpu,num_gpu,alexnet\n;Card,two,5", "whole number"),
        (f"{HEADER}\nCard,1.5,1,2", "whole number"),
        (f"{HEADER}\nCard,1,1,2\n{HEADER}\nCard,1,3,4", "second table"),
        ("path,source,status,throughput\n", "Save one with --json"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, why):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(launcher.SettingsError, match=why):
        launcher.report(tmp_path / "table.csv")


@pytest.mark.parametrize("name", ["tf-train-bs-fp32 (1).csv", "Copy of tf-train-bs-fp32.csv", "TF-TRAIN-BS-FP32_2.CSV"])
def test_a_copy_of_the_batch_sizes_is_not_taken_for_rates(tmp_path, name):
    (tmp_path / name).write_text(f"{HEADER}\n2x Card,2,1024,128")
    assert figures(tmp_path / name, "batch_size", "precision", "mean") == [(512, "fp32", None), (64, "fp32", None)]


@pytest.mark.parametrize("system", ["=cmd()", "'=cmd()", "'quoted'", "-5 degrees"])
def test_the_formula_guard_is_taken_off_again(tmp_path, system):
    report = launcher.report(write_logs(tmp_path / "logs", log_text(100).replace("Tesla T4", system)))
    assert figures(report.write_lambda_csv(tmp_path)[0], "system") == [(system,)]


def test_a_thermal_log_may_have_a_line_for_each_gpu(tmp_path):
    (tmp_path / "thermal").write_text("1609455848, 0, 60.0\n99.0, \n1609455851, 100, 61.0\n101.0\n")
    assert [gpu["peak_temperature"] for gpu in launcher.report(tmp_path / "thermal").rows[0]["gpus"]] == [61, 101]
