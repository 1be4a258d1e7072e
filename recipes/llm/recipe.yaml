version: 1
description: PyTorch with transformers, accelerate, peft, trl and DeepSpeed
packages: [numpy, mpi4py]
mpi: openmpi
cpu: ["pytorch * cpu*"]
# DeepSpeed compiles its operators at first use.
cuda: ["pytorch * cuda*", nccl, cuda-nvcc]
pip: [transformers, accelerate, peft, trl, deepspeed]
wheels:
  replace: [pytorch, nccl]
  cpu: ["torch; sys_platform != 'linux'"]
  cuda: [torch]
