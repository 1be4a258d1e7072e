"""Times `hpcdeploy lock` against the conda-lock command, on the specs of the CUDA PyTorch recipe.

Both start with no cache, since conda-lock keeps none, and take turns. Exits 1 if the target is
missed.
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

import hpcdeploy
from hpcdeploy.agent import install_environment
from hpcdeploy.envs import cache, locks
from hpcdeploy.envs.kit import kit
from hpcdeploy.envs.request import request
from hpcdeploy.spec import loader

BIN = Path(sys.executable).parent
ROUNDS = 7
TARGET = 2.0
FILE = (
    "version: 1\nname: bench\nos: debian-12\n"
    'environments: {torch: {recipe: pytorch, cuda: "12.9"}}\n'
)


def prepare(folder: Path) -> None:
    """The same specs and virtual packages for conda-lock, and the micromamba that it solves with."""
    (folder / "cluster.yaml").write_text(FILE)
    cluster, _ = loader.load(folder / "cluster.yaml")
    (target,) = request(cluster, "torch").targets
    wanted = {
        "channels": ["conda-forge"],
        "platforms": [target.platform],
        "dependencies": list(target.specs),
    }
    (folder / "environment.yml").write_text(json.dumps(wanted))
    virtual = {p.name.normalized: str(p.version) for p in target.virtual_packages(12)} | {
        "__archspec": "1 x86_64"
    }
    (folder / "virtual.yml").write_text(
        json.dumps({"subdirs": {target.platform: {"packages": virtual}}})
    )
    installer = kit(
        locks.for_use(cluster, ["torch"], print, write=False)["torch"], target.platform
    ).installer
    cache.fetch([installer], lambda *_: None)
    install_environment.unpack_installer(cache.path_of(installer), folder)


def seconds(command: list[str | Path], folder: Path, warm: bool = False) -> float:
    for made in ("locks", *([] if warm else ["cache"])):
        shutil.rmtree(folder / made, ignore_errors=True)
    (folder / "conda-lock.yml").unlink(missing_ok=True)
    variables = os.environ | {
        "XDG_CACHE_HOME": str(folder / "cache"),
        "MAMBA_ROOT_PREFIX": str(folder / "cache"),
    }
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> int:
    # As pip does for an installed copy, and has done for conda-lock.
    compileall.compile_dir(Path(hpcdeploy.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder)
        ours = [BIN / "hpcdeploy", "lock", "cluster.yaml"]
        theirs = [
            BIN / "conda-lock",
            "lock",
            "--conda",
            folder / "micromamba",
            "--virtual-package-spec",
            "virtual.yml",
        ]
        rounds = [
            {
                "conda-lock": seconds(theirs, folder),
                "lock": seconds(ours, folder),
                "lock, cached": seconds(ours, folder, warm=True),
            }
            for _ in range(ROUNDS + 1)
        ][1:]
    print(f"Medians of {ROUNDS} rounds on {os.cpu_count()} CPUs")
    for name in rounds[0]:
        print(f"{name:24} {statistics.median(times[name] for times in rounds):5.2f} s")
    ratio = statistics.median(times["conda-lock"] / times["lock"] for times in rounds)
    print(f"{'conda-lock / lock':24} {ratio:5.2f}    target: at least {TARGET}")
    return ratio < TARGET


if __name__ == "__main__":
    sys.exit(main())
