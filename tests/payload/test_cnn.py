"""The bundled benchmark, on real TensorFlow."""

import re
from pathlib import Path

import numpy as np
import pytest

import launcher


def train(tmp_path, steps=30, **settings):
    weights = tmp_path / "weights.npy"
    result = launcher.launch(
        provider="local",
        num_batches=steps,
        num_warmup_batches=0,
        workload_args=[f"--weights_file={weights}"],
        **settings,
    )
    return np.load(weights), result


def losses(result):
    return [float(each) for each in re.findall(r"\(jitter = \S+\)\t(\S+)", Path(result.tasks[0].log).read_text())]


@pytest.mark.slow
def test_a_cluster_learns_exactly_what_one_worker_learns_from_the_whole_batch(tmp_path):
    alone, result = train(tmp_path, num_ps=0, batch_size=16)
    assert losses(result) == sorted(losses(result), reverse=True)
    assert losses(result)[-1] < 0.8 * losses(result)[0]

    pair, result = train(tmp_path, num_workers=2, num_ps=3, batch_size=8)
    np.testing.assert_allclose(pair, alone, atol=1e-5)
    assert result.images_per_sec == pytest.approx(sum(task.images_per_sec for task in result.tasks[:2]), rel=0.3)

    towers, _ = train(tmp_path, num_workers=2, num_gpus=2, batch_size=4, variable_update="parameter_server")
    np.testing.assert_allclose(towers, alone, atol=1e-5)

    half, _ = train(tmp_path, num_ps=0, batch_size=8)  # The comparison can tell a wrong gradient.
    assert np.abs(half - alone).max() > 1e-3


@pytest.mark.slow
def test_a_keras_application_trains_through_a_ps(tmp_path):
    _, result = train(tmp_path, steps=4, model="mobilenet_v3_small", batch_size=2)
    assert losses(result)[-1] < losses(result)[0]


@pytest.mark.parametrize(("flags", "evidence"), [("--model=resnet5", "resnet50"), ("--momentum=1", "--momentum=1")])
def test_what_it_does_not_know_is_refused(flags, evidence):
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(provider="local", num_ps=0, workload_args=flags)
    result = raised.value.result
    assert (result.failure.kind, result.attempts) == ("fatal_flag_error", 1)
    assert evidence in Path(result.tasks[0].log).read_text()
