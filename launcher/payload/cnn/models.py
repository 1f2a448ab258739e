"""The models that have a name: three of our own, and everything in `keras.applications`."""

import inspect
from typing import Any

import keras

from .errors import BadFlag

layers = keras.layers
ALIASES = {"inception3": "inceptionv3"}


def build_named_model(name: str, classes: int | None) -> Any:
    """Build a classifier that returns logits, with random weights. Nothing is downloaded."""
    ours = {"tiny": _tiny, "alexnet": _alexnet, "resnet20": _resnet20}
    theirs = {key.lower(): value for key, value in vars(keras.applications).items() if inspect.isfunction(value)}
    spelling = name.lower().replace("_", "")
    size = {"classes": classes} if classes else {}
    if spelling in ours:
        return ours[spelling](**size)
    if builder := theirs.get(ALIASES.get(spelling, spelling)):
        return builder(weights=None, classifier_activation=None, **size)
    raise BadFlag(f"unknown --model={name}. Give FILE.py:FUNCTION, or one of: {', '.join([*ours, *sorted(theirs)])}")


def _tiny(classes: int = 10) -> Any:
    return keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(classes),
        ]
    )


def _alexnet(classes: int = 1000) -> Any:
    """Build AlexNet in one tower and without local response normalisation."""
    return keras.Sequential(
        [
            keras.Input((227, 227, 3)),
            layers.Conv2D(64, 11, strides=4, activation="relu"),
            layers.MaxPooling2D(3, 2),
            layers.Conv2D(192, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(3, 2),
            *(layers.Conv2D(filters, 3, padding="same", activation="relu") for filters in (384, 384, 256)),
            layers.MaxPooling2D(3, 2),
            layers.Flatten(),
            layers.Dense(4096, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(4096, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(classes),
        ]
    )


def _resnet20(classes: int = 10) -> Any:
    """Build the ResNet for CIFAR-10, with projections where the size changes."""

    def convolve(x: Any, filters: int, size: int, strides: int = 1) -> Any:
        x = layers.Conv2D(filters, size, strides, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    images = keras.Input((32, 32, 3))
    x = layers.ReLU()(convolve(images, 16, 3))
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        strides = filters // x.shape[-1]
        shortcut = x if strides == 1 else convolve(x, filters, 1, strides)
        x = layers.ReLU()(convolve(x, filters, 3, strides))
        x = layers.ReLU()(convolve(x, filters, 3) + shortcut)
    return keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))
