"""How the devices' gradients become new weights, where there is no parameter server."""

from abc import ABC, abstractmethod
from argparse import Namespace
from itertools import count
from typing import Any

import tensorflow as tf

from .cluster import devices_of, host_of
from .optimizer import Optimizer

DEVICE_GROUP, HOST_GROUP = 1, 2


class Exchange(ABC):
    """Each method adds operations to the graph. All workers must add and run them in the same order."""

    shards: list[Optimizer]
    """Together they hold the whole training state, where worker 0 can load and save it."""

    @abstractmethod
    def weights(self) -> list[Any]:
        """Return the weights for each device."""

    @abstractmethod
    def update(self, gradients: list[Any]) -> Any:
        """Apply a gradient from each device. The operation finishes when this worker has the new weights."""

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

    def update(self, gradients: list[Any]) -> Any:
        return self.shards[0].apply(mean(gradients))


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

    def update(self, gradients: list[Any]) -> Any:
        means = self._reduce_devices(gradients, "Div")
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

    def _reduce_devices(self, tensors: list[Any], final_op: str) -> list[Any]:
        size, key = self._flags.num_workers * len(self._devices), next(self._instance_keys)
        method = "nccl" if self._flags.all_reduce_spec == "nccl" else "ring"
        results = []
        for device, tensor in zip(self._devices.values(), tensors, strict=True):
            with tf.device(device):
                results.append(_reduce(tensor, DEVICE_GROUP, size, key, final_op, method))
        return results


def mean(tensors: list[Any]) -> Any:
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
