"""Compares the desired state with what the hosts have, in one round trip each.

It writes nothing on any host.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from hpcdeploy.agent.health import policy
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Describe
from hpcdeploy.base.hostlist import natural
from hpcdeploy.deploy import compare, identity, workload
from hpcdeploy.deploy.changes import Pending, Plan
from hpcdeploy.deploy.planner import Planner
from hpcdeploy.deploy.workload import Workload
from hpcdeploy.maintenance.drains import drained_for
from hpcdeploy.remote.ask import ask, unreachable_problems
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import (
    Secret,
)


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
    by_host: dict[str, list[Part]] = {host.name: [] for host in selected}
    # The controller is always read: it has the secrets, and knows where jobs run.
    secrets = {r for part in parts for r in part.resources if isinstance(r, Secret)}
    controller = (
        cluster.controller.name
        if cluster.controller and (cluster.spec.scheduler or secrets)
        else None
    )
    outsider = controller if controller not in by_host else None
    by_host |= {outsider: []} if outsider else {}
    for part in parts:
        if part.host in by_host and (part.host != outsider or part.stage == "controller"):
            by_host[part.host].append(part)

    setup = setup_of(cluster)
    about_host: list[Question[Any]] = [Describe(), *identity.questions(cluster)]
    questions: dict[str, list[Question[Any]]] = {
        host: [*about_host, *(compare.question(r) for part in own for r in part.resources)]
        for host, own in by_host.items()
    }
    for host, own_questions in questions.items():
        own_questions += [*workload.questions(cluster, host), *also(host)]
    if controller:
        questions[controller] += [
            *setup.questions(cluster),
            *(q for s in secrets for q in compare.source_questions(s)),
        ]
    looked = ask(cluster, questions)

    running = Workload(cluster, looked.answers)
    planner = Planner(cluster, parts, adopt, looked.answers.get(controller or ""), running)
    for host, answers in looked.answers.items():
        planner.add(cluster.hosts[host], by_host[host], answers)
    plan = planner.finish()
    plan.looked = looked
    # Component by component, as `parts` is: hosts that share a play must reach it in the same
    # order.
    order = {(part.host, part.component): index for index, part in enumerate(parts)}
    plan.pending.sort(key=lambda item: order[item.part.host, item.part.component])
    plan.unreachable = list(looked.unreachable)
    plan.excluded |= set(looked.unreachable)
    plan.problems += unreachable_problems(cluster, looked.unreachable)
    plan.refusals += setup.refusals(cluster, looked.answers.get(controller or ""))
    plan.read = {host.name for host in selected if host.group.manage} - plan.excluded
    plan.refusals += planner.access.refusals(plan)
    plan.to_resume = sorted(drained_for(policy.APPLY, running.nodes) & plan.read, key=natural)
    plan.scheduler_was_silent = running.nodes is None and any(
        f"service:{setup.server_unit}" in i.changes for i in plan.pending
    )
    plan.down_by_hand = {
        name: node.reason
        for name, node in (running.nodes or {}).items()
        if plan.pending and not node.drained and not policy.may_drain(node)
    }
    if outsider:
        if any(item.part.host == outsider for item in plan.pending):
            plan.excluded.add(outsider)
        plan.pending = [item for item in plan.pending if item.part.host != outsider]
    on_controller = looked.answers.get(controller or "")
    plan.scheduler_state_is_missing = running.nodes is None and setup.has_no_state(
        cluster, on_controller
    )
    identity.check(cluster, parts, looked.answers, adopt, plan)
    if controller and controller not in plan.excluded:
        plan.pending = [_with_the_controller(item) for item in plan.pending]
    return plan


def _with_the_controller(item: Pending) -> Pending:
    """A node whose key is not the controller's gets it before the scheduler there starts.

    The scheduler would take the node for dead, and end its jobs.
    """
    for resource in item.part.resources:
        if isinstance(resource, Secret) and item.changes[resource.id].action == "update":
            return replace(item, part=replace(item.part, stage="controller"))
    return item
