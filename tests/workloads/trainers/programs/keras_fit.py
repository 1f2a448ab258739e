"""Keras at no more than 20 steps a second, followed by an evaluation and a prediction that are much faster."""

import sys
import time

import keras
import numpy

inputs = numpy.ones((160, 4), "float32")
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
pause = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: time.sleep(0.05))
data = inputs, inputs[:, :1]
model.fit(*data, batch_size=8, epochs=3, validation_data=data, callbacks=[pause], verbose=int(sys.argv[1]))
model.evaluate(*data, batch_size=8)
model.predict(inputs, batch_size=8)
