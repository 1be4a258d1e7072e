"""Times `apply --no-validate` against plain ansible-playbook on the rendered tree, on 16 lab hosts.

Each installs a bare lab of its own, with the packages already in this machine's cache. Then both
run with nothing to change, and with one file to mend. `apply` and `status` are also timed against
one SSH round that starts Python. Exits 1 if a target is missed. The lab needs root.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hpcdeploy
from hpcdeploy.envs import cache, locks
from hpcdeploy.envs.kit import kit
from hpcdeploy.remote.route import route
from hpcdeploy.spec import loader

BIN = Path(sys.executable).parent
TURNS = 7
FILE = """\
version: 1
name: bench
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24, mtu: 9000}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-15]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
storage: {home: {kind: external, path: /home}, apps: {kind: external, path: /apps}}
software: {prefix: /apps/hpcdeploy}
users: {ada: {uid: 2001}}
scheduler: {kind: slurm}
environments: {tools: {packages: [bzip2]}}
"""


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


def measure(folder: Path) -> list[tuple[str, float, float]]:
    file = folder / "lab.yaml"

    def own(*arguments: str | Path) -> float:
        return seconds([BIN / "hpcdeploy", *arguments], folder=folder)

    def apply() -> float:
        return own("apply", file, "--no-validate")

    def ansible() -> float:
        return seconds(
            [BIN / "ansible-playbook", "--forks", "16", "site.yml"], folder=folder / "ansible"
        )

    def drifted(mend) -> float:
        own(
            "lab",
            "exec",
            file,
            "node7",
            "--",
            "sh",
            "-c",
            "echo '# edit' >> /etc/security/limits.d/90-hpcdeploy.conf",
        )
        taken = mend()
        own("plan", file, "--exit-code")
        return taken

    file.write_text(FILE)
    own("render", file, "-o", folder)
    cluster = loader.load(file)[0]
    cache.fetch(
        kit(locks.for_use(cluster, ["tools"], print)["tools"], "linux-64").downloads,
        lambda *_: None,
    )
    python = [
        [*route(cluster, host).ssh_command(), "python3 -c pass"] for host in cluster.hosts.values()
    ]
    installs = []
    try:
        for install in (apply, ansible):
            own("lab", "down", file)
            own("lab", "up", file)
            installs.append(install())
            own("plan", file, "--exit-code")
        apply()
        turns = [
            (apply(), own("status", file), seconds(*python, folder=folder)) for _ in range(TURNS)
        ]
        unchanged, status, ssh = (statistics.median(times) for times in zip(*turns, strict=True))
        return [
            ("First install", *installs),
            ("Nothing to change", unchanged, ansible()),
            (
                "One drifted file",
                statistics.median(drifted(apply) for _ in range(3)),
                drifted(ansible),
            ),
            ("apply", unchanged, ssh),
            ("status", status, ssh),
        ]
    finally:
        own("lab", "down", file)


def main() -> int:
    if os.getuid():
        print("apply against Ansible is skipped: the lab needs root")
        return 0
    compileall.compile_dir(Path(hpcdeploy.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        *against_ansible, of_apply, of_status = measure(Path(name))
    missed = False
    for (what, ours, theirs), target in zip(against_ansible, (3, 100, 10), strict=True):
        print(
            f"{what:18} apply {ours:5.1f} s, Ansible {theirs:5.1f} s: "
            f"{theirs / ours:5.1f}    target: at least {target}"
        )
        missed |= theirs / ours < target
    for what, own, ssh in (of_apply, of_status):
        print(f"{what} {own:.1f} s, an SSH round {ssh:.1f} s: {own / ssh:.1f}    target: at most 2")
        missed |= own / ssh > 2
    return missed


if __name__ == "__main__":
    sys.exit(main())
