"""The Keras model, named or the user's own: how it is built, what to feed it, and what its output means."""

import runpy
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .errors import BadFlag, BadModel, UserError
from .models import builders, spelling

layers = keras.layers
DEFAULT_IMAGE_SIZE = 224
POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


class Classifier:
    """The model is built eagerly, so that the user's function can load weights or adapt layers as usual."""

    def __init__(self, flags: Namespace, classes: int | None) -> None:
        """A named model gets an output for each of `classes`."""
        self.name = flags.model
        is_own = ":" in self.name
        keras.utils.set_random_seed(flags.tf_random_seed)
        keras.config.set_dtype_policy(POLICIES[flags.precision])
        with tf.device("/cpu:0"), self.blame_model():
            self.model = self._call_users_function() if is_own else _build_named_model(self.name, classes)
            self.input_shape, self.classes = self._read_shapes()
            self._check_weights(flags)
            self._gives_probabilities = is_own and self._sums_to_one()
        for layer in _layers_of(self.model):
            if type(layer) is layers.BatchNormalization and not (layer.synchronized or getattr(layer, "renorm", False)):
                layer.call = partial(_fused_batch_norm, layer)
        scalers = (layers.Rescaling, layers.Normalization)
        self.scales_pixels = any(isinstance(layer, scalers) for layer in _layers_of(self.model))

    def logits(self, outputs: Any) -> Any:
        """Return the logits of the model's outputs in a graph."""
        if outputs.op.type == "Sigmoid":
            raise self.bad_model("it ends in a sigmoid. End it in logits or a softmax, with one output for each class.")
        if outputs.op.type == "Softmax":  # Its input keeps the gradient where a probability rounds to 0.
            return tf.cast(outputs.op.inputs[0], tf.float32)
        outputs = tf.cast(outputs, tf.float32)
        return tf.math.log(tf.maximum(outputs, 1e-30)) if self._gives_probabilities else outputs

    def bad_model(self, why: str) -> BadModel:
        return BadModel(f"{self.name}: {why}")

    @contextmanager
    def blame_model(self) -> Iterator[None]:
        """Report an error in the block, which runs the model's code, as BadModel."""
        try:
            yield
        except (UserError, MemoryError, tf.errors.ResourceExhaustedError):
            raise
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            is_missing = isinstance(error, ModuleNotFoundError)
            hint = " Install it on the nodes, or send it with --upload." if is_missing else ""
            raise self.bad_model(f"{type(error).__name__}: {error}.{hint}") from error

    def _call_users_function(self) -> Any:
        path, _, function = self.name.rpartition(":")
        sys.path.insert(0, str(Path.cwd()))  # Where --upload puts the user's other modules.
        build = runpy.run_path(path).get(function)
        if not callable(build):
            raise self.bad_model(f"the file has no function {function}.")
        model = build()
        if not isinstance(model, keras.Model):
            raise self.bad_model(f"it returned {type(model).__name__}, not a Keras 3 model.")
        return model

    def _read_shapes(self) -> tuple[list[int], int]:
        inputs, outputs = getattr(self.model, "inputs", None), getattr(self.model, "outputs", None)
        if not (inputs and outputs):
            raise self.bad_model(
                "it does not say its input shape. Begin a Sequential with keras.Input(shape), or wrap the model: "
                "x = keras.Input(shape); keras.Model(x, model(x))."
            )
        if len(inputs) > 1 or len(outputs) > 1:
            raise self.bad_model(f"it needs one input and one output, not {len(inputs)} and {len(outputs)}.")
        shape, output_shape = list(inputs[0].shape[1:]), outputs[0].shape
        if len(shape) == 3:
            shape[:2] = [size or DEFAULT_IMAGE_SIZE for size in shape[:2]]
        if None in shape or "float" not in inputs[0].dtype:
            raise self.bad_model(
                f"its input is {inputs[0].dtype} of shape {inputs[0].shape}. "
                "It must be floats, and only an image's height and width may be None."
            )
        if len(output_shape) != 2 or (output_shape[1] or 0) < 2:
            raise self.bad_model(f"its output has shape {output_shape}, not (batch, classes) with 2 or more classes.")
        return shape, output_shape[1]

    def _check_weights(self, flags: Namespace) -> None:
        if not self.model.trainable_variables:
            raise self.bad_model("it has no trainable weights.")
        for variable in self.model.trainable_variables:
            if variable.dtype != "float32":
                raise self.bad_model(f"{variable.path} is {variable.dtype}. Keep weights float32, and use --precision.")
            if variable.constraint and not flags.forward_only:
                raise self.bad_model(f"{variable.path} has a constraint, which these optimizers do not apply.")
        wanted = keras.DTypePolicy(POLICIES[flags.precision]).compute_dtype
        used = {layer.compute_dtype for layer in _layers_of(self.model) if layer.weights}
        if wanted not in used or used - {wanted, "float32"}:
            raise self.bad_model(
                f"its layers compute in {' and '.join(sorted(used))}, against --precision={flags.precision}. "
                "Leave their dtype to that setting."
            )

    def _sums_to_one(self) -> bool:
        images = np.random.default_rng(0).normal(size=[self.model.inputs[0].shape[0] or 2, *self.input_shape])
        (outputs,) = tf.nest.flatten(self.model(images.astype("float32"), training=False))
        outputs = np.asarray(outputs, "float32")
        return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=0.02))


def _layers_of(model: Any) -> Iterator[Any]:
    for layer in model.layers:
        yield from _layers_of(layer) if isinstance(layer, keras.Model) else [layer]


def _build_named_model(name: str, classes: int | None) -> Any:
    """Build one of ours or of `keras.applications`, with logits and random weights. Nothing is downloaded."""
    named = builders()
    if spelling(name) not in named:
        raise BadFlag(f"unknown --model={name}. Give FILE.py:FUNCTION, or one of: {', '.join(sorted(named))}")
    build = named[spelling(name)]
    return build(classes=classes) if classes else build()


def _fused_batch_norm(layer: Any, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
    """Compute and learn what the layer would, in TensorFlow's one operation. Keras 3 takes a dozen passes."""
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
