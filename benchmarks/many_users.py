"""Times `render` for many users, and on lab hosts `plan` and the adding of users.

Exits 1 if a target is missed. The lab needs root.
"""

import base64
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HPCDEPLOY = Path(sys.executable).with_name("hpcdeploy")
TURNS = 3
_KEY_START = b"\0\0\0\x0bssh-ed25519\0\0\0 "


def user(number: int) -> dict:
    key = base64.b64encode(_KEY_START + number.to_bytes(32)).decode()
    return {"uid": 2001 + number, "ssh_keys": f"ssh-ed25519 {key}"}


def write(folder: Path, users: int, groups: int = 1, **more: object) -> None:
    nodes = {"head": {"hosts": "head1", "roles": ["controller", "login"]}}
    for index in range(groups):
        nodes[f"g{index}"] = {"hosts": f"g{index}n[1-3]", "cpus": 2 + index, "memory": "4GiB"}
    site = {
        "version": 1,
        "name": "users",
        "os": "debian-13",
        "nodes": nodes,
        "storage": {"home": {"kind": "external", "path": "/home"}},
        "users": {f"user{number}": user(number) for number in range(users)},
        "scheduler": {"kind": "slurm"},
    }
    (folder / "cluster.yaml").write_text(json.dumps(site | more, indent=1))


def seconds(folder: Path, command: str, *options: str) -> float:
    started = time.perf_counter()
    words = [HPCDEPLOY, *command.split(), "cluster.yaml", *options]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
    return time.perf_counter() - started


def rendering(folder: Path) -> bool:
    def render(users: int, groups: int) -> float:
        write(folder, users, groups)
        return seconds(folder, "render", "-o", f"out{users}")

    ratio = statistics.median(render(2_000, 200) / render(200, 20) for _ in range(TURNS))
    print(f"render, ten times the users and groups: {ratio:.1f}    target: at most 10")
    taken = render(20_000, 20)
    size = sum(file.stat().st_size for file in (folder / "out20000").rglob("*")) / 1e6
    print(f"render of 20,000 users: {taken:.1f} s, {size:.0f} MB    target: 15 s, 20 MB")
    return ratio > 10 or taken > 15 or size > 20


def in_a_lab(folder: Path) -> bool:
    def apply(users: int) -> float:
        write(folder, users, connection="lab")
        return seconds(folder, "apply", "--no-validate")

    def plan() -> float:
        return statistics.median(seconds(folder, "plan", "--exit-code") for _ in range(TURNS))

    write(folder, 20, connection="lab")
    seconds(folder, "lab up")
    try:
        install = apply(20)
        few = plan()
        adding = apply(520)
        apply(2_000)
        many = plan()
    finally:
        seconds(folder, "lab down")
    print(
        f"adding 500 users {adding:.0f} s, a first install {install:.0f} s: "
        f"{adding / install:.2f}    target: under 1"
    )
    print(
        f"plan of 2,000 users {many:.1f} s, of 20 {few:.1f} s: "
        f"{many / few:.1f}    target: at most 2"
    )
    return adding >= install or many > 2 * few


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        missed = rendering(Path(name))
        if os.getuid():
            print("plan and apply are skipped: the lab needs root")
            return missed
        return in_a_lab(Path(name)) or missed


if __name__ == "__main__":
    sys.exit(main())
