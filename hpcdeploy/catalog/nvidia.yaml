# The driver's packages, by where they come from. The last row whose `from` the branch has reached applies.
# `open` and `proprietary` hold the kernel modules, and have the driver's version. {b} is the branch.
debian:
  - {from: 0, open: nvidia-open-kernel-dkms, proprietary: nvidia-kernel-dkms,
     others: [nvidia-smi, libcuda1, libnvidia-nvvm4, nvidia-persistenced], headers: ["linux-headers-{arch}"],
     nvml_plugin: slurm-wlm-nvml-plugin}
ubuntu:
  - {from: 0, open: "nvidia-headless-{b}-server-open", proprietary: "nvidia-headless-{b}-server",
     others: ["nvidia-utils-{b}-server"], manager: "nvidia-fabricmanager-{b}",
     imex: "nvidia-imex-{b}"}
nvidia-debian:
  - &nvidia-debian {from: 0, open: nvidia-kernel-open-dkms, proprietary: nvidia-kernel-dkms,
     others: [nvidia-driver-cuda], headers: ["linux-headers-{arch}"], manager: "nvidia-fabricmanager-{b}",
     imex: "nvidia-imex-{b}"}
  - {<<: *nvidia-debian, from: 580, manager: nvidia-fabricmanager, imex: nvidia-imex}
nvidia-ubuntu:
  - &nvidia-ubuntu {from: 0, open: "nvidia-driver-{b}-open", proprietary: "cuda-drivers-{b}",
     manager: "nvidia-fabricmanager-{b}",
     imex: "nvidia-imex-{b}"}
  - {<<: *nvidia-ubuntu, from: 580, manager: nvidia-fabricmanager, imex: nvidia-imex}
  - {from: 590, open: nvidia-open, proprietary: cuda-drivers, manager: nvidia-fabricmanager, imex: nvidia-imex}
nvidia-rhel:
  - &nvidia-rhel {from: 0, open: kmod-nvidia-open-dkms, proprietary: kmod-nvidia-latest-dkms,
     others: [nvidia-driver-cuda], manager: nvidia-fabric-manager, imex: "nvidia-imex-{b}"}
  - {<<: *nvidia-rhel, from: 580, manager: nvidia-fabricmanager, imex: nvidia-imex}
