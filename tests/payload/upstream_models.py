"""Run models of tf_cnn_benchmarks on random images, in its folder: upstream_models.py FOLDER MODEL...

Each gets a file with the images, the logits, the dropout rates and the kernels: first those of the
convolutions, in the order in which they were made. Dropout is left out, because it is random.
"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

sys.path.insert(0, "")
import benchmark_cnn
import convnet_builder
import datasets
from models import model_config

dropouts = []
convnet_builder.ConvNetBuilder.dropout = lambda self, keep_prob=0.5: dropouts.append(1 - keep_prob)
tf.disable_v2_behavior()

for name in sys.argv[2:]:
    dropouts.clear()
    data = datasets.create_dataset(None, "cifar10" if name == "resnet20" else "imagenet")
    model = model_config.get_model_config(name, data, benchmark_cnn.make_params(data_format="NHWC"))
    images = np.random.default_rng(0).normal(size=(2, model.image_size, model.image_size, 3)).astype("float32")
    with tf.Graph().as_default(), tf.Session() as session:
        logits = model.build_network([tf.constant(images)], True, data.num_classes).logits
        variables = tf.trainable_variables()
        session.run(tf.global_variables_initializer())
        np.savez(
            f"{sys.argv[1]}/{name}.npz",
            *session.run([variable for variable in variables if variable.shape.rank > 1]),
            images=images,
            logits=session.run(logits),
            dropouts=dropouts,
        )
