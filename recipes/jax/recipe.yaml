version: 1
description: JAX
packages: [jax, numpy]
cpu: ["jaxlib * cpu*"]
cuda: ["jaxlib * cuda*"]
