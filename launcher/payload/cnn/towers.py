"""The model on each of a worker's devices, as a function of one flat weight vector."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .classifier import Classifier
from .cluster import unset_variable

STEPS_TO_DOUBLE_SCALE = 2000
LARGEST_SCALE = 2.0**24


class Tower:
    """One device's work in a step. Traced once, outside the session's graph, and called there for each device.

    A device's *state* is what it keeps to itself: batch-norm statistics, dropout seeds and the loss scale.
    """

    def __init__(self, classifier: Classifier, flags: Namespace) -> None:
        self._classifier = classifier
        self._model = model = classifier.model
        self._trains = not flags.forward_only
        self._scales_loss = self._trains and flags.precision != "fp32"
        self._shapes = [tuple(variable.shape) for variable in model.trainable_variables]
        self._state = [variable.numpy() for variable in model.non_trainable_variables]
        if self._scales_loss:
            self._state.append(np.array([flags.init_loss_scale, 0], "float32"))
        self._state_shapes = [array.shape for array in self._state]
        self.initial_weights = np.concatenate([variable.numpy().ravel() for variable in model.trainable_variables])
        self.initial_state = np.concatenate([np.zeros(0), *(array.ravel() for array in self._state)])
        self.layout = str([self._shapes, self._state_shapes])
        with classifier.blame_model():
            self._function = tf.function(self._step, jit_compile=flags.xla, autograph=False).get_concrete_function(
                tf.TensorSpec(self.initial_weights.shape),
                [tf.TensorSpec(array.shape, array.dtype) for array in self._state],
                tf.TensorSpec([flags.batch_size, *classifier.input_shape]),
                tf.TensorSpec([flags.batch_size], tf.int64),
            )
        if any(tensor.dtype == tf.resource for tensor in self._function.captured_inputs):
            raise classifier.bad_model(
                "it uses a variable or table that is not among its weights. "
                "A layer that calls keras.random needs a keras.random.SeedGenerator of its own."
            )
        self._constants = [tensor.numpy() for tensor in self._function.captured_inputs]

    def __call__(self, weights: Any, state: list[Any], images: Any, labels: Any) -> tuple[Any, Any]:
        """Return the loss and the gradient, which is None without training. Computing the loss updates `state`."""
        # A session cannot use the eager tensors that layers hold.
        self._function.set_external_captures([tf.constant(array) for array in self._constants])
        loss, gradient, changes = self._function(weights, [part.read_value() for part in state], images, labels)
        with tf.control_dependencies(
            [state[index].assign(value, read_value=False) for index, value in changes.items()]
        ):
            return tf.identity(loss), gradient

    def new_state(self, vector: Any, rank: int) -> tuple[list[Any], Any]:
        """Return the variables of one device, and the operation that fills them from a packed state."""
        variables = [unset_variable("state", array.dtype, array.shape) for array in self._state]
        values = _unflatten(vector, self._state_shapes)
        for index, variable in enumerate(self._model.non_trainable_variables):
            if variable.name == "seed_generator_state":  # Or every device would drop the same units.
                values[index] += [rank, 0]
        pairs = zip(variables, values, strict=True)
        return variables, tf.group([part.assign(tf.cast(value, part.dtype), read_value=False) for part, value in pairs])

    @staticmethod
    def pack_state(state: list[Any]) -> Any:
        """Pack the state as float64, which holds the seeds exactly."""
        return _flatten([tf.zeros([0], tf.float64), *(tf.cast(part, tf.float64) for part in state)])

    def trained_model(self, weights: Any, packed_state: Any) -> Any:
        with tf.device("/cpu:0"):
            values = _unflatten(weights, self._shapes) + _unflatten(packed_state, self._state_shapes)
            variables = self._model.trainable_variables + self._model.non_trainable_variables
            for variable, value in zip(variables, values, strict=False):  # The loss scale is left over.
                variable.assign(tf.cast(value, variable.dtype))
        return self._model

    def _step(self, weights: Any, state: list[Any], images: Any, labels: Any) -> tuple[Any, Any, dict[int, Any]]:
        trainable = _unflatten(weights, self._shapes)
        own_state = state[: len(self._model.non_trainable_variables)]
        outputs, new_state, penalties = self._model.stateless_call(
            trainable, own_state, images, training=self._trains, return_losses=True
        )
        logits = self._classifier.logits(*tf.nest.flatten(outputs))
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        loss = tf.add_n([loss, *(tf.reduce_sum(tf.cast(term, tf.float32)) for term in penalties)])
        if not self._trains:
            return loss, None, {}
        changes = {index: value for index, value in enumerate(new_state) if value is not state[index]}
        if not self._scales_loss:
            return loss, _flatten(tf.gradients(loss, trainable, unconnected_gradients="zero")), changes
        scale, good_steps = tf.unstack(state[-1])
        gradient = _flatten(tf.gradients(loss * scale, trainable, unconnected_gradients="zero"))
        is_finite = tf.reduce_all(tf.math.is_finite(gradient))
        changes[len(own_state)] = _next_scale(scale, good_steps, is_finite)
        # After an overflow all of it is NaN, so every shard and copy of the weights sees that it must skip the step.
        return loss, gradient * tf.where(is_finite, 1 / scale, np.nan), changes


def _next_scale(scale: Any, good_steps: Any, is_finite: Any) -> Any:
    grows = good_steps + 1 >= STEPS_TO_DOUBLE_SCALE
    after_success = tf.where(grows, [tf.minimum(2 * scale, LARGEST_SCALE), 0.0], [scale, good_steps + 1])
    return tf.where(is_finite, after_success, [tf.maximum(scale / 2, 1.0), 0.0])


def _flatten(tensors: list[Any]) -> Any:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def _unflatten(vector: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    pieces = tf.split(vector, [int(np.prod(shape)) for shape in shapes]) if shapes else []
    return [tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]
