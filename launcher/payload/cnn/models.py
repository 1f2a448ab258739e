"""The named models. Those that tf_cnn_benchmarks also has are built as it builds them. This file needs only Keras."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras

layers = keras.layers

RENAMED = {
    "resnet20": "resnet20_b",
    "inception3": "inception_v3",
    **{name: f"keras_{name}" for name in ("mobilenet", "vgg16", "vgg19")},
    **{
        f"resnet{depth}{version}": f"keras_resnet{depth}{version}" for depth in (50, 101, 152) for version in ("", "v2")
    },
}
"""These names meant other networks in release 0.1.0. Each maps to the name that its earlier network has now."""


def spelling(name: str) -> str:
    return name.lower().replace("_", "")


def builders() -> dict[str, Callable[..., Any]]:
    """Return a function for each name's spelling. It takes `classes`, and gives a model with logits and new weights."""
    applications = {
        name.lower(): partial(build, weights=None, classifier_activation=None)
        for name, build in vars(keras.applications).items()
        if inspect.isfunction(build)
    }
    ours: dict[str, Callable[..., Any]] = {
        "tiny": _tiny,
        "alexnet": _alexnet,
        "vgg16": partial(_vgg, (2, 2, 3, 3, 3)),
        "vgg19": partial(_vgg, (2, 2, 4, 4, 4)),
        "inception3": _inception3,
        "mobilenet": applications["mobilenetv2"],
        "resnet20": _resnet20,
        "resnet20b": _resnet20_b,
    }
    for depth, blocks in {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}.items():
        ours[f"resnet{depth}"] = partial(_resnet, blocks)
        ours[f"resnet{depth}v2"] = partial(_resnet, blocks, preactivates=True)
    shadowed = {f"keras{name}": applications[name] for name in ours if name in applications}
    return applications | ours | shadowed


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
            *_dense_head(classes),
        ]
    )


def _vgg(convolutions: Sequence[int], classes: int = 1000) -> Any:
    stack = [keras.Input((224, 224, 3))]
    for filters, count in zip((64, 128, 256, 512, 512), convolutions, strict=True):
        stack += [layers.Conv2D(filters, 3, padding="same", activation="relu") for _ in range(count)]
        stack.append(layers.MaxPooling2D(2))
    return keras.Sequential([*stack, *_dense_head(classes)])


def _dense_head(classes: int) -> list[Any]:
    return [
        layers.Flatten(),
        layers.Dense(4096, activation="relu"),
        layers.Dropout(0.5),
        layers.Dense(4096, activation="relu"),
        layers.Dropout(0.5),
        layers.Dense(classes),
    ]


def _resnet20(classes: int = 10) -> Any:
    """Build the ResNet for CIFAR-10. Where the size changes, a shortcut takes every other pixel and adds zeros."""
    images = keras.Input((32, 32, 3))
    x = _normalised(images, 16, 3)
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        shortcut, strides = x, filters // x.shape[-1]
        if strides > 1:
            shortcut = keras.ops.pad(layers.AveragePooling2D(1, strides)(x), [(0, 0)] * 3 + [(filters // 4,) * 2])
        x = layers.ReLU()(_normalised(x, filters, 3, strides))
        x = layers.ReLU()(_normalised(x, filters, 3) + shortcut)
    return _with_pooled_head(images, x, classes)


def _resnet20_b(classes: int = 10) -> Any:
    """Build it with the paper's option B: where the size changes, a shortcut is a convolution."""
    convolve = partial(_normalised, epsilon=1e-3)
    images = keras.Input((32, 32, 3))
    x = layers.ReLU()(convolve(images, 16, 3))
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        strides = filters // x.shape[-1]
        shortcut = x if strides == 1 else convolve(x, filters, 1, strides)
        x = layers.ReLU()(convolve(x, filters, 3, strides))
        x = layers.ReLU()(convolve(x, filters, 3) + shortcut)
    return _with_pooled_head(images, x, classes)


def _resnet(blocks: Sequence[int], classes: int = 1000, *, preactivates: bool = False) -> Any:
    """Build a ResNet for ImageNet. A block that halves the image does so in its first convolution."""
    bottleneck = _preactivated_bottleneck if preactivates else _bottleneck
    images = keras.Input((224, 224, 3))
    x = layers.ReLU()(_normalised(layers.ZeroPadding2D(3)(images), 64, 7, 2, "valid"))
    x = layers.MaxPooling2D(3, 2, "same")(x)
    for filters, strides, count in zip((64, 128, 256, 512), (1, 2, 2, 2), blocks, strict=True):
        x = bottleneck(x, filters, strides)
        for _ in range(count - 1):
            x = bottleneck(x, filters, 1)
    return _with_pooled_head(images, _activated(x) if preactivates else x, classes)


def _bottleneck(x: Any, filters: int, strides: int) -> Any:
    shortcut = x if x.shape[-1] == 4 * filters else _normalised(x, 4 * filters, 1, strides)
    return layers.ReLU()(_normalised(_narrowed(x, filters, strides), 4 * filters, 1) + shortcut)


def _preactivated_bottleneck(x: Any, filters: int, strides: int) -> Any:
    activated = _activated(x)
    shortcut = x if x.shape[-1] == 4 * filters else layers.Conv2D(4 * filters, 1, strides, use_bias=False)(activated)
    narrow = _narrowed(activated, filters, strides)
    return layers.Conv2D(4 * filters, 1, use_bias=False)(narrow) + shortcut


def _narrowed(x: Any, filters: int, strides: int) -> Any:
    x = layers.ReLU()(_normalised(x, filters, 1, strides))
    return layers.ReLU()(_normalised(x, filters, 3))


def _inception3(classes: int = 1000) -> Any:
    """Build Inception v3 without its auxiliary head."""

    def chain(x: Any, *convolutions: tuple[int, int, int]) -> Any:
        for filters, height, width in convolutions:
            x = _activated(layers.Conv2D(filters, (height, width), padding="same", use_bias=False)(x))
        return x

    def unpadded(x: Any, filters: int, strides: int) -> Any:
        return _activated(layers.Conv2D(filters, 3, strides, use_bias=False)(x))

    def pooled(x: Any, filters: int, pooling: Any = layers.AveragePooling2D) -> Any:
        return chain(pooling(3, 1, "same")(x), (filters, 1, 1))

    def forked(x: Any) -> list[Any]:
        return [chain(x, (384, 1, 3)), chain(x, (384, 3, 1))]

    def halved(x: Any) -> Any:
        return layers.MaxPooling2D(3, 2)(x)

    images = keras.Input((299, 299, 3))
    x = halved(chain(unpadded(unpadded(images, 32, 2), 32, 1), (64, 3, 3)))
    x = halved(unpadded(chain(x, (80, 1, 1)), 192, 1))
    for filters in (32, 64, 64):  # 35 x 35 pixels
        branches = [
            chain(x, (64, 1, 1)),
            chain(x, (48, 1, 1), (64, 5, 5)),
            chain(x, (64, 1, 1), (96, 3, 3), (96, 3, 3)),
            pooled(x, filters),
        ]
        x = layers.concatenate(branches)
    x = layers.concatenate([unpadded(x, 384, 2), unpadded(chain(x, (64, 1, 1), (96, 3, 3)), 96, 2), halved(x)])
    for filters in (128, 160, 160, 192):  # 17 x 17 pixels
        branches = [
            chain(x, (192, 1, 1)),
            chain(x, (filters, 1, 1), (filters, 1, 7), (192, 7, 1)),
            chain(x, (filters, 1, 1), (filters, 7, 1), (filters, 1, 7), (filters, 7, 1), (192, 1, 7)),
            pooled(x, 192),
        ]
        x = layers.concatenate(branches)
    branches = [
        unpadded(chain(x, (192, 1, 1)), 320, 2),
        unpadded(chain(x, (192, 1, 1), (192, 1, 7), (192, 7, 1)), 192, 2),
        halved(x),
    ]
    x = layers.concatenate(branches)
    for pooling in (layers.AveragePooling2D, layers.MaxPooling2D):  # 8 x 8 pixels
        branches = [
            chain(x, (320, 1, 1)),
            *forked(chain(x, (384, 1, 1))),
            *forked(chain(x, (448, 1, 1), (384, 3, 3))),
            pooled(x, 192, pooling),
        ]
        x = layers.concatenate(branches)
    return _with_pooled_head(images, x, classes)


def _normalised(x: Any, filters: int, size: int, strides: int = 1, padding: str = "same", epsilon: float = 1e-5) -> Any:
    """Apply a ResNet's convolution and its batch normalisation, which makes a bias needless."""
    x = layers.Conv2D(filters, size, strides, padding, use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=epsilon)(x)


def _activated(x: Any) -> Any:
    """Apply batch normalisation without a scale, and a ReLU."""
    return layers.ReLU()(layers.BatchNormalization(momentum=0.999, scale=False)(x))


def _with_pooled_head(images: Any, features: Any, classes: int) -> Any:
    return keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(features)))
