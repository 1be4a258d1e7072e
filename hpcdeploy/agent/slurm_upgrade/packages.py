"""Slurm's packages as files, of the old release and the new, so that either can be installed with
no repository.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.probe.rehearsal import Apt, Dnf
from hpcdeploy.agent.schedulers.slurm_plugin import built_for

_LOCK_SECONDS = 300


class UpgradeError(Exception):
    pass


def run_bytes(*words: str | Path, folder: Path | None = None) -> bytes:
    """With no time limit: a dump or a conversion may take hours."""
    variables = {**os.environ, "LC_ALL": "C", "DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, cwd=folder, env=variables
    )
    if done.returncode:
        out, err = (said.decode(errors="replace") for said in (done.stdout, done.stderr))
        raise UpgradeError(Output(done.returncode, out, err).gist())
    return done.stdout


def run(*words: str | Path, folder: Path | None = None) -> str:
    return run_bytes(*words, folder=folder).decode(errors="replace")


def release_in(version: str) -> str:
    found = re.search(r"[0-9]+\.[0-9]+", version)
    return found[0] if found else ""


class Debs(Apt):
    @staticmethod
    def family(client: str) -> dict[str, str]:
        """The version of each installed package that was built together with `client`."""
        form = "${db:Status-Status} ${Package} ${source:Package} ${Version}\\n"
        rows = [line.split() for line in run("dpkg-query", "-Wf", form).splitlines()]
        there = [row[1:] for row in rows if row[0] not in ("not-installed", "config-files")]
        sources = {source for name, source, _ in there if name == client}
        return {name: version for name, source, version in there if source in sources}

    @staticmethod
    def of_release(name: str, release: str) -> str:
        return f"{name}={release}.*"

    def download(self, versions: Mapping[str, str], folder: Path) -> None:
        wanted = [f"{name}={version}" for name, version in versions.items()]
        run("apt-get", *self._options, "download", *wanted, folder=folder)

    def cannot_keep(self, names: Sequence[str]) -> list[str]:
        return []

    def keep(self, names: Sequence[str], folder: Path) -> None:
        """From the installed files, since a repository drops a version once it has a later one."""
        for name in names:
            with tempfile.TemporaryDirectory(dir=folder.parent) as root:
                _copy_installed(name, Path(root))
                _copy_control(name, Path(root, "DEBIAN"))
                run("dpkg-deb", "-Znone", "--build", root, folder / f"{name}.deb")

    @staticmethod
    def contents(file: Path) -> bytes:
        return run_bytes("dpkg-deb", "--fsys-tarfile", file)

    @staticmethod
    def paths(file: Path) -> str:
        return run("dpkg-deb", "--contents", file)

    @staticmethod
    def install_files(files: Sequence[Path], remove: Sequence[str] = ()) -> None:
        """dpkg, unlike apt, goes on from an installation that was cut short."""
        if remove:
            _dpkg("--remove", "--force-depends", "--force-remove-reinstreq", *remove)
        _dpkg("--install", "--force-confold", *files)

    @staticmethod
    def held() -> list[str]:
        return run("apt-mark", "showhold").split()

    @staticmethod
    def hold(names: Sequence[str]) -> None:
        run("apt-mark", "hold", *names)


def _dpkg(*words: str | Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            run("dpkg", *words)
            return
        except UpgradeError as error:
            if "locked by another process" not in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(1)


def _copy_installed(name: str, root: Path) -> None:
    listed = run("dpkg-query", "--listfiles", name).splitlines()
    paths = [Path(line) for line in listed if line.startswith("/")]
    # /lib may be a link on the host, and is a folder in the package.
    folders = {path.parent for path in paths}
    for path in paths:
        copy = root / path.relative_to("/")
        if path in folders or (path.is_dir() and not path.is_symlink()):
            copy.mkdir(parents=True, exist_ok=True)
        elif os.path.lexists(path):
            copy.parent.mkdir(parents=True, exist_ok=True)
            run("cp", "--archive", path, copy)


def _copy_control(name: str, folder: Path) -> None:
    folder.mkdir()
    status = run("dpkg-query", "--status", name)
    control = re.sub(r"(?m)^(Status|Config-Version|Conffiles):.*\n( .*\n)*", "", status)
    (folder / "control").write_text(control, "utf-8")
    listed = run("dpkg-query", "-Wf", "${Conffiles}", name)
    settings = filter(os.path.isfile, re.findall(r"(?m)^ (\S+) \w+$", listed))
    (folder / "conffiles").write_text("".join(f"{path}\n" for path in settings))
    for part in run("dpkg-query", "--control-list", name).split():
        shutil.copy(run("dpkg-query", "--control-path", name, part).strip(), folder / part)


class Rpms(Dnf):
    @staticmethod
    def family(client: str) -> dict[str, str]:
        listed = run("rpm", "-qa", "--qf", "%{NAME} %{SOURCERPM} %{VERSION}-%{RELEASE}\\n")
        rows = [line.split() for line in listed.splitlines()]
        sources = {source for name, source, _ in rows if name == client}
        return {name: version for name, source, version in rows if source in sources}

    @staticmethod
    def of_release(name: str, release: str) -> str:
        return f"{name}-{release}.*"

    def _fetch(self, verb: str, wanted: Iterable[str], folder: Path) -> None:
        options = ["--assumeyes", "--downloadonly", f"--downloaddir={folder}"]
        run("dnf", *self._options, *options, verb, *wanted)

    def download(self, versions: Mapping[str, str], folder: Path) -> None:
        self._fetch("install", [f"{name}-{version}" for name, version in versions.items()], folder)

    def cannot_keep(self, names: Sequence[str]) -> list[str]:
        """An installed RPM cannot be packed again, so a repository must still have it."""
        form = "%{name}-%{version}-%{release}"
        offered = run(
            "dnf", *self._options, "-q", "repoquery", "--qf", f"{form}\\n", *names
        ).split()
        installed = run("rpm", "-q", "--qf", f"{form}\\n", *names).split()
        return [package for package in installed if package not in offered]

    def keep(self, names: Sequence[str], folder: Path) -> None:
        self._fetch("reinstall", names, folder)

    @staticmethod
    def contents(file: Path) -> bytes:
        return run_bytes("rpm2cpio", file)

    @staticmethod
    def paths(file: Path) -> str:
        return run("rpm", "-qlp", file)

    @staticmethod
    def install_files(files: Sequence[Path], remove: Sequence[str] = ()) -> None:
        if remove:
            run("rpm", "--erase", "--nodeps", *remove)
        run("rpm", "--upgrade", "--oldpackage", "--replacepkgs", *files)

    @staticmethod
    def held() -> list[str]:
        return []

    @staticmethod
    def hold(names: Sequence[str]) -> None:
        """rpm leaves dnf's locks as they are."""


MANAGERS: dict[str, type[Debs] | type[Rpms]] = {"apt": Debs, "dnf": Rpms}


def offered_plugin(manager: Debs | Rpms, name: str, version: str) -> str:
    """The release of Slurm that the plugin in this package was compiled for."""
    with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as folder:
        manager.download({name: version}, Path(folder))
        return built_for(manager.contents(next(Path(folder).glob(f"{name}[-_][0-9]*"))))
