"""The user's own models, and those with a name."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from launcher.payload.cnn.errors import BadModel, CannotSave
from launcher.workloads.benchmark.models import MODELS, model_bytes
from tests.payload.lab import step_lines
from tests.rigs.simulated_ec2 import upstream_program

SOUND = ["softmax", "hidden_softmax", "grey", "any_size", "regularised", "frozen_with_constants", "stateful", "flat"]
SOUND += ["odd_batch_norms"]


@pytest.mark.parametrize("net", SOUND)
def test_a_model_learns_what_it_learns_in_keras_and_its_weights_load(lab, tmp_path, net):
    file = tmp_path / "out/model.weights.h5"
    _, outputs = lab.train(f"--keras_weights_file={file}", net=net)
    expected = lab.call("reference", net)
    np.testing.assert_allclose(lab.call("load_weights", net, file), expected["all"], atol=1e-5)
    assert step_lines(outputs[0])[6] == pytest.approx(expected["losses"][-1], abs=1e-3)
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("net", "why"),
    [
        ("missing", "has no function missing"),
        ("raises", "KeyError: 'oops'"),
        ("imports", "not_on_the_node.*--upload"),
        ("nothing", "returned NoneType"),
        ("no_input", "keras.Input"),
        ("two_outputs", "one input and one output, not 1 and 2"),
        ("one_unit", "2 or more classes"),
        ("sigmoid", "ends in a sigmoid"),
        ("constrained", "has a constraint"),
        ("own_precision", "float16 and float32, against --precision=fp32"),
        ("unseeded", "SeedGenerator"),
    ],
)
def test_what_cannot_be_trained_rightly_is_refused(lab, net, why):
    with pytest.raises(BadModel, match=rf"nets\.py:{net}: .*{why}"):
        lab.train(net=net)


@pytest.mark.slow
def test_each_device_drops_other_units(lab):
    _, outputs = lab.train(net="noise_alone", workers=2, ps=1, batch=5)
    assert step_lines(outputs[0]) != step_lines(outputs[1])


def test_a_sweep_knows_the_named_models(lab):
    assert lab.call("model_names") == MODELS["cnn"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "classes", "weights"),
    [
        # As counted in tf_cnn_benchmarks, which has a class for the background.
        ("resnet20", 11, 269_787),
        ("resnet50", 1001, 25_559_081),
        ("resnet101", 1001, 44_551_209),
        ("resnet152", 1001, 60_194_857),
        ("resnet50_v2", 1001, 25_536_361),
        ("resnet101_v2", 1001, 44_511_081),
        ("resnet152_v2", 1001, 60_139_369),
        ("inception3", 1001, 23_819_401),
        ("alexnet", 1001, 61_842_345),
        ("vgg16", 1001, 138_361_641),
        ("vgg19", 1001, 143_671_337),
        ("mobilenet", 1000, 3_504_872),  # MobileNet v2, as torchvision counts it.
    ],
)
def test_a_named_model_has_its_standard_number_of_weights(lab, model, classes, weights):
    assert lab.call("trainable_weights", model, classes=classes) == weights
    if known := model_bytes(model):
        assert known == pytest.approx(4 * weights, rel=0.01)


@pytest.mark.slow
@pytest.mark.upstream
def test_named_models_compute_what_those_of_tf_cnn_benchmarks_do(lab, tmp_path):
    names = ["resnet20", "resnet50", "resnet50_v2", "inception3", "alexnet"]
    words = [sys.executable, "-B", Path(__file__).with_name("upstream_models.py"), tmp_path, *names]
    subprocess.run(words, cwd=upstream_program(), env={**os.environ, "TF_USE_LEGACY_KERAS": "1"}, check=True)
    for name in names:
        path = tmp_path / f"{name}.npz"
        with np.load(path) as theirs:
            logits, dropouts = lab.call("named_logits", name, theirs["logits"].shape[1], path)
            np.testing.assert_allclose(logits, theirs["logits"], atol=2e-3 * theirs["logits"].std(), err_msg=name)
            assert dropouts == list(theirs["dropouts"])
        path.unlink()


def test_weights_that_cannot_be_saved_name_the_file(lab, tmp_path):
    with pytest.raises(CannotSave, match=r"nowhere/w\.npy"):
        lab.train(only_chief=[f"--weights_file={tmp_path}/nowhere/w.npy"])


@pytest.mark.slow
@pytest.mark.parametrize(("model", "millions"), [("resnet20", 0.270), ("alexnet", 61.8)])
def test_our_own_models_have_their_known_size_and_learn(lab, model, millions):
    weights, outputs = lab.train(f"--model={model}", steps=4, batch=2, rate=0.01)
    assert weights.size / 1e6 == pytest.approx(millions, rel=0.01)
    assert step_lines(outputs[0])[4] < step_lines(outputs[0])[1]
