"""JAX on every device of every worker. Device N has the data for weight N, which is N + 1."""

import os

import jax
import numpy

jax.distributed.initialize(num_processes=int(os.environ["NNODES"]), process_id=int(os.environ["NODE_RANK"]))
count = jax.device_count()
by_device = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
inputs = jax.device_put(numpy.eye(count), by_device)
targets = jax.device_put(numpy.arange(1.0, count + 1), by_device)


@jax.jit
def step(weights, inputs, targets):
    return weights - 0.5 * jax.grad(lambda weights: ((inputs @ weights - targets) ** 2).mean())(weights)


weights = numpy.zeros(count)
for _ in range(50):
    weights = step(weights, inputs, targets).block_until_ready()
print(f"weights {weights.tolist()}")
