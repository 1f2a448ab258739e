"""The user's own models, and those with a name."""

import numpy as np
import pytest

from launcher.payload.cnn.errors import BadModel, CannotSave
from launcher.workloads.benchmark.models import MODELS
from tests.payload.lab import step_lines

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


def test_a_sweep_knows_the_models_of_keras(lab):
    assert MODELS["cnn"] - lab.call("applications") == {"tiny", "alexnet", "resnet20", "inception3"}


def test_weights_that_cannot_be_saved_name_the_file(lab, tmp_path):
    with pytest.raises(CannotSave, match=r"nowhere/w\.npy"):
        lab.train(only_chief=[f"--weights_file={tmp_path}/nowhere/w.npy"])


@pytest.mark.slow
@pytest.mark.parametrize(("model", "millions"), [("resnet20", 0.272), ("alexnet", 61.8)])
def test_our_own_models_have_their_known_size_and_learn(lab, model, millions):
    weights, outputs = lab.train(f"--model={model}", steps=4, batch=2, rate=0.01)
    assert weights.size / 1e6 == pytest.approx(millions, rel=0.01)
    assert step_lines(outputs[0])[4] < step_lines(outputs[0])[1]
