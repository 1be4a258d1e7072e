"""Times `hpcdeploy image build` against plain `apptainer build` of the rendered definition, for CPU
PyTorch with a project and a folder of files. Then times it after an edit of each of those.

Each has Apptainer, and downloads every package. Memory is the largest sum of the resident sizes of
a build's processes, looked at ten times a second. With --cuda, only hpcdeploy builds, and the image
is the CUDA one, which needs 35 GB of disk. Exits 1 if a target is missed.
"""

import compileall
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
RATIO = 1.5
AGAIN = 10
MEMORY = 2e9
STEPS = r"(?m)^(Unpacking|Fetching|Installing|Reusing|Testing|Tested)"
FILE = """\
version: 1
name: bench
os: debian-12
environments: {{torch: {{recipe: pytorch, cuda: "{cuda}", file: project/pyproject.toml}}}}
images: {{build: {{torch: {{environment: torch, base: base, files: {{/opt/app: app}}}}}}}}
"""
PROJECT = """\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "paper"
version = "1"
"""
SOURCES = {
    "project/pyproject.toml": PROJECT,
    "project/paper/__init__.py": "",
    **{f"project/paper/part{n}.py": f"def step(x):\n    return x + {n}\n" * 100 for n in range(50)},
    **{f"app/run{n}.yaml": f"seed: {n}\n" for n in range(50)},
}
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
        for kind in ("packages", "layers"):
            shutil.rmtree(folder / "cache/hpcdeploy" / kind, ignore_errors=True)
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
        f"{label:28} {seconds:5.1f} s, {cpu:.0f} s of CPU, {peak / 1e6:.0f} MB of memory, "
        f"{size / 1e6:.0f} MB image"
    )
    if steps:
        print("    " + ", ".join(f"{word} at {second:.1f} s" for word, second in steps.items()))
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
    # As pip does for an installed copy.
    compileall.compile_dir(Path(__file__).parents[1] / "hpcdeploy", quiet=1)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        make_base(folder / "base")
        for path, text in SOURCES.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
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
        plain = ["unshare", "-r", "apptainer", "build"]
        plain += ["--mksquashfs-args", "-comp zstd -Xcompression-level 3"]
        plain += ["plain.sif", "containers/torch.def"]
        zstd, _ = measure("apptainer build, zstd", plain, folder, "plain.sif", cached=True)
        edited = {}
        for what, path in (("files", "app/run0.yaml"), ("the project", "project/paper/part0.py")):
            (folder / path).write_text("# edited\n")
            edited[what], _ = measure(f"after an edit of {what}", build, folder, "torch.sif", True)
    print(f"{'with zstd / image build':28} {zstd / ours:5.2f}       target: at least {RATIO}")
    for what, seconds in edited.items():
        print(f"{f'from nothing / {what}':28} {ours / seconds:5.2f}       target: at least {AGAIN}")
    return zstd / ours < RATIO or ours / max(edited.values()) < AGAIN or peak >= MEMORY


if __name__ == "__main__":
    sys.exit(main())
