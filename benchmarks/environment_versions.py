"""On a lab with a shared prefix, installs CPU PyTorch, and then a version with one package changed.

Exits 1 if the target is missed. The lab needs root.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpcdeploy.envs import cache, locks
from hpcdeploy.envs.kit import kit
from hpcdeploy.spec import loader

HPCDEPLOY = Path(sys.executable).with_name("hpcdeploy")
FASTER = 8
FILE = """\
version: 1
name: versions
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: node1, addresses: {cluster: 10.77.0.11}}
storage: {apps: {kind: external, path: /apps}}
software: {prefix: /apps/hpcdeploy}
"""
ENVIRONMENT = "environments: {torch: {recipe: pytorch, cuda: none, packages: [%s]}}\n"
SIZES = "du -sk /apps | cut -f 1; cat /sys/class/net/eth0/statistics/rx_bytes"


def hpcdeploy(*arguments: str | Path) -> str:
    done = subprocess.run([HPCDEPLOY, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
    return done.stdout


def shell(file: Path, host: str, script: str) -> str:
    return hpcdeploy("lab", "exec", file, host, "--", "sh", "-ec", script)


def install(file: Path, package: str) -> float:
    """With the lock solved, and its packages in this machine's cache."""
    file.write_text(FILE + ENVIRONMENT % package)
    hpcdeploy("lock", file)
    lock = locks.for_use(loader.load(file)[0], ["torch"], lambda _: None)["torch"]
    cache.fetch(kit(lock, "linux-64").downloads, lambda *_: None)
    before = shell(file, "head1", SIZES).split()
    started = time.perf_counter()
    hpcdeploy("apply", file, "--no-validate")
    seconds = time.perf_counter() - started
    after = shell(file, "head1", SIZES).split()
    stored, sent = (int(new) - int(old) for old, new in zip(before, after, strict=True))
    print(f"{package:16} {seconds:5.1f} s, {sent / 1e6:.0f} MB sent, {stored / 1e3:.0f} MB stored")
    return seconds


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "lab.yaml")
        file.write_text(FILE)
        try:
            hpcdeploy("lab", "up", file)
            hpcdeploy("apply", file, "--no-validate")
            faster = install(file, "colorlog=6.9") / install(file, "colorlog=6.10")
        finally:
            hpcdeploy("lab", "down", file)
    print(f"first / second version {faster:5.1f}    target: at least {FASTER}")
    return faster < FASTER


if __name__ == "__main__":
    sys.exit(main())
