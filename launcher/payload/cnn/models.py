"""The models: a tiny one, and everything in `keras.applications`."""

import inspect
from typing import Any

import keras

ALIASES = {"inception3": "inceptionv3"}
DEFAULT_IMAGE_SIZE = 224


class UnknownModel(Exception):
    pass


def build_model(name: str) -> Any:
    """A classifier that returns logits, with random weights. Nothing is downloaded."""
    if name == "tiny":
        return _tiny()
    builders = {key.lower(): value for key, value in vars(keras.applications).items() if inspect.isfunction(value)}
    spelling = name.lower().replace("_", "")
    builder = builders.get(ALIASES.get(spelling, spelling))
    if builder is None:
        raise UnknownModel(f"unknown --model={name}. The cnn workload has: tiny, {', '.join(sorted(builders))}")
    return builder(weights=None, classifier_activation=None)


def image_shape(model: Any) -> list[int]:
    return [size or DEFAULT_IMAGE_SIZE for size in model.input_shape[1:]]


def _tiny() -> Any:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10),
        ]
    )
