"""Slurm's further servers answer. Jobs run without them, so nothing else shows that one is down."""

import re
from collections.abc import Iterator

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.schedulers.slurm import accounts as slurm_accounts


def _ask(survey: Survey, check_id: str, script: str) -> Output | Unknown:
    if not (host := survey.submit_host):
        return Unknown("no host is reachable")
    return survey.recorded(check_id, {host.name: Run(script, 60)})[host.name]


@check("scheduler.accounting")
def accounting(survey: Survey) -> Iterator[Result]:
    cluster, check_id = survey.cluster, "scheduler.accounting"
    if (
        cluster.scheduler != "slurm"
        or not cluster.controller
        or not slurm_accounts.enabled(cluster)
    ):
        return
    listing = f"sacctmgr -nP show association cluster={cluster.name.lower()} format=Account,User"
    answer, hosts = _ask(survey, check_id, listing), (cluster.controller.name,)
    wanted = slurm_accounts.members(cluster) if slurm_accounts.enforced(cluster) else {}
    rows = set(text_of(answer).split())
    if not rows:
        message = f"slurmdbd does not answer, or does not know this cluster: {reason(answer)}."
        yield Result(
            check_id,
            "fail",
            hosts,
            message,
            remedy="Look at `journalctl -u slurmdbd -u mariadb`.",
            pinned=False,
        )
    elif missing := [
        f"{u} in {a}" for a, users in wanted.items() for u in users if f"{a}|{u}" not in rows
    ]:
        message = f"Slurm does not have {', '.join(missing[:10])}."
        yield Result(check_id, "fail", hosts, message, remedy="Run `apply`.", pinned=False)
    else:
        yield Result(
            check_id,
            "pass",
            hosts,
            "slurmdbd answers, and has every declared member of every account.",
        )


@check("scheduler.controllers")
def controllers(survey: Survey) -> Iterator[Result]:
    hosts, check_id = survey.cluster.with_role("controller"), "scheduler.controllers"
    if survey.cluster.scheduler != "slurm" or len(hosts) < 2:
        return
    pinged = text_of(_ask(survey, check_id, "scontrol ping || true"))
    up = {
        name.partition(".")[0]
        for name in re.findall(r"(?m)^Slurmctld\(\w+\) at (\S+) is UP", pinged)
    }
    if down := tuple(host.name for host in hosts if host.name.partition(".")[0] not in up):
        remedy = "Look at `journalctl -u slurmctld` there."
        yield Result(
            check_id, "fail", down, "Its slurmctld does not answer.", remedy=remedy, pinned=False
        )
    if others := tuple(host.name for host in hosts if host.name not in down):
        yield Result(check_id, "pass", others, "Its slurmctld answers.")
