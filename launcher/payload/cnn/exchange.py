"""Both ends of the traffic between workers and parameter servers.

All weights form one vector, cut into an even shard for each ps. A ps has an inbox and an outbox for each
worker. It waits for a gradient in every inbox, applies their mean and puts the new weights in every outbox.
That is the barrier which keeps steps synchronous, and a ps needs to know nothing about the model.
"""

from argparse import Namespace
from typing import Any, NoReturn

import tensorflow as tf

v1 = tf.compat.v1


def session_config(flags: Namespace) -> Any:
    config = v1.ConfigProto(allow_soft_placement=True)
    if flags.device == "cpu":
        config.device_count.update({"CPU": flags.num_gpus, "GPU": 0})
    if flags.ps_hosts:
        # Workers never talk to each other, so one that has finished is not missed.
        peers = ["/job:ps"] if flags.job_name == "worker" else []
        config.device_filters.extend([*peers, f"/job:{flags.job_name}/task:{flags.task_index}"])
    return config


def start_server(flags: Namespace) -> Any:
    cluster = {"ps": flags.ps_hosts, "worker": flags.worker_hosts}
    return tf.distribute.Server(cluster, flags.job_name, flags.task_index, config=session_config(flags))


def _box(name: str, ps: int, worker: int) -> Any:
    with tf.device(f"/job:ps/task:{ps}/cpu:0"):
        return tf.queue.FIFOQueue(1, [tf.float32], shared_name=f"{name}-{worker}")


def serve(flags: Namespace) -> NoReturn:
    """Be a parameter server until stopped."""
    server = start_server(flags)
    workers = range(len(flags.worker_hosts))
    with tf.Graph().as_default():
        inboxes = [_box("inbox", flags.task_index, worker) for worker in workers]
        outboxes = [_box("outbox", flags.task_index, worker) for worker in workers]

        def publish(shard: Any) -> Any:
            return tf.group([outbox.enqueue([shard]) for outbox in outboxes])

        # Every worker reports in, worker 0 with the first weights. An empty answer tells all to begin.
        greetings = [inbox.dequeue() for inbox in inboxes]
        weights = v1.Variable(greetings[0], validate_shape=False, use_resource=True)
        with (
            tf.control_dependencies([*greetings, weights.initializer]),
            tf.control_dependencies([publish(tf.zeros([0]))]),
        ):
            begin = publish(weights.read_value())
        mean_gradient = tf.add_n([inbox.dequeue() for inbox in inboxes]) / len(inboxes)
        step = publish(weights.assign_sub(flags.init_learning_rate * mean_gradient))
        with v1.Session(server.target, config=session_config(flags)) as session:
            print(f"Running parameter server {flags.task_index}")
            session.run(begin)
            while True:
                session.run(step)


class ParameterServers:
    """A worker's end. Each method adds operations to the graph."""

    def __init__(self, flags: Namespace, size: int) -> None:
        servers = range(len(flags.ps_hosts))
        self._is_chief = flags.task_index == 0
        self._size = size
        self._shard_sizes = [(size + ps) // len(servers) for ps in servers]
        self._inboxes = [_box("inbox", ps, flags.task_index) for ps in servers]
        self._outboxes = [_box("outbox", ps, flags.task_index) for ps in servers]

    def greet(self, weights: Any) -> Any:
        """Finishes once every worker has come, so that nobody times the wait for the others."""
        greeting = [self.push(weights)] if self._is_chief else [each.enqueue([tf.zeros([0])]) for each in self._inboxes]
        return tf.group(greeting, self._receive())

    def push(self, vector: Any) -> Any:
        operations = []
        for inbox, shard in zip(self._inboxes, tf.split(vector, self._shard_sizes), strict=True):
            with tf.device(inbox.queue_ref.device):
                operations.append(inbox.enqueue([shard]))
        return tf.group(operations)

    def pull(self) -> Any:
        return tf.reshape(tf.concat(self._receive(), 0), [self._size])

    def _receive(self) -> list[Any]:
        shards = []
        for outbox in self._outboxes:
            with tf.device(outbox.queue_ref.device):
                shards.append(outbox.dequeue())
        return shards
