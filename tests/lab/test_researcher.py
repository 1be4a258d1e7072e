"""An ordinary user's work on a cluster that declares no environment and no image.

The public repositories are tried if PUBLIC_CODE names a folder with clones of nanoGPT and
pytorch-image-models, and with `wheels`: torch, torchvision, pyyaml, safetensors and what they need,
for Python 3.11.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from hpcdeploy.agent.jobs import apptainer
from tests import containers
from tests.docs.blocks import block
from tests.lab.harness import Lab
from tests.lab.jobs import Ada
from tests.lab.researcher import TRAIN, WITH_UV, follow_the_guide, give_uv, homes, mirror
from tests.support import BIN, needs_root, run

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: researcher
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
storage:
  home: {kind: external, path: /home}
users: {ada: {uid: 2001}}
scheduler: {health_check: off, partitions: {batch: {default: true}}}
software: {channels: ["file:///home/tools/channel"]}
"""
SAVING = """
import os, time
os.makedirs("out", exist_ok=True)
is_first = not os.path.exists("out/checkpoint")
print("as submitted", is_first, flush=True)
open("out/checkpoint", "a").write("x")
time.sleep(600 * is_first)
"""
# Gradient descent on a quadratic. Its steps take time, so that a trial can be stopped between them.
DESCENT = """
import sys, time
for step in range(1, 41):
    errors = [min(abs(1 - float(sys.argv[1]) * curve), 1.5) for curve in (0.05, 0.3, 1)]
    print(f"step {step}: val loss {0.1 + sum(e ** (2 * step) for e in errors):.6f}", flush=True)
    time.sleep(float(sys.argv[2]))
"""
# On several ranks nanoGPT insists on CUDA, which a lab lacks. This runs it, unchanged, on the CPU.
ON_CPU = """
import runpy, sys, torch
torch.cuda.set_device = lambda _: sys._getframe(1).f_globals.update(device="cpu")
parallel = torch.nn.parallel.DistributedDataParallel
torch.nn.parallel.DistributedDataParallel = lambda model, device_ids: parallel(model)
del sys.argv[0]
sys.path[0] = "."
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# timm names its device to DistributedDataParallel, which refuses that for a CPU.
SITECUSTOMIZE = """
import sys
if "train.py" in sys.orig_argv[:3]:
    import torch
    parallel = torch.nn.parallel.DistributedDataParallel
    start = parallel.__init__
    parallel.__init__ = lambda self, model, device_ids, **options: start(self, model, **options)
"""
CORPUS = """
import numpy, os, pickle
os.makedirs("data/cycle")
for name in ("train", "val"):
    (numpy.arange(5000) % 16).astype("uint16").tofile(f"data/cycle/{name}.bin")
pickle.dump({"vocab_size": 16}, open("data/cycle/meta.pkl", "wb"))
"""
PICTURES = """
import os, PIL.Image
for part in ("train", "validation"):
    for colour in ("red", "blue"):
        os.makedirs(folder := f"pictures/{part}/{colour}")
        for n in range(16):
            PIL.Image.new("RGB", (32, 32), colour).save(f"{folder}/{n}.png")
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), FILE) as lab:
        lab.apply()
        give_uv(lab)
        yield lab


@pytest.fixture
def ada(lab, request):
    return Ada(lab, request.node.name)


def environment(lab, name, wheels, *packages):
    """Gives the command that activates it."""
    shutil.copytree(wheels, homes(lab) / "tools" / name)
    (homes(lab) / "tools" / name).chmod(0o755)
    active = f". ~/{name}/bin/activate;"
    install = f"uv pip install --no-index --find-links /home/tools/{name} {' '.join(packages)}"
    lab.as_ada(f"set -e; {WITH_UV}; uv venv {name}; {active} {install}")
    return active


def test_the_guide_starts_from_an_environment_made_with_uv(lab):
    page = "guide-researcher"
    follow_the_guide(lab, block(page, "uv sync"), block(page, "hpcdeploy.submit"))


def test_a_job_and_its_restart_run_the_code_as_it_was_submitted(ada, lab):
    ada.sh("cat > train.py", input=SAVING)
    job, _ = ada.submit("--snapshot --requeue --directive=--hold", "python3", "train.py")
    ada.sh(f"echo 'print(\"edited\")' > train.py; scontrol release {job}")
    ada.until("[ -s out/checkpoint ]")
    ada.sh(f"scontrol requeue {job}")
    ada.until(f"scontrol update JobId={job} StartTime=now; grep -q False train-{job}.log")
    ada.sh(f"hpcdeploy job wait {job}")
    assert re.findall("as submitted.*|edited", ada.sh(f"cat train-{job}.log")) == [
        "as submitted True",
        "as submitted False",
    ]
    assert ada.sh("[ ! -L out ] && cat out/checkpoint") == "xx"
    status = json.loads(ada.sh(f"hpcdeploy job status {job} --json"))
    assert (status["restarts"], status["hosts"][0][:4], status["seconds"] > 0) == (1, "node", True)


def test_a_job_runs_from_a_docker_image_with_an_apptainer_of_her_own(ada, lab, tmp_path):
    _, version, build = apptainer._INSTALLER.removesuffix(".tar.bz2").split("-")
    mirror(lab, *apptainer._PACKAGES, f"micromamba =={version} {build}")
    served = homes(lab) / "tools/registry"
    served.mkdir()
    with containers.registry(served) as address:
        base = containers.make_base(tmp_path / "base")
        digest = containers.push_docker_image(base, address, "lab/base", "v1")
    settings = served / "config.yml"
    settings.write_text(settings.read_text().replace(str(served), "/home/tools/registry"))
    shutil.copy(BIN / "docker-registry", served)
    serve = "/home/tools/registry/docker-registry serve /home/tools/registry/config.yml"
    lab.sh("head1", f"systemd-run --unit registry {serve}")
    lab.wait_until("head1", f"ss -ltn | grep -q {address}")
    login = " ".join(f"{name}={value}" for name, value in containers.LOGIN.items())
    flags = f"--wait --nodes 2 --no-https --image docker://{address}/lab/base"
    ada.sh("cat > run.sh", input='echo "$FROM_BASE" > rank$RANK')
    ada.submit(f"--snapshot {flags}:v1", "sh", "run.sh", before=login)
    assert ada.sh("cat rank0 rank1").split() == ["yes", "yes"]
    lab.sh("head1", "systemctl stop registry")
    with lab.broken("head1", "chmod 0 /home/tools/channel", "chmod 755 /home/tools/channel"):
        ada.submit(f"{flags}@{digest}", "true")
    assert ada.sh("find ~/.cache/hpcdeploy -type f -perm /6000") == ""


def test_a_job_runs_in_her_conda_or_pixi_environment(ada, lab):
    mirror(lab, "conda", "pixi", "micromamba")
    channel = "file:///home/tools/channel"
    (archive,) = (homes(lab) / "tools/channel").glob("*/micromamba-*")
    run(sys.executable, "-m", "tarfile", "-e", archive, homes(lab) / "tools/mamba")
    ada.sh(f"/home/tools/mamba/bin/micromamba create -qyp ~/conda -c {channel} conda pixi")
    ada.sh("cat > train.py", input=TRAIN)
    pixi = "PATH=$PATH:~/conda/bin"
    ada.sh(f"{pixi}; pixi init -c {channel} && pixi add python")
    conda = ". ~/conda/etc/profile.d/conda.sh;"
    for before, command, prefix in (
        (f"{conda} conda activate;", "", "/home/ada/conda"),
        (conda, "conda run -p /home/ada/conda", "/home/ada/conda"),
        (pixi, "pixi run", f"/home/ada/{ada.folder}/.pixi/envs/default"),
    ):
        words = f"{command} python train.py".split()
        _, log = ada.submit("--snapshot --nodes 2 --wait", *words, before=before)
        assert all(f"rank {rank} in {prefix}\n" in f"{log}\n" for rank in (0, 1)), log
    # pixi would take its environment for moved, and want to install it again.
    assert ada.sh("grep -l snapshots .pixi/envs/default/conda-meta/pixi*", code=1) == ""


@pytest.fixture(scope="module")
def active(lab, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    only = ("--python-version", "3.11", "--only-binary", ":all:")
    run(sys.executable, "-m", "pip", "download", "-qd", wheels, *only, "optuna")
    return environment(lab, "optuna", wheels, "optuna")


def test_a_sweep_that_is_killed_and_cancelled_leaves_no_result_in_its_snapshot(ada, active):
    ada.sh("cat > t.sh", input="mkdir -p out; echo $1 > out/$1; touch ~/began$1; exec sleep 600")
    sweep = "hpcdeploy sweep --snapshot --seeds 1,2 -- sh t.sh {seed}"
    ada.sh(f"{active} {sweep} >/dev/null 2>&1 & echo $! > pid")
    ada.until("[ -e ../began1 ] && [ -e ../began2 ]")
    job = json.loads(ada.sh("kill -KILL $(cat pid); cat t.sweep/job.json"))["id"]
    ada.sh(f"hpcdeploy job cancel {job}")
    ada.until('[ -z "$(squeue -h)" ]')
    assert ada.sh("rm -r .hpcdeploy; cat out/1 out/2").split() == ["1", "2"]


def test_a_pruned_sweep_finds_as_good_a_value_in_half_the_steps(ada, active):
    ada.sh("cat > descent.py", input=DESCENT)

    def sweep(flags, pause):
        line = (
            f"sweep --json --snapshot --cpus 1 --parallel 4 --trials 30 --seed 0 {flags} "
            f"--metric 'val loss' --param lr=log:1e-3:10 -- python descent.py {{lr}} {pause}"
        )
        document = json.loads(ada.sh(f"{active} hpcdeploy {line}"))
        return document["best"]["value"], sum(trial["steps"] for trial in document["trials"])

    pruned, steps = sweep("--study pruned --prune", 1.5)
    full, all_steps = sweep("--study full", 0)
    print(f"full: {full} in {all_steps} steps; pruned: {pruned} in {steps}")
    assert (pruned <= full * 1.05, steps <= all_steps / 2) == (True, True)


@pytest.fixture(scope="module")
def public(lab):
    if not (folder := os.environ.get("PUBLIC_CODE")):
        pytest.skip("PUBLIC_CODE is not set")
    for name in ("nanoGPT", "pytorch-image-models"):
        shutil.copytree(Path(folder, name), homes(lab) / "tools" / name)
    packages = ("torch", "torchvision", "pyyaml", "safetensors")
    return environment(lab, "torch", Path(folder, "wheels"), *packages)


def test_nanogpt_trains_on_two_nodes(ada, public):
    ada.sh(f"cp -r /home/tools/nanoGPT/. .; {public} python -", input=CORPUS)
    ada.sh("cat > on_cpu.py", input=ON_CPU)
    options = (
        "--dataset=cycle --backend=gloo --compile=False --dtype=float32 --n_layer=1 --n_head=2 "
        "--n_embd=32 --block_size=16 --batch_size=4 --gradient_accumulation_steps=2 --max_iters=40 "
        "--eval_interval=20 --eval_iters=2 --decay_lr=False --learning_rate=0.01"
    )
    command = ("python", "on_cpu.py", "train.py", *options.split())
    _, log = ada.submit("--snapshot --nodes 2 --wait", *command, before=public)
    first, *_, last = map(float, re.findall(r"val loss (\S+)", log))
    print(f"nanoGPT's loss went from {first} to {last}")
    assert (log.count("tokens per iteration"), last < first / 2) == (2, True)
    ada.sh("[ ! -L out ] && [ -s out/ckpt.pt ]")


def test_timms_launch_script_trains_on_two_nodes(ada, public):
    ada.sh(f"cp -r /home/tools/pytorch-image-models/. .; {public} python -", input=PICTURES)
    options = (
        "1 --data-dir pictures --model test_resnet --num-classes 2 --img-size 32 -b 4 -j 1 "
        "--device cpu --no-prefetcher --epochs 2 --warmup-epochs 0"
    )
    ada.sh("mkdir cpu; cat > cpu/sitecustomize.py", input=SITECUSTOMIZE)
    command = ("bash", "distributed_train.sh", *options.split())
    _, log = ada.submit("--snapshot --nodes 2 --wait", *command, before=f"{public} PYTHONPATH=cpu")
    assert "Process 1, total 2" in log
    ada.sh("[ ! -L output ] && ls output/train/*/last.pth.tar")
