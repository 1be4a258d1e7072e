"""The scheduler has its nodes in service, and a job can run in every partition."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from hpcdeploy.agent.healing.questions import Offenders
from hpcdeploy.agent.health.result import Result, failed, folded, not_judged, passed, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.probe.system import Running
from hpcdeploy.agent.schedulers.interface import Node, Scheduler
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Fact, Survey, text_of
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.lock_hosts import lock_hosts
from hpcdeploy.state.parts import state_folder

DAEMONS = Fact(
    "scheduler.daemons",
    Running(tuple(sorted(scheduler.node_daemon for scheduler in SCHEDULERS.values()))),
    lambda host: host.has("compute"),
)


def recorded_nodes(survey: Survey) -> dict[str, Node] | str:
    answers = survey.evidence.answers(
        "scheduler.nodes", Output, [""], lambda _: {"": survey.ask_scheduler()}
    )
    return survey.read_nodes(answers[""])


def queued(survey: Survey) -> list[Host]:
    cluster = survey.cluster
    members = {host for name in cluster.partitions for host in cluster.partition_hosts(name)}
    return [host for host in survey.hosts if host in members]


def closed_partitions(survey: Survey) -> dict[str, str]:
    """The state of each."""
    if not survey.submit_host or not survey.evidence.can_give("scheduler.partitions"):
        return {}
    question = {survey.submit_host.name: survey.scheduler.closed_partitions}
    (answer,) = survey.recorded("scheduler.partitions", question).values()
    rows = (line.split() for line in text_of(answer).splitlines())
    return {row[0]: row[1] for row in rows if len(row) == 2}


def _without_daemon(survey: Survey) -> set[str]:
    """The scheduler takes minutes to miss one. Only root is sure to see all processes."""
    if not survey.cluster.spec.become or not survey.evidence.can_give(DAEMONS.name):
        return set()
    return {
        name
        for name, running in survey.fact(DAEMONS).items()
        if not isinstance(running, Unknown) and survey.scheduler.node_daemon not in running
    }


@check(
    "scheduler.nodes",
    "The scheduler has the node in service, and its daemon runs. A drained node is a warning",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
    facts=[DAEMONS],
)
def nodes(survey: Survey) -> Iterator[Result]:
    if not (scheduler := survey.cluster.queue):
        return
    if isinstance(found := recorded_nodes(survey), str):
        controllers = tuple(host.name for host in survey.cluster.with_role("controller"))
        message = f"{scheduler.title} does not answer: {found}."
        remedy = f"Look at {scheduler.server_log} on the controller."
        yield failed(message, hosts=controllers, remedy=remedy, pinned=False)
        return
    results = {host.name: judge_node(found.get(host.name), scheduler) for host in queued(survey)}
    for name in _without_daemon(survey) & results.keys() & found.keys():
        if found[name].answers:
            survey.unfit[name] = f"{scheduler.node_daemon} is not running"
            remedy = f"Look at {scheduler.node_log} there. `apply` starts it again."
            message = f"{survey.unfit[name]}."
            results[name] = failed(message, remedy=remedy)
    for result in folded(results):
        if result.status == "warn":
            command = f"hpcdeploy node resume {survey.cluster.document.path} '{fold(result.hosts)}'"
            result = replace(result, remedy=f"When it is mended, run `{command}`.")
        yield result


def judge_node(node: Node | None, scheduler: Scheduler) -> Result:
    if not node:
        message = f"{scheduler.title} has no such node in any partition."
        return failed(message, remedy="Run `apply`.")
    if node.healthy:
        return passed("In service.")
    reason = f": {node.reason.rstrip('.')}" if node.reason else ""
    message = f"{scheduler.title} has it as {node.state}{reason}."
    if node.state.rstrip("$") in ("drained", "draining", "maint"):
        return warned(message, measured=node.state)
    remedy = f"Look at {scheduler.node_log} there."
    return failed(message, measured=node.state, remedy=remedy)


@check(
    "scheduler.partitions",
    "Each partition is up, and has a node in service",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def partitions(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    if not cluster.queue or isinstance(found := recorded_nodes(survey), str):
        return
    closed = closed_partitions(survey)
    for name in cluster.partitions:
        members = cluster.partition_hosts(name)
        if tested := tuple(host.name for host in survey.among(members)):
            own = {h.name: found[h.name] for h in members if h.name in found}
            result = judge_partition(name, closed.get(name), own, cluster.queue)
            yield replace(result, hosts=tested, pinned=False)


def judge_partition(
    name: str, closed: str | None, nodes: Mapping[str, Node], scheduler: Scheduler
) -> Result:
    if closed:
        message = f"No new job can run in {name}, which is {closed}."
        remedy = f"Open it with `{scheduler.open_by_hand.format(name)}`."
        return failed(message, remedy=remedy)
    if not any(node.healthy for node in nodes.values()):
        message = f"No job can run in {name}: all its nodes are out of service."
        remedy = "Mend what `scheduler.nodes` names."
        return failed(message, remedy=remedy)
    return passed(f"{name} takes jobs.")


@check(
    "host.faults",
    "The node is no [repeat offender](operating.md#healing). A warning",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
)
def faults(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    controllers = [host for host in lock_hosts(cluster)[:1] if host in survey.machines]
    if not cluster.queue or not controllers or not survey.evidence.can_give("host.faults"):
        return
    (counts,) = survey.recorded(
        "host.faults", {controllers[0]: Offenders(state_folder(cluster))}
    ).values()
    if isinstance(counts, Unknown):
        yield not_judged(f"The nodes' history cannot be read: {counts}.")
        return
    remedy = "Look at `hpcdeploy node history`, and have it repaired."
    yield from folded(
        {
            host.name: warned(f"A repeat offender: {count} faults in a week.", remedy=remedy)
            if (count := counts.get(host.name))
            else passed("No repeat offender.")
            for host in queued(survey)
        }
    )
