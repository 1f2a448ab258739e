"""What the tests run inside their TensorFlow processes: the program, and plain eager Keras to compare it with."""

import io
import threading
from contextlib import closing, redirect_stdout
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.op_selector import get_backward_walk_ops

from launcher.payload.cnn import classifier, cluster, exchange, inputs, models, training, worker
from launcher.payload.cnn.flags import parse_flags
from tests.payload import nets


def work(words):
    with redirect_stdout(io.StringIO()) as output:
        worker.work(parse_flags(words))
    return output.getvalue()


def serve(words):
    threading.Thread(target=exchange.serve, args=[parse_flags(words)], daemon=True).start()


def batches(words, steps):
    """The images and labels of each step, for each device of one worker."""
    flags = parse_flags(words)
    files = inputs.find_data(flags.data_dir)
    model = classifier.Classifier(flags, files.classes)
    server = cluster.start_server(flags)
    with tf.Graph().as_default() as graph:
        source = inputs.FileInputs(flags, model, files)
    with closing(cluster.open_session(flags, server, graph)) as session:
        source.start(session, 0)
        return [source.advance(session) or session.run(source.batches) for _ in range(steps)]


def shards_that_need(kind, words):
    """For each shard, whether its gradient depends on an operation of this kind."""
    flags = parse_flags(words)
    tower = training.Tower(classifier.Classifier(flags, None), flags)
    _, gradients, _ = tower._function.structured_outputs
    return [kind in {op.type for op in get_backward_walk_ops([gradient.op])} for gradient in gradients]


def trainable_weights(name, **size):
    return sum(int(np.prod(variable.shape)) for variable in _named(name, **size).trainable_weights)


def named_logits(name, classes, path):
    """A named model's logits and dropout rates, for the images and kernels that upstream_models.py saved."""
    model = _named(name, classes=classes)
    with np.load(path) as saved:
        # Keras lists layers by depth, and upstream in the order in which they were made, which their names tell.
        weighted = [layer for layer in model.layers if hasattr(layer, "kernel")]
        weighted.sort(key=lambda layer: (type(layer).__name__, int(f"0{layer.name.partition('_')[2]}")))
        for number, layer in enumerate(weighted):
            layer.kernel.assign(saved[f"arr_{number}"])
        dropouts = []
        for layer in model.layers:
            if isinstance(layer, keras.layers.Dropout):
                dropouts.append(layer.rate)
                layer.rate = 0
        return model(saved["images"], training=True).numpy(), dropouts


def _named(name, **size):
    keras.config.set_dtype_policy("float32")
    return models.builders()[models.spelling(name)](**size)


def reference(net="plain", optimizer="sgd", steps=6, batch=8, rate=0.05, data=None, training=True):
    """The first and last weights, all other variables, and the losses, of a textbook loop on one batch."""
    keras.config.set_dtype_policy("float32")
    model = getattr(nets, net)()
    shape = [size or 224 for size in model.input_shape[1:]]
    images, labels = data or (
        np.stack([tf.random.stateless_normal(shape, [1234, number]) for number in range(batch)]),
        np.arange(batch) % model.output_shape[-1],
    )
    momentum = 0.9 if optimizer == "momentum" else 0.0
    update = keras.optimizers.Adam(rate) if optimizer == "adam" else keras.optimizers.SGD(rate, momentum)
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits="softmax" not in net)
    first, losses = _vector(model.trainable_weights), []
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = entropy(labels, model(images, training=training)) + sum(model.losses)
        update.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        losses.append(float(loss))
    return {"first": first, "last": _vector(model.trainable_weights), "all": _vector(model.weights), "losses": losses}


def load_weights(net, path):
    keras.config.set_dtype_policy("float32")
    model = getattr(nets, net)()
    model.load_weights(path)
    return _vector(model.weights)


def write_images(folder, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        tf.io.write_file(f"{folder}/class{label}/{number}.png", tf.io.encode_png(image))


def write_records(folder, images, labels, files=2):
    """An image that is bytes is written as it is."""
    Path(folder).mkdir(exist_ok=True)
    for index in range(files):
        with tf.io.TFRecordWriter(f"{folder}/train-{index:05}-of-{files:05}") as writer:
            for image, label in list(zip(images, labels, strict=True))[index::files]:
                example = tf.train.Example()
                encoded = image if isinstance(image, bytes) else tf.io.encode_png(image).numpy()
                example.features.feature["image/encoded"].bytes_list.value.append(encoded)
                example.features.feature["image/class/label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())


def model_names():
    return set(models.builders())


def jpeg(image):
    return tf.io.encode_jpeg(image).numpy()


def _vector(variables):
    return np.concatenate([variable.numpy().ravel() for variable in variables])
