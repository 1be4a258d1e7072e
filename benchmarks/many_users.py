"""Times `render` for 200 users in 20 node groups, and for 2,000 in 200, by turns.

Exits 1 if the target is missed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HPCDEPLOY = Path(sys.executable).with_name("hpcdeploy")
TURNS, TARGET = 3, 10


def site(users: int, groups: int) -> dict:
    nodes = {"head": {"hosts": "head1", "roles": ["controller", "login"]}}
    for index in range(groups):
        nodes[f"g{index}"] = {"hosts": f"g{index}n[1-4]", "cpus": 8 + index, "memory": "64GiB"}
    return {
        "version": 1,
        "name": "bench",
        "os": "debian-12",
        "nodes": nodes,
        "storage": {"home": {"kind": "external", "path": "/home"}},
        "users": {f"user{index}": {"uid": 2001 + index} for index in range(users)},
        "scheduler": {"kind": "slurm"},
    }


def seconds(folder: Path, users: int, groups: int) -> float:
    (folder / "cluster.yaml").write_text(json.dumps(site(users, groups), indent=1))
    started = time.perf_counter()
    command = [HPCDEPLOY, "render", "cluster.yaml", "-o", f"out{users}"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        turns = [(seconds(folder, 200, 20), seconds(folder, 2_000, 200)) for _ in range(TURNS)]
    ratio = statistics.median(large / small for small, large in turns)
    small, large = (statistics.median(times) for times in zip(*turns, strict=True))
    print(f"render: {small:.1f} s and {large:.1f} s: {ratio:.1f}    target: at most {TARGET}")
    return ratio > TARGET


if __name__ == "__main__":
    sys.exit(main())
