# names: as nvidia-smi prints them, less the maker's prefix. capability: CUDA compute capability.
v100-sxm-16gb: {names: [V100-SXM2-16GB], capability: "7.0"}
v100-sxm-32gb: {names: [V100-SXM2-32GB], capability: "7.0"}
v100-pcie-16gb: {names: [V100-PCIE-16GB], capability: "7.0"}
v100-pcie-32gb: {names: [V100-PCIE-32GB], capability: "7.0"}
t4: {names: [T4], capability: "7.5"}
a10: {names: [A10], capability: "8.6"}
a10g: {names: [A10G], capability: "8.6"}
a100-pcie-40gb: {names: [A100-PCIE-40GB], capability: "8.0"}
a100-pcie-80gb: {names: [A100 80GB PCIe], capability: "8.0"}
a100-sxm-40gb: {names: [A100-SXM4-40GB], capability: "8.0"}
a100-sxm-80gb: {names: [A100-SXM4-80GB], capability: "8.0"}
l4: {names: [L4], capability: "8.9"}
l40s: {names: [L40S], capability: "8.9"}
h100-pcie: {names: [H100 PCIe], capability: "9.0"}
h100-sxm: {names: [H100 80GB HBM3], capability: "9.0"}
h100-nvl: {names: [H100 NVL], capability: "9.0"}
h200: {names: [H200], capability: "9.0"}
gh200-96gb: {names: [GH200 480GB, GH200 120GB], capability: "9.0"}
gh200-144gb: {names: [GH200 144G HBM3e], capability: "9.0"}
b200: {names: [B200], capability: "10.0"}
rtx-4090: {names: [RTX 4090], capability: "8.9"}
rtx-6000-ada: {names: [RTX 6000 Ada Generation], capability: "8.9"}
