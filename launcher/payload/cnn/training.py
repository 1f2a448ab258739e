"""One worker's graph and session: the inputs, the model on each device, and the exchange put together."""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .classifier import Classifier
from .cluster import devices_of, host_of, load, open_session, unset_variable, v1
from .exchange import AllReduce, Exchange, ParameterServers, SingleWorker, mean, shard_sizes
from .flags import ALL_REDUCE_MODES
from .inputs import DataFiles, FileInputs, Inputs

STEPS_TO_DOUBLE_SCALE = 2000
LARGEST_SCALE = 2.0**24
GPU_LIBRARIES = re.compile("DNN|No algorithm worked|RESOURCE_EXHAUSTED")


class Snapshot(NamedTuple):
    step: int
    """Timed steps done, in all attempts."""
    vectors: Any
    """The weights, then the optimizer's slots."""
    updates: float
    device_state: Any


class Tower:
    """One device's work in a step, as a function of one flat weight vector.

    It is traced once, outside the session's graph, and called there for each device.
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
        self.shard_sizes = shard_sizes(flags, self.initial_weights.size)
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
        """Return the loss and each shard's gradient, or None without training. Computing the loss updates `state`."""
        # A session cannot use the eager tensors that layers hold.
        self._function.set_external_captures([tf.constant(array) for array in self._constants])
        loss, gradient, changes = self._function(weights, [part.read_value() for part in state], images, labels)
        updates = [state[index].assign(value, read_value=False) for index, value in changes.items()]
        with tf.control_dependencies(updates):
            return tf.identity(loss), gradient

    def new_state(self, vector: Any, rank: int, device: str) -> tuple[list[Any], Any]:
        """Return the variables of one device, and the operation that fills them from a packed state."""
        with tf.device(device):
            variables = [unset_variable("state", array.dtype, array.shape) for array in self._state]
            values = _unflatten(vector, self._state_shapes)
            for index, variable in enumerate(self._model.non_trainable_variables):
                if variable.name == "seed_generator_state":  # Or every device would drop the same units.
                    values[index] += [rank, 0]
            pairs = zip(variables, values, strict=True)
            fills = [part.assign(tf.cast(value, part.dtype), read_value=False) for part, value in pairs]
            return variables, tf.group(fills)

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
            gradients = tf.gradients(loss, trainable, unconnected_gradients="zero")
            return loss, _cut(gradients, self._shapes, self.shard_sizes), changes
        scale, good_steps = tf.unstack(state[-1])
        gradient = _flatten(tf.gradients(loss * scale, trainable, unconnected_gradients="zero"))
        is_finite = tf.reduce_all(tf.math.is_finite(gradient))
        changes[len(own_state)] = _next_scale(scale, good_steps, is_finite)
        # After an overflow all of it is NaN, so every shard and copy of the weights sees that it must skip the step.
        return loss, tf.split(gradient * tf.where(is_finite, 1 / scale, np.nan), self.shard_sizes), changes


class Training:
    """All workers call `restore`, `barrier` and `step` in the same order."""

    def __init__(self, flags: Namespace, classifier: Classifier, files: DataFiles | None) -> None:
        self._flags = flags
        self._classifier = classifier
        self._has_stepped = False
        self.tower = Tower(classifier, flags)
        with tf.Graph().as_default() as self._graph, tf.device(next(iter(devices_of(flags).values()))):
            self._inputs = FileInputs(flags, classifier, files) if files else Inputs(flags, classifier)
            self._exchange = _choose_exchange(flags, len(self.tower.shard_sizes))
            with tf.device(host_of(flags)):
                self._barrier = self._exchange.broadcast(tf.zeros([1], tf.float64))
                self._start_vector = v1.placeholder(tf.float64, [1 + self.tower.initial_state.size])
                start = self._exchange.broadcast(self._start_vector)
                self._first_step, packed_state = start[0], start[1:]
                placed = [self.tower.new_state(packed_state, *device) for device in devices_of(flags).items()]
                states, self._fill_states = zip(*placed, strict=True)
            self._refresh = self._exchange.refresh()
            self._add_step(states)
            self._add_snapshots(states[0])

    def open_session(self, server: Any) -> Any:
        """Open the session in which the other methods run, and return it for the caller to close."""
        self._session = open_session(self._flags, server, self._graph)
        return self._session

    def initial_snapshot(self) -> Snapshot:
        slots = [np.zeros_like(self.tower.initial_weights)] * (len(self._exchange.shards[0].vectors) - 1)
        return Snapshot(0, [self.tower.initial_weights, *slots], 0, self.tower.initial_state)

    def restore(self, snapshot: Snapshot) -> int:
        """Put the whole cluster into the state of worker 0's snapshot, and return its step."""
        self.barrier()  # No step is under way.
        shards = self._exchange.shards
        if self._flags.task_index == 0 or not self._flags.ps_hosts:
            cuts = np.cumsum(self.tower.shard_sizes)[:-1]
            pieces = zip(*(np.split(vector, cuts) for vector in snapshot.vectors), strict=True)
            for shard, vectors in zip(shards, pieces, strict=True):
                load(self._session, list(zip(shard.variables, [*vectors, snapshot.updates], strict=True)))
        start = np.concatenate([[snapshot.step], snapshot.device_state])
        step = int(self._session.run([self._first_step, self._fill_states], {self._start_vector: start})[0])
        self._session.run(self._refresh)
        self.start_counting()
        return step

    def start_inputs(self, first_step: int) -> None:
        self._inputs.start(self._session, first_step)

    def start_counting(self) -> None:
        """Wait for all workers, and count their steps from 0."""
        self._steps = 0
        if self._reset_counter is not None:
            self.barrier()
            if self._flags.task_index == 0:
                self._session.run(self._reset_counter)
        self.barrier()

    def barrier(self) -> None:
        self._session.run(self._barrier)

    def step(self) -> tuple[float, int]:
        """Run a step, and return the loss and how many steps all workers together have finished."""
        self._inputs.advance(self._session)
        try:
            loss, count = self._session.run([self._loss, self._step])
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.NotFoundError) as error:
            if self._has_stepped or GPU_LIBRARIES.search(error.message):  # A peer or the GPU, not the model.
                raise
            with self._classifier.blame_model():
                raise
        self._has_stepped = True
        self._steps += self._flags.num_workers
        return float(loss), int(count or self._steps)

    def updates(self) -> int:
        """Return how often the weights have changed."""
        return int(self._session.run(self._exchange.shards[0].updates))

    def freeze(self, step: int) -> Callable[[], Snapshot]:
        """Copy the state on its own devices, which is quick. Return a function by which any thread can fetch it."""

        def fetch() -> Snapshot:
            device_state, *shards = self._session.run(self._frozen)
            *vectors, updates = zip(*shards, strict=True)
            return Snapshot(step, [np.concatenate(pieces) for pieces in vectors], updates[0], device_state)

        self._session.run(self._freeze)
        return fetch

    def _add_step(self, states: Sequence[list[Any]]) -> None:
        exchange = self._exchange
        parts = zip(devices_of(self._flags).values(), exchange.weights(), states, self._inputs.batches, strict=True)
        results = []
        for device, weights, state, batch in parts:
            with tf.device(device):
                results.append(self.tower(weights, state, *batch))
        self._loss = mean([loss for loss, _ in results])
        if self._flags.forward_only:  # Workers still keep in step, or one's rate would not tell the cluster's.
            self._step = exchange.broadcast(tf.cast([self._loss], tf.float64)).op
        else:
            self._step = exchange.update(list(zip(*(gradients for _, gradients in results), strict=True)))
        self._reset_counter = None
        if isinstance(exchange, ParameterServers) and not self._flags.cross_replica_sync:
            self._reset_counter, self._step = exchange.step_counter(self._step)

    def _add_snapshots(self, state: list[Any]) -> None:
        host = host_of(self._flags)
        # As float64, which holds the seeds exactly.
        packed_state = _flatten([tf.zeros([0], tf.float64), *(tf.cast(part, tf.float64) for part in state)])
        parts = [(host, [packed_state])]
        for shard in self._exchange.shards:
            with tf.device(shard.device):
                values = [variable.read_value() for variable in shard.variables]
            parts.append((shard.device if self._flags.ps_hosts else host, values))
        self._freeze, self._frozen = [], []
        for cpu, values in parts:
            with tf.device(cpu):
                queue = tf.queue.FIFOQueue(1, [value.dtype for value in values])
                self._freeze.append(queue.enqueue(values))
                self._frozen.append(queue.dequeue())


def _choose_exchange(flags: Namespace, shards: int) -> Exchange:
    if flags.ps_hosts:
        return ParameterServers(flags, shards)
    return AllReduce(flags) if flags.variable_update in ALL_REDUCE_MODES else SingleWorker(flags)


def _next_scale(scale: Any, good_steps: Any, is_finite: Any) -> Any:
    grows = good_steps + 1 >= STEPS_TO_DOUBLE_SCALE
    after_success = tf.where(grows, [tf.minimum(2 * scale, LARGEST_SCALE), 0.0], [scale, good_steps + 1])
    return tf.where(is_finite, after_success, [tf.maximum(scale / 2, 1.0), 0.0])


def _flatten(tensors: list[Any]) -> Any:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def _cut(tensors: list[Any], shapes: Sequence[tuple[int, ...]], sizes: list[int]) -> list[Any]:
    """Flatten the tensors into vectors of these sizes. Each waits only for the tensors that it has a part of."""
    vectors = [tf.reshape(tensor, [-1]) for tensor in tensors]
    spans = list(pairwise(accumulate((math.prod(shape) for shape in shapes), initial=0)))
    pieces = []
    for begin, end in pairwise(accumulate(sizes, initial=0)):
        parts = [
            vector[max(begin - start, 0) : end - start]
            for vector, (start, stop) in zip(vectors, spans, strict=True)
            if start < end and begin < stop
        ]
        pieces.append(_flatten([tf.zeros([0]), *parts]))
    return pieces


def _unflatten(vector: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    pieces = tf.split(vector, [int(np.prod(shape)) for shape in shapes]) if shapes else []
    return [tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]
