"""Times the quick network checks on 64 lab hosts against one parallel SSH round, and counts the
rounds of a search.

The commands take turns. Exits 1 if a target is missed. The lab needs root.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from hpcdeploy.checks.engine.search import Measurement, Pair, search, sides
from hpcdeploy.remote.route import route
from hpcdeploy.spec import loader

HPCDEPLOY = str(Path(sys.executable).with_name("hpcdeploy"))
HOSTS, TURNS, SIMULATIONS = 64, 5, 50
FILE = f"""\
version: 1
name: bench
os: debian-12
connection: lab
networks: {{cluster: {{subnet: 10.77.0.0/24, mtu: 9000}}}}
nodes: {{compute: {{hosts: "node[1-{HOSTS}]", addresses: {{cluster: 10.77.0.0 + n}}}}}}
"""


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def against_ssh(file: Path) -> float:
    def hpcdeploy(*arguments: object) -> None:
        subprocess.run([HPCDEPLOY, *map(str, arguments)], check=True, capture_output=True)

    def ssh_round() -> None:
        processes = [
            subprocess.Popen([*command, "true"], stdin=subprocess.DEVNULL) for command in commands
        ]
        assert not any([process.wait() for process in processes])  # noqa: C419

    file.write_text(FILE)
    cluster = loader.load(file)[0]
    commands = [
        way.ssh_command() for host in cluster.hosts.values() if (way := route(cluster, host))
    ]
    try:
        hpcdeploy("lab", "up", file)
        jumbo = "; ".join(f"ip -n {host} link set eth0 mtu 9000" for host in cluster.hosts)
        hpcdeploy("lab", "exec", file, "switch", "--", "sh", "-ec", jumbo)
        turns = [
            (
                seconds(ssh_round),
                seconds(lambda: hpcdeploy("validate", file, "--only", "net", "--strict")),
            )
            for _ in range(TURNS)
        ]
    finally:
        hpcdeploy("lab", "down", file)
    print(f"One SSH round to {HOSTS} hosts: {statistics.median(ssh for ssh, _ in turns):.1f} s")
    print(f"validate --only net: {statistics.median(own for _, own in turns):.1f} s")
    return statistics.median(own / ssh for ssh, own in turns)


def rounds_to_find(seed: int) -> float:
    """Infinite unless exactly the bad hosts are found."""
    hosts, rounds = [f"n{number}" for number in range(4096)], []
    bad = set(random.Random(seed).sample(hosts, 5))

    def measure(pairs: list[Pair]) -> list[Measurement]:
        rounds.append(len(pairs))
        return [Measurement(pair, 1500 if bad.intersection(pair) else 9000) for pair in pairs]

    found = sides(hosts, search(hosts, measure, lambda _: 9000), 9000)
    return len(rounds) if sorted(found[1:]) == sorted([host] for host in bad) else float("inf")


def main() -> int:
    rounds = max(map(rounds_to_find, range(SIMULATIONS)))
    print(
        f"5 bad hosts among 4,096, worst of {SIMULATIONS} simulations: "
        f"{rounds} rounds    target: at most 16"
    )
    if os.getuid():
        print("validate against SSH is skipped: the lab needs root")
        return rounds > 16
    with tempfile.TemporaryDirectory() as folder:
        ratio = against_ssh(Path(folder, "lab.yaml"))
    print(f"validate / SSH round {ratio:5.2f}    target: under 10")
    return rounds > 16 or ratio >= 10


if __name__ == "__main__":
    sys.exit(main())
