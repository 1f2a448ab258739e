"""A worker: computes gradients on each of its devices, and times the steps."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from .exchange import ParameterServers, session_config, start_server
from .models import build_model, image_shape

v1 = tf.compat.v1


class Training(NamedTuple):
    """What a session runs: `begin` in order, then `step` again and again, then `weights` once."""

    begin: list[Any]
    step: Any
    loss: Any
    weights: Any


def train(flags: Namespace) -> None:
    if flags.device == "gpu" and len(tf.config.list_physical_devices("GPU")) < flags.num_gpus:
        sys.exit(f"RuntimeError: TensorFlow sees fewer than {flags.num_gpus} GPUs")
    server = start_server(flags) if flags.ps_hosts else None
    keras.utils.set_random_seed(flags.tf_random_seed)
    host = f"/job:worker/task:{flags.task_index}" if server else ""
    devices = [f"{host}/{flags.device}:{index}" for index in range(flags.num_gpus)]
    with tf.Graph().as_default(), tf.device(devices[0]):
        with tf.device(f"{host}/cpu:0"):
            model = build_model(flags.model)
        _print_banner(flags, devices)
        initialise_model = v1.global_variables_initializer()
        training = _build_training(Replica(model, flags, devices), flags)
        with v1.Session(server.target if server else "", config=session_config(flags)) as session:
            for operation in [initialise_model, *training.begin]:
                session.run(operation)
            _time_steps(lambda: float(session.run([training.loss, training.step])[0]), flags)
            if flags.weights_file and flags.task_index == 0:
                np.save(flags.weights_file, session.run(training.weights))


class Replica:
    """The Keras model as a function of one flat weight vector, on each of this worker's devices."""

    def __init__(self, model: Any, flags: Namespace, devices: list[str]) -> None:
        self._model = model
        self._flags = flags
        self._devices = devices
        self._shapes = [tuple(variable.shape) for variable in model.trainable_variables]
        self.initial_weights = _flatten([variable.value for variable in model.trainable_variables])

    def loss_and_gradient(self, weights: Any) -> tuple[Any, Any]:
        """Both are means over the devices."""
        losses, gradients = [], []
        for index, device in enumerate(self._devices):
            with tf.device(device):
                loss, gradient = self._tower(weights, self._flags.task_index * len(self._devices) + index)
            losses.append(loss)
            gradients.append(gradient)
        return tf.add_n(losses) / len(losses), tf.add_n(gradients) / len(gradients)

    def _tower(self, weights: Any, rank: int) -> tuple[Any, Any]:
        pieces = tf.split(weights, [int(np.prod(shape)) for shape in self._shapes])
        trainable = [tf.reshape(piece, shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        # Batch-norm statistics and dropout seeds stay with their device.
        state = [_local_variable(each.value.read_value()) for each in self._model.non_trainable_variables]
        images, labels = self._synthetic_batch(rank)
        logits, new_state = self._model.stateless_call(
            trainable, [each.read_value() for each in state], images, training=True
        )
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        gradients = tf.gradients(loss, trainable, unconnected_gradients="zero")
        updates = [each.assign(value) for each, value in zip(state, new_state, strict=True)]
        with tf.control_dependencies(updates):
            return loss, _flatten(gradients)

    def _synthetic_batch(self, rank: int) -> tuple[Any, Any]:
        """This device's part of one fixed global batch, which is the same however the cluster splits it."""
        size, shape = self._flags.batch_size, image_shape(self._model)
        numbers = tf.range(rank * size, (rank + 1) * size)
        seed = self._flags.tf_random_seed

        def image(number: Any) -> Any:
            return tf.random.stateless_normal(shape, tf.stack([seed, number]))

        # A variable, so that the graph optimiser cannot fold any of the timed work into constants.
        images = _local_variable(tf.map_fn(image, numbers, fn_output_signature=tf.float32))
        return images.read_value(), numbers % self._model.output_shape[-1]


def _flatten(tensors: list[Any]) -> Any:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def _local_variable(initial: Any) -> Any:
    return v1.Variable(initial, use_resource=True, collections=[v1.GraphKeys.LOCAL_VARIABLES])


def _build_training(replica: Replica, flags: Namespace) -> Training:
    initial = replica.initial_weights
    servers = ParameterServers(flags, initial.shape[0]) if flags.ps_hosts else None
    if servers and flags.variable_update == "parameter_server":
        # The weights live on the ps alone: a step begins by fetching them.
        weights = servers.pull()
        loss, gradient = replica.loss_and_gradient(weights)
        begin = [v1.local_variables_initializer(), servers.greet(initial)]
        return Training(begin, servers.push(gradient), loss, weights)
    local = _local_variable(initial)
    loss, gradient = replica.loss_and_gradient(local.read_value())
    begin = [v1.local_variables_initializer()]
    if not servers:
        return Training(begin, local.assign_sub(flags.init_learning_rate * gradient).op, loss, local)
    # Each worker keeps a copy: a step ends by refreshing it.
    begin += [servers.greet(initial), local.assign(servers.pull()).op]
    with tf.control_dependencies([servers.push(gradient)]):
        return Training(begin, local.assign(servers.pull()).op, loss, local)


def _print_banner(flags: Namespace, devices: list[str]) -> None:
    banner = {
        "TensorFlow:": tf.__version__,
        "Model:": flags.model,
        "Dataset:": "synthetic",
        "Mode:": "training",
        "Batch size:": f"{flags.batch_size * len(devices) * (len(flags.worker_hosts) or 1)} global",
        "": f"{flags.batch_size} per device",
        "Num batches:": flags.num_batches,
        "Devices:": devices,
        "Optimizer:": "sgd",
        "Variables:": flags.variable_update,
        "Sync:": True,
    }
    for label, value in banner.items():
        print(f"{label:<13}{value}")
    print("=" * 10)


def _time_steps(run_step: Callable[[], float], flags: Namespace) -> None:
    print("Running warm up")
    for _ in range(flags.num_warmup_batches):
        run_step()
    print("Done warm up")
    print("Step\tImg/sec\ttotal_loss")
    images = flags.batch_size * flags.num_gpus
    durations = np.zeros(flags.num_batches)
    _describe_rate(images, np.ones(1))  # Its first call imports modules, which must not be timed.
    began = time.perf_counter()
    for step in range(1, flags.num_batches + 1):
        step_began = time.perf_counter()
        loss = run_step()
        durations[step - 1] = time.perf_counter() - step_began
        if step in (1, flags.num_batches) or step % flags.display_every == 0:
            print(f"{step}\t{_describe_rate(images, durations[:step])}\t{loss:.3f}")
    total = (len(flags.worker_hosts) or 1) * flags.num_batches * images / (time.perf_counter() - began)
    print(f"{'-' * 64}\ntotal images/sec: {total:.2f}\n{'-' * 64}")


def _describe_rate(images: int, durations: Any) -> str:
    rates = images / durations
    standard_error = rates.std() / len(rates) ** 0.5
    jitter = 1.4826 * np.median(np.abs(rates - np.median(rates)))
    return f"images/sec: {images / durations.mean():.1f} +/- {standard_error:.1f} (jitter = {jitter:.1f})"
