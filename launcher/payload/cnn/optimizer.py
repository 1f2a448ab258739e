"""SGD, momentum and Adam as Keras defines them, each as one fused operation on a flat vector."""

from argparse import Namespace
from typing import Any

import tensorflow as tf

from .cluster import unset_variable

SLOTS = {"sgd": [], "momentum": ["velocity"], "adam": ["mean", "variance"]}
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7


class Optimizer:
    """Holds the weights, or a shard of them, and all that is needed to update them on one device."""

    def __init__(self, flags: Namespace, device: str, name: str) -> None:
        self._flags = flags
        self.device = device
        with tf.device(device):
            self.vectors = [
                unset_variable(f"{name}/{part}", tf.float32) for part in ["weights", *SLOTS[flags.optimizer]]
            ]
            self.updates = unset_variable(f"{name}/updates", tf.float64, [])
        self.weights = self.vectors[0]
        self.variables = [*self.vectors, self.updates]

    def apply(self, gradient: Any) -> Any:
        with tf.device(self.device), tf.control_dependencies([gradient]):
            if self._flags.precision == "fp32":
                return self._update(gradient)
            overflowed = tf.reduce_any(tf.math.is_nan(gradient[:1]))  # A tower then makes all of it NaN.
            return tf.group(tf.cond(overflowed, tf.no_op, lambda: self._update(gradient)))

    def _update(self, gradient: Any) -> Any:
        rate = self._flags.init_learning_rate
        weights, *slots = [vector.handle for vector in self.vectors]
        shared = {"var": weights, "use_locking": True}  # Asynchronous workers update at the same time.
        count = self.updates.assign_add(1)
        if self._flags.optimizer == "sgd":
            update = tf.raw_ops.ResourceApplyGradientDescent(**shared, alpha=rate, delta=gradient)
        elif self._flags.optimizer == "momentum":
            update = tf.raw_ops.ResourceApplyKerasMomentum(
                **shared, accum=slots[0], lr=rate, grad=gradient, momentum=self._flags.momentum
            )
        else:
            update = tf.raw_ops.ResourceApplyAdam(
                **shared,
                m=slots[0],
                v=slots[1],
                beta1_power=BETA_1 ** tf.cast(count, tf.float32),
                beta2_power=BETA_2 ** tf.cast(count, tf.float32),
                lr=rate,
                beta1=BETA_1,
                beta2=BETA_2,
                epsilon=EPSILON,
                grad=gradient,
            )
        return tf.group(update, count.op)
