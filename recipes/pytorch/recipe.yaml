version: 1
description: PyTorch with MPI and mpi4py
packages: [numpy, mpi4py]
mpi: openmpi
cpu: ["pytorch * cpu*"]
cuda: ["pytorch * cuda*", nccl]
wheels:
  replace: [pytorch, nccl]
  # For Linux, PyPI has only the CUDA build.
  cpu: ["torch; sys_platform != 'linux'"]
  cuda: [torch]
