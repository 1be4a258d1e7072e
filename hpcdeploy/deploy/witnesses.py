"""A few hosts remember the history's last id, so that it outlives the controller."""

import contextlib
from collections.abc import Collection

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.system import ReadFiles
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.lock_hosts import lock_hosts
from hpcdeploy.state.parts import state_folder

_WITNESSES = 3


def _file(cluster: Cluster) -> str:
    return f"{state_folder(cluster)}/last-entry"


def tell(cluster: Cluster, entry: int, reached: Collection[str], silent: Collection[str]) -> None:
    """The hosts that the run has `reached` come first."""
    controller, *spares = lock_hosts(cluster)
    hosts = sorted(set(reached) - {controller}) or [h for h in spares if h not in silent]
    if cluster.spec.become and hosts:
        note = Run(f"[ ! -d {state_folder(cluster)} ] || echo {entry} > {_file(cluster)}")
        ask(cluster, {host: [note] for host in hosts[:_WITNESSES]})


def last_entry(cluster: Cluster) -> int:
    noted = ReadFiles(_file(cluster))
    managed = [name for name, host in cluster.hosts.items() if host.group.manage]
    numbers = [0]
    for answers in ask(cluster, {host: [noted] for host in managed}).answers.values():
        with contextlib.suppress(Unknown, ValueError):
            numbers += map(int, answers[noted].values())
    return max(numbers)
