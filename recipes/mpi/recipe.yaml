version: 1
description: MPI and mpi4py, with C, C++ and Fortran compilers and OpenMP
packages: [python, mpi4py, numpy, c-compiler, cxx-compiler, fortran-compiler, make]
mpi: openmpi
# What UCX and Open MPI load to pass buffers that lie on a GPU.
cuda: [cuda-cudart, nccl]
