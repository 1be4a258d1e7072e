"""Compiles a matrix product and its gradient, for the device named by the argument: cpu or cuda."""

import os
import sys

device = sys.argv[1]
# Otherwise a missing GPU is silently replaced by the CPU.
os.environ["JAX_PLATFORMS"] = device

import jax  # noqa: E402

total, gradient = jax.jit(jax.value_and_grad(lambda x: (x @ x).sum()))(jax.numpy.ones((64, 64)))
if float(total) != 64**3 or not bool((gradient == 128).all()):
    sys.exit(
        f"wrong result on {device}: the sum is {float(total)}, not {64**3}, "
        "or the gradient is not 128"
    )
print(f"jax {jax.__version__} computes on {device}")
