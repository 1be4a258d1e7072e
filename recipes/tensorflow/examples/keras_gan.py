"""A GAN that learns to draw points on a ring.

hpcdeploy submit --env tf --wait -- python keras_gan.py
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf

STEPS, BATCH, NOISE = 3000, 256, 8
CENTRE, RADIUS = (1.0, -1.0), 2.0
# The mean distance from the ring, and the least part of the points in each eighth of it.
GOAL, SPREAD = 0.3, 0.03


def ring(count):
    angles = tf.random.uniform((count,), 0, 2 * np.pi)
    return (
        CENTRE
        + RADIUS * tf.stack([tf.cos(angles), tf.sin(angles)], 1)
        + tf.random.normal((count, 2), stddev=0.05)
    )


def network(inputs, outputs):
    hidden = [keras.layers.Dense(64, activation="leaky_relu") for _ in range(3)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])


keras.utils.set_random_seed(0)
generator, critic = network(NOISE, 2), network(2, 1)
rate = keras.optimizers.schedules.CosineDecay(1e-3, STEPS)
optimizers = {model: keras.optimizers.Adam(rate, beta_1=0.5) for model in (generator, critic)}


@tf.function
def step():
    with tf.GradientTape(persistent=True) as tape:
        real, fake = critic(ring(BATCH)), critic(generator(tf.random.normal((BATCH, NOISE))))
        losses = {
            critic: tf.reduce_mean(tf.nn.softplus(-real) + tf.nn.softplus(fake)),
            generator: tf.reduce_mean(tf.nn.softplus(-fake)),
        }
    for model, loss in losses.items():
        optimizers[model].apply(
            tape.gradient(loss, model.trainable_weights), model.trainable_weights
        )


def measure():
    x, y = (generator(tf.random.normal((2000, NOISE))).numpy() - CENTRE).T
    eighths = np.histogram(np.arctan2(y, x), 8, (-np.pi, np.pi))[0]
    return float(np.abs(np.hypot(x, y) - RADIUS).mean()), float(eighths.min() / len(x))


first, _ = measure()
for _ in range(STEPS):
    step()
distance, emptiest = measure()
print(
    json.dumps({"model": "gan", "first": first, "distance": distance, "emptiest_eighth": emptiest})
)
if not (distance <= GOAL and emptiest >= SPREAD):
    sys.exit(
        f"The GAN failed: its points are {distance:.2f} off the ring, "
        f"and one eighth has {emptiest:.0%} of them"
    )
