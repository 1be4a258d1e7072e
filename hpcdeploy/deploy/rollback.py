"""Which earlier state to go back to, and what going back cannot undo."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.deploy import history
from hpcdeploy.deploy.history import Entry
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.spec import loader
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import words
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import Command, Package, Playbook, Resource


@dataclass(frozen=True)
class Earlier:
    entry: Entry
    stored: Snapshot
    cluster: Cluster
    parts: list[Part]
    not_undone: list[str]


def target(entries: Sequence[Entry], wanted: int | None) -> Entry:
    """By default, the last complete state that is not the latest one."""
    states = {entry.id: entry for entry in entries if entry.state}
    latest = next(reversed(states.values()), None)
    if wanted is None and latest and latest.command == "rollback" and not latest.succeeded:
        wanted = latest.restores
    if wanted is not None and wanted not in states:
        message = f"The history has no entry {wanted} that holds a state."
        raise BadInput(Problem("usage", message, "`hpcdeploy history` lists them.", path="--to"))
    if wanted is not None:
        return states[wanted]
    for entry in reversed(states.values()):
        if latest and entry.complete and entry.state != latest.state:
            return entry
    remedy = "`hpcdeploy history` lists the entries, and --to takes one that is not complete."
    raise BadInput(
        Problem("no-history", "The history has no complete state before the latest.", remedy)
    )


def earlier(cluster: Cluster, entries: Sequence[Entry], wanted: int | None) -> Earlier:
    entry = target(entries, wanted)
    stored = history.state_of(cluster, entry)
    then = as_reached_today(stored.file, cluster)
    since = [other for other in entries if other.id > entry.id]
    distinct = {other.state: other for other in since if other.state not in (None, entry.state)}
    states = [history.state_of(cluster, other) for other in distinct.values()]
    later = [part for state in states for part in state.parts]

    parts = {(part.host, part.component): _without_playbooks(part) for part in stored.parts}
    for part in later:
        # A section that the file did not have yet is emptied, where `apply` would leave it alone.
        # Not so the scheduler, but for the rule on logins, which release 0.1.0 did not have: with
        # that release's slurm.conf it would keep out even the owner of a job.
        is_of_logins = part.component == "node_access" and (part.host, "slurm") in parts
        if (
            part.host in then.hosts
            and then.hosts[part.host].manages(part.section)
            and (part.section != "scheduler" or is_of_logins)
        ):
            parts.setdefault((part.host, part.component), replace(part, resources=()))
    allowed = [
        p
        for p in parts.values()
        if p.host not in cluster.hosts or cluster.hosts[p.host].manages(p.section)
    ]
    notes = _not_undone(then, allowed, later)
    deleted = {
        name
        for state in states
        for name in _accounts(then) - _accounts(as_reached_today(state.file, cluster))
    }
    notes += [
        f"the account {name} has no usage from before its deletion" for name in sorted(deleted)
    ]
    if any(other.command == "rotate-key" for other in since):
        notes.append("the munge key stays the newest")
    return Earlier(entry, stored, then, allowed, notes)


def _accounts(cluster: Cluster) -> set[str]:
    return set(cluster.spec.scheduler.accounts) if cluster.spec.scheduler else set()


def as_reached_today(text: str, now: Cluster) -> Cluster:
    """Logins, keys and jump hosts are those of whoever runs this."""
    then = loader.load_unchecked(now.document.path, text)
    spec, network = then.spec, {"network": then.spec.ssh.network}
    groups = {
        name: group.model_copy(update={"ssh": now.spec.nodes[name].ssh})
        if name in now.spec.nodes
        else group
        for name, group in spec.nodes.items()
    }
    today = {
        "ssh": now.spec.ssh.model_copy(update=network),
        "connection": now.spec.connection,
        "nodes": groups,
    }
    return Cluster(spec.model_copy(update=today), then.document, now.connection == "lab")


def _lasts(resource: Resource) -> bool:
    return isinstance(resource, Package) or (isinstance(resource, Command) and not resource.undo)


def _without_playbooks(part: Part) -> Part:
    """The history does not hold them, and today's are not those of that time."""
    return replace(
        part,
        resources=tuple(r for r in part.resources if not isinstance(r, Playbook)),
    )


def _not_undone(then: Cluster, parts: Sequence[Part], later: Sequence[Part]) -> list[str]:
    wanted = {
        (part.host, part.component): {resource.id for resource in part.resources} for part in parts
    }
    notes: dict[str, set[str]] = {}
    for part in later:
        if part.host not in then.hosts:
            left = ["everything stays, because the earlier file does not have the host"]
        elif (ids := wanted.get((part.host, part.component))) is None:
            left = [f"the section `{part.section}` stays as it is"] if part.resources else []
        else:
            lasting = (r for r in part.resources if _lasts(r) and r.id not in ids)
            left = [f"{words.thing(resource.id)} stays" for resource in lasting]
        for note in left:
            notes.setdefault(note, set()).add(part.host)
    return [f"{fold(hosts)}: {note}" for note, hosts in notes.items()]
