version: 1
description: vLLM, which serves language models
needs_cuda: true
packages: [python]
# Triton and FlashInfer compile kernels at first use. nvcc brings a C++ compiler.
cuda: [cuda-nvcc]
pip: [vllm]
