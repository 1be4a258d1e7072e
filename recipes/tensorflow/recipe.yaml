version: 1
description: TensorFlow with Keras
packages: [numpy, keras]
cpu: ["tensorflow * cpu*"]
cuda: ["tensorflow * cuda*"]
wheels:
  replace: [tensorflow, keras, numpy]
  # TensorFlow 2.22 does not import with NumPy 2.6, and its metadata does not say so.
  cpu: [tensorflow, keras, numpy<2.6]
  cuda: ["tensorflow[and-cuda]", keras, numpy<2.6]
