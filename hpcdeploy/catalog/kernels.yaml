# What the makers' wheels have compiled in. The first row that fits a wheel counts. With none, a
# build is taken to have kernels for every GPU that its CUDA knows, and the smoke test finds out.
#   releases, cuda, arch: the wheels that the row is for.
#   kernels: compute capabilities. A kernel also runs on later ones of its major version.
#   ptx: the driver compiles this for later GPUs. Only where the framework is known to work so.
# Read from the wheels: torch's and TensorFlow's own lists, and cuobjdump for the rest.
torch:
  - {arch: aarch64, cuda: ">=13", kernels: ["8.0", "9.0", "10.0", "11.0", "12.0"]}
  - {arch: x86_64, releases: ">=2.11", cuda: ">=12.8", kernels: ["7.5", "8.0", "9.0", "10.0", "12.0"]}
  - {arch: x86_64, releases: ">=2.8", cuda: ">=12.8", kernels: ["7.0", "8.0", "9.0", "10.0", "12.0"]}
tensorflow:
  - {releases: ">=2.16,<2.23", kernels: ["6.0", "7.0", "8.0", "9.0"], ptx: "9.0"}
  - {releases: ">=2.14,<2.16", kernels: ["5.0", "6.0", "7.0", "8.0"], ptx: "8.0"}
vllm:
  - {arch: x86_64, releases: ">=0.20", kernels: ["7.5", "8.0", "9.0", "10.0", "12.0"]}
