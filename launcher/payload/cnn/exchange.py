"""How the devices' gradients become new weights: on one worker, by all-reduce, or on parameter servers."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Sequence
from itertools import count
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn

import tensorflow as tf

from .cluster import devices_of, host_of, open_session, start_server, unset_variable

VECTORS = {"sgd": ["weights"], "momentum": ["weights", "velocity"], "adam": ["weights", "mean", "variance"]}
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7
DEVICE_GROUP, HOST_GROUP = 1, 2
MOST_SHARDS_PER_PS = 8
LEAST_SHARD_SIZE = 2**18
"""A ps gets a further shard only for so many weights (1 MB), because each transfer has a fixed cost."""


class Optimizer:
    """Holds the weights or a shard of them, and updates them as Keras would, in one operation on a flat vector."""

    def __init__(self, flags: Namespace, device: str, name: str) -> None:
        self._flags = flags
        self.device, self.name = device, name
        with tf.device(device):
            self.vectors = [unset_variable(f"{name}/{part}", tf.float32) for part in VECTORS[flags.optimizer]]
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
        updates = self.updates.assign_add(1)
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
                beta1_power=BETA_1 ** tf.cast(updates, tf.float32),
                beta2_power=BETA_2 ** tf.cast(updates, tf.float32),
                lr=rate,
                beta1=BETA_1,
                beta2=BETA_2,
                epsilon=EPSILON,
                grad=gradient,
            )
        return tf.group(update, updates.op)


class Exchange(ABC):
    """Each method adds operations to the graph. All workers must add and run them in the same order."""

    shards: list[Optimizer]
    """Together they hold the whole training state, where worker 0 can load and save it."""

    @abstractmethod
    def weights(self) -> list[Any]:
        """Return the weights for each device."""

    @abstractmethod
    def update(self, gradients: Sequence[Sequence[Any]]) -> Any:
        """Apply each shard's gradients, one from each device. It finishes when this worker has the new weights."""

    def refresh(self) -> Any:
        """Fetch what worker 0 has loaded into the shards."""
        return tf.no_op()

    def broadcast(self, vector: Any) -> Any:
        """Return worker 0's float64 vector, once every worker has called this."""
        return tf.identity(vector)


class SingleWorker(Exchange):
    """A lone worker, with the weights on its first device."""

    def __init__(self, flags: Namespace) -> None:
        self._devices = devices_of(flags)
        self.shards = [Optimizer(flags, self._devices[0], "copy")]

    def weights(self) -> list[Any]:
        return [self.shards[0].weights.read_value()] * len(self._devices)

    def update(self, gradients: Sequence[Sequence[Any]]) -> Any:
        return self.shards[0].apply(mean(gradients[0]))


class AllReduce(Exchange):
    """Every device has the weights, and applies the same mean gradient to them."""

    def __init__(self, flags: Namespace) -> None:
        self._flags = flags
        self._devices = devices_of(flags)
        self._copies = [Optimizer(flags, device, f"copy{rank}") for rank, device in self._devices.items()]
        self._instance_keys = count(1)
        self.shards = self._copies[:1]

    def weights(self) -> list[Any]:
        return [copy.weights.read_value() for copy in self._copies]

    def update(self, gradients: Sequence[Sequence[Any]]) -> Any:
        means = self._reduce_devices(gradients[0], "Div")
        return tf.group([copy.apply(gradient) for copy, gradient in zip(self._copies, means, strict=True)])

    def refresh(self) -> Any:
        done = tf.no_op()
        # A sum to which all but the first device bring zeros. One at a time, because NCCL needs one order.
        for variables in zip(*(copy.variables for copy in self._copies), strict=True):
            with tf.control_dependencies([done]):
                own = variables[0].read_value()
                sums = self._reduce_devices([tf.zeros_like(own) if rank else own for rank in self._devices], "Id")
                done = tf.group([variable.assign(total).op for variable, total in zip(variables, sums, strict=True)])
        return done

    def broadcast(self, vector: Any) -> Any:
        with tf.device(host_of(self._flags)):
            part = tf.zeros_like(vector) if self._flags.task_index else vector
            return _reduce(part, HOST_GROUP, self._flags.num_workers, next(self._instance_keys), "Id", "ring")

    def _reduce_devices(self, tensors: Sequence[Any], final_op: str) -> list[Any]:
        size, key = self._flags.num_workers * len(self._devices), next(self._instance_keys)
        method = "nccl" if self._flags.all_reduce_spec == "nccl" else "ring"
        results = []
        for device, tensor in zip(self._devices.values(), tensors, strict=True):
            with tf.device(device):
                results.append(_reduce(tensor, DEVICE_GROUP, size, key, final_op, method))
        return results


class ParameterServers(Exchange):
    """A worker's end of the traffic with the servers. It keeps a copy of the weights, and renews it after each step.

    All weights form one vector, cut into even shards that are dealt out to the ps. A shard has an inbox and an outbox
    for each worker. Its ps waits for a gradient in every inbox, applies their mean and puts the new weights in every
    outbox. That is the barrier which keeps steps synchronous, and a ps needs to know nothing about the model.
    Each shard travels by itself, so those of the last layers go and return while the backward pass is under way.
    Asynchronous workers bypass the boxes, and update the shards themselves.
    """

    def __init__(self, flags: Namespace, shards: int) -> None:
        self._flags = flags
        self._copy = unset_variable("weights", tf.float32)
        self.shards = [_shard(flags, number) for number in range(shards)]

    def weights(self) -> list[Any]:
        return [self._copy.read_value()] * int(self._flags.num_gpus)

    def update(self, gradients: Sequence[Sequence[Any]]) -> Any:
        me, received = self._flags.task_index, []
        for shard, piece in zip(self.shards, map(mean, gradients), strict=True):
            with tf.device(shard.device):
                if self._flags.cross_replica_sync:
                    with tf.control_dependencies([_box("inbox", shard, me).enqueue([piece])]):
                        received.append(_box("outbox", shard, me).dequeue())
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
        me, workers, first = self._flags.task_index, range(self._flags.num_workers), self.shards[0]
        with tf.device(first.device), tf.control_dependencies([vector]):
            done = [_box("arrival", first, me).enqueue([0.0])]
            if me == 0:
                with tf.control_dependencies([_box("arrival", first, rank).dequeue() for rank in workers]):
                    done += [_box("answer", first, rank, tf.float64).enqueue([vector]) for rank in workers]
            with tf.control_dependencies(done):
                return _box("answer", first, me, tf.float64).dequeue()

    def step_counter(self, step: Any) -> tuple[Any, Any]:
        """Return two operations on the count of all workers' steps: reset it, and run `step` and increment it."""
        with tf.device(self.shards[0].device):
            counter = unset_variable("steps", tf.int64, [])
            with tf.control_dependencies([step]):  # Unlike assign_add, this gives no two workers the same number.
                before = tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=tf.int64.max, T=tf.int64)
            return counter.assign(0, read_value=False), before + 1

    def _keep(self, pieces: list[Any]) -> Any:
        return self._copy.assign(tf.concat(pieces, 0), read_value=False)


def mean(tensors: Sequence[Any]) -> Any:
    return tf.add_n(tensors) / len(tensors) if len(tensors) > 1 else tensors[0]


def _reduce(tensor: Any, group: int, size: int, key: int, final_op: str, method: str) -> Any:
    if size == 1:
        return tf.identity(tensor)
    # Not the V2 operation: sessions agree on a step's id only for this one.
    return tf.raw_ops.CollectiveReduce(
        input=tensor,
        group_size=size,
        group_key=group,
        instance_key=key,
        merge_op="Add",
        final_op=final_op,
        subdiv_offsets=[0],
        communication_hint=method,
    )


def serve(flags: Namespace) -> NoReturn:
    """Be a parameter server until stopped, with a thread for each shard. A small model leaves some of them idle."""
    server, servers = start_server(flags), len(flags.ps_hosts)
    with tf.Graph().as_default() as graph:
        numbers = range(flags.task_index, servers * MOST_SHARDS_PER_PS, servers)
        steps = [_serving_step(_shard(flags, number), range(flags.num_workers)) for number in numbers]
    session = open_session(flags, server, graph)
    errors: SimpleQueue[Exception] = SimpleQueue()

    def repeat(step: Any) -> None:
        try:
            while True:
                session.run(step)
        except Exception as error:
            errors.put(error)

    for step in steps:
        Thread(target=repeat, args=[step], daemon=True).start()
    print(f"Running parameter server {flags.task_index}")
    raise errors.get()


def shard_sizes(flags: Namespace, size: int) -> list[int]:
    """Return how a vector of all weights is cut. Without a ps it stays whole."""
    servers = len(flags.ps_hosts)
    if not servers:
        return [size]
    shards = servers * min(max(size // (servers * LEAST_SHARD_SIZE), 1), MOST_SHARDS_PER_PS)
    return [(size + index) // shards for index in range(shards)]


def _serving_step(shard: Optimizer, workers: range) -> Any:
    with tf.device(shard.device):
        gradient = mean([_box("inbox", shard, rank).dequeue() for rank in workers])
        with tf.control_dependencies([shard.apply(gradient)]):
            weights = shard.weights.read_value()
        return tf.group([_box("outbox", shard, rank).enqueue([weights]) for rank in workers])


def _shard(flags: Namespace, number: int) -> Optimizer:
    return Optimizer(flags, f"/job:ps/replica:0/task:{number % len(flags.ps_hosts)}/device:CPU:0", f"shard{number}")


def _box(name: str, shard: Optimizer, worker: int, dtype: Any = tf.float32) -> Any:
    with tf.device(shard.device):
        return tf.queue.FIFOQueue(1, [dtype], shared_name=f"{shard.name}-{name}-{worker}")
