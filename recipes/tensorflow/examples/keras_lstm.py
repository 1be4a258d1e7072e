"""An LSTM that recalls the first symbol of a sequence after 24 others.

hpcdeploy submit --env tf --wait -- python keras_lstm.py
"""

import json
import sys

import keras
import numpy as np

LENGTH, SYMBOLS = 25, 4
GOAL = 0.95


def sequences(count, random):
    """The first symbol is one of 0 to 3, and the others are noise from 4 to 7."""
    symbols = random.integers(SYMBOLS, size=(count, LENGTH))
    symbols[:, 1:] += SYMBOLS
    return symbols, symbols[:, 0]


keras.utils.set_random_seed(0)
random = np.random.default_rng(0)


def remembering(shape, dtype=None):
    """The biases of the four gates. The second, the forget gate, starts nearly open."""
    return keras.ops.repeat(keras.ops.convert_to_tensor([0, 3, 0, 0], dtype), shape[0] // 4)


model = keras.Sequential(
    [
        keras.Input((LENGTH,), dtype="int32"),
        keras.layers.Embedding(2 * SYMBOLS, 8),
        keras.layers.LSTM(24, bias_initializer=remembering, unit_forget_bias=False),
        keras.layers.Dense(SYMBOLS, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(*sequences(2048, random), batch_size=64, epochs=8, verbose=0)

loss, accuracy = model.evaluate(*sequences(500, random), verbose=0)
print(json.dumps({"model": "lstm", "loss": loss, "accuracy": accuracy}))
if not accuracy >= GOAL:
    sys.exit(
        f"The LSTM failed: its accuracy is {accuracy:.2f}, and guessing gives {1 / SYMBOLS:.2f}"
    )
