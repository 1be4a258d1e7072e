"""Normalises a vector as vLLM's models do: for the argument cuda with vLLM's own kernel.

Its kernels load only where there is a driver, so for cpu it is imported, and PyTorch computes.
"""

import sys

import torch
import vllm

device = sys.argv[1]
values = torch.full((1, 64), 3.0, device=device)
weights = torch.ones(64, device=device)
if device == "cuda":
    from vllm import _custom_ops

    result = torch.empty_like(values)
    _custom_ops.rms_norm(result, values, weights, 1e-6)
else:
    result = torch.nn.functional.rms_norm(values, (64,), weights, 1e-6)
if not torch.allclose(result, torch.ones_like(result), atol=1e-3):
    sys.exit(f"wrong result on {device}: {result[0, 0].item()}, not 1")
print(f"vllm {vllm.__version__} imports, and torch {torch.__version__} computes on {device}")
