"""Every way to train must learn what a textbook Keras loop learns from the whole batch."""

import re

import numpy as np
import pytest

from launcher.payload.cnn.errors import BadModel
from tests.payload.lab import NETS, cluster_flags, step_lines

slow = pytest.mark.slow
ASYNCHRONOUS = "--cross_replica_sync=false"
MODES = {
    "alone": ([], {}),
    "two devices": (["--num_gpus=2"], {"batch": 4}),
    "replicated": (["--variable_update=replicated", "--num_gpus=2"], {"batch": 4}),
    "ps": (["--num_gpus=2"], {"workers": 2, "ps": 1, "batch": 2}),
    "distributed_replicated": (["--variable_update=distributed_replicated"], {"workers": 2, "ps": 3, "batch": 4}),
    "collective": (["--variable_update=collective_all_reduce", "--num_gpus=2"], {"workers": 2, "batch": 2}),
    "one asynchronous worker": ([ASYNCHRONOUS], {"ps": 2}),
}


def train(lab, mode, *words, **keywords):
    flags, cluster = MODES[mode]
    return lab.train(*flags, *words, **cluster, **keywords)


def error(weights, expected):
    """As a share of the way that the weights should have moved."""
    return np.linalg.norm(weights - expected["last"]) / np.linalg.norm(expected["last"] - expected["first"])


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam"])
@pytest.mark.parametrize("mode", [pytest.param(mode, marks=[] if mode == "alone" else [slow]) for mode in MODES])
def test_each_mode_and_optimizer(lab, mode, optimizer):
    weights, outputs = train(lab, mode, f"--optimizer={optimizer}")
    assert error(weights, lab.call("reference", optimizer=optimizer)) < 1e-4
    assert [max(step_lines(output)) for output in outputs] == [6] * len(outputs)


@slow
@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        (["ps"], 1e-4),
        (["one asynchronous worker"], 1e-4),
        (["ps", "--xla"], 1e-4),
        (["ps", "--precision=fp16", "--init_loss_scale=1024"], 0.03),
    ],
    ids=str,
)
def test_several_shards_on_each_ps(lab, words, tolerance):
    weights, _ = train(lab, *words, "--optimizer=momentum", net="wide", rate=0.01)
    assert error(weights, lab.call("reference", "wide", optimizer="momentum", rate=0.01)) < tolerance


@pytest.mark.parametrize(("ps", "shards"), [(0, 1), (1, 4), (2, 4), (5, 5)])
def test_a_shard_s_gradient_waits_only_for_its_own_layers(lab, ps, shards):
    convolutions = lab.call("shards_that_need", "Conv2DBackpropFilter", [f"--model={NETS}:wide", *cluster_flags(1, ps)])
    assert convolutions == [True] + [False] * (shards - 1)


@pytest.mark.parametrize("mistake", [{"batch": 4}, {"rate": 0.1}, {"steps": 5}, {"optimizer": "momentum"}], ids=str)
def test_the_comparison_can_tell_a_lost_gradient_a_sum_for_a_mean_or_a_lost_step(lab, mistake):
    assert error(lab.call("reference", **mistake)["last"], lab.call("reference")) > 0.1


@slow
@pytest.mark.parametrize("mode", ["alone", "distributed_replicated", "collective"])
def test_xla(lab, mode):
    assert error(train(lab, mode, "--xla").weights, lab.call("reference")) < 1e-4


@slow
def test_xla_really_compiles(lab):
    assert step_lines(lab.train(net="not_for_xla").outputs[0])
    with pytest.raises(BadModel, match=r"(?s)nets\.py:not_for_xla.*XLA"):
        lab.train("--xla", net="not_for_xla")


@slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("words", [["alone"], ["alone", "--xla"], ["distributed_replicated"], ["collective"]], ids=str)
def test_half_precision_is_close_but_not_the_same(lab, words, precision):
    weights, outputs = train(lab, *words, f"--precision={precision}", "--init_loss_scale=1024")
    assert 1e-5 < error(weights, lab.call("reference")) < 0.03
    assert "skipped 0 of 6" in outputs[0]


@slow
@pytest.mark.parametrize("mode", ["alone", "distributed_replicated", "collective", "one asynchronous worker"])
def test_an_overflow_skips_the_whole_update_and_lowers_the_scale(lab, mode):
    words = ["--precision=fp16", f"--init_loss_scale={2**22}", "--optimizer=momentum"]
    weights, outputs = train(lab, mode, *words, steps=12)
    skipped = int(re.search(r"skipped (\d+) of 12", outputs[0])[1])
    assert 0 < skipped < 12
    assert error(weights, lab.call("reference", optimizer="momentum", steps=12 - skipped)) < 0.03


@slow
def test_asynchronous_workers_apply_each_gradient_once(lab):
    # At this rate a gradient hardly depends on the order, so the steps that each worker took decide the result.
    weights, outputs = lab.train(ASYNCHRONOUS, workers=2, ps=2, batch=4, steps=10, rate=1e-4)
    first, second = (max(step_lines(output)) for output in outputs)
    assert first + second == 20
    half, whole = (lab.call("reference", batch=batch, steps=1, rate=1.0) for batch in (4, 8))
    start = half["first"]
    own, other = half["last"] - start, 2 * whole["last"] - half["last"] - start
    assert error(weights, {"first": start, "last": start + 1e-4 * (first * own + second * other)}) < 0.02
    assert error(weights, {"first": start, "last": start + 1e-4 * (first + second) * own}) > 0.02


@slow
@pytest.mark.parametrize("mode", ["alone", "distributed_replicated", "collective"])
def test_forward_only_infers_and_changes_nothing(lab, mode):
    weights, outputs = train(lab, mode, "--forward_only", net="stateful", rate=None)
    expected = lab.call("reference", "stateful", steps=1, training=False)
    np.testing.assert_array_equal(weights, expected["first"])
    assert np.mean([step_lines(output)[6] for output in outputs]) == pytest.approx(expected["losses"][0], abs=1e-3)
