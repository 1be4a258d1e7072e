"""Virtual environments for builds: an environment's packages, and build tools on top."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.envs import cache, local, uv
from hpcdeploy.envs.kit import Kit
from hpcdeploy.envs.readers.requirements import Pip
from hpcdeploy.state.progress import Progress


def create(venv: Path, prefix: Path | None) -> None:
    """With no prefix it is empty, and has the Python that hpcdeploy runs on."""
    if prefix:
        _uv(["venv", "--system-site-packages", f"--python={prefix}/bin/python", venv], venv.parent)
    else:
        _uv(["venv", f"--python={sys.executable}", venv], venv.parent)


def install(venv: Path, lines: Sequence[str], pip: Pip) -> None:
    if lines:
        (venv / "wanted.txt").write_text("\n".join(lines), "utf-8")
        flags = [f"--python={venv}/bin/python", "--requirements=wanted.txt", *uv.index_flags(pip)]
        _uv(["pip", "install", *flags], venv)


def for_metadata(contents: Kit, pip: Pip, progress: Progress) -> Path:
    """A Python that sees these packages and setuptools, to read a source's metadata with."""
    local.require_platform([contents.conda[0].platform])
    prefix = local.installed(contents, "builds", progress)
    venv = prefix.with_name(f"{prefix.name}.venv")
    shutil.rmtree(venv, ignore_errors=True)
    create(venv, prefix)
    install(venv, ["setuptools", "wheel", "packaging", "psutil"], pip)
    return venv / "bin/python"


def _uv(arguments: Sequence[str | Path], folder: Path) -> None:
    if (done := uv.run(arguments, folder)).returncode:
        message = f"The tools for a build cannot be had:\n{cache.without_credentials(done.stderr)}"
        raise Failure(Problem("build", message, cache.NETWORK_REMEDY))
