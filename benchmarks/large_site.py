"""Times `lint` plus `render` for 1,000 and for 10,000 nodes, by turns.

Exits 1 if a target is missed.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HPCDEPLOY = Path(sys.executable).with_name("hpcdeploy")
TURNS, RATIO, MEMORY = 3, 12, 1e9
FILE = """\
version: 1
name: bench
os: debian-12
networks:
  cluster: {subnet: 10.0.0.0/16, mtu: 9000}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.0.0.1}}
  cpu: {hosts: "cpu[1-HALF]", addresses: {cluster: 10.0.1.0 + n}, cpus: 64, memory: 256GiB}
  gpu:
    {hosts: "gpu[1-HALF]", addresses: {cluster: 10.0.100.0 + n}, cpus: 64, memory: 1TiB, gpus: {model: l4, count: 8}}
storage: {home: {kind: external, path: /home}, apps: {kind: external, path: /apps}}
software: {prefix: /apps/hpcdeploy}
users: {ada: {uid: 2001}, lin: {uid: 2002}}
scheduler: {health_check: 5m, partitions: {cpu: {nodes: cpu, default: true}, gpu: {nodes: gpu}}}
environments: {tools: {packages: [bzip2], cuda: none}}
"""


def seconds(folder: Path, nodes: int) -> float:
    (folder / "cluster.yaml").write_text(FILE.replace("HALF", str(nodes // 2)))
    started = time.perf_counter()
    for command in (["lint"], ["render", "-o", "out"]):
        subprocess.run(
            [HPCDEPLOY, *command, "cluster.yaml"], cwd=folder, check=True, capture_output=True
        )
    return time.perf_counter() - started


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        seconds(Path(name), 2)
        turns = [(seconds(Path(name), 1_000), seconds(Path(name), 10_000)) for _ in range(TURNS)]
    ratio = statistics.median(large / small for small, large in turns)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    small, large = (statistics.median(times) for times in zip(*turns, strict=True))
    print(
        f"lint and render: {small:.1f} s for 1,000 nodes, {large:.1f} s for 10,000: "
        f"{ratio:.1f}    target: at most 12"
    )
    print(f"peak memory {peak / 1e9:.2f} GB    target: under 1")
    return ratio > RATIO or peak >= MEMORY


if __name__ == "__main__":
    sys.exit(main())
