"""The bundled TensorFlow benchmark."""
