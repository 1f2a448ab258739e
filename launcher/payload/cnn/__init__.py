"""The bundled benchmark: data-parallel training of Keras 3 classifiers in a TensorFlow graph."""
