"""The real trainers, without --metric. Each step of theirs sleeps, which puts a ceiling on the right rate."""

import importlib.util
import re
from pathlib import Path

import pytest

import launcher
from tests.helpers import output

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).with_name("programs")


def train(package, program, *words, **settings):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}, which `scripts/test --all` installs")
    command = " ".join(["python", program, *words])
    return launcher.launch(upload=PROGRAMS / program, command=command, env={"HF_HUB_OFFLINE": "1"}, **settings)


def test_hugging_face_trainer(local):
    result = train("transformers", "hf_trainer.py")
    (printed,) = re.findall(r"'train_samples_per_second': '?([\d.]+)", output(result))
    assert (result.throughput, result.unit, result.log_format) == (float(printed), "samples/s", "Hugging Face Trainer")
    assert result.images_per_sec is None
    assert result.steps()["step"].max() == 40


@pytest.mark.parametrize("bar", ["--tqdm", "--rich"])
def test_lightning(local, bar):
    result = train("lightning", "lightning_fit.py", bar)
    assert (result.unit, result.log_format) == ("batches/s", "Lightning")
    assert 1 < result.throughput <= 21.5  # Rich leaves the first batch's time out.


@pytest.mark.parametrize("verbose", ["1", "2"])
def test_keras(local, verbose):
    result = train("keras", "keras_fit.py", verbose)
    assert (result.unit, result.log_format) == ("steps/s", "Keras")
    assert 1 < result.throughput <= 20
