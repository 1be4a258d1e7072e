version: 1
description: PyTensor, the successor of Theano
packages: [pytensor, numpy]
# PyTensor reaches GPUs through JAX.
cuda: [jax, "jaxlib * cuda*"]
