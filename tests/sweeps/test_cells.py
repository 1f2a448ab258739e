"""From a file to checked cells. Nothing is launched."""

import json

import pytest

import launcher
from tests.helpers import cli

LAMBDA = """#!/bin/bash
touch executed
MODELS="resnet50 ssd300"  # The usual.
VARIABLE_UPDATE="replicated"
export PRECISION='fp32 fp16'
RUN_MODE=train
DATA_MODE="syn real"
case $GPU_RAM in
  '6GB')
    resnet50=32
esac
"""


@pytest.fixture
def cells(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def expand(text, name="study.yaml", encoding="utf-8", **settings):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return launcher.sweep(name.removesuffix(".sh"), dry_run=True, **settings)

    return expand


def test_a_matrix_runs_the_largest_first_with_repeats_and_exclusions(cells, home):
    results = cells(
        "batch_size: 8\nrepeats: 2\nmatrix:\n  model: [lenet, vgg16]\n  num_workers: [1, 4]\n"
        "exclude:\n  - {model: vgg16, num_workers: ['4', 8]}\n"
    )
    expected = [
        (model, size, repeat) for model, size in [("lenet", 4), ("lenet", 1), ("vgg16", 1)] for repeat in (1, 2)
    ]
    assert [tuple(result.cell.values()) for result in results] == expected
    assert {(result.status, result.run, result.settings["batch_size"]) for result in results} == {
        ("planned", "sweep-study", 8)
    }
    assert not home.exists()


def test_a_flag_does_not_undo_an_exclusion(cells):
    text = "model: [lenet, vgg16]\nnum_workers: [1, 2]\nexclude: [{model: vgg16, num_workers: 2}]"
    assert [result.settings["num_workers"] for result in cells(text, model="vgg16")] == [1]


def test_flags_beat_cells_which_beat_the_environment_which_beats_the_rest(cells, monkeypatch):
    monkeypatch.setenv("LAUNCHER_BATCH_SIZE", "5")
    text = "batch_size: 2\ndata_dir: /data\nmodel: [lenet, vgg16]\ncells:\n- {batch_size: 3}\n- {data_dir: null}\n"
    got = [
        [result.settings[name] for name in ("model", "batch_size", "data_dir")]
        for result in cells(text, model="alexnet")
    ]
    assert got == [["alexnet", 3, "/data"], ["alexnet", 5, None]]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("matrx: {}", "line 1: there is no setting matrx. Did you mean matrix"),
        ("matrix:\n  precision: [fp32, fp61]", r"precision cannot be 'fp61' \(study.yaml, line 2\)"),
        (
            "model: [lenet, resnet5O]",
            "model=resnet5O: No TensorFlow benchmark has a model resnet5O. Did you mean resnet5",
        ),
        ("model: []", "must be a list with something in it"),
        ("model: [lenet]\nexclude: [{model: lent}]", "line 2, column 11: this exclusion matches no cell"),
        ("model: [lenet]\nexclude: [{model: lenet}]", "leave no cell"),
        ("model: [lenet]\ncells: [{model: vgg16}]", "both in the matrix and in a cell"),
        ("variable_update: replicated\nnum_workers: [1, 2, 4]", "(?s)2 problems.*num_workers=2: .*num_workers=4: "),
        ("repeats: 0", "cannot be '0'"),
        ("run: [a, b]", "run must be the same"),
        ("detach: true", "cannot detach"),
        ("", "is empty"),
    ],
)
def test_a_mistake_in_any_cell_is_named(cells, text, why):
    with pytest.raises(launcher.SettingsError, match=why):
        cells(text)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_lambdas_file_is_parsed_and_not_run(cells, tmp_path, newline, encoding):
    results = cells(LAMBDA.replace("\n", newline), "config_all.sh", encoding, max_gpus=2, runs=1, data_dir="/imagenet")
    assert (len(results), (tmp_path / "executed").exists()) == (2 * 2 * 3 * 2, False)
    names = ("num_gpus", "precision", "model", "data_dir", "distortions", "data_name", "workload_args")
    assert [[result.settings[name] for name in names] for result in (results[0], results[2], results[-1])] == [
        [2, "fp32", "resnet50", None, False, None, []],
        [2, "fp32", "resnet50", "/imagenet", True, "imagenet", ["--nodistort_color_in_yiq"]],
        [1, "fp16", "ssd300", "/imagenet", False, "coco", []],
    ]
    assert {(result.settings["batch_size"], result.settings["num_batches"]) for result in results} == {("auto", 100)}


@pytest.mark.parametrize(
    "text",
    [
        'declare -x MODELS="lenet"\nreadonly PRECISION=fp16',
        "if true; then A='fi'; fi # if\nMODELS=(lenet); PRECISION=fp32\nPRECISION=fp16",
        "f() { true; }\ncase $A in\n  a) B=1;;\nesac\nMODELS=lenet\n  PRECISION='fp16'",
    ],
)
def test_assignments_that_always_run_are_read_in_any_form(cells, text):
    (result,) = cells(text, "CONFIG.SH", runs=1)
    assert (result.settings["model"], result.settings["precision"]) == ("lenet", "fp16")


def test_a_model_that_the_workload_lacks_is_skipped(cells, monkeypatch):
    monkeypatch.delenv("LAUNCHER_BENCHMARKS_DIR")
    results = cells('MODELS="resnet50 inception4"', "config.sh")
    assert [result.status for result in results] == ["planned"] * 3 + ["skipped"] * 3
    assert "cnn workload has no model inception4" in results[-1].failure.message


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("fp16", "pf16", "line 5: PRECISION cannot be 'pf16'. Did you mean fp16"),
        ("=train", "=$(cat mode)", "line 6: the file is not run"),
        ("=train", "=train inference", "line 6: the file is not run"),
        ("RUN_MODE=", "RUN_MODE = ", "line 6: the file is not run"),
        ("PRECISION", "PERCISION", "Did you mean PRECISION"),
        ("RUN_MODE", "RUN_MODES", "Did you mean RUN_MODE"),
        ("touch executed", "export TF_XLA_FLAGS=1", "--env=TF_XLA_FLAGS"),
        ("MODELS=", "# MODELS=", "names no model"),
        ("RUN_MODE=train", 'if [ "$(hostname)" = big ]; then\nRUN_MODE=train\nfi', "line 7: .* under a condition"),
        ("RUN_MODE=train", "test -f big && RUN_MODE=train", "line 6: .* under a condition"),
        ("RUN_MODE=train", "big() {\nRUN_MODE=train\n}", "line 7: .* in a function"),
        ("resnet50=32", "PRECISION=fp16;;", "line 10: .* under a condition"),
        ("RUN_MODE=train", ": ${RUN_MODE:=train}", "line 6: the file is not run"),
        ("RUN_MODE=train", "unset PRECISION", "line 6: the file is not run"),
        ("RUN_MODE=train", ": <<'END'\nRUN_MODE=inference\nEND", "line 6: .* here-document"),
        ("MODELS=", "exit 0\nMODELS=", "names no model"),
        ("RUN_MODE=train", "source other.sh", "line 6: .* cannot read another file"),
    ],
)
def test_a_typo_in_lambdas_file_is_an_error(cells, old, new, why):
    with pytest.raises(launcher.SettingsError, match=why):
        cells(LAMBDA.replace(old, new), "config.sh")


def test_a_dry_run_gives_prices_and_warns_of_variables_left_behind(ec2, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=2")
    (tmp_path / "sweep.yaml").write_text("num_workers: [1, 2]\nworker_type: [g4dn.xlarge, c5.large]\n")
    done = cli("sweep", tmp_path / "sweep.yaml", "--dry_run")
    rows = [line.split() for line in done.stdout.splitlines()[1:-1]]
    assert [(row[2], row[5]) for row in rows] == [
        *(("sweep-g4dn.xlarge", price) for price in ("$1.14", "$0.61")),
        *(("sweep-c5.large", price) for price in ("$0.26", "$0.17")),
    ]
    assert ("--env=TF_XLA_FLAGS" in done.stderr, ec2.calls("RunInstances")) == (True, [])


def test_secrets_that_vary_are_numbered(local):
    results = launcher.sweep({"matrix": {"env": ["TOKEN=s3cr3t", "TOKEN=other"]}}, dry_run=True)
    assert [result.cell for result in results] == [{"env": "#1"}, {"env": "#2"}]
    assert "s3cr3t" not in json.dumps([result.to_dict() for result in results])
