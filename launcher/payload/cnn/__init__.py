"""The bundled benchmark: synchronous parameter-server training on TensorFlow and Keras 3."""
