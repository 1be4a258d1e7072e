"""Times the checks' verdicts on saved evidence of 1,000 and of 10,000 nodes.

Each node has eight GPUs and eight rails, and one in fifty has a fault. Exits 1 if the target is
missed.
"""

import sys
import tempfile
import time
from ipaddress import IPv4Address
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpcdeploy.spec import loader
from tests.standins import devinfo, smi_xml
from tests.unit.checks.runners import ip_address, validated

TARGET = 12
FILE = """\
version: 1
name: bench
os: debian-12
nvidia: {{driver: 580}}
networks:
  fabric: {{kind: infiniband, subnet: 10.0.0.0/16}}
nodes:
  gpu:
    hosts: "g[1-{nodes}]"
    addresses: {{fabric: 10.0.0.0 + n}}
    gpus: {{model: h100-sxm, count: 8}}
"""


def rails(count: int = 8, **changed: int) -> str:
    return "".join(devinfo(f"mlx5_{number}", **changed) for number in range(count))


FAULTS = [
    {"net.rdma": rails(7)},
    {"net.rdma": rails(mtu=1024)},
    {"gpu.state": smi_xml(7)},
    {"gpu.state": smi_xml(every={"watts": 500})},
]


def answers(number: int) -> dict[str, str]:
    """No two nodes say the same, as on real hosts."""
    own = {"net.rdma": rails(), "gpu.state": smi_xml()}
    if not number % 50:
        own |= FAULTS[number // 50 % len(FAULTS)]
    own["gpu.state"] = own["gpu.state"].replace("GPU-", f"GPU-{number}-")
    return own | {"net.links": ip_address(str(IPv4Address("10.0.0.0") + number))}


def seconds(folder: Path, nodes: int) -> float:
    (folder / "cluster.yaml").write_text(FILE.format(nodes=nodes))
    cluster = loader.load(folder / "cluster.yaml")[0]
    said = {f"g{number}": answers(number) for number in range(1, nodes + 1)}
    started = time.process_time()
    _, results = validated(cluster, said, level="full")
    spent = time.process_time() - started
    named = {host for one in results if one.status in ("warn", "fail") for host in one.hosts}
    if named != {f"g{number}" for number in range(50, nodes + 1, 50)}:
        sys.exit(f"{len(named)} of {nodes} nodes are named, and not just those with a fault.")
    return spent


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        seconds(Path(name), 100)
        small = seconds(Path(name), 1_000)
        large = seconds(Path(name), 10_000)
    print(f"judging 1,000 nodes: {small:.1f} s of CPU, 10,000 nodes: {large:.1f} s")
    print(f"10,000 / 1,000: {large / small:.1f}    target: at most {TARGET}")
    return large / small > TARGET


if __name__ == "__main__":
    sys.exit(main())
