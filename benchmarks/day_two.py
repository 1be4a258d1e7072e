"""Times `apply --no-validate` and `status` on 8 lab hosts, against three peers.

They are plain ansible-playbook on the rendered tree, pyinfra with a deploy of the same state, and
one SSH round that starts Python. Each installer gets a bare lab, with the packages already in this
machine's cache, and `plan` must then find nothing to change. A fourth lab gets only the packages,
which shows the floor. Exits 1 if a target is missed. The lab needs root.
"""

import compileall
import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from with_pyinfra import state

import hpcdeploy
from hpcdeploy.components import desired_state
from hpcdeploy.envs import cache, locks
from hpcdeploy.lab import cgroups
from hpcdeploy.playbooks.tree import downloads
from hpcdeploy.remote import sharing
from hpcdeploy.remote.route import route
from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from hpcdeploy.state.resources import Package

BIN = Path(sys.executable).parent
PYINFRA = "pyinfra>=3.10,<4"
TURNS = 5
FILE = """\
version: 1
name: bench
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24, mtu: 9000}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-7]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
storage: {home: {kind: external, path: /home}, apps: {kind: external, path: /apps}}
software: {prefix: /apps/hpcdeploy}
users: {ada: {uid: 2001}}
scheduler: {kind: slurm}
environments: {tools: {packages: [bzip2]}}
"""
# What is timed, what it is timed against, and how many times as fast it has to be.
ROWS = (
    ("apply, first", "Ansible, first", 3),
    ("apply, first", "pyinfra, first", 2),
    ("apply, first", "packages alone", None),
    ("apply, again", "Ansible, again", 100),
    ("apply, again", "pyinfra, again", 2),
    ("apply, again", "SSH round", 0.5),
    ("apply, with new logins", "SSH round", 0.5),
    ("status", "SSH round", 0.5),
    ("apply, one drifted file", "Ansible, again", 10),
)


def seconds(*commands: list[str | Path], folder: Path) -> float:
    """They run at the same time."""
    options = {
        "cwd": folder,
        "stdin": subprocess.DEVNULL,
        "env": os.environ | {"LC_ALL": "C.UTF-8"},
    }
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        processes = [
            subprocess.Popen(command, stdout=log, stderr=log, **options) for command in commands
        ]
        if any([process.wait() for process in processes]):  # noqa: C419
            log.seek(0)
            sys.exit(log.read()[-3000:])
        return time.perf_counter() - started


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = folder / "lab.yaml"
        self.file.write_text(FILE)
        self.own("render", self.file, "-o", folder)
        self.cluster = cluster = loader.load(self.file)[0]
        locked = locks.for_use(cluster, ["tools"], print)
        self.parts = desired_state(cluster, locked, cluster.hosts.values())
        cache.fetch(downloads(self.parts), lambda *_: None)

    def own(self, *arguments: str | Path) -> float:
        return seconds([BIN / "hpcdeploy", *arguments], folder=self.folder)

    def over_ssh(self, script_of: Callable[[str], str]) -> float:
        commands = [
            [*route(self.cluster, host).ssh_command(), script_of(name)]
            for name, host in self.cluster.hosts.items()
        ]
        return seconds(*commands, folder=self.folder)

    @contextlib.contextmanager
    def bare_lab(self) -> Iterator[None]:
        try:
            self.own("lab", "up", self.file)
            yield
        finally:
            self.own("lab", "down", self.file)

    def require_no_drift(self) -> None:
        self.own("plan", self.file, "--exit-code")

    def apply(self) -> float:
        return self.own("apply", self.file, "--no-validate")

    def ours(self) -> dict[str, float]:
        def turn() -> dict[str, float]:
            sharing.forget(self.cluster)
            return {
                "apply, with new logins": self.apply(),
                "apply, again": self.apply(),
                "status": self.own("status", self.file),
                "SSH round": self.over_ssh(lambda host: "python3 -c pass"),
            }

        def drifted() -> float:
            edit = "echo '# edit' >> /etc/security/limits.d/90-hpcdeploy.conf"
            self.own("lab", "exec", self.file, "node7", "--", "sh", "-c", edit)
            return self.own("apply", self.file, "--no-validate", "--yes")

        with self.bare_lab():
            times = {"apply, first": self.apply()}
            self.require_no_drift()
            turns = [turn() for _ in range(TURNS)]
            times |= {name: statistics.median(own[name] for own in turns) for name in turns[0]}
            times["apply, one drifted file"] = statistics.median(drifted() for _ in range(3))
            self.require_no_drift()
        return times

    def peer(self, name: str, install: Callable[[], float]) -> dict[str, float]:
        with self.bare_lab():
            first = install()
            self.require_no_drift()
            return {f"{name}, first": first, f"{name}, again": install()}

    def ansible(self) -> dict[str, float]:
        command = [BIN / "ansible-playbook", "site.yml"]
        return self.peer("Ansible", lambda: seconds(command, folder=self.folder / "ansible"))

    def pyinfra(self) -> dict[str, float]:
        (folder := self.folder / "pyinfra").mkdir()
        seconds([sys.executable, "-m", "venv", "venv"], folder=folder)
        seconds([folder / "venv/bin/pip", "install", PYINFRA], folder=folder)
        shutil.copy(Path(state.__file__).with_name("deploy.py"), folder)
        state.write(self.parts, folder)
        settings = {"ssh_config_file": str(folder / "ssh_config")}
        hosts = [(name, settings) for name in self.cluster.hosts]
        (folder / "inventory.py").write_text(f"hosts = {hosts!r}\n")
        lab = lab_folder(self.cluster)

        def install() -> float:
            # Paramiko cannot take a connection from the lab's proxy, so it runs in the switch.
            direct = re.sub(r"(?m)^ *Proxy.*\n", "", (lab / "ssh_config").read_text())
            # It knows no HostKeyAlias.
            known = (lab / "known_hosts").read_text()
            for name, address in re.findall(r"Host (\S+)\n +HostName (\S+)", direct):
                known = re.sub(rf"(?m)^{name}\b", address, known)
            (folder / "known_hosts").write_text(known)
            (folder / "ssh_config").write_text(direct.replace(f"{lab}/known_", f"{folder}/known_"))
            switch = ["nsenter", f"--target={cgroups.first_process(lab.name, 'switch')}", "--net"]
            # With --yes it does not look at the hosts twice.
            pyinfra = [folder / "venv/bin/pyinfra", "--yes", "inventory.py", "deploy.py"]
            return seconds([*switch, *pyinfra], folder=folder)

        return self.peer("pyinfra", install)

    def floor(self) -> dict[str, float]:
        def install(host: str) -> str:
            own = (r for part in self.parts if part.host == host for r in part.resources)
            names = " ".join(resource.name for resource in own if isinstance(resource, Package))
            return (
                "export DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1; "
                f"apt-get update && apt-get install -y --no-install-recommends {names}"
            )

        with self.bare_lab():
            return {"packages alone": self.over_ssh(install)}


def report(times: dict[str, float]) -> bool:
    """Whether a target is missed."""
    missed = False
    for ours, peer, target in ROWS:
        ratio = times[peer] / times[ours]
        sides = f"{ours} {times[ours]:.2f} s, {peer} {times[peer]:.2f} s:"
        print(f"{sides:62} {ratio:6.2f} times as fast    target: {target or 'none'}")
        missed |= ratio < (target or 0)
    return missed


def main() -> int:
    if os.getuid():
        print("apply against its peers is skipped: the lab needs root")
        return 0
    compileall.compile_dir(Path(hpcdeploy.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name))
        return report(bench.ours() | bench.pyinfra() | bench.ansible() | bench.floor())


if __name__ == "__main__":
    sys.exit(main())
