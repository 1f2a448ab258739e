"""One worker's graph and session: inputs, towers and the exchange put together."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .checkpoints import Snapshot
from .classifier import Classifier
from .cluster import await_parameter_servers, devices_of, host_of, load, open_session, v1
from .data_files import DataFiles
from .exchange import AllReduce, Exchange, SingleWorker, mean
from .flags import ALL_REDUCE_MODES
from .inputs import FileInputs, Inputs
from .parameter_servers import ParameterServers, shard_sizes
from .towers import Tower


class Training:
    """All workers call `restore`, `barrier` and `step` in the same order."""

    def __init__(self, flags: Namespace, server: Any, classifier: Classifier, files: DataFiles | None) -> None:
        self._flags = flags
        self._classifier = classifier
        self._has_stepped = False
        self.tower = Tower(classifier, flags)
        with tf.Graph().as_default() as graph, tf.device(next(iter(devices_of(flags).values()))):
            self._inputs = FileInputs(flags, classifier, files) if files else Inputs(flags, classifier)
            self._exchange = _choose_exchange(flags, self.tower.initial_weights.size)
            with tf.device(host_of(flags)):
                self._barrier = self._exchange.broadcast(tf.zeros([1], tf.float64))
                self._start_vector = v1.placeholder(tf.float64, [1 + self.tower.initial_state.size])
                start = self._exchange.broadcast(self._start_vector)
                self._first_step, packed_state = start[0], start[1:]
                states, self._fill_states = self._add_states(packed_state)
            self._refresh = self._exchange.refresh()
            self._add_step(states)
            self._add_snapshots(states[0])
        await_parameter_servers(flags)
        self._session = open_session(flags, server, graph)

    def close(self) -> None:
        self._session.close()

    def initial_snapshot(self) -> Snapshot:
        slots = [np.zeros_like(self.tower.initial_weights)] * (len(self._exchange.shards[0].vectors) - 1)
        return Snapshot(0, [self.tower.initial_weights, *slots], 0, self.tower.initial_state)

    def restore(self, snapshot: Snapshot) -> int:
        """Put the whole cluster into the state of worker 0's snapshot, and return its step."""
        self.barrier()  # No step is under way.
        shards = self._exchange.shards
        if self._flags.task_index == 0 or not self._flags.ps_hosts:
            cuts = np.cumsum(shard_sizes(len(snapshot.vectors[0]), len(shards)))[:-1]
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
            if self._has_stepped or "DNN" in error.message:  # A peer or the GPU's libraries, not the model.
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

    def _add_states(self, packed_state: Any) -> tuple[list[list[Any]], list[Any]]:
        states, fills = [], []
        for rank, device in devices_of(self._flags).items():
            with tf.device(device):
                state, fill = self.tower.new_state(packed_state, rank)
            states.append(state)
            fills.append(fill)
        return states, fills

    def _add_step(self, states: list[list[Any]]) -> None:
        exchange = self._exchange
        devices = devices_of(self._flags).values()
        results = []
        for device, weights, state, batch in zip(
            devices, exchange.weights(), states, self._inputs.batches, strict=True
        ):
            with tf.device(device):
                results.append(self.tower(weights, state, *batch))
        self._loss = mean([loss for loss, _ in results])
        if self._flags.forward_only:  # Workers still keep in step, or one's rate would not tell the cluster's.
            self._step = exchange.broadcast(tf.cast([self._loss], tf.float64)).op
        else:
            self._step = exchange.update([gradient for _, gradient in results])
        self._reset_counter = None
        if isinstance(exchange, ParameterServers) and not self._flags.cross_replica_sync:
            self._reset_counter, self._step = exchange.step_counter(self._step)

    def _add_snapshots(self, state: list[Any]) -> None:
        host = host_of(self._flags)
        parts = [(host, [self.tower.pack_state(state)])]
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


def _choose_exchange(flags: Namespace, size: int) -> Exchange:
    if flags.ps_hosts:
        return ParameterServers(flags, size)
    return AllReduce(flags) if flags.variable_update in ALL_REDUCE_MODES else SingleWorker(flags)
