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
from hpcdeploy.state.parts import STAGES, Part, state_folder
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
    answers: Mapping[str, Answers],
    adopt: Collection[str],
    plan: Plan,
) -> None:
    """Refuses hosts that are not this cluster's, and has the plan give the others its id."""
    # Without root, only the user's own prefix is written.
    if not cluster.spec.become or not lock_hosts(cluster):
        return
    controller = lock_hosts(cluster)[0]
    members = _memberships(cluster, answers)
    plan.refusals += _of_other_clusters(cluster, members)

    def also_ask(hosts: Iterable[str]) -> None:
        unasked = [host for host in hosts if host not in answers and host not in plan.unreachable]
        more = ask(cluster, dict.fromkeys(unasked, questions(cluster)))
        members.update(_memberships(cluster, more.answers))

    also_ask([controller])
    if controller not in members:
        return
    if not members[controller].cluster_id or plan.scheduler_state_is_missing:
        # It is new, or was reinstalled. Only the other hosts can tell, whatever --limit says.
        also_ask(name for name, host in cluster.hosts.items() if host.group.manage)
        _check_memory(cluster, parts, controller, members, adopt, plan)
    _check_ids(cluster, controller, members, plan)


def _check_ids(
    cluster: Cluster, controller: str, members: Mapping[str, _Membership], plan: Plan
) -> None:
    ids = {host: member.cluster_id for host, member in members.items() if member.cluster_id}
    if controller not in ids:
        plan.new_cluster_id = statistics.mode(ids.values()) if ids else uuid.uuid4().hex
    cluster_id = plan.new_cluster_id or ids[controller]
    if strangers := fold(host for host, own in ids.items() if own != cluster_id):
        message = (
            f"{strangers}: these hosts belong to another cluster that is named {cluster.name}."
        )
        remedy = (
            "Check their names and addresses. To take a host over, "
            f"retire it there with `roles: []`, and delete {id_file(cluster)} on it."
        )
        plan.refusals.append(Problem("other-cluster", message, remedy))
    _hand_out(cluster, cluster_id, members.keys() - ids.keys() - {controller}, plan)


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
) -> None:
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
    if nodes and is_blank:
        _refuse_new_scheduler(cluster, f"{controller} has no record of {nodes}", adopt, plan)
    elif nodes and plan.scheduler_state_is_missing:
        _refuse_new_scheduler(cluster, f"{controller} has no saved state of {nodes}", adopt, plan)
    elif is_blank and (known := fold(h for h, member in members.items() if member.cluster_id)):
        plan.consequences.append(
            f"starts a new history on {controller}, which has no record of {known}"
        )


def _refuse_new_scheduler(cluster: Cluster, lost: str, adopt: Collection[str], plan: Plan) -> None:
    if "scheduler" in adopt:
        plan.consequences.append(
            "starts the scheduler afresh, which ends the jobs that it has forgotten"
        )
        return
    message = (
        f"{lost}, which belong to a running cluster. "
        "A new scheduler would end their jobs, and lose the queue and the record of usage."
    )
    remedy = (
        f"First restore {state_folder(cluster)}, the scheduler's saved state and its database "
        "on the controller. To start afresh instead, pass `--adopt scheduler`."
    )
    plan.refusals.append(Problem("forgotten-nodes", message, remedy))


def _hand_out(cluster: Cluster, cluster_id: str, hosts: set[str], plan: Plan) -> None:
    """The id comes with a host's first change. The controller gets it with the history's entry."""
    path = id_file(cluster)
    command = Command(
        name="record the cluster's id",
        guard=f"grep -qsx {cluster_id} {path}",
        script=f"umask 022; mkdir -p {state_folder(cluster)}; echo {cluster_id} > {path}",
    )
    first: dict[str, int] = {}
    by_stage = sorted(enumerate(plan.pending), key=lambda pair: STAGES.index(pair[1].part.stage))
    for index, item in by_stage:
        if item.part.host in hosts:
            first.setdefault(item.part.host, index)
    for index in first.values():
        item = plan.pending[index]
        part = replace(item.part, resources=(command, *item.part.resources))
        plan.pending[index] = replace(item, part=part)
