"""Times `hpcdeploy image build` against plain `apptainer build` of the rendered definition, for CPU
PyTorch.

Each has Apptainer, and downloads every package. Memory is the largest sum of the resident sizes of
a build's processes, looked at ten times a second. With --cuda, only hpcdeploy builds, and the image
is the CUDA one, which needs 35 GB of disk. Exits 1 if a target is missed.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpcdeploy.lab.image import debian_mirror

HPCDEPLOY = Path(sys.executable).with_name("hpcdeploy")
RATIO, AGAIN, MEMORY = 1.5, 5, 2e9
STEPS = r"(?m)^(Unpacking|Fetching|Installing|Testing|Tested)"
FILE = """\
version: 1
name: bench
os: debian-12
environments: {{torch: {{recipe: pytorch, cuda: "{cuda}", packages: [colorlog=6.9]}}}}
images: {{build: {{torch: {{environment: torch, base: base}}}}}}
"""
GET_APPTAINER = """
from pathlib import Path
from hpcdeploy.operations.listener import Listener
from hpcdeploy.envs import lockfile
from hpcdeploy.images import programs
programs.installed(lockfile.read(Path("locks/bench/tools/apptainer.conda-lock.yml")), Listener())
"""


def resident(pid: int) -> int:
    """The bytes of a process and all below it."""
    with contextlib.suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        return own + sum(resident(int(child)) for child in " ".join(lists).split())
    return 0


def variables(folder: Path) -> dict[str, str]:
    path = ":".join([*map(str, folder.glob("cache/hpcdeploy/tools/[!.]*/bin")), os.environ["PATH"]])
    return os.environ | {
        "XDG_CACHE_HOME": str(folder / "cache"),
        "APPTAINER_TMPDIR": str(folder),
        "PATH": path,
    }


def measure(
    label: str, command: list[str | Path], folder: Path, image: str, cached: bool = False
) -> tuple[float, int]:
    if not cached:
        shutil.rmtree(folder / "cache/hpcdeploy/packages", ignore_errors=True)
    os.sync()
    started, peak, cpu = time.perf_counter(), 0, sum(os.times()[2:4])
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=variables(folder), stdout=log, stderr=log
        )
    steps: dict[str, float] = {}
    while process.poll() is None:
        for word in re.findall(STEPS, (folder / "log").read_text()):
            steps.setdefault(word, time.perf_counter() - started)
        peak = max(peak, resident(process.pid))
        time.sleep(0.1)
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit((folder / "log").read_text()[-3000:])
    size = (folder / image).stat().st_size
    cpu = sum(os.times()[2:4]) - cpu
    print(
        f"{label:28} {seconds:5.0f} s, {cpu:.0f} s of CPU, {peak / 1e6:.0f} MB of memory, "
        f"{size / 1e6:.0f} MB image"
    )
    if steps:
        print("    " + ", ".join(f"{word} at {second:.1f} s" for word, second in steps.items()))
    (folder / image).unlink()
    return seconds, peak


def make_base(folder: Path) -> None:
    subprocess.run(
        ["mmdebstrap", "--quiet", "--variant=essential", "bookworm", folder, *debian_mirror()],
        check=True,
    )
    # A user namespace has neither devices nor other ids.
    shutil.rmtree(folder / "dev")
    (folder / "dev").mkdir()
    subprocess.run(["chown", "-hR", "0:0", folder], check=True)


def main() -> int:
    if os.getuid():
        sys.exit("This benchmark needs root, to make its base with mmdebstrap.")
    cuda = "--cuda" in sys.argv
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        make_base(folder / "base")
        (folder / "cluster.yaml").write_text(FILE.format(cuda="12.9" if cuda else "none"))
        subprocess.run(
            [HPCDEPLOY, "render", "cluster.yaml", "-o", "."],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        subprocess.run(
            [sys.executable, "-c", GET_APPTAINER], cwd=folder, env=variables(folder), check=True
        )
        print(f"One round on {os.cpu_count()} CPUs")
        build = [HPCDEPLOY, "image", "build", "cluster.yaml", "-o", "."]
        ours, peak = measure("image build", build, folder, "torch.sif")
        print(f"{'peak memory':28} {peak / 1e9:5.2f} GB    target: under {MEMORY / 1e9}")
        if cuda:
            return peak >= MEMORY
        # As an ordinary user's build runs.
        plain, files = (
            ["unshare", "-r", "apptainer", "build"],
            ["plain.sif", "containers/torch.def"],
        )
        gzip, _ = measure("apptainer build", [*plain, *files], folder, "plain.sif")
        options = ["--mksquashfs-args", "-comp zstd -Xcompression-level 3"]
        zstd, _ = measure("apptainer build, zstd", [*plain, *options, *files], folder, "plain.sif")
        file = folder / "cluster.yaml"
        file.write_text(file.read_text().replace("colorlog=6.9", "colorlog=6.10"))
        subprocess.run([HPCDEPLOY, "lock", file], check=True, capture_output=True)
        again, _ = measure("one package changed", build, folder, "torch.sif", cached=True)
    print(f"{'with zstd / image build':28} {zstd / ours:5.2f}       target: at least {RATIO}")
    print(f"{'with gzip / image build':28} {gzip / ours:5.2f}")
    print(f"{'from nothing / changed':28} {ours / again:5.2f}       target: at least {AGAIN}")
    return zstd / ours < RATIO or ours / again < AGAIN or peak >= MEMORY


if __name__ == "__main__":
    sys.exit(main())
