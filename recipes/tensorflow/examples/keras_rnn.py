"""A plain RNN that predicts the next value of a sine wave whose frequency it is not told.

hpcdeploy submit --env tf --wait -- python keras_rnn.py
"""

import json
import sys

import keras
import numpy as np

LENGTH = 20
# Of the error that repeating the last value makes.
GOAL = 0.1


def waves(count, random):
    values = np.sin(
        random.uniform(0.3, 1, (count, 1)) * np.arange(LENGTH + 1)
        + random.uniform(0, 7, (count, 1))
    )
    return values[:, :-1, None], values[:, -1]


keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
model = keras.Sequential(
    [keras.Input((LENGTH, 1)), keras.layers.SimpleRNN(32), keras.layers.Dense(1)]
)
model.compile(keras.optimizers.Adam(0.005), "mse")
model.fit(*waves(2048, random), batch_size=64, epochs=10, verbose=0)

past, following = waves(500, random)
loss, naive = (
    model.evaluate(past, following, verbose=0),
    float(np.mean((past[:, -1, 0] - following) ** 2)),
)
print(json.dumps({"model": "rnn", "loss": loss, "naive": naive}))
if not loss <= GOAL * naive:
    sys.exit(
        f"The RNN failed: its error is {loss:.3f}, and repeating the last value gives {naive:.3f}"
    )
