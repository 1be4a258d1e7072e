"""Which hosts may be loaded, and how a test gets onto them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.checks.engine.survey import Survey, text_of
from hpcdeploy.spec.cluster import Host

_GPU_WORK = Run("nvidia-smi --query-compute-apps=pid --format=csv,noheader", seconds=40)


@dataclass
class Idle:
    # Each free host with the partition to run in. None is for a host that srun cannot reach, which
    # is used directly.
    free: dict[str, str | None] = field(default_factory=dict)
    # Each other host, with the reason.
    taken: dict[str, str] = field(default_factory=dict)
    # The GPUs that Slurm would give a job.
    gpus: dict[str, int] = field(default_factory=dict)


def idle(survey: Survey, hosts: Iterable[Host]) -> Idle:
    """As things are now, so it belongs inside what is gathered."""
    hosts = list(hosts)
    found = Idle(dict.fromkeys(host.name for host in hosts))
    queued = [host.name for host in hosts if host.has("compute") and survey.cluster.queue]
    nodes = survey.nodes() if queued else {}
    if isinstance(nodes, str):
        found.taken = dict.fromkeys(queued, f"it is not known whether jobs are running ({nodes})")
    else:
        known = {name: nodes[name] for name in queued if name in nodes}
        declared = survey.cluster.partitions.keys()
        sizes = Counter(
            partition
            for node in known.values()
            if node.idle
            for partition in node.partitions & declared
        )
        for name, node in known.items():
            if node.idle and survey.scheduler.starts_ranks and (own := node.partitions & declared):
                # The largest, so that as many hosts as possible can be in one job.
                found.free[name] = max(sorted(own), key=sizes.__getitem__)
                found.gpus[name] = node.gpus
            elif not node.idle and not node.parked:
                found.taken[name] = f"{survey.scheduler.title} has the node as {node.state}"
    direct = [host for host in hosts if host.group.spec.gpus and not found.free[host.name]]
    for name, answer in survey.ask(
        {host.name: _GPU_WORK for host in direct if host.name not in found.taken}
    ).items():
        if any(line.strip().isdigit() for line in text_of(answer).splitlines()):
            found.taken[name] = "its GPUs are in use"
    found.taken |= {name: why for name, why in survey.unfit.items() if found.free.get(name)}
    found.free = {
        name: partition for name, partition in found.free.items() if name not in found.taken
    }
    return found
