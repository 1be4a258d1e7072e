"""Asks apt or dnf what it would do. It installs nothing, and leaves the repositories as they are."""

from __future__ import annotations

import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.probe.question import Question

_SECONDS = 300
_APT_MISSING = re.compile(
    r"^E: (?:Unable to locate package (\S+)|Package '(\S+)' has no installation candidate"
    r"|Version '(\S+)' for '(\S+)' was not found)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Transaction:
    missing: list[str] = field(default_factory=list)
    # The version that each package would get.
    installed: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    downgraded: list[str] = field(default_factory=list)
    # Why it cannot be done, or why a repository was not read.
    error: str = ""


@dataclass(frozen=True)
class Rehearse(Question[list[Transaction]]):
    installer: str
    # For each transaction, a script that prints its packages.
    requests: tuple[str, ...]
    # The path and text of the package manager's settings that the same run writes first.
    settings: tuple[tuple[str, str], ...] = ()

    def time_limit(self) -> float:
        return _SECONDS * (len(self.requests) + 1)

    def answer(self) -> list[Transaction]:
        wanted = [Run(script).answer().out.split() for script in self.requests]
        if not any(wanted):
            return [Transaction() for _ in wanted]
        with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as folder:
            kind = Apt if self.installer == "apt" else Dnf
            manager = kind(Path(folder), dict(self.settings))
            return [manager.install(names) if names else Transaction() for names in wanted]


def _run(*words: str) -> Output:
    return Run(shlex.join(words), _SECONDS).answer()


class Apt:
    """With lists of its own, since the host's may be old or locked."""

    def __init__(self, folder: Path, settings: dict[str, str]) -> None:
        conf = folder / "apt.conf"
        conf.write_text("".join(text for path, text in settings.items() if "/apt.conf.d/" in path))
        self._options = ["-c", str(conf), f"-oDir::Cache={folder}", "-oAPT::Sandbox::User=root"]
        self._options.append("-oAcquire::Languages=none")
        for key in ("Dir::Etc::sourceparts", "Dir::Etc::preferencesparts", "Dir::State::lists"):
            own = Path(_run("apt-config", "-c", str(conf), "shell", "A", f"{key}/d").out[3:-2])
            copy = folder / key.rpartition(":")[2]
            copy.mkdir()
            for file in own.glob("*"):
                if file.is_file() and file.name != "lock":
                    shutil.copy2(file, copy)
            for path, text in settings.items():
                if Path(path).parent == own:
                    # Its key is yet to come too.
                    trusted = re.sub(r"(?m)^Signed-By: .*", "Trusted: yes", text)
                    (copy / Path(path).name).write_text(trusted)
            self._options.append(f"-o{key}={copy}")
        update = _run("apt-get", *self._options, "-qq", "update")
        self._unread = "".join(re.findall(r"(?m)^[EW]: (Failed to fetch .*)", update.err)[:1])

    def install(self, names: list[str]) -> Transaction:
        options = [*self._options, "--simulate", "--no-install-recommends"]
        done = _run("apt-get", *options, "install", *names)
        missing = [
            name or virtual or f"{package} {version}"
            for name, virtual, version, package in _APT_MISSING.findall(done.err)
        ]
        if missing:
            return Transaction(missing, error=self._unread)
        # After an install that was cut short, `apply` first lets apt finish that.
        if done.code and "--fix-broken" not in done.err:
            unmet = re.search(r"(?m)^ (\S+ : .*)", done.out)
            return Transaction(error=unmet[1] if unmet else done.gist())
        rows = re.findall(r"(?m)^Inst (\S+) (?:\[(\S+)\] )?\((\S+)", done.out)
        return Transaction(
            installed={name: new for name, _, new in rows},
            removed=re.findall(r"(?m)^Remv (\S+)", done.out),
            downgraded=[
                name
                for name, old, new in rows
                if old and not _run("dpkg", "--compare-versions", new, "lt", old).code
            ],
        )


class Dnf:
    def __init__(self, folder: Path, settings: dict[str, str]) -> None:
        lines = settings.get("/etc/dnf/dnf.conf", "").splitlines()
        keys = dict(line.split("=", 1) for line in lines)
        for path, text in settings.items():
            if path.endswith(".repo"):
                own = Path(path).parent
                for file in own.glob("*.repo"):
                    if str(file) not in settings:
                        shutil.copy2(file, folder)
                (folder / Path(path).name).write_text(text)
                keys["reposdir"] = str(folder)
        self._options = [f"--setopt={key}={value}" for key, value in keys.items()]

    def install(self, names: list[str]) -> Transaction:
        options = ["--verbose", "--assumeno", "--nogpgcheck", *self._options]
        if any("nvidia" in name for name in names):
            # As the driver's script does, which also enables a module stream first.
            options += ["--disableplugin=versionlock", "--setopt=*.module_hotfixes=1"]
            options.append("--allowerasing")
        done = _run("dnf", *options, "install", *names)
        said = done.out + done.err
        if missing := re.findall(r"(?m)^(?:No match for|All matches .* for) argument: (\S+)", said):
            # They may be in a repository that the run adds, so the others' versions still count.
            others = [name for name in names if name not in missing]
            known = self.install(others).installed if 0 < len(others) < len(names) else {}
            return Transaction(missing, known)
        if error := re.search(r"(?ms)^Error: *(.*?)(?:^\(try to|\Z)", done.err):
            return Transaction(error=" ".join(error[1].split())[:300])
        rows = re.findall(r"(?m)^---> Package (\S+)\.\w+ (\S+) will be (.*)", said)
        return Transaction(
            installed={
                name: version for name, version, fate in rows if fate in ("installed", "an upgrade")
            },
            removed=[name for name, _, fate in rows if fate in ("erased", "obsoleted")],
            downgraded=[name for name, _, fate in rows if fate == "downgraded"],
        )
