"""Multiplies two matrices and takes a gradient, on the device named by the argument: cpu or cuda."""

import sys

import mpi4py
import torch

device = sys.argv[1]
ones = torch.ones(64, 64, device=device, requires_grad=True)
total = (ones @ ones).sum()
total.backward()
if total.item() != 64**3 or not bool((ones.grad == 128).all()):
    sys.exit(
        f"wrong result on {device}: the sum is {total.item()}, not {64**3}, "
        "or the gradient is not 128"
    )
print(f"torch {torch.__version__} and mpi4py {mpi4py.__version__} compute on {device}")
