"""Builds a kernel with nvcc and links NCCL. For the argument cuda the GPU does the sum, and for cpu
the host.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = r"""
#include <cstdio>
#include <cstring>
#include <nccl.h>
__host__ __device__ int square(int x) { return x * x; }
__global__ void add(int *total) { atomicAdd(total, square(threadIdx.x)); }
int main(int, char **arguments) {
  int total = 0, version = 0, *on_device;
  if (!strcmp(arguments[1], "cuda")) {
    cudaMalloc(&on_device, sizeof total);
    cudaMemset(on_device, 0, sizeof total);
    add<<<1, 64>>>(on_device);
    cudaMemcpy(&total, on_device, sizeof total, cudaMemcpyDeviceToHost);
    if (cudaError_t error = cudaGetLastError()) return puts(cudaGetErrorString(error)), 1;
  } else {
    for (int x = 0; x < 64; x++) total += square(x);
  }
  ncclGetVersion(&version);
  printf("%d %d\n", total, version);
}
"""

device = sys.argv[1]
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "sum.cu").write_text(SOURCE)
    # For the GPU at hand, because a driver cannot compile the PTX of a newer toolkit.
    build = [
        f"{sys.prefix}/bin/nvcc",
        *["-arch=native"] * (device == "cuda"),
        "sum.cu",
        "-o",
        "sum",
        "-lnccl",
    ]
    build += [f"-I{sys.prefix}/include", f"-L{sys.prefix}/lib", f"-Xlinker=-rpath,{sys.prefix}/lib"]
    for command in (build, ["./sum", device]):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command[0]} failed on {device}:\n{done.stdout}{done.stderr}")
total, nccl = map(int, done.stdout.split())
if total != (expected := sum(x * x for x in range(64))):
    sys.exit(f"wrong result on {device}: the sum is {total}, not {expected}")
print(
    f"nvcc builds against NCCL {nccl // 10000}.{nccl // 100 % 100}, "
    f"and the program computes on {device}"
)
