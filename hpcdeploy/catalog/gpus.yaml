# names: as nvidia-smi prints them, less the maker's prefix. cc: CUDA compute capability. mib: memory.
# gbps: memory bandwidth in GB/s. tflops: dense 16-bit. nvlink: GB/s each way, where it joins all GPUs of a host.
# links: the NVLinks of a GPU. pcie: the generation. lanes: the narrowest link that is normal, if not 16.
# mig: the GB in the names of its MIG profiles, for an eighth, a quarter, a half and all of its memory.
# c2c: GB/s each way to a Grace CPU. published: what healthy hosts give, from Azure's health checks, DCGM and Stas
# Bekman's ml-engineering: TFLOPS for compute, and GB/s for the rest. allreduce is among eight GPUs at 4 GiB, and allreduce4
# among four. H100 has H200's allreduce4, and the other Blackwell boards have B200's all-reduces: their NVLinks are the same.
# Peaks are second-hand, from public comparisons and not from NVIDIA's data sheets.
v100-sxm-16gb: {names: [V100-SXM2-16GB], cc: "7.0", mib: 16384, gbps: 900, tflops: 125, nvlink: 150, links: 6, pcie: 3}
v100-sxm-32gb: {names: [V100-SXM2-32GB], cc: "7.0", mib: 32768, gbps: 900, tflops: 125, nvlink: 150, links: 6, pcie: 3}
v100-pcie-16gb: {names: [V100-PCIE-16GB], cc: "7.0", mib: 16384, gbps: 900, tflops: 112, pcie: 3}
v100-pcie-32gb: {names: [V100-PCIE-32GB], cc: "7.0", mib: 32768, gbps: 900, tflops: 112, pcie: 3}
t4: {names: [T4], cc: "7.5", mib: 15360, gbps: 320, tflops: 65, pcie: 3, lanes: 8}
a10: {names: [A10], cc: "8.6", mib: 23028, gbps: 600, tflops: 125, pcie: 4}
a10g: {names: [A10G], cc: "8.6", mib: 23028, gbps: 600, tflops: 70, pcie: 4, lanes: 8}
a100-pcie-40gb: {names: [A100-PCIE-40GB], cc: "8.0", mib: 40960, gbps: 1555, tflops: 312, pcie: 4,
  mig: [5, 10, 20, 40]}
a100-pcie-80gb: {names: [A100 80GB PCIe], cc: "8.0", mib: 81920, gbps: 1935, tflops: 312, pcie: 4,
  mig: [10, 20, 40, 80]}
a100-sxm-40gb: {names: [A100-SXM4-40GB], cc: "8.0", mib: 40960, gbps: 1555, tflops: 312, nvlink: 300, links: 12, pcie: 4,
  mig: [5, 10, 20, 40], published: {allreduce: 235, compute: 271, transfer: 21}}
a100-sxm-80gb: {names: [A100-SXM4-80GB], cc: "8.0", mib: 81920, gbps: 2039, tflops: 312, nvlink: 300, links: 12, pcie: 4,
  mig: [10, 20, 40, 80], published: {allreduce: 235, compute: 271, transfer: 21}}
l4: {names: [L4], cc: "8.9", mib: 23034, gbps: 300, tflops: 121, pcie: 4, lanes: 8, published: {memory: 265}}
l40s: {names: [L40S], cc: "8.9", mib: 46068, gbps: 864, tflops: 362, pcie: 4, published: {memory: 700}}
h100-pcie: {names: [H100 PCIe], cc: "9.0", mib: 81559, gbps: 2000, tflops: 756, pcie: 5,
  mig: [10, 20, 40, 80]}
h100-sxm: {names: [H100 80GB HBM3], cc: "9.0", mib: 81559, gbps: 3350, tflops: 989, nvlink: 450, links: 18, pcie: 5,
  mig: [10, 20, 40, 80], published: {allreduce: 460, allreduce4: 363, compute: 795, memory: 2540, transfer: 48}}
h100-nvl: {names: [H100 NVL], cc: "9.0", mib: 95830, gbps: 3900, tflops: 835, pcie: 5,
  mig: [12, 24, 47, 94]}
h200: {names: [H200], cc: "9.0", mib: 143771, gbps: 4800, tflops: 989, nvlink: 450, links: 18, pcie: 5,
  mig: [18, 35, 71, 141], published: {allreduce: 460, allreduce4: 363, compute: 795, transfer: 48}}
gh200-96gb: {names: [GH200 480GB, GH200 120GB], cc: "9.0", mib: 97871, gbps: 4000, tflops: 989, nvlink: 450, pcie: 5, lanes: 1,
  mig: [12, 24, 48, 96], c2c: 450}
gh200-144gb: {names: [GH200 144G HBM3e], cc: "9.0", mib: 143771, gbps: 4800, tflops: 989, nvlink: 450, pcie: 5, lanes: 1,
  mig: [18, 36, 72, 144], c2c: 450}
b200: {names: [B200], cc: "10.0", mib: 183359, gbps: 8000, tflops: 2250, nvlink: 900, links: 18, pcie: 5,
  mig: [23, 45, 90, 180], published: {allreduce: 741, allreduce4: 673, compute: 1745}}
rtx-4090: {names: [RTX 4090], cc: "8.9", mib: 24564, gbps: 1008, tflops: 165, pcie: 4}
rtx-6000-ada: {names: [RTX 6000 Ada Generation], cc: "8.9", mib: 49140, gbps: 960, pcie: 4}
a30: {names: [A30], cc: "8.0", mib: 24576, gbps: 933, tflops: 165, pcie: 4}
a40: {names: [A40], cc: "8.6", mib: 46068, gbps: 696, tflops: 150, pcie: 4}
a800-pcie-80gb: {names: [A800 80GB PCIe], cc: "8.0", mib: 81920, gbps: 1935, tflops: 312, pcie: 4,
  mig: [10, 20, 40, 80]}
a800-sxm-80gb: {names: [A800-SXM4-80GB], cc: "8.0", mib: 81920, gbps: 2039, tflops: 312, nvlink: 200, links: 8, pcie: 4,
  mig: [10, 20, 40, 80]}
l40: {names: [L40], cc: "8.9", mib: 46068, gbps: 864, tflops: 181, pcie: 4}
h20: {names: [H20], cc: "9.0", mib: 97871, gbps: 4000, tflops: 148, nvlink: 450, links: 18, pcie: 5,
  mig: [12, 24, 48, 96]}
h800-pcie: {names: [H800 PCIe], cc: "9.0", mib: 81559, gbps: 2000, tflops: 756, pcie: 5, mig: [10, 20, 40, 80]}
h800-sxm: {names: [H800], cc: "9.0", mib: 81559, gbps: 3350, tflops: 989, nvlink: 200, links: 8, pcie: 5,
  mig: [10, 20, 40, 80]}
h200-nvl: {names: [H200 NVL], cc: "9.0", mib: 143771, gbps: 4800, tflops: 835, pcie: 5, mig: [18, 35, 71, 141]}
b300: {names: [B300 SXM6 AC, B300 SXM6], cc: "10.3", mib: 275040, gbps: 8000, tflops: 2250, nvlink: 900, links: 18, pcie: 5,
  published: {allreduce: 741, allreduce4: 673, compute: 1769}}
gb200: {names: [GB200], cc: "10.0", mib: 189471, gbps: 8000, tflops: 2500, nvlink: 900, links: 18, pcie: 5, lanes: 1, c2c: 225,
  published: {allreduce4: 673, compute: 1822}}
gb300: {names: [GB300, GB300 NVL], cc: "10.3", mib: 284208, gbps: 8000, tflops: 2500, nvlink: 900, links: 18, pcie: 5, lanes: 1, c2c: 225,
  published: {allreduce4: 673}}
rtx-a6000: {names: [RTX A6000], cc: "8.6", mib: 49140, gbps: 768, tflops: 155, pcie: 4}
rtx-3090: {names: [RTX 3090], cc: "8.6", mib: 24576, gbps: 936, tflops: 71, pcie: 4}
rtx-5090: {names: [RTX 5090], cc: "12.0", mib: 32607, gbps: 1792, tflops: 210, pcie: 5}
rtx-pro-6000: {names: [RTX PRO 6000 Blackwell Workstation Edition], cc: "12.0", mib: 97887, gbps: 1792, tflops: 504, pcie: 5}
rtx-pro-6000-max-q: {names: [RTX PRO 6000 Blackwell Max-Q Workstation Edition], cc: "12.0", mib: 97887, gbps: 1792, tflops: 439,
  pcie: 5}
rtx-pro-6000-server: {names: [RTX PRO 6000 Blackwell Server Edition], cc: "12.0", mib: 97887, gbps: 1597, tflops: 480, pcie: 5}
gb10: {names: [GB10], cc: "12.1", mib: 122570, gbps: 273, pcie: 5, lanes: 1}
