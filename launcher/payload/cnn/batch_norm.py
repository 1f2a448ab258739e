"""Keras 3 spells batch norm out as a dozen passes over the data. TensorFlow has one operation for it."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf


def fuse(layer: Any) -> None:
    """Make a plain batch-norm layer use that operation. It computes and learns the same. Other layers are left."""
    is_plain = type(layer) is keras.layers.BatchNormalization
    if is_plain and not (layer.synchronized or getattr(layer, "renorm", False)):
        layer.call = partial(_call, layer)


def _call(layer: Any, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
    if mask is not None or len(inputs.shape) != 4 or layer.axis not in (-1, 3) or None in inputs.shape:
        return type(layer).call(layer, inputs, training, mask)
    learns, channels = bool(training and layer.trainable), inputs.shape[-1]
    mean, variance = tf.convert_to_tensor(layer.moving_mean), tf.convert_to_tensor(layer.moving_variance)
    outputs, batch_mean, batch_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma if layer.scale else tf.ones(channels),
        offset=layer.beta if layer.center else tf.zeros(channels),
        mean=[] if learns else mean,
        variance=[] if learns else variance,
        epsilon=layer.epsilon,
        is_training=learns,
    )
    if learns:
        count, share = inputs.shape.num_elements() // channels, 1 - layer.momentum
        unbiasing = (count - 1) / count  # The operation gives the sample variance, and Keras keeps the plain one.
        layer.moving_mean.assign(mean * layer.momentum + batch_mean * share)
        layer.moving_variance.assign(variance * layer.momentum + batch_variance * (unbiasing * share))
    return tf.cast(outputs, layer.compute_dtype)
