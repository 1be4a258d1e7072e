"""Multiplies two matrices and takes a gradient, on the device named by the argument: cpu or cuda."""

import sys

import keras
import tensorflow as tf

device = sys.argv[1]
# Otherwise a missing GPU is silently replaced by the CPU.
tf.config.set_soft_device_placement(False)
with tf.device("/GPU:0" if device == "cuda" else "/CPU:0"):
    ones = tf.Variable(tf.ones((64, 64)))
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(ones @ ones)
    gradient = tape.gradient(total, ones).numpy()
if float(total) != 64**3 or not (gradient == 128).all():
    sys.exit(
        f"wrong result on {device}: the sum is {float(total)}, not {64**3}, "
        "or the gradient is not 128"
    )
print(f"tensorflow {tf.__version__} and keras {keras.__version__} compute on {device}")
