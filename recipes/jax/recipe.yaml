version: 1
description: JAX
packages: [jax, numpy]
cpu: ["jaxlib * cpu*"]
cuda: ["jaxlib * cuda*"]
wheels:
  replace: [jax, jaxlib, numpy]
  cpu: [jax]
  cuda: ["jax[cuda{cuda}]"]
