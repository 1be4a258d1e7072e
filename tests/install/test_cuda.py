"""CUDA environments, installed where there is no GPU. Each framework takes about 10 GB of disk."""

import os
import re
import shutil

import pytest

from hpcdeploy.envs import smoke, smoke_cuda
from hpcdeploy.spec import loader
from tests.containers import program_from_conda_forge
from tests.support import hpcdeploy, run

pytestmark = pytest.mark.slow

FILE = """\
version: 1
name: here
os: debian-12
connection: local
become: false
nodes:
  here: {{hosts: localhost, gpus: [{{model: h100-sxm, count: 1}}, {{model: b200, count: 1}}]}}
software: {{prefix: software}}
environments: {{e: {{{environment}}}}}
"""
KERNEL = """\
#include <Python.h>
__global__ void square(float *values) { values[threadIdx.x] *= values[threadIdx.x]; }
void launch(float *values) { square<<<1, 32>>>(values); }
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "squares", WORD, -1};
PyMODINIT_FUNC PyInit_squares(void) { return PyModule_Create(&module); }
"""
# It names no architecture, and takes a word from the environment's variables.
SETUP = """\
import os, subprocess, sysconfig
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class WithNvcc(build_ext):
    def build_extension(self, extension):
        output = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(output), exist_ok=True)
        word = f'-DWORD="{os.environ["WORD"]}"'
        include = "-I" + sysconfig.get_path("include")
        nvcc = os.environ["CUDA_HOME"] + "/bin/nvcc"
        subprocess.check_call([nvcc, "-shared", "-Xcompiler=-fPIC", word, include, "k.cu", "-o", output])

setup(name="squares", version="1", py_modules=[], ext_modules=[Extension("squares", ["k.cu"])],
      cmdclass={"build_ext": WithNvcc})
"""


def apply(folder, environment):
    (folder / "cluster.yaml").write_text(FILE.format(environment=environment))
    hpcdeploy("apply", folder / "cluster.yaml", "--no-validate", timeout=3000)


def test_a_kernel_is_built_for_each_declared_gpu_with_the_environments_variables(tmp_path):
    (tmp_path / "squares").mkdir()
    (tmp_path / "squares/k.cu").write_text(KERNEL)
    (tmp_path / "squares/setup.py").write_text(SETUP)
    apply(tmp_path, "cuda: '12.9', packages: python=3.12, pip: ./squares, variables: {WORD: seen}")
    prefix = tmp_path / "software/envs/e/current"
    said = run(prefix / "bin/python", "-c", "import squares; print(squares.__doc__)", cwd="/")
    assert said.stdout == "seen\n"
    (library,) = prefix.glob("lib/python3.12/site-packages/squares*.so")
    cuobjdump = program_from_conda_forge("cuda-cuobjdump", tmp_path).with_name("cuobjdump")
    listed = set(re.findall(r"sm_([0-9]+)", run(cuobjdump, "--list-elf", library).stdout))
    assert listed == {"90", "100"}
    # The smoke test's own reader agrees with NVIDIA's.
    assert smoke_cuda.Binary(library).kernels == {90, 100}


@pytest.mark.parametrize(
    ("recipe", "framework", "library"),
    [("pytorch", "torch", "libcufft"), ("tensorflow", "tensorflow", "libcusolver")],
)
def test_a_framework_passes_its_checks_and_trains_its_examples(
    tmp_path, recipe, framework, library
):
    apply(tmp_path, f"recipe: {recipe}")
    software = tmp_path / "software"
    examples = sorted(software.glob("examples/*.py"))
    assert examples
    variables = os.environ | {"HPCDEPLOY_SITE": str(software / "site.json")}
    for example in examples:
        submit = ("submit", "--env", "e", "--gpus", "0", "--wait", "--", "python", example)
        hpcdeploy(*submit, cwd=tmp_path, env=variables)

    program = smoke.programs(loader.load(tmp_path / "cluster.yaml")[0], "e")[0]

    def check(program, code):
        done = run("sh", "-ec", ". activate/e; python -", input=program, cwd=software, code=code)
        return done.stdout + done.stderr

    assert re.search(f"{framework} has kernels for .*sm_90", check(program, 0))
    for file in software.glob(
        f"envs/e/current/lib/python3.*/site-packages/nvidia/*/lib/{library}.so*"
    ):
        file.unlink(missing_ok=True)
    assert f"{framework} needs {library}" in check(program, 1)
    shutil.rmtree(software)
