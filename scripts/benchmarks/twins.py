"""ResNets as tf_cnn_benchmarks has them. The named models of cnn differ a little, and do more work."""

from typing import Any

import keras

layers = keras.layers


def resnet20() -> Any:
    """Its shortcuts have no weights: they take every other pixel, and add channels of zeros."""

    def convolve(x: Any, filters: int, strides: int = 1) -> Any:
        return layers.BatchNormalization()(layers.Conv2D(filters, 3, strides, padding="same", use_bias=False)(x))

    images = keras.Input((32, 32, 3))
    x = layers.ReLU()(convolve(images, 16))
    for filters in [16] * 3 + [32] * 3 + [64] * 3:
        shortcut, strides = x, filters // x.shape[-1]
        if strides > 1:
            shortcut = keras.ops.pad(layers.AveragePooling2D(1, strides)(x), [(0, 0)] * 3 + [(filters // 4,) * 2])
        x = layers.ReLU()(convolve(layers.ReLU()(convolve(x, filters, strides)), filters) + shortcut)
    return keras.Model(images, layers.Dense(11)(layers.GlobalAveragePooling2D()(x)))


def resnet50() -> Any:
    """Keras's, without the biases of its convolutions."""

    def without_bias(layer: Any) -> Any:
        changes = {"use_bias": False} if isinstance(layer, layers.Conv2D) else {}
        return type(layer).from_config({**layer.get_config(), **changes})

    model = keras.applications.ResNet50(weights=None, classes=1001, classifier_activation=None)
    return keras.models.clone_model(model, clone_function=without_bias)
