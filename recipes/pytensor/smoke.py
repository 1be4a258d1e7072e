"""Compiles a matrix product and its gradient: to C for the argument cpu, and through JAX for cuda."""

import os
import sys
import tempfile

device = sys.argv[1]
with tempfile.TemporaryDirectory() as folder:
    os.environ.update(PYTENSOR_FLAGS=f"base_compiledir={folder}", JAX_PLATFORMS=device)
    import numpy
    import pytensor
    import pytensor.tensor as pt

    # Without a compiler it falls back on Python, many times slower.
    if not pytensor.config.cxx:
        sys.exit("pytensor finds no C++ compiler")
    x = pt.dmatrix()
    summed = (x @ x).sum()
    compute = pytensor.function(
        [x], [summed, pytensor.grad(summed, x)], mode="JAX" if device == "cuda" else "FAST_RUN"
    )
    total, gradient = compute(numpy.ones((64, 64)))
if float(total) != 64**3 or not (gradient == 128).all():
    sys.exit(
        f"wrong result on {device}: the sum is {float(total)}, not {64**3}, "
        "or the gradient is not 128"
    )
print(f"pytensor {pytensor.__version__} computes on {device}")
