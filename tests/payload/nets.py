"""Model files as users write them, sound and unsound."""

import keras
import numpy as np
from keras import layers


def _net(*middle, shape=(6, 4, 3), end=(), classes=5, **last):
    head = [layers.GlobalAveragePooling2D(), layers.Dense(classes, **last), *end]
    model = keras.Sequential(
        [keras.Input(shape), layers.Conv2D(4, 3, activation="tanh", use_bias=False), *middle, *head]
    )
    random = np.random.default_rng(0)
    for variable in model.trainable_variables:  # As load_weights would.
        variable.assign(random.normal(0, 0.5, variable.shape))
    return model


def plain():
    return _net()


def softmax():
    return _net(activation="softmax")


def hidden_softmax():
    return _net(end=[layers.Softmax(), layers.Lambda(lambda x: x * 1.0)])


def grey():
    return _net(shape=(6, 4, 1))


def any_size():
    return _net(shape=(None, None, 3))


def rescaling():
    return _net(layers.Rescaling(0.5))


def regularised():
    penalised = layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer="l1")
    return _net(penalised)


def frozen_with_constants():
    constants = layers.Normalization(mean=np.linspace(0, 1, 200), variance=np.ones(200))
    return _net(layers.Dense(200, trainable=False, kernel_initializer=keras.initializers.GlorotUniform(1)), constants)


def stateful():
    return _net(layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3, seed=7))


def odd_batch_norms():
    norm = layers.BatchNormalization
    return _net(norm(scale=False), norm(center=False, epsilon=1e-7), norm(trainable=False), norm(axis=1))


def noise_alone():
    """It sees nothing of the images, so devices with the same labels differ only by their dropout."""
    return _net(layers.Rescaling(0.0, 3.0), layers.Dropout(0.5, seed=7))


def wide():
    """It has weights enough for several shards on each ps, whose borders fall inside its kernels."""
    model = _net(layers.Dense(1100, activation="tanh"), layers.Dense(1000, activation="tanh"))
    for variable in model.trainable_variables[3:]:
        variable.assign(variable / 20)
    return model


def two_classes():
    return _net(classes=2)


def raises():
    raise KeyError("oops")


def imports():
    import not_on_the_node  # noqa: F401


def nothing():
    pass


def no_input():
    return keras.Sequential([layers.Dense(2)])


def two_outputs():
    model = plain()
    return keras.Model(model.inputs, [model.outputs[0], model.layers[0].output])


def one_unit():
    return _net(classes=1)


def sigmoid():
    return _net(activation="sigmoid")


def constrained():
    return _net(kernel_constraint="non_neg")


def own_precision():
    return _net(dtype="mixed_float16")


def unseeded():
    return _net(layers.Lambda(lambda x: x + keras.random.normal((4,)), output_shape=lambda shape: shape))


def flat():
    return keras.Sequential([keras.Input((8,)), layers.Dense(3, kernel_initializer=keras.initializers.HeNormal(1))])


def not_for_xla():
    import tensorflow as tf

    return _net(layers.Lambda(lambda x: x + tf.strings.to_number(tf.as_string(tf.stop_gradient(x)))))
