"""A lock's builds run on the declared GPUs. The wheels here have the metadata of PyPI's."""

import re
import shutil
import zipfile

import pytest

from hpcdeploy.base.problems import BadInput
from hpcdeploy.envs import kernels, locks
from hpcdeploy.envs.lockfile import Hashes, Locked
from hpcdeploy.envs.request import request
from tests.channel import like_conda_forge, package, write_channel, write_wheel

NATIVE = "cp312-cp312-manylinux_2_28_x86_64"
RUNTIME = "nvidia-cuda-runtime"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())

    def publish(name, version, requires=(), tag="py3-none-any"):
        folder = tmp_path / "index" / name
        wheel = write_wheel(folder, name, version, requires, tag)
        links = (f'<a href="{file.name}">{file.name}</a>' for file in folder.glob("*.whl"))
        (folder / "index.html").write_text("".join(links))
        return wheel

    for version in ("12.6.77", "12.8.90"):
        publish(f"{RUNTIME}-cu12", version)
    publish(RUNTIME, "13.0.96")
    publish("torch", "2.7.1", [f"{RUNTIME}-cu12==12.6.77"], NATIVE)
    publish("torch", "2.10.0", [f"{RUNTIME}-cu12==12.8.90"], NATIVE)
    publish("torch", "2.16.0", [f"{RUNTIME}==13.0.96"], NATIVE)
    return publish


@pytest.fixture
def describe(load, channel):
    def describe(environment, gpu="h100-sxm", driver=580, more=()):
        pythons = [package("python", "3.12.1"), package("pip", "26")]
        write_channel(channel, [*like_conda_forge(), *pythons, *more], ["linux-64"])
        return load(
            f"os: debian-12\nsoftware: {{channels: ./channel}}\nnvidia: {{driver: {driver}}}\n"
            f"nodes: {{g: {{hosts: g1, gpus: {{model: {gpu}}}}}}}\n"
            f"environments: {{e: {{{environment}}}}}\n"
        )

    return describe


@pytest.fixture
def lock(describe, publish):
    """Gives the versions, and the warnings as one text."""

    def lock(*args, update=False, **kwargs):
        cluster = describe(*args, **kwargs)
        outcome = locks.refresh(cluster, locks.inspect(cluster, "e"), print, update)
        assert locks.inspect(cluster, "e").status == "current"
        versions = {entry.name: entry.version for entry in outcome.lock.package}
        return versions, "\n".join(map(str, outcome.warnings))

    return lock


def test_a_recipe_takes_the_wheels_where_conda_is_behind_and_condas_cuda_follows(lock):
    versions, warnings = lock("recipe: pytorch", more=[package("cuda-version", "13.4")])
    assert (versions["torch"], versions["cuda-version"], warnings) == ("2.16.0", "13.0", "")
    assert "openmpi" in versions
    assert "pytorch" not in versions


@pytest.mark.parametrize(
    ("environment", "gpu", "driver", "cause"),
    [
        ("pip: torch", "h100-sxm", 570, "nvidia.driver is 570"),
        ("recipe: pytorch", "v100-sxm-32gb", 570, "the v100-sxm-32gb of nodes.g"),
        ("recipe: pytorch, cuda: 12", "h100-sxm", 580, "The environment is for CUDA 12"),
    ],
)
def test_a_framework_is_the_newest_that_can_run_and_the_cause_is_named(
    lock, environment, gpu, driver, cause
):
    versions, warnings = lock(environment, gpu, driver)
    assert versions["torch"] == "2.10.0"
    assert "the newest is 2.16.0" in warnings
    assert cause in warnings
    assert RUNTIME not in warnings


def test_a_recipe_keeps_to_the_minor_version_of_cuda(lock):
    versions, _ = lock("recipe: pytorch, cuda: '12.6'", more=[package("cuda-version", "12.6")])
    assert versions["torch"] == "2.7.1"


def test_a_framework_that_another_package_pins_is_named(lock, publish):
    publish("serve", "1", ["torch==2.10.0"])
    assert re.search(r"serve\S* depends? on torch==2.10.0", lock("pip: serve")[1])


def test_conda_is_taken_where_it_has_the_newer_release(lock):
    newer = package("pytorch", "2.12", "cuda129_0", ["python", "cuda-version 12.9.*"])
    versions, warnings = lock("recipe: pytorch", driver=570, more=[newer])
    assert (versions["pytorch"], "torch" in versions) == ("2.12", False)
    assert "nvidia.driver is 570" in warnings


def test_a_conda_package_that_needs_the_framework_is_named_as_what_holds_it(lock):
    trainer = package("trainer", "1", depends=["pytorch"])
    versions, warnings = lock("recipe: pytorch, packages: trainer", more=[trainer])
    assert "torch" not in versions
    assert "held back by 'trainer' (environments.e.packages.0)" in warnings


def test_the_cpu_gets_no_cuda_for_a_newer_release(lock):
    versions, warnings = lock("recipe: pytorch, cuda: none")
    assert (versions["pytorch"], "torch" in versions) == ("2.14", False)
    assert "this environment is for the CPU" in warnings


def test_a_lock_from_conda_stays_so_until_it_is_updated(lock):
    lock("recipe: pytorch, packages: pytorch")
    assert "torch" not in lock("recipe: pytorch")[0]
    assert "torch" not in lock("recipe: pytorch, packages: keras")[0]
    assert lock("recipe: pytorch, packages: keras", update=True)[0]["torch"] == "2.16.0"


def test_jax_gets_the_extra_of_the_hosts_cuda(lock, publish):
    extras = [f"{RUNTIME}-cu12; extra == 'cuda12'", f"{RUNTIME}; extra == 'cuda13'"]
    publish("jax", "0.12", extras)
    assert RUNTIME in lock("recipe: jax")[0]
    assert RUNTIME not in lock("recipe: jax", driver=570)[0]


@pytest.mark.parametrize("pin", ["pip: torch==2.7.1", "recipe: pytorch, packages: pytorch=2.5"])
def test_a_build_for_an_earlier_minor_version_of_cuda_is_refused_by_the_gpus_name(lock, pin):
    old = package("pytorch", "2.5", "cuda126_0", ["python", "cuda-version >=12.6,<13"])
    with pytest.raises(BadInput, match=r"the b200 of nodes\.g"):
        lock(pin, "b200", more=[old])


def test_a_lock_is_stale_when_new_gpus_have_no_kernels_in_it(lock, describe):
    lock("pip: torch==2.7.1")
    found = locks.inspect(describe("pip: torch==2.7.1", "b200"), "e")
    assert "has no kernels for the b200" in found.reason


@pytest.mark.parametrize(
    ("gpu", "driver", "cause"),
    [("h100-sxm", 570, "nvidia.driver is 570"), ("v100-sxm-32gb", 580, "the v100-sxm-32gb")],
)
def test_other_hosts_are_named_as_what_outdates_a_lock_and_holds_it_back(
    lock, describe, gpu, driver, cause
):
    lock("recipe: pytorch")
    assert cause in locks.inspect(describe("recipe: pytorch", gpu, driver), "e").reason
    versions, warnings = lock("recipe: pytorch", gpu, driver)
    assert versions["torch"] == "2.10.0"
    assert "the newest is 2.16.0" in warnings
    assert cause in warnings


def test_a_gpu_that_is_newer_than_the_wheels_cuda_is_named(lock, describe):
    pinned, more = "pip: torch==2.10.0", [package("cuda-version", "12.8")]
    assert lock(pinned, "b200", more=more)[1] == ""
    found = locks.inspect(describe(pinned, "b300", more=more), "e")
    assert found.reason == "the b300 of nodes.g needs CUDA 12.9 or later"
    assert "CUDA 12.8, which is older than the b300" in lock(pinned, "b300", more=more)[1]


def test_a_refusal_names_the_pin_that_leaves_no_release_for_the_hosts(lock, publish):
    publish("torchvision", "0.25", ["torch"])
    with pytest.raises(BadInput) as refused:
        lock("cuda: 12, pip: [torchvision>=0.1, torch>=2.12]", "v100-sxm-32gb")
    said = str(refused.value)
    assert re.search(r"goes with 'torch>=2.12' \(\S+cluster.yaml:\d+\)\.", said)
    assert "Choose a release for CUDA 12." in said


def test_an_add_on_that_does_not_say_its_cuda_is_chosen_by_its_binaries(lock, publish):
    for version, cuda in (("2.10.0", 12), ("2.11.0", 13)):
        with zipfile.ZipFile(publish("torchaudio", version, tag=NATIVE), "a") as wheel:
            wheel.writestr("torchaudio/lib/libtorchaudio.so", f"\0libcudart.so.{cuda}\0")
    assert lock("pip: [torch, torchaudio]", driver=570)[0]["torchaudio"] == "2.10.0"


def test_an_old_release_is_never_built_to_learn_what_it_needs(lock, publish, tmp_path):
    built = tmp_path / "built"
    (source := tmp_path / "serve-0.1").mkdir()
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
    )
    (source / "own.py").write_text(f"open({str(built)!r}, 'w')\n")
    wheel = publish("serve", "0.36", ["torch"])
    shutil.make_archive(wheel.with_name("serve-0.1"), "gztar", tmp_path, "serve-0.1")
    with wheel.with_name("index.html").open("a") as page:
        page.write('<a href="serve-0.1.tar.gz">serve-0.1.tar.gz</a>')
    versions, _ = lock("pip: serve", more=[package("python", "3.15.0")])
    assert (versions["serve"], versions["python"], built.exists()) == ("0.36", "3.12.1", False)


def wheel(text):
    name, version = text.split()
    url = f"file:./{name.replace('-', '_')}-{version}-{NATIVE}.whl"
    hashes = Hashes(sha256="0" * 64)
    return Locked(name=name, version=version, manager="pip", platform="", url=url, hash=hashes)


@pytest.mark.parametrize(
    ("gpu", "wheels", "fault"),
    [
        ("v100-sxm-32gb", ["torch 2.10.0+cu128"], None),
        ("v100-sxm-32gb", ["torch 2.11.0+cu128"], "torch 2.11.0+cu128 has no kernels"),
        ("v100-sxm-32gb", ["torch 2.11.0+cu126"], None),
        ("v100-sxm-32gb", ["nvidia-cudnn-cu12 9.10.2.21"], None),
        ("v100-sxm-32gb", ["nvidia-cudnn-cu12 9.11.0.98"], "9.11.0.98 has no kernels"),
        ("a100-sxm-80gb", ["torch 1.12.1"], "is built for CUDA 10.2"),
        ("l40s", ["torch 2.0.1", f"{RUNTIME}-cu11 11.7.99"], None),
        ("h100-sxm", ["torch 2.0.1", f"{RUNTIME}-cu11 11.7.99"], "is built for CUDA 11.7"),
        ("b200", ["tensorflow 2.22.1", f"{RUNTIME}-cu12 12.9.79"], None),
        ("b200", ["tensorflow 2.18.0", f"{RUNTIME}-cu12 12.5.82"], "CUDA 12.5"),
    ],
)
def test_which_builds_a_gpu_can_run(describe, gpu, wheels, fault):
    (target,) = request(describe("pip: torch", gpu), "e").targets
    found = [fault.what for fault in kernels.faults(target, [], list(map(wheel, wheels)))]
    assert fault in found[0] if fault else not found
