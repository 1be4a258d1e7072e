description: PyTorch with Open MPI and mpi4py
packages: [numpy, openmpi, mpi4py]
# The build is named, because a bare `pytorch` lets the solver pick the CPU build for GPU nodes.
cpu: ["pytorch * cpu*"]
cuda: ["pytorch * cuda*", nccl]
