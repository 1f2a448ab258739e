"""Both ends of the traffic between workers and parameter servers.

All weights form one vector, cut into an even shard for each ps. A ps has an inbox and an outbox for each
worker. It waits for a gradient in every inbox, applies their mean and puts the new weights in every outbox.
That is the barrier which keeps steps synchronous, and a ps needs to know nothing about the model.
Asynchronous workers bypass the boxes, and update the shards themselves.
"""

from argparse import Namespace
from typing import Any, NoReturn

import tensorflow as tf

from .cluster import open_session, start_server, unset_variable
from .exchange import Exchange, mean
from .optimizer import Optimizer


def serve(flags: Namespace) -> NoReturn:
    """Be a parameter server until stopped."""
    server, ps, workers = start_server(flags), flags.task_index, range(flags.num_workers)
    with tf.Graph().as_default() as graph:
        shard = _shard(flags, ps)
        with tf.control_dependencies([shard.apply(mean([_box("inbox", ps, rank).dequeue() for rank in workers]))]):
            weights = shard.weights.read_value()
        step = tf.group([_box("outbox", ps, rank).enqueue([weights]) for rank in workers])
    session = open_session(flags, server, graph)
    print(f"Running parameter server {ps}")
    while True:
        session.run(step)


class ParameterServers(Exchange):
    """A worker's end. It keeps a copy of the weights, and renews it as each step ends."""

    def __init__(self, flags: Namespace, size: int) -> None:
        self._flags = flags
        servers = range(len(flags.ps_hosts))
        self._shard_sizes = shard_sizes(size, len(servers))
        self._copy = unset_variable("weights", tf.float32)
        self.shards = [_shard(flags, ps) for ps in servers]

    def weights(self) -> list[Any]:
        return [self._copy.read_value()] * int(self._flags.num_gpus)

    def update(self, gradients: list[Any]) -> Any:
        pieces = tf.split(mean(gradients), self._shard_sizes)
        received = []
        for ps, (shard, piece) in enumerate(zip(self.shards, pieces, strict=True)):
            with tf.device(shard.device):
                if self._flags.cross_replica_sync:
                    with tf.control_dependencies([_box("inbox", ps, self._flags.task_index).enqueue([piece])]):
                        received.append(_box("outbox", ps, self._flags.task_index).dequeue())
                else:
                    with tf.control_dependencies([shard.apply(piece)]):
                        received.append(shard.weights.read_value())
        return self._keep(received)

    def refresh(self) -> Any:
        received = []
        for shard in self.shards:
            with tf.device(shard.device):
                received.append(shard.weights.read_value())
        return self._keep(received)

    def broadcast(self, vector: Any) -> Any:
        me, workers = self._flags.task_index, range(self._flags.num_workers)
        with tf.device(self.shards[0].device), tf.control_dependencies([vector]):
            done = [_box("arrival", 0, me).enqueue([0.0])]
            if me == 0:
                with tf.control_dependencies([_box("arrival", 0, rank).dequeue() for rank in workers]):
                    done += [_box("answer", 0, rank, tf.float64).enqueue([vector]) for rank in workers]
            with tf.control_dependencies(done):
                return _box("answer", 0, me, tf.float64).dequeue()

    def step_counter(self, step: Any) -> tuple[Any, Any]:
        """Return two operations on the count of all workers' steps: reset it, and run `step` and increment it."""
        with tf.device(self.shards[0].device):
            counter = unset_variable("steps", tf.int64, [])
            with tf.control_dependencies([step]):  # Unlike assign_add, this gives no two workers the same number.
                before = tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=tf.int64.max, T=tf.int64)
            return counter.assign(0, read_value=False), before + 1

    def _keep(self, pieces: list[Any]) -> Any:
        return self._copy.assign(tf.concat(pieces, 0), read_value=False)


def shard_sizes(size: int, shards: int) -> list[int]:
    return [(size + index) // shards for index in range(shards)]


def _device(ps: int) -> str:
    return f"/job:ps/replica:0/task:{ps}/device:CPU:0"


def _shard(flags: Namespace, ps: int) -> Optimizer:
    return Optimizer(flags, _device(ps), f"shard{ps}")


def _box(name: str, ps: int, worker: int, dtype: Any = tf.float32) -> Any:
    with tf.device(_device(ps)):
        return tf.queue.FIFOQueue(1, [dtype], shared_name=f"{name}-{worker}")
