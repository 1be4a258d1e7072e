"""A CNN that tells horizontal, vertical and slanted stripes apart, trained by all ranks together.

hpcdeploy submit --env tf --nodes 2 --wait -- python keras_cnn.py

MultiWorkerMirroredStrategy finds the other ranks in TF_CONFIG. Keras 3's `fit` does not run under
it, so the loop is written out.
"""

import json
import os
import sys

import keras
import numpy as np
import tensorflow as tf

STEPS, BATCH, SIZE = 80, 32, 16
GOAL = 0.95

# Each rank keeps to its own GPU. The strategy has to exist before TensorFlow does anything else.
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[int(os.environ.get("LOCAL_RANK", 0))], "GPU")
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank, ranks = int(os.environ.get("RANK", 0)), strategy.num_replicas_in_sync


def stripes(count, random):
    labels = random.integers(3, size=count)
    rows, columns = np.mgrid[:SIZE, :SIZE]
    across = np.stack([rows, columns, rows + columns])[labels]
    images = np.sin(across + random.uniform(0, 2 * np.pi, (count, 1, 1))) + random.normal(
        0, 0.5, across.shape
    )
    return images[..., None].astype("float32"), labels


keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 1)),
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(3),
        ]
    )
    optimizer = keras.optimizers.Adam(0.01)


@tf.function
def step(images, labels):
    def on_replica(images, labels):
        with tf.GradientTape() as tape:
            each = keras.losses.sparse_categorical_crossentropy(
                labels, model(images), from_logits=True
            )
            # The ranks' gradients are summed.
            loss = tf.reduce_sum(each) / (BATCH * ranks)
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )
        return loss

    return strategy.reduce("SUM", strategy.run(on_replica, (images, labels)), axis=None)


@tf.function
def mean_over_ranks(value):
    return strategy.reduce("MEAN", strategy.run(tf.identity, (value,)), axis=None)


# Each rank draws images of its own.
random = np.random.default_rng(rank)
losses = [float(step(*stripes(BATCH, random))) for _ in range(STEPS)]
images, labels = stripes(500, np.random.default_rng(2**20))
scores = model(images)
accuracy = float(np.mean(np.argmax(scores, axis=1) == labels))
# The ranks saw other images, so they agree only if their gradients were shared.
spread = float(np.abs(scores - mean_over_ranks(scores)).max())
if rank == 0:
    print(
        json.dumps(
            {
                "model": "cnn",
                "ranks": ranks,
                "first": losses[0],
                "loss": losses[-1],
                "accuracy": accuracy,
            }
        )
    )
if not (accuracy >= GOAL and spread < 1e-3):
    sys.exit(
        f"The CNN failed: its accuracy is {accuracy:.2f}, "
        f"and the ranks' outputs differ by {spread:.1e}"
    )
