"""The check of an installed environment for CUDA, on small libraries that gcc links here."""

import platform
import shutil
import sys
import venv

import pytest

from hpcdeploy.envs import smoke
from tests.support import run

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture
def site(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / f"env/lib/python3.{sys.version_info.minor}/site-packages"


def library(path, *needed):
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-nostdlib", f"-Wl,--no-as-needed,-soname,{path.name}"]
    run("gcc", *flags, "-o", path, *needed, "-xc", "-")
    return path


def install(site, name, source="", needs=()):
    (site / name).mkdir()
    (site / name / "__init__.py").write_text(source)
    for index, needed in enumerate(needs):
        library(site / name / f"lib{index}.so", library(site.parents[3] / "elsewhere" / needed))
    files = [path.relative_to(site) for path in (site / name).iterdir()]
    (info := site / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))


@pytest.fixture
def check(load, site):
    def check(package, gpu="h100-sxm", code=0):
        cluster = load(
            f"nodes: {{g: {{hosts: g1, arch: {platform.machine()}, gpus: {{model: {gpu}}}}}}}\n"
            f"environments: {{e: {{pip: {package}}}}}"
        )
        python = site.parents[2] / "bin/python"
        return run(python, "-c", smoke.programs(cluster, "e")[0], "cpu", code=code).stderr

    library(site / "nvidia/cuda_runtime/lib/libcudart.so.12")
    return check


def test_a_framework_needs_kernels_for_each_declared_gpu(check, site):
    install(site, "torch", "class _C:\n    _cuda_getArchFlags = lambda: 'sm_80 sm_90 compute_90'")
    check("torch", "l40s")
    assert "torch has no kernels for the b200 of nodes.g" in check("torch", "b200", code=1)


def test_a_library_of_another_cuda_is_named(check, site):
    install(site, "torchaudio", needs=["libcudart.so.13"])
    assert "torchaudio needs libcudart.so.13" in check("torchaudio", code=1)
    install(site, "own", needs=["libcudart.so.13"])
    assert "own needs libcudart.so.13" in check("own", code=1)


def test_a_package_with_builds_for_several_cudas_and_an_optional_part_passes(check, site):
    install(site, "quantise", needs=["libcudart.so.12", "libcudart.so.13", "libcudnn.so.9"])
    assert check("quantise") == ""


def test_a_framework_that_opens_its_libraries_later_needs_them_now(check, site):
    install(site, "tensorflow")
    assert "tensorflow needs libcusolver" in check("tensorflow", code=1)
