"""What the user's shell would run a command in: a venv, conda, `uv run` or `pixi run`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcdeploy.agent.jobs.site import JobSite, cache_folder
from hpcdeploy.base.problems import Problem

_ACTIVATION = ("VIRTUAL_ENV", "CONDA_PREFIX", "PATH")
_DESCRIBE = "import json, sys; print(json.dumps([sys.prefix, sys.base_prefix, sys.path]))"
# torch.cuda.get_arch_list() is empty on a host with no GPU.
_KERNELS = "import torch; print(torch._C._cuda_getArchFlags())"
_SECONDS = 120
_ON_EVERY_HOST = ("/usr/", "/bin/")


class Python(NamedTuple):
    program: str
    prefix: str
    # Of the installation that a venv was made from.
    base: str
    paths: list[str]

    def find(self, relative: str) -> Path | None:
        files = (Path(folder, relative) for folder in self.paths)
        return next(filter(os.path.exists, files), None)

    def _installed(self, pattern: str) -> Iterator[Path]:
        for folder in self.paths:
            if folder.endswith("-packages"):
                yield from Path(folder).glob(pattern)

    def packages(self) -> list[str]:
        """Each as NAME-VERSION."""
        return sorted(path.stem for path in self._installed("*.dist-info"))

    def import_folders(self) -> list[str]:
        """With those of editable installs, which setuptools may keep out of sys.path."""
        mapped = [
            os.path.dirname(path)
            for finder in self._installed("__editable__*finder.py")
            for line in re.findall("(?m)^MAPPING.*", finder.read_text("utf-8", "replace"))
            for path in re.findall("'(/[^']*)'", line)
        ]
        return [*self.paths, *mapped]


def variables() -> dict[str, str]:
    """Those that choose the environment."""
    return {name: os.environ[name] for name in _ACTIVATION if name in os.environ}


def project_folder(*manifests: str) -> Path | None:
    folders = (Path.cwd(), *Path.cwd().parents)
    return next((one for one in folders for name in manifests if os.path.exists(one / name)), None)


def _value(command: Sequence[str], *flags: str) -> str | None:
    words = [part for word in command for part in word.split("=", 1)]
    return next((value for flag, value in zip(words, words[1:]) if flag in flags), None)


def _program(command: Sequence[str]) -> str | None:
    name = os.path.basename(command[0])
    if name == "uv" and "--active" not in command:
        project = _value(command, "--project", "--directory") or project_folder("pyproject.toml")
        venv = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
        if project or os.path.isdir(venv):
            return os.path.join(project or "", venv, "bin/python")
    if name == "pixi":
        chosen = _value(command[:4], "-e", "--environment") or "default"
        return (
            f"{project_folder('pixi.toml', 'pyproject.toml') or '.'}/.pixi/envs/{chosen}/bin/python"
        )
    if name in ("conda", "mamba", "micromamba", "poetry", "pdm", "hatch", "pipenv"):
        prefix = _value(command[:5], "-p", "--prefix")
        return prefix and f"{prefix}/bin/python"
    if re.fullmatch(r"python[\d.t]*", name):
        return shutil.which(command[0])
    beside = "/" in command[0] and shutil.which(f"{os.path.dirname(command[0])}/python")
    return beside or shutil.which("python") or shutil.which("python3")


def _last_line(*words: str) -> str:
    """Empty if the program fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run(words, input=b"", capture_output=True, timeout=_SECONDS, check=True)
        return done.stdout.decode(errors="replace").splitlines()[-1]
    return ""


def python_of(command: Sequence[str]) -> Python | None:
    """None if there is none, or only the command can find it."""
    if program := _program(command):
        with contextlib.suppress(ValueError, TypeError):
            prefix, base, paths = json.loads(_last_line(program, "-c", _DESCRIBE))
            return Python(os.path.abspath(program), prefix, base, list(filter(None, paths)))
    return None


def mpi_family() -> str | None:
    with contextlib.suppress(OSError):
        said = subprocess.run(["mpiexec", "--version"], capture_output=True).stdout
        if b"HYDRA" in said:
            return "mpich"
        if re.search(b"Open ?(MPI|RTE)", said):
            return "openmpi"
    return None


def runs_on(kernels: Sequence[str], capability: str) -> bool:
    """A kernel runs on later GPUs of its major version, and PTX on all later ones.

    One with the suffix `a` runs only on its own.
    """
    gpu = tuple(map(int, capability.split(".")))
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)(\w?)", " ".join(kernels)):
        own = (int(major), int(minor))
        is_portable = kind == "compute" and not suffix
        if own == gpu or (own < gpu and suffix != "a" and (own[0] == gpu[0] or is_portable)):
            return True
    return False


def _kernels(python: Python, version: Path) -> list[str]:
    """Remembered for each build, since importing PyTorch can take half a minute."""
    build = f"{version} {version.stat().st_mtime_ns}"
    kept = cache_folder() / "kernels" / hashlib.sha256(os.fsencode(build)).hexdigest()
    with contextlib.suppress(OSError):
        if known := kept.read_text().split():
            return known
    kernels = re.findall(r"(?:sm|compute)_\w+", _last_line(python.program, "-c", _KERNELS))
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(" ".join(kernels))
    return kernels


def _of_torch(python: Python, gpus: Mapping[str, str]) -> Iterator[Problem]:
    if not (version := python.find("torch/version.py")):
        return
    torch = f"The PyTorch in {python.prefix}"
    if re.search(r"(?m)^cuda\b.*= None", version.read_text("utf-8", "replace")):
        message = f"{torch} is built for the CPU, and has no kernels for any GPU."
        yield Problem("no-kernels", message, "Install a build for CUDA.", "warning")
    elif gpus and not (kernels := _kernels(python, version)):
        message = f"{torch} did not say which GPUs it has kernels for."
        yield Problem("kernels-unknown", message, "Check that `import torch` works.", "warning")
    elif lacking := [f"{name} ({gpu})" for name, gpu in gpus.items() if not runs_on(kernels, gpu)]:
        message = f"{torch} has no kernels for {' or '.join(lacking)}, only {' '.join(kernels)}."
        remedy = "Install a build that has them, or choose another --partition."
        yield Problem("no-kernels", message, remedy, "warning")


def warnings(
    site: JobSite, command: Sequence[str], python: Python | None, gpus: Mapping[str, str] | None
) -> Iterator[Problem]:
    """`gpus` has the compute capability of each model. It is None for a job with no GPUs."""
    places = [shutil.which(command[0]), *((python.prefix, python.base) if python else ())]
    for place in filter(None, places):
        is_installed = f"{os.path.realpath(place)}/".startswith(
            (*_ON_EVERY_HOST, f"{site.prefix}/")
        )
        if site.shared and not is_installed and not site.shares(place):
            message = f"{place} is not on shared storage, so the job's hosts may lack it."
            remedy = f"Install it below {' or '.join(site.shared)}."
            yield Problem("environment-not-shared", message, remedy, "warning")
            break
    if python and gpus is not None:
        yield from _of_torch(python, gpus)
    if not python and os.path.basename(command[0]) in ("uv", "pixi"):
        message = "The project's environment is not installed, so each rank would install it."
        yield Problem("no-environment", message, "Run `uv sync` or `pixi install`.", "warning")
    elif not python and gpus is not None:
        message = "The command's Python was not found, so its PyTorch was not checked."
        yield Problem("kernels-unknown", message, "Activate its environment first.", "warning")
