"""Checks with no GPU that an environment's builds have kernels for its GPUs, and their libraries.

It is the start of the smoke test of each environment for CUDA, and runs with that one's Python.
"""

from __future__ import annotations

import ctypes
import importlib.metadata
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

# Without the driver's own libraries, which only a host with GPUs has.
CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas(Lt)?|cudnn|cufft|cufile|cupti|curand|cusolver|cusparse(Lt)?|nccl"
    r"|nvrtc|nvJitLink|nvjpeg|npp[a-z]+)\.so[.0-9]*"
)
# These frameworks open them by name once they see a GPU, and use the CPU if one is missing.
OPENED_LATER = ("cudart", "cublas", "cublasLt", "cufft", "cusolver", "cusparse", "cudnn")
FATBIN_MAGIC = b"\x50\xed\x55\xba"


class Binary:
    """What a 64-bit ELF library needs, and which GPUs it has code for."""

    def __init__(self, path: Path) -> None:
        self.needed: list[str] = []
        # Compute capabilities, as 90.
        self.kernels: set[int] = set()
        self.ptx: set[int] = set()
        with path.open("rb") as file:
            if file.read(6) == b"\x7fELF\x02\x01":
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    self._read(data)

    def _read(self, data: mmap.mmap) -> None:
        def text(start: int) -> str:
            return data[start : data.find(b"\0", start)].decode()

        (table,) = struct.unpack_from("<Q", data, 40)
        width, count, names = struct.unpack_from("<HHH", data, 58)
        rows = [struct.unpack_from("<I20xQQI", data, table + width * i) for i in range(count)]
        for name, start, size, link in rows:
            section = text(rows[names][1] + name)
            if section == ".dynamic":
                entries = struct.iter_unpack("<qQ", data[start : start + size])
                self.needed = [text(rows[link][1] + value) for tag, value in entries if tag == 1]
            elif section == ".nv_fatbin":
                self._read_fatbins(data, start, start + size)

    def _read_fatbins(self, data: mmap.mmap, at: int, end: int) -> None:
        while (at := data.find(FATBIN_MAGIC, at, end)) >= 0:
            header, size = struct.unpack_from("<6xHQ", data, at)
            entry = at + header
            at = entry + size
            while entry < at:
                kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", data, entry)
                (self.ptx if kind == 1 else self.kernels).add(architecture)
                entry += max(header + size, 1)


def binaries_of(package: str) -> list[Binary]:
    try:
        files = importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        return []
    paths = (Path(file.locate()) for file in files if re.search(r"\.so[.0-9]*$", file.name))
    return [Binary(path) for path in paths if path.is_file()]


def cuda_libraries() -> dict[str, Path]:
    """By file name: conda's, those of wheels, and those on LD_LIBRARY_PATH."""
    folders = [
        Path(sys.prefix, "lib"),
        *map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":")),
    ]
    for site in map(Path, filter(None, sys.path)):
        for pattern in ("nvidia/*/lib", "cusparselt/lib", "torch/lib", "*.libs"):
            folders += site.glob(pattern)
    found = (path for folder in folders for path in folder.glob("lib*.so*"))
    return {path.name: path for path in found if CUDA_LIBRARY.fullmatch(path.name)}


def unresolved(package: str, libraries: dict[str, Path], is_strict: bool) -> Iterator[str]:
    """Other packages than the frameworks' have optional parts, or builds for several CUDAs. One of
    those fails only if the environment has a library, and in no version that the package takes.
    """
    needed = {
        n for binary in binaries_of(package) for n in binary.needed if CUDA_LIBRARY.fullmatch(n)
    }
    for name in sorted(needed - libraries.keys()):
        others = {other for other in libraries if other.startswith(name.partition(".")[0] + ".")}
        if is_strict or (others and others.isdisjoint(needed)):
            yield f"{package} needs {name}, which the environment lacks"


def unloadable(package: str, libraries: dict[str, Path]) -> Iterator[str]:
    for stem in OPENED_LATER:
        names = sorted(name for name in libraries if name.startswith(f"lib{stem}.so."))
        if not names:
            yield f"{package} needs lib{stem}, which the environment lacks"
            continue
        try:
            ctypes.CDLL(str(libraries[names[0]]))
        except OSError as error:
            yield f"{package} cannot load {names[0]}: {error}"


def frameworks() -> Iterator[tuple[str, set[int], set[int]]]:
    """Each one that is installed, with its kernels and the PTX that it can run from."""
    installed = {
        str(found.metadata["Name"]).lower() for found in importlib.metadata.distributions()
    }
    if "torch" in installed:
        import torch

        # torch.cuda.get_arch_list() gives nothing where there is no GPU.
        flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
        yield "torch", set(map(int, re.findall("sm_([0-9]+)", flags))), set()
    for name in sorted(installed):
        if re.fullmatch("tensorflow|jax.cuda[0-9]+.plugin", name):
            binaries = binaries_of(name)
            kernels = {kernel for binary in binaries for kernel in binary.kernels}
            yield name, kernels, {ptx for binary in binaries for ptx in binary.ptx}


def check_cuda(gpus: dict[str, int], strict: list[str], requested: list[str]) -> None:
    """`gpus` has the compute capability of each, as 90."""
    libraries = cuda_libraries()
    faults: list[str] = []
    for package in sorted({*strict, *requested}):
        faults += unresolved(package, libraries, package in strict)
    # With a library missing, importing a framework would fail and say less.
    for name, kernels, ptx in () if faults else frameworks():
        listed = " ".join(f"sm_{kernel}" for kernel in sorted(kernels))
        if name != "torch":
            faults += unloadable(name, libraries)
            if not kernels and not ptx:
                # conda's packages list no files of theirs here, or keep the kernels elsewhere.
                print(f"{name} does not tell which GPUs it has kernels for")
                continue
        for gpu, own in gpus.items():
            fits = any(kernel // 10 == own // 10 and kernel <= own for kernel in kernels)
            if not fits and not any(version <= own for version in ptx):
                faults.append(f"{name} has no kernels for {gpu}, only for: {listed or 'the CPU'}")
        print(f"{name} has kernels for {listed}")
    if faults:
        sys.exit("\n".join(faults))
