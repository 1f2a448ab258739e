"""An ordinary MultiWorkerMirroredStrategy program with tf.data."""

import itertools

import faults
import numpy as np
import tensorflow as tf


def batches():
    while True:
        faults.load_sample()
        yield np.ones((faults.BATCH, 512), np.float32)


tf.config.threading.set_intra_op_parallelism_threads(1)
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weights = tf.Variable(tf.fill((512, 512), 0.001))


def total(value):
    return tf.distribute.get_replica_context().all_reduce("sum", value)


def compute(batch, is_over):
    with tf.GradientTape() as tape:
        for _ in range(8):
            batch = tf.tanh(batch @ weights)
        loss = tf.reduce_mean(tf.square(batch))
    return total(tape.gradient(loss, weights)), total(tf.identity(is_over))


@tf.function
def train_step(batch, is_over):
    gradient, is_over = strategy.run(compute, (batch, is_over))
    weights.assign_sub(0.01 * gradient)
    return is_over


@tf.function
def sum_metrics():
    return strategy.run(lambda: total(tf.ones(3)))


unbuffered = tf.data.Options()
unbuffered.autotune.enabled = False  # A prefetch would hide the planted delay.
dataset = tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec((faults.BATCH, 512)))
steps = faults.Steps()
for step, batch in zip(itertools.count(1), dataset.with_options(unbuffered)):
    faults.wait_for_device(step)
    if faults.is_mismatched(step):
        sum_metrics()
    is_over = train_step(batch, tf.constant(float(steps.is_over)))
    steps.report(step)
    if is_over:
        break
