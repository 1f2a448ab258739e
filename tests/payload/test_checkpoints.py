"""A resumed attempt must end where an unbroken one does."""

import numpy as np
import pytest

from launcher.payload.cnn.errors import BadCheckpoint
from tests.payload.lab import step_lines

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("words", "cluster"),
    [
        ([], {"net": "stateful"}),
        pytest.param(["--precision=fp16", f"--init_loss_scale={2**20}"], {"net": "stateful"}, marks=slow),
        pytest.param(["--variable_update=distributed_replicated"], {"workers": 2, "ps": 2}, marks=slow),
        pytest.param([], {"workers": 2, "ps": 2, "net": "wide", "rate": 1e-4}, marks=slow),
        pytest.param(["--cross_replica_sync=false"], {"ps": 2, "net": "stateful"}, marks=slow),
        pytest.param(
            ["--variable_update=collective_all_reduce", "--num_gpus=2"], {"workers": 2, "net": "stateful"}, marks=slow
        ),
    ],
    ids=str,
)
def test_resuming_changes_nothing(lab, tmp_path, words, cluster):
    folder, file = tmp_path / "checkpoints", tmp_path / "model.weights.h5"
    only_chief = [f"--train_dir={folder}", "--save_model_steps=4", f"--keras_weights_file={file}"]
    weights = []
    for resumes, steps in [(False, 12), (True, 4)]:  # The last step leaves no checkpoint, so this finds step 8.
        _, outputs = lab.train(
            *words, "--optimizer=adam", "--num_warmup_batches=2", steps=12, only_chief=only_chief, **cluster
        )
        weights.append(lab.call("load_weights", cluster.get("net", "plain"), file))
        for output in outputs:
            assert ("Resuming from step 8\n" in output) == resumes
            assert (min(step_lines(output)), max(step_lines(output))) == (1, steps)
    np.testing.assert_allclose(*weights, atol=1e-6)
    assert [path.name for path in folder.iterdir()] == ["checkpoint.npz"]


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_is_named(lab, tmp_path):
    folder = f"--train_dir={tmp_path}"
    lab.train(folder, "--save_model_steps=5")
    for words, keywords, why in [
        (["--optimizer=adam"], {}, "is of sgd .* not of adam"),
        ([], {"net": "grey"}, "is of .* layout"),
        ([], {"steps": 5}, "is at step 5, so --num_batches leaves none"),
    ]:
        with pytest.raises(BadCheckpoint, match=f"{tmp_path}/checkpoint.npz {why}"):
            lab.train(folder, *words, **keywords)
    whole = (tmp_path / "checkpoint.npz").read_bytes()
    for content in (b"", whole[:-100]):
        (tmp_path / "checkpoint.npz").write_bytes(content)
        with pytest.raises(BadCheckpoint, match=r"checkpoint\.npz cannot be read"):
            lab.train(folder)


@pytest.mark.slow
def test_a_checkpoint_of_a_name_s_earlier_network_resumes_under_the_name_that_the_error_gives(lab, tmp_path):
    model, name_now = "resnet20", "resnet20_b"
    layout, weights, state = "ce4d6590", 272_474, 1568  # As release 0.1.0 saved them.
    path, vectors = tmp_path / "checkpoint.npz", np.random.default_rng(0).normal(0, 0.1, (1, weights)).astype("float32")
    kind = f"sgd in fp32 on a model with layout {layout}"
    np.savez(path, kind=kind, step=1, vectors=vectors, updates=1.0, device_state=np.ones(state))
    saved = path.read_bytes()
    words = [f"--train_dir={tmp_path}", "--save_model_steps=1"]
    with pytest.raises(BadCheckpoint, match=f"0.1.0 saved it, resume it with --model={name_now}:"):
        lab.train(f"--model={model}", *words, batch=1)
    assert path.read_bytes() == saved
    resumed, (output,) = lab.train(f"--model={name_now}", *words, "--init_learning_rate=0", batch=1, steps=2)
    assert "Resuming from step 1" in output
    np.testing.assert_array_equal(resumed, vectors[0])
    path.unlink()


@pytest.mark.slow
def test_checkpoints_come_by_the_clock(lab, tmp_path):
    lab.train(f"--train_dir={tmp_path}")
    assert not (tmp_path / "checkpoint.npz").exists()
    lab.train(f"--train_dir={tmp_path}", "--save_model_secs=1e-9")
    saved = np.load(tmp_path / "checkpoint.npz")
    np.testing.assert_allclose(saved["vectors"][0], lab.call("reference", steps=int(saved["step"]))["last"], atol=1e-5)


def test_a_checkpoint_that_cannot_be_written_does_not_cost_the_measurement(lab, tmp_path):
    (tmp_path / ".checkpoint.npz").mkdir()
    (output,) = lab.train(f"--train_dir={tmp_path}", "--save_model_steps=3").outputs
    assert f"step 3 was not saved to {tmp_path}/checkpoint.npz" in output
    assert "total images/sec" in output
