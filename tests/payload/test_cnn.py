"""The bundled benchmark, on real TensorFlow."""

import re
from pathlib import Path

import numpy as np
import pytest

import launcher
from tests.payload.lab import NETS, step_lines


@pytest.mark.slow
def test_a_cluster_learns_exactly_what_one_worker_learns_from_the_whole_batch(lab, tmp_path):
    # A smooth model: at a ReLU's kink, the rounding of another order of summing grows into a visible difference.
    result = launcher.launch(
        provider="local",
        model=f"{NETS}:plain",
        num_workers=2,
        num_gpus=2,
        batch_size=2,
        num_batches=30,
        num_warmup_batches=0,
        workload_args=[f"--weights_file={tmp_path}/weights.npy"],
    )
    expected = lab.call("reference", steps=30, rate=0.01)
    np.testing.assert_allclose(np.load(tmp_path / "weights.npy"), expected["last"], atol=1e-5)
    assert np.abs(lab.call("reference", steps=30, rate=0.01, batch=4)["last"] - expected["last"]).max() > 1e-3
    assert result.images_per_sec == pytest.approx(sum(task.images_per_sec for task in result.tasks[:2]), rel=0.3)


@pytest.mark.slow
def test_a_log_by_itself_is_not_averaged_with_one_of_another_revision(tmp_path):
    result = launcher.launch(provider="local", num_ps=0, num_batches=5)
    log = Path(result.tasks[0].log).read_text()
    (tmp_path / "new.log").write_text(log)
    (tmp_path / "old.log").write_text(re.sub(r"Revision: .*\n", "", log))
    rows = launcher.report(tmp_path / "new.log", tmp_path / "old.log").rows
    assert {(row["revision"], row["repeats"]) for row in rows} == {
        (launcher.report(result).rows[0]["revision"], 1),
        (None, 1),
    }


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "mobilenet"])
def test_a_named_model_trains_through_a_ps(lab, model):
    losses = step_lines(lab.train(f"--model={model}", ps=1, steps=4, batch=2, rate=0.01).outputs[0])
    assert losses[4] < losses[1]


@pytest.mark.parametrize(
    ("flags", "evidence"),
    [pytest.param("--model=resnet5", "resnet50", marks=pytest.mark.slow), ("--momentum=1", "--momentum=1")],
)
def test_what_it_does_not_know_is_refused(flags, evidence):
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(provider="local", num_ps=0, workload_args=flags)
    result = raised.value.result
    assert (result.failure.kind, result.attempts) == ("fatal_flag_error", 1)
    assert evidence in Path(result.tasks[0].log).read_text()


MODEL_THAT_DIES_ONCE = """
import builtins, os, sys
from sent_along import plain

def print_or_die(*words, show=print, **options):
    show(*words, **options)
    if "--task_index=1" in sys.argv and words[0].startswith("10\\t") and not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), 9)

def build():
    builtins.print = print_or_die
    return plain()
"""


@pytest.mark.slow
def test_an_own_model_resumes_after_a_worker_is_killed(lab, tmp_path):
    (tmp_path / "my net.py").write_text(MODEL_THAT_DIES_ONCE)
    result = launcher.launch(
        provider="local",
        num_workers=2,
        model=f"{tmp_path}/my net.py:build",
        upload=[f"{NETS}:sent_along.py"],
        variable_update="collective_all_reduce",
        optimizer="momentum",
        batch_size=4,
        num_batches=30,
        num_warmup_batches=2,
        workload_args=["--save_model_steps=4", f"--weights_file={tmp_path}/weights.npy"],
    )
    assert (result.status, result.attempts) == ("succeeded", 2)
    for task in result.tasks[:2]:
        log = Path(task.log).read_text()
        assert int(re.search(r"Resuming from step (\d+)", log)[1]) + max(step_lines(log)) == 30
    expected = lab.call("reference", optimizer="momentum", steps=32, rate=0.01)
    np.testing.assert_allclose(np.load(tmp_path / "weights.npy"), expected["last"], atol=1e-5)


@pytest.mark.slow
def test_a_corrupt_record_in_the_middle_of_training_fails_once_and_names_its_file(lab, tmp_path):
    image = lab.call("jpeg", np.zeros((8, 8, 3), "uint8"))
    lab.call("write_records", tmp_path / "data", [image] * 3999 + [image[:200]], [1] * 4000)
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(
            provider="local",
            num_workers=2,
            variable_update="collective_all_reduce",
            data_dir=tmp_path / "data",
            num_batches=1000,
        )
    result = raised.value.result
    assert (result.failure.kind, result.failure.task, result.attempts) == ("fatal_flag_error", "worker/1", 1)
    assert f"{tmp_path}/data/train-00001-of-00002" in result.failure.message
    assert step_lines(Path(result.tasks[1].log).read_text())
