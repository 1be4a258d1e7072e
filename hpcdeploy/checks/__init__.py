"""Checks: probes gather evidence, and pure functions judge it.

To add one, write its function and list it here.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.hostlist import natural
from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.checks.engine.survey import TIME_LIMIT, Fact, Survey
from hpcdeploy.checks.store.evidence import Evidence, Level, NotRecorded
from hpcdeploy.checks.suites import (
    bandwidth,
    collectives,
    environments,
    examples,
    gpu_loads,
    gpus,
    host_loads,
    hosts,
    images,
    mpi,
    munge,
    network,
    pci,
    rdma,
    scheduler,
    slurm_servers,
    storage,
    transport,
)
from hpcdeploy.checks.suites.gpu_state import STATE
from hpcdeploy.checks.suites.network import LINKS
from hpcdeploy.checks.suites.rdma import PORTS
from hpcdeploy.spec.cluster import Cluster, Host


@dataclass(frozen=True)
class Check:
    run: Callable[[Survey], Iterable[Result]]
    # What to ask for in the first round. A fact that is left out here costs a round of its own.
    facts: tuple[Fact[Any], ...] = ()
    level: Level = "quick"


# In the order that they run. Those that can find a host unfit for jobs come before those that start
# jobs.
CHECKS = {
    "host.os": Check(hosts.system),
    "host.cpus": Check(hosts.cpus),
    "host.memory": Check(hosts.memory),
    "host.users": Check(hosts.users),
    "host.clock": Check(hosts.clock),
    "storage.mounted": Check(storage.mounted),
    "storage.writable": Check(storage.writable),
    "storage.shared": Check(storage.shared),
    "net.mtu.link": Check(network.link_mtu, (LINKS,)),
    "net.mtu.path": Check(network.path_mtu, (LINKS,)),
    "net.latency": Check(network.latency, (LINKS,)),
    "net.speed": Check(bandwidth.link_speed, (LINKS, bandwidth.SPEEDS)),
    "net.bandwidth": Check(bandwidth.bandwidth, (LINKS, bandwidth.SPEEDS), "full"),
    "net.rdma": Check(rdma.rdma, (PORTS,)),
    "scheduler.munge": Check(munge.munge),
    "scheduler.nodes": Check(scheduler.nodes),
    "scheduler.resources": Check(scheduler.resources, (STATE,)),
    "scheduler.accounting": Check(slurm_servers.accounting),
    "scheduler.controllers": Check(slurm_servers.controllers),
    "scheduler.job": Check(scheduler.job),
    "scheduler.shm": Check(scheduler.shm),
    "scheduler.memlock": Check(scheduler.memlock, (PORTS,)),
    "gpu.count": Check(gpus.count, (STATE,)),
    "gpu.model": Check(gpus.model, (STATE,)),
    "gpu.driver": Check(gpus.driver, (STATE, gpus.DRIVER)),
    "gpu.ecc": Check(gpus.ecc, (STATE,)),
    "gpu.nvlink": Check(gpus.nvlink, (STATE, gpus.NVLINKS)),
    "gpu.xid": Check(gpus.xid, (gpus.XIDS,)),
    "gpu.acs": Check(pci.acs, (pci.ACS,)),
    "gpu.iommu": Check(pci.iommu, (pci.IOMMU,)),
    "gpu.compute": Check(gpu_loads.compute, (STATE,), "full"),
    "gpu.memory.bandwidth": Check(gpu_loads.memory_bandwidth, (STATE,), "full"),
    "gpu.transfer": Check(gpu_loads.transfer, (STATE,), "full"),
    "gpu.throttle": Check(gpus.throttle, (STATE,)),
    "gpu.pcie": Check(gpus.pcie, (STATE,)),
    "env.smoke": Check(environments.smoke_tests),
    "env.image": Check(images.images),
    "env.examples": Check(examples.workloads, level="full"),
    "host.memory.bandwidth": Check(host_loads.memory_bandwidth, level="full"),
    "host.openmp": Check(host_loads.openmp, level="full"),
    "mpi.interface": Check(transport.mpi_interface, (LINKS,)),
    "mpi.allreduce": Check(mpi.allreduce),
    "mpi.collective": Check(collectives.without_gpus, level="full"),
    "nccl.interface": Check(transport.nccl_interface, (LINKS, transport.NCCL_CONF)),
    "nccl.allreduce.node": Check(collectives.node, (STATE,), "full"),
    "nccl.allreduce.cluster": Check(collectives.cluster, (STATE,), "full"),
    "nccl.transport": Check(transport.transport, (STATE, PORTS), "full"),
}
GROUPS = ("host", "gpu", "nccl", "net", "mpi", "storage", "scheduler", "env")


def run_checks(
    cluster: Cluster,
    selected: Sequence[Host],
    evidence: Evidence,
    doing: Callable[[str], None],
    seconds: float = TIME_LIMIT,
) -> tuple[Survey, list[Result]]:
    """Runs the checks that `evidence.record` asks for. Its `only` has groups and ids."""
    only, level = evidence.record.only, evidence.record.level
    chosen = {
        name: check
        for name, check in CHECKS.items()
        if name in only
        or ((not only or name.partition(".")[0] in only) and check.level in ("quick", level))
    }
    survey = Survey(
        cluster,
        selected,
        evidence,
        (fact for check in chosen.values() for fact in check.facts),
        seconds,
    )
    results = list(hosts.reachable(survey))
    for name, check in chosen.items():
        doing(f"Checking {name}")
        results += _run(survey, name, check)
    # What was asked for by name and has nothing to say must not pass in silence.
    silent = [
        name
        for name in only
        if not any(name in (result.id, result.id.partition(".")[0]) for result in results)
    ]
    results += [
        Result(name, "skip", (), "Nothing in the cluster file calls for it at this level.")
        for name in silent
    ]
    return survey, [
        replace(r, hosts=tuple(sorted(r.hosts, key=natural)), message=_printable(r.message))
        for r in results
    ]


def _printable(text: str) -> str:
    """A host may say anything, and no terminal or XML parser is to act on it."""
    return "".join(character if character.isprintable() else " " for character in text)


def _run(survey: Survey, name: str, check: Check) -> Iterator[Result]:
    if (override := survey.cluster.spec.checks.get(name)) and override.skip:
        yield Result(name, "skip", (), override.skip)
        return
    try:
        yield from check.run(survey)
    except NotRecorded:
        yield Result(name, "skip", (), "The evidence does not hold what this needs.")
    except (KeyError, IndexError, TypeError, ValueError) as error:
        if not (path := survey.evidence.saved_in):
            raise
        message, remedy = (
            f"It does not fit the cluster file, or was edited ({error!r}).",
            "Give both as they were then.",
        )
        raise BadInput(
            Problem("bad-evidence", message, remedy, file=str(path), path=name)
        ) from None
