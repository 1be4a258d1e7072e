"""The compilers for a source build: conda-forge's, for the hosts' glibc, CUDA and GPUs."""

import platform
import shlex
from dataclasses import replace
from pathlib import Path

from hpcdeploy.envs import kernels, local
from hpcdeploy.envs.kit import Kit, kit
from hpcdeploy.envs.readers.requirements import Pip
from hpcdeploy.envs.request import Request, Target
from hpcdeploy.envs.solve import solve
from hpcdeploy.state.progress import Progress

# conda-forge has no nvcc for an older one.
_FIRST_CUDA_WITH_NVCC = (12,)
# Their headers are packages of their own. PyTorch's headers include them.
_CUDA_LIBRARIES = ("libcublas", "libcusparse", "libcusolver", "libcurand", "libcufft")
# A build that names no architecture would get nvcc's default, which is none of today's GPUs.
_NVCC = """\
#!/bin/sh
for argument; do
  case $argument in -gencode* | --generate-code* | -arch* | --gpu-architecture* | --options-file* | -optf*)
    exec {nvcc} "$@" ;;
  esac
done
exec {nvcc} {architectures} "$@"
"""


def compilers(contents: Kit, wanted: Request, with_cuda: bool, progress: Progress) -> Path:
    """Their prefix. This machine's own would link against its glibc, which may be too new."""
    own, glibc = contents.conda[0].platform, contents.glibc or "2.28"
    versions = {entry.name: entry.version for entry in contents.conda}
    specs = [f"gxx_{own} <={versions.get('libgcc', '99')}", f"sysroot_{own} <={glibc}"]
    cuda = kernels.cuda_of(contents.conda, contents.wheels) if with_cuda else None
    if cuda and cuda < _FIRST_CUDA_WITH_NVCC:
        cuda = None
    if cuda:
        specs += ["cuda-nvcc", "cuda-cudart-dev", f"cuda-version <={kernels.dotted(cuda)}"]
        specs += [f"{name}-dev" for name in _CUDA_LIBRARIES if name in versions]
    target = Target(own, platform.libc_ver()[1] or glibc, cuda[:1] if cuda else (), tuple(specs))
    alone = replace(wanted, targets=(target,), origins={}, pip=Pip(), wheels=None)
    return local.installed(kit(solve(alone, progress)[0], own), "builds", progress)


def cuda_variables(compilers: Path, environment: Path, contents: Kit, home: Path) -> dict[str, str]:
    """Lays `home` out as NVIDIA's installer does, which is what build scripts expect."""
    nvcc = compilers / "bin/nvcc"
    if not nvcc.exists():
        return {}
    numbers = [architecture.replace(".", "") for architecture in contents.architectures]
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    (home / "bin").mkdir(parents=True)
    wrapper = _NVCC.format(nvcc=shlex.quote(str(nvcc)), architectures=" ".join(flags))
    (home / "bin/nvcc").write_text(wrapper, "utf-8")
    (home / "bin/nvcc").chmod(0o755)
    toolkit = next(compilers.glob("targets/*/include/cuda_runtime.h")).parents[1]
    for name, inside in (("include", "include"), ("lib", "lib"), ("lib64", "lib")):
        (home / name).symlink_to(toolkit / inside)
    variables = {"CUDA_HOME": str(home), "CUDA_PATH": str(home), "CUDACXX": str(nvcc)}
    # The libraries that wheels bring lie beside their headers.
    for variable, folder in (("CPATH", "include"), ("LIBRARY_PATH", "lib")):
        if found := sorted(environment.glob(f"lib/python3.*/site-packages/nvidia/*/{folder}")):
            variables[variable] = ":".join(dict.fromkeys(str(path.resolve()) for path in found))
    if numbers:
        variables["TORCH_CUDA_ARCH_LIST"] = ";".join(contents.architectures)
        variables["CUDAARCHS"] = ";".join(numbers)
    return variables
