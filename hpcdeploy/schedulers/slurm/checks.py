"""Slurm's further servers answer, and its nodes have what it expects of them."""

import re
from collections.abc import Iterator

from hpcdeploy.agent.health.result import Result, failed, finding, folded, passed, skipped
from hpcdeploy.agent.health.smi import State
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.agent.schedulers.interface import Node
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.checks.suites.gpu_state import STATE, states
from hpcdeploy.checks.suites.nodes import queued, recorded_nodes
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.schedulers.slurm import accounts as slurm_accounts


def _ask(survey: Survey, check_id: str, script: str) -> Output | Unknown:
    if not (host := survey.submit_host):
        return Unknown("no host is reachable")
    return survey.recorded(check_id, {host.name: Run(script, 60)})[host.name]


@check(
    "scheduler.accounting",
    "slurmdbd answers, and has every declared member of every account",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def accounting(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    if not cluster.controller or not slurm_accounts.enabled(cluster):
        return
    listing = f"sacctmgr -nP show association cluster={cluster.name.lower()} format=Account,User"
    answer = _ask(survey, "scheduler.accounting", listing)
    hosts = (cluster.controller.name,)
    wanted = slurm_accounts.members(cluster) if slurm_accounts.enforced(cluster) else {}
    rows = set(text_of(answer).split())
    if not rows:
        message = f"slurmdbd does not answer, or does not know this cluster: {reason(answer)}."
        yield failed(
            message,
            hosts=hosts,
            remedy="Look at `journalctl -u slurmdbd -u mariadb`.",
            pinned=False,
        )
    elif missing := [
        f"{u} in {a}" for a, users in wanted.items() for u in users if f"{a}|{u}" not in rows
    ]:
        message = f"Slurm does not have {', '.join(missing[:10])}."
        yield failed(message, hosts=hosts, remedy="Run `apply`.", pinned=False)
    else:
        yield passed(
            "slurmdbd answers, and has every declared member of every account.", hosts=hosts
        )


@check(
    "scheduler.controllers",
    "Each of several Slurm controllers answers",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
)
def controllers(survey: Survey) -> Iterator[Result]:
    hosts = survey.cluster.with_role("controller")
    if len(hosts) < 2:
        return
    pinged = text_of(_ask(survey, "scheduler.controllers", "scontrol ping || true"))
    up = {
        name.partition(".")[0]
        for name in re.findall(r"(?m)^Slurmctld\(\w+\) at (\S+) is UP", pinged)
    }
    if down := tuple(host.name for host in hosts if host.name.partition(".")[0] not in up):
        remedy = "Look at `journalctl -u slurmctld` there."
        yield failed("Its slurmctld does not answer.", hosts=down, remedy=remedy, pinned=False)
    if others := tuple(host.name for host in hosts if host.name not in down):
        yield passed("Its slurmctld answers.", hosts=others)


@check(
    "scheduler.resources",
    "The host has the CPUs, the GPUs or MIG instances, and with a margin the memory, that Slurm "
    "expects",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
    facts=[STATE],
)
def resources(survey: Survey) -> Iterator[Result]:
    if not (hosts := queued(survey)):
        return
    if isinstance(found := recorded_nodes(survey), str):
        yield from skipped({host.name: "Slurm does not answer" for host in hosts})
        return
    gpus = states(survey)
    yield from folded(
        {
            h.name: judge_resources(found[h.name], survey.machines[h.name], gpus.get(h))
            for h in hosts
            if h.name in found
        }
    )


def judge_resources(node: Node, machine: Machine, gpus: State | str | None) -> Result:
    def mismatch(what: str, found: int, configured: int, unit: str) -> Result:
        message = f"Slurm expects {configured} {what}, and the host has {found}."
        remedy = (
            "Make the node's definition match. Slurm takes a node that has less out of service."
        )
        return finding(
            "fail" if found < configured else "warn",
            message,
            measured=found,
            expected=configured,
            unit=unit,
            remedy=remedy,
        )

    mib = machine.memory // 2**20
    devices = (
        sum(1 if gpu.mig is None else gpu.mig for gpu in gpus.gpus)
        if isinstance(gpus, State)
        else node.gpus
    )
    if machine.cpus < node.cpus:
        return mismatch("CPUs", machine.cpus, node.cpus, "CPUs")
    if devices < node.gpus:
        return mismatch("GPUs or MIG instances", devices, node.gpus, "GPUs")
    # What the kernel leaves differs a little from boot to boot.
    if mib * 0.995 < node.mib:
        return mismatch(
            "MiB of memory, which leaves no margin" if mib >= node.mib else "MiB of memory",
            mib,
            node.mib,
            "MiB",
        )
    if devices > node.gpus:
        return mismatch("GPUs or MIG instances", devices, node.gpus, "GPUs")
    return passed("The host has what Slurm expects of it.")
