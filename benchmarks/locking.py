"""Times `hpcdeploy lock` against pixi and conda-lock, on the specs of the CUDA PyTorch recipe.

Then against pixi, with one more spec that leaves no solution. All start with no cache, and take
turns. Exits 1 if a target is missed.
"""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rattler import MatchSpec

import hpcdeploy
from hpcdeploy.agent import install_environment
from hpcdeploy.envs import cache, local, locks
from hpcdeploy.envs.kit import kit
from hpcdeploy.envs.request import request
from hpcdeploy.operations.listener import Listener
from hpcdeploy.spec import loader

BIN = Path(sys.executable).parent
ROUNDS = 5
# How many times as long as ours each may take, at least.
TARGETS = {"conda-lock": 2.0, "pixi": 1.0, "pixi, no solution": 1.0}
HEAD = "version: 1\nname: bench\nos: debian-12\n"
# So that the recipe takes no wheels, and each tool solves the same specs.
CONDAS = "pytorch >=2 cuda*"
SOLVABLE = []
UNSOLVABLE = ["numpy<1.20"]


def tools(folder: Path) -> Path:
    """Gives pixi, and unpacks the micromamba that conda-lock solves with."""
    file = folder / "tools.yaml"
    file.write_text(HEAD + "environments: {tools: {packages: [pixi], cuda: none}}")
    lock = locks.for_use(loader.load(file)[0], ["tools"], lambda _: None, write=False)["tools"]
    contents = kit(lock, "linux-64")
    prefix = local.installed(contents, "bench", Listener())
    cache.fetch([contents.installer], lambda *_: None)
    install_environment.unpack_installer(cache.path_of(contents.installer), folder)
    return prefix / "bin/pixi"


def prepare(folder: Path, more: list[str]) -> Path:
    """The same specs and virtual packages for each tool."""
    folder.mkdir()
    environment = {"recipe": "pytorch", "cuda": "12.9", "packages": [CONDAS, *more]}
    (folder / "cluster.yaml").write_text(
        f"{HEAD}environments: {{torch: {json.dumps(environment)}}}"
    )
    (target,) = request(loader.load(folder / "cluster.yaml")[0], "torch").targets
    wanted = {"channels": ["conda-forge"], "platforms": [target.platform]}
    (folder / "environment.yml").write_text(json.dumps(wanted | {"dependencies": target.specs}))
    virtual = {p.name.normalized: str(p.version) for p in target.virtual_packages(12)}
    packages = virtual | {"__archspec": "1 x86_64"}
    (folder / "virtual.yml").write_text(
        json.dumps({"subdirs": {target.platform: {"packages": packages}}})
    )
    lines = ["[workspace]", *(f"{key} = {json.dumps(value)}" for key, value in wanted.items())]
    lines += ["[system-requirements]", f'cuda = "{virtual["__cuda"]}"']
    lines += [f'libc = "{virtual["__glibc"]}"', "[dependencies]"]
    for spec in {spec.name.normalized: spec for spec in map(MatchSpec, target.specs)}.values():
        build = f', build = "{spec.build}"' if spec.build else ""
        lines.append(f'"{spec.name.normalized}" = {{version = "{spec.version or "*"}"{build}}}')
    (folder / "pixi.toml").write_text("\n".join(lines))
    return folder


def seconds(command: list[str | Path], folder: Path, code: int = 0) -> float:
    for made in ("locks", "cache", ".pixi"):
        shutil.rmtree(folder / made, ignore_errors=True)
    for made in ("conda-lock.yml", "pixi.lock"):
        (folder / made).unlink(missing_ok=True)
    caches = dict.fromkeys(("XDG_CACHE_HOME", "MAMBA_ROOT_PREFIX"), str(folder / "cache"))
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True)
    if done.returncode != code or (code and b"numpy" not in done.stderr):
        sys.exit(f"{command[0]} gave {done.returncode}: {done.stderr.decode()[-2000:]}")
    return time.perf_counter() - started


def main() -> int:
    # As pip does for an installed copy, and has done for conda-lock.
    compileall.compile_dir(Path(hpcdeploy.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pixi = [tools(folder), "lock"]
        ours = [BIN / "hpcdeploy", "lock", "cluster.yaml"]
        conda_lock = [BIN / "conda-lock", "lock", "--conda", folder / "micromamba"]
        conda_lock += ["--virtual-package-spec", "virtual.yml"]
        good, bad = prepare(folder / "good", SOLVABLE), prepare(folder / "bad", UNSOLVABLE)
        rounds = [
            {
                "conda-lock": (seconds(conda_lock, good), seconds(ours, good)),
                "pixi": (seconds(pixi, good), seconds(ours, good)),
                "pixi, no solution": (seconds(pixi, bad, 1), seconds(ours, bad, 2)),
            }
            for _ in range(ROUNDS)
        ]
    print(f"Medians of {ROUNDS} rounds on {os.cpu_count()} CPUs")
    missed = False
    for name, target in TARGETS.items():
        pairs = [times[name] for times in rounds]
        theirs, own = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(theirs / own for theirs, own in pairs)
        print(f"{name:18} {theirs:4.1f} s, lock {own:4.1f} s: {ratio:.2f}    target: {target}")
        missed |= ratio < target
    return missed


if __name__ == "__main__":
    sys.exit(main())
