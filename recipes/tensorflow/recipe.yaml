version: 1
description: TensorFlow with Keras
packages: [numpy, keras]
cpu: ["tensorflow * cpu*"]
cuda: ["tensorflow * cuda*"]
