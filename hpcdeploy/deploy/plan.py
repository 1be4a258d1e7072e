"""Compares the desired state with what the hosts have, in one round trip each.

It writes nothing on any host.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hpcdeploy.agent.healing.reasons import claimed_for
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Describe
from hpcdeploy.base.hostlist import natural
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy import compare, identity, migrations, releases, workload
from hpcdeploy.deploy.asking import Asking
from hpcdeploy.deploy.changes import Pending, Plan
from hpcdeploy.deploy.planner import Planner
from hpcdeploy.deploy.workload import Workload
from hpcdeploy.maintenance import away
from hpcdeploy.remote.ask import Answers, Round, ask, unreachable_problems
from hpcdeploy.remote.transport import REMEDIES
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import Secret


def make_plan(
    cluster: Cluster,
    parts: Sequence[Part],
    selected: Sequence[Host],
    adopt: Collection[str],
    also: Callable[[str], Iterable[Question[Any]]] = lambda host: (),
) -> Plan:
    """`parts` is the desired state of every host, and `selected` are those to plan for.

    `also` gives a host's further questions, which go in the same round trip.
    """
    controller = _controller_to_read(cluster, parts)
    by_host = _by_host(parts, selected, controller)
    asking = Asking()
    about = _about_hosts(cluster, parts, by_host, controller, also)
    looked = _look(cluster, asking, by_host, about, Round({}, {}))
    migration = migrations.Migration(cluster, by_host, looked.answers)
    if migration.parts:
        parts = [*parts, *migration.parts]
        by_host = _by_host(parts, selected, controller)
        about = {host: own + migration.questions(host) for host, own in about.items()}
        looked = _look(cluster, asking, by_host, about, looked)

    running = Workload(cluster, looked.answers)
    on_controller = looked.answers.get(controller or "")
    overview = away.overview_in(cluster, looked)
    known_out = away.may_be_silent(cluster, overview)
    plan = Planner(cluster, parts, adopt, on_controller, running, asking).plan(
        by_host, selected, looked, known_out
    )
    absent = away.away(cluster, overview, plan.excluded) & {host.name for host in selected}
    plan = replace(plan, overview=overview, away=frozenset(absent))
    # Whoever selects only such nodes expects them to be back.
    excused = absent if len(absent) < len(selected) else set()
    plan = plan.noting(*_unreached(cluster, looked.unreachable, excused))
    plan = _with_the_scheduler(cluster, plan, running, on_controller)
    if controller and controller not in {host.name for host in selected}:
        plan = _leaving_alone(plan, controller)
    plan = migration.finishing(identity.check(cluster, parts, adopt, plan))
    if controller and controller not in plan.excluded:
        plan = replace(plan, pending=tuple(map(_with_the_controller, plan.pending)))
    return releases.review(cluster, parts, {host.name for host in selected}, running, plan)


def _unreached(
    cluster: Cluster, unreachable: Mapping[str, str], excused: Collection[str]
) -> Iterator[Problem]:
    surprises = {name: why for name, why in unreachable.items() if name not in excused}
    yield from unreachable_problems(cluster, surprises)
    # Such as a node that was reinstalled, and has a new host key. It will not mend by itself.
    refusing = {
        name: why
        for name, why in unreachable.items()
        if name in excused and any(cue in why for cue in REMEDIES)
    }
    for problem in unreachable_problems(cluster, refusing):
        yield problem._replace(severity="warning")


def _secrets(parts: Sequence[Part]) -> set[Secret]:
    distinct = dict.fromkeys(part.resources for part in parts)
    return {resource for own in distinct for resource in own if isinstance(resource, Secret)}


def _controller_to_read(cluster: Cluster, parts: Sequence[Part]) -> str | None:
    """It has the secrets and knows where jobs run, so it is read even if it is not selected."""
    if cluster.controller and (cluster.spec.scheduler or _secrets(parts)):
        return cluster.controller.name
    return None


def _by_host(
    parts: Sequence[Part], selected: Sequence[Host], controller: str | None
) -> dict[str, list[Part]]:
    by_host: dict[str, list[Part]] = {host.name: [] for host in selected}
    for part in parts:
        if part.host in by_host:
            by_host[part.host].append(part)
    if controller and controller not in by_host:
        by_host[controller] = [
            part for part in parts if part.host == controller and part.stage == "controller"
        ]
    return by_host


def _look(
    cluster: Cluster,
    asking: Asking,
    by_host: Mapping[str, Sequence[Part]],
    about: Mapping[str, list[Question[Any]]],
    looked: Round,
) -> Round:
    """Adds to `looked`. A host is asked again only if it has further questions, as when it reads
    shared storage in place of one that was not reached.
    """
    while True:
        due = {}
        for host, own in asking.by_host(by_host, looked.unreachable).items():
            questions = about[host] + own
            answers = looked.answers.get(host)
            if not answers or not all(question in answers for question in questions):
                due[host] = questions
        more = ask(cluster, due)
        unreachable = looked.unreachable | more.unreachable
        reached = looked.answers | more.answers
        looked = Round({h: own for h, own in reached.items() if h not in unreachable}, unreachable)
        if not more.unreachable:
            return looked


def _about_hosts(
    cluster: Cluster,
    parts: Sequence[Part],
    by_host: Mapping[str, Sequence[Part]],
    controller: str | None,
    also: Callable[[str], Iterable[Question[Any]]],
) -> dict[str, list[Question[Any]]]:
    about_host: list[Question[Any]] = [
        Describe(),
        *identity.questions(cluster),
        migrations.question(cluster),
    ]
    questions: dict[str, list[Question[Any]]] = {
        host: [
            *about_host,
            *workload.questions(cluster, host),
            *setup_of(cluster).release_questions(cluster, cluster.hosts[host]),
            *also(host),
        ]
        for host in by_host
    }
    for keeper, own in away.questions(cluster).items():
        if keeper in questions:
            questions[keeper] += own
    if controller:
        questions[controller] += setup_of(cluster).questions(cluster)
        for secret in _secrets(parts):
            questions[controller] += compare.source_questions(secret)
    return questions


def _with_the_scheduler(
    cluster: Cluster, plan: Plan, running: Workload, controller: Answers | None
) -> Plan:
    setup = setup_of(cluster)
    plan = plan.refusing(*setup.refusals(cluster, controller))
    if running.nodes is None:
        return replace(
            plan,
            scheduler_was_silent=any(item.starts(setup.server_unit) for item in plan.pending),
            scheduler_state_is_missing=setup.has_no_state(cluster, controller),
        )
    return replace(
        plan,
        to_resume=tuple(sorted(claimed_for("apply", running.nodes) & plan.read, key=natural)),
        out_of_service=frozenset(name for name, node in running.nodes.items() if node.reason),
    )


def _leaving_alone(plan: Plan, host: str) -> Plan:
    """What the host lacks then holds back what depends on it."""
    others = tuple(item for item in plan.pending if item.part.host != host)
    if len(others) == len(plan.pending):
        return plan
    return replace(plan, pending=others, excluded=plan.excluded | {host})


def _with_the_controller(item: Pending) -> Pending:
    """A node whose key is not the controller's gets it before the scheduler there starts.

    The scheduler would take the node for dead, and end its jobs.
    """
    for resource in item.part.resources:
        if isinstance(resource, Secret) and item.changes[resource.id].action == "update":
            return replace(item, part=replace(item.part, stage="controller"))
    return item
