version: 1
description: nvcc, the CUDA runtime and NCCL
needs_cuda: true
packages: [python, make]
cuda: [cuda-nvcc, cuda-cudart-dev, nccl]
