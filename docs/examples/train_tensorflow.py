"""Synchronous training on the workers that TF_CONFIG names. Worker N has the data for weight N, which is N + 1."""

import time

import tensorflow as tf

BATCH, STEPS = 256, 200

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank, workers = strategy.cluster_resolver.task_id, strategy.cluster_resolver.cluster_spec().num_tasks("worker")
with strategy.scope():
    weights = tf.Variable(tf.zeros([workers]), aggregation=tf.VariableAggregation.MEAN)


def replica_step() -> None:
    inputs = tf.random.normal([BATCH, 1]) * tf.one_hot(rank, workers)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.linalg.matvec(inputs, weights - tf.range(1.0, workers + 1))))
    weights.assign_sub(0.1 * tape.gradient(loss, weights))  # Of the mean over all replicas.


step = tf.function(lambda: strategy.run(replica_step))
step()
began = time.perf_counter()
for _ in range(STEPS):
    step()
print(f"weights {weights.numpy().tolist()}")
print(f"{STEPS * BATCH * strategy.num_replicas_in_sync / (time.perf_counter() - began):.1f} samples/sec")
