"""Hosts know whose they are.

A host keeps its records in a folder with the cluster's name, beside a random id that it got from
the controller. The id tells two clusters of one name apart, and shows when the controller has lost
its own.
"""

import contextlib
import posixpath
import re
import statistics
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hpcdeploy.agent.probe.system import ReadFiles
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy.changes import Plan
from hpcdeploy.remote.ask import Answers, Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import ownership
from hpcdeploy.state.lock_hosts import lock_hosts
from hpcdeploy.state.parts import Part, state_folder
from hpcdeploy.state.resources import Command


@dataclass(frozen=True)
class _Membership:
    # The names of the clusters that have changed the host.
    clusters: frozenset[str]
    # Those of this cluster's components that it has a record of.
    components: frozenset[str]
    cluster_id: str | None


def id_file(cluster: Cluster) -> str:
    return f"{state_folder(cluster)}/id"


def questions(cluster: Cluster) -> tuple[ReadFiles, ReadFiles]:
    """For the ownership records of every cluster, and for this one's id."""
    any_cluster = f"{posixpath.dirname(state_folder(cluster))}/*"
    return ReadFiles(ownership.records_pattern(any_cluster)), ReadFiles(id_file(cluster))


def own_records(cluster: Cluster, answers: Answers) -> dict[str, str]:
    found = answers[questions(cluster)[0]]
    return {path: text for path, text in found.items() if _owner(path) == cluster.name}


def _owner(record_path: str) -> str:
    return record_path.split("/")[-3]


def _memberships(cluster: Cluster, answers: Mapping[str, Answers]) -> dict[str, _Membership]:
    records, ids = questions(cluster)
    found = {}
    for host, own in answers.items():
        # The plan leaves a host alone whose state cannot be read.
        with contextlib.suppress(Unknown):
            if cluster.hosts[host].group.manage:
                text = "".join(own[ids].values()).strip()
                found[host] = _Membership(
                    clusters=frozenset(map(_owner, own[records])),
                    components=frozenset(map(ownership.component_of, own_records(cluster, own))),
                    cluster_id=text if re.fullmatch("[0-9a-f]{32}", text) else None,
                )
    return found


def check(
    cluster: Cluster,
    parts: Sequence[Part],
    adopt: Collection[str],
    plan: Plan,
) -> Plan:
    """Refuses hosts that are not this cluster's, and has the plan give the others its id."""
    # Without root, only the user's own prefix is written.
    if not cluster.spec.become or not lock_hosts(cluster):
        return plan
    controller = lock_hosts(cluster)[0]
    answers = plan.looked.answers
    members = _memberships(cluster, answers)
    plan = plan.refusing(*_of_other_clusters(cluster, members))
    tried = {*answers, *plan.unreachable}

    def also_ask(hosts: Iterable[str]) -> None:
        unasked = [host for host in hosts if host not in tried]
        more = ask(cluster, dict.fromkeys(unasked, questions(cluster)))
        members.update(_memberships(cluster, more.answers))

    also_ask([controller])
    if controller not in members:
        return plan
    if not members[controller].cluster_id or plan.scheduler_state_is_missing:
        # It is new, or was reinstalled. Only the other hosts can tell, whatever --limit says.
        also_ask(name for name, host in cluster.hosts.items() if host.group.manage)
        plan = _check_memory(cluster, parts, controller, members, adopt, plan)
    return _check_ids(cluster, controller, members, plan)


def _check_ids(
    cluster: Cluster, controller: str, members: Mapping[str, _Membership], plan: Plan
) -> Plan:
    ids = {host: member.cluster_id for host, member in members.items() if member.cluster_id}
    if controller in ids:
        cluster_id = ids[controller]
    else:
        cluster_id = statistics.mode(ids.values()) if ids else uuid.uuid4().hex
        plan = replace(plan, new_cluster_id=cluster_id)
    if strangers := fold(host for host, own in ids.items() if own != cluster_id):
        message = (
            f"{strangers}: these hosts belong to another cluster that is named {cluster.name}."
        )
        remedy = (
            "Check their names and addresses. To take a host over, "
            f"retire it there with `roles: []`, and delete {id_file(cluster)} on it."
        )
        plan = plan.refusing(Problem("other-cluster", message, remedy))
    # The controller gets it with the history's entry.
    lacking = members.keys() - ids.keys() - {controller}
    return plan.with_bookkeeping(dict.fromkeys(lacking, (_recording(cluster, cluster_id),)))


def _of_other_clusters(cluster: Cluster, members: Mapping[str, _Membership]) -> Iterator[Problem]:
    by_owner = defaultdict(list)
    for host, member in members.items():
        if member.clusters and cluster.name not in member.clusters:
            by_owner[min(member.clusters)].append(host)
    for owner, hosts in by_owner.items():
        message = f"{fold(hosts)}: these hosts belong to the cluster {owner}, not {cluster.name}."
        folder = f"{posixpath.dirname(state_folder(cluster))}/{owner}"
        remedy = (
            f"A cluster cannot be renamed: if this is its file, write `name: {owner}`. "
            "To take a host over, retire it there with `roles: []`, "
            f"and move {folder} on the host to another folder."
        )
        yield cluster.document.problem(("name",), "other-cluster", message, remedy)


def _check_memory(
    cluster: Cluster,
    parts: Sequence[Part],
    controller: str,
    members: Mapping[str, _Membership],
    adopt: Collection[str],
    plan: Plan,
) -> Plan:
    """Whether the controller has forgotten hosts that remember it."""
    own = members[controller]
    is_blank = not own.cluster_id and cluster.name not in own.clusters
    # A host gets these only after the controller has a scheduler that runs.
    of_nodes = {part.component for part in parts if part.stage == "nodes"}
    nodes = fold(
        host
        for host, member in members.items()
        if host != controller and member.components & of_nodes
    )
    if nodes and (is_blank or plan.scheduler_state_is_missing):
        lost = f"{controller} has no {'record' if is_blank else 'saved state'} of {nodes}"
        return _refuse_new_scheduler(cluster, lost, adopt, plan)
    if is_blank and (known := fold(host for host, member in members.items() if member.cluster_id)):
        return plan.asking(f"starts a new history on {controller}, which has no record of {known}")
    return plan


def _refuse_new_scheduler(cluster: Cluster, lost: str, adopt: Collection[str], plan: Plan) -> Plan:
    if "scheduler" in adopt:
        return plan.asking("starts the scheduler afresh, which ends the jobs that it has forgotten")
    message = (
        f"{lost}, which belong to a running cluster. "
        "A new scheduler would end their jobs, and lose the queue and the record of usage."
    )
    remedy = (
        "Run `hpcdeploy restore` with the last backup. "
        "To start afresh instead, pass `--adopt scheduler`."
    )
    return plan.refusing(Problem("forgotten-nodes", message, remedy))


def _recording(cluster: Cluster, cluster_id: str) -> Command:
    path = id_file(cluster)
    return Command(
        name="record the cluster's id",
        guard=f"test -e {path} && grep -qsx {cluster_id} {path}",
        script=f"umask 022; mkdir -p {state_folder(cluster)}; echo {cluster_id} > {path}",
    )
