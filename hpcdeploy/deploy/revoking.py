"""Taking access back goes first, in a stage that nothing else can hold up."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpcdeploy.agent import logins
from hpcdeploy.agent.probe.system import Describe
from hpcdeploy.agent.schedulers.interface import Job
from hpcdeploy.deploy import compare
from hpcdeploy.deploy.changes import Pending, ResourceChange
from hpcdeploy.remote import packer
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state import grants, ownership
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import Command, File, Resource, User

COMPONENT = "users"


def ending_logins(
    cluster: Cluster, host: Host, user: str, jobs: Sequence[Job], only_connections: bool
) -> str:
    """A script. `jobs` are those that the scheduler has."""
    has_a_job = any(job.user == user and host.name in job.nodes for job in jobs)
    may_have_a_job = has_a_job or (not cluster.queue and host.has("compute"))
    call = f"end({user!r}, {only_connections}, {may_have_a_job})"
    script = shlex.join(["/usr/bin/python3", "-Ic", f"{packer.source(logins.__name__)}\n{call}"])
    if only_connections:
        return script
    return f"loginctl disable-linger {shlex.quote(user)} 2>/dev/null || true\n{script}"


def readable(part: Part, answers: Answers) -> Part:
    """The accounts and their files, as far as a host tells that cannot be read whole."""
    known = []
    for resource in part.resources:
        with contextlib.suppress(Unknown):
            if grants.holder(resource.id):
                answers[compare.question(resource)]
                known.append(resource)
    return replace(part, resources=tuple(known))


def split(
    cluster: Cluster, item: Pending, whole: Part, answers: Answers, jobs: Sequence[Job]
) -> tuple[Pending, Pending]:
    """What takes access back, and the rest. Either may have no change.

    `item` is what is pending of `whole`.
    """
    declared = {resource.id for resource in whole.resources}
    first: list[Resource] = []
    rest: list[Resource] = []
    for resource in item.part.resources:
        if resource.name == ownership.SUPERSEDING:
            rest.append(resource)
        elif resource.id not in declared:
            # A removal, or the bookkeeping around it. The record also goes before what it lists.
            first.append(resource)
            if resource.name == f"record {COMPONENT}":
                rest.append(resource)
        elif _loses_a_key(resource, answers):
            first.append(resource)
        else:
            rest.append(resource)
            if isinstance(resource, User):
                first += _expiring(resource, answers)
    changes = {r.id: item.changes[r.id] for r in first if r.id in item.changes}
    for command in first:
        if command.name.startswith("expire "):
            changes[command.id] = ResourceChange(COMPONENT, command.id, "update", "live", "")

    losers = {grants.holder(c.resource) for c in changes.values() if c.resource.kind != "expiry"}
    host = cluster.hosts[whole.host]
    for user in _logged_in(whole, losers, answers):
        script = ending_logins(cluster, host, user, jobs, only_connections=True)
        ending = Command(name=f"end the logins of {user}", guard="false", script=script)
        # Before the records forget what was taken, so that a killed run does it again.
        first.insert(_place_of_forgetting(first), ending)
        consequence = f"ends the open logins of {user}, who loses a key, a group or sudo"
        changes[ending.id] = ResourceChange(
            COMPONENT, ending.id, "update", "live", "", consequence=consequence
        )

    names = {resource.name for resource in first}
    return (
        Pending(
            replace(item.part, stage="access", resources=tuple(first)),
            changes,
            overwrites={path: digest for path, digest in item.overwrites.items() if path in names},
        ),
        replace(
            item,
            part=replace(item.part, resources=tuple(rest)),
            changes={key: change for key, change in item.changes.items() if key not in changes},
            overwrites={p: digest for p, digest in item.overwrites.items() if p not in names},
        ),
    )


def without_bookkeeping(item: Pending) -> Pending:
    resources = tuple(resource for resource in item.part.resources if resource.id in item.changes)
    return replace(item, part=replace(item.part, resources=resources))


def _place_of_forgetting(resources: list[Resource]) -> int:
    places = (index for index, r in enumerate(resources) if r.name.startswith("forget "))
    return next(places, len(resources))


def _loses_a_key(resource: Resource, answers: Answers) -> bool:
    if not isinstance(resource, File) or not resource.name.startswith(grants.keys_file("")):
        return False
    kept = (resource.content or b"").decode().split()
    lines = (answers[compare.question(resource)].text or "").splitlines()
    # A key's comment does not count.
    return any(word.startswith("AAAA") and word not in kept for word in " ".join(lines).split())


def _expiring(user: User, answers: Answers) -> Iterator[Command]:
    """An earlier date does not wait for the rest of the account, such as a new group."""
    account = answers[compare.question(user)].account
    if not account or not user.expiry_day:
        return
    if not account.expiry_day.isdecimal() or user.expiry_day < int(account.expiry_day):
        script = f"usermod --expiredate {user.expiry_day} {user.name}"
        yield Command(name=f"expire {user.name}", guard="false", script=script)


def _logged_in(part: Part, names: set[str | None], answers: Answers) -> Iterator[str]:
    """The login that is used to reach the host is left out."""
    others = names - {answers[Describe()].login}
    for user in (r for r in part.resources if isinstance(r, User) and r.name in others):
        if answers[compare.question(user)].is_logged_in:
            yield user.name
