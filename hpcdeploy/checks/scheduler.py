"""The scheduler has its nodes, and runs an ordinary user's job in every partition."""

from collections.abc import Iterator, Mapping

from hpcdeploy.checks.result import Result, folded
from hpcdeploy.checks.survey import Survey, reason
from hpcdeploy.probe.command import Output
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.schedulers import slurm

_REPORT = "sh -c 'echo \"ran $SLURMD_NODENAME $(id -un)\"'"


def _skip_others(survey: Survey, check: str) -> Iterator[Result]:
    if survey.cluster.scheduler not in ("slurm", "none"):
        yield Result(check, "skip", (), f"This version cannot check {survey.cluster.scheduler}.")


def nodes(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    yield from _skip_others(survey, "scheduler.nodes")
    if cluster.scheduler != "slurm":
        return
    if isinstance(found := survey.slurm_nodes(), str):
        controllers = tuple(host.name for host in cluster.with_role("controller"))
        remedy = "Look at `journalctl -u slurmctld -u munge` on the controller."
        yield Result("scheduler.nodes", "fail", controllers, f"Slurm does not answer: {found}.", remedy=remedy)
        return
    queued = {host.name: host for name in cluster.partitions for host in survey.among(cluster.partition_hosts(name))}
    yield from folded({name: judge_node(found.get(name)) for name in queued})


def judge_node(node: slurm.Node | None) -> Result:
    if not node:
        return Result("scheduler.nodes", "fail", (), "Slurm has no such node in any partition.", remedy="Run `apply`.")
    if node.healthy:
        return Result("scheduler.nodes", "pass", (), "In service.")
    message = f"Slurm has it as {node.state}{f': {node.reason}' if node.reason else ''}."
    if node.state in ("drained", "draining", "maint"):
        remedy = "When it is mended, run `scontrol update NodeName=NAME State=RESUME`."
        return Result("scheduler.nodes", "warn", (), message, node.state, remedy=remedy)
    return Result("scheduler.nodes", "fail", (), message, node.state, remedy="Look at `journalctl -u slurmd` there.")


def idle_hosts(survey: Survey, found: Mapping[str, slurm.Node], partition: str) -> list[str]:
    hosts = survey.among(survey.cluster.partition_hosts(partition))
    return [host.name for host in hosts if (node := found.get(host.name)) and node.idle]


def job(survey: Survey) -> Iterator[Result]:
    yield from _skip_others(survey, "scheduler.job")
    for partition in survey.cluster.partitions if survey.cluster.scheduler == "slurm" else ():
        if not (members := survey.among(survey.cluster.partition_hosts(partition))):
            continue
        found, submit = survey.slurm_nodes(), survey.submit_host
        idle = [] if isinstance(found, str) else idle_hosts(survey, found, partition)
        if not idle or not submit:
            why = "Slurm does not answer" if isinstance(found, str) else "No node is idle"
            yield Result(
                "scheduler.job", "skip", tuple(h.name for h in members), f"{why}, so no job ran in {partition}."
            )
            continue
        user, batches = survey.user_on(submit), [idle]
        while True:
            scripts = [f"{slurm.srun(partition, batch)} {_REPORT}" for batch in batches]
            answers = survey.ask_many({submit.name: [survey.as_user(submit, s, 60) for s in scripts]})[submit.name]
            results = {h: judge_job(partition, user, h, a) for hs, a in zip(batches, answers, strict=True) for h in hs}
            if len(batches[0]) == 1 or all(result.status == "pass" for result in results.values()):
                break
            # One bad node fails the whole job. A job for each tells which.
            batches = [[host] for host in idle]
        yield from folded(results)


def judge_job(partition: str, user: str, host: str, answer: Output | Unknown) -> Result:
    if not isinstance(answer, Unknown) and not answer.code and f"ran {host} {user}" in answer.out.splitlines():
        return Result("scheduler.job", "pass", (), f"A job of {user} ran in {partition}.")
    remedy = f"Look at `journalctl -u slurmd -u munge` there, and check that {user} may use the partition."
    return Result(
        "scheduler.job", "fail", (), f"A job of {user} failed in {partition}: {reason(answer)}.", remedy=remedy
    )
