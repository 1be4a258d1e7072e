"""A plan in the admin's words: what changes on which hosts, and what that costs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.operations.changes import Change, count
from hpcdeploy.state import grants, ownership, words
from hpcdeploy.state.resources import ResourceId

# In one list of the overview. The lists of what a plan costs are never cut.
_MOST_NAMES = 5
_MOST_PATHS = 2
_ORDER = ("remove", "install", "add", "set", "create", "write", "set up")
_FILES = ("file", "secret", "block")


class HostGroup(NamedTuple):
    hosts: str
    # What is done there, by topic.
    work: dict[str, str]


def overview(changes: Sequence[Change]) -> list[HostGroup]:
    """The largest group of hosts comes first."""
    hosts_of: dict[tuple[str, words.Phrase], set[str]] = {}
    for change in [own for own in changes if not _is_empty_key_file(own)] or changes:
        is_new = change.action == "create" or change.diff == "not running"
        whole = words.WHOLE.get(change.component) if is_new else None
        key = (words.topic(change.component), whole or phrase(change))
        hosts_of.setdefault(key, set()).update(change.hosts)
    groups: dict[frozenset[str], dict[str, list[words.Phrase]]] = {}
    for (topic, own), hosts in hosts_of.items():
        groups.setdefault(frozenset(hosts), {}).setdefault(topic, []).append(own)
    return [
        HostGroup(fold(hosts), {topic: _sentence(own) for topic, own in groups[hosts].items()})
        for hosts in sorted(groups, key=len, reverse=True)
    ]


def _is_empty_key_file(change: Change) -> bool:
    is_key_file = ResourceId(change.resource).name.startswith(grants.keys_file(""))
    return is_key_file and change.action == "create" and "\n+" not in change.diff


def phrase(change: Change) -> words.Phrase:
    resource = ResourceId(change.resource)
    thing = words.thing(resource)
    if change.action == "remove":
        return words.Phrase("remove", thing)
    match resource.kind:
        case "package":
            return words.Phrase("install", resource.name)
        case "command":
            return words.of_command(resource.name)
        case "service":
            return words.Phrase(_service_verb(change), resource.name)
        case "block":
            return words.Phrase("write", resource.name)
        case "file" | "secret":
            return words.Phrase("write", thing)
        case "folder":
            return words.Phrase("create" if change.action == "create" else "change", thing)
    return words.Phrase("add" if change.action == "create" else "change", thing)


def _service_verb(change: Change) -> str:
    if change.diff == "not running":
        return "start"
    is_daemon = not change.resource.endswith(ownership.TRIGGERS)
    return "reload" if change.cost == "live" and is_daemon else "restart"


def _sentence(phrases: Sequence[words.Phrase]) -> str:
    by_verb: dict[str, list[str]] = {}
    # A folder is made for what goes into it.
    notable = [
        own for own in phrases if own.verb != "create" or not own.thing.startswith("the folder ")
    ]
    for own in notable or phrases:
        by_verb.setdefault(own.verb, []).append(own.thing)
    paths = [thing for thing in by_verb.get("write", ()) if thing.startswith("/")]
    if len(paths) > _MOST_PATHS or (len(paths) > 1 and len(by_verb) > 1):
        others = [thing for thing in by_verb["write"] if not thing.startswith("/")]
        by_verb["write"] = [count(len(paths), "file"), *others]
    verbs = sorted(by_verb, key=lambda verb: _ORDER.index(verb) if verb in _ORDER else len(_ORDER))
    return "; ".join(f"{verb} {words.joined(by_verb[verb], _MOST_NAMES)}" for verb in verbs)


def costs(changes: Sequence[Change], consequences: Sequence[str] = ()) -> list[str]:
    """All that drains, reboots, removes or has another consequence. Each goes on from "It"."""
    said = list(dict.fromkeys([*consequences, *(c.consequence for c in changes if c.consequence)]))
    if draining := [change for change in changes if change.drains]:
        hosts = fold({host for change in draining for host in change.drains})
        why = words.things((change.resource for change in draining), _MOST_PATHS)
        said.append(f"drains {hosts}, to change {why}")
    if rebooting := [change for change in changes if change.cost == "reboot"]:
        hosts = fold({host for change in rebooting for host in change.hosts})
        why = words.things((change.resource for change in rebooting), _MOST_PATHS)
        said.append(f"reboots {hosts}, for {why}")
    for waits, verb in ((True, "waits for"), (False, "would disturb")):
        jobs = {job for c in changes if bool(c.drains) == waits for job in c.jobs}
        if jobs:
            said.append(f"{verb} {job_list(sorted(jobs, key=natural))}")
    return said + _by_hosts("removes", (c for c in changes if c.action == "remove"))


def overwrites_and_grants(changes: Sequence[Change]) -> list[str]:
    """What is always shown, though `apply` does not ask about it. Each goes on from "It"."""
    said = _by_hosts("overwrites", (change for change in changes if change.overwrites))
    hosts_of: dict[tuple[str, str], set[str]] = {}
    for change in changes:
        for grant in _grants(change) if change.action != "remove" else ():
            hosts_of.setdefault(grant, set()).update(change.hosts)
    alike: dict[tuple[str, frozenset[str]], list[str]] = {}
    for (what, user), hosts in hosts_of.items():
        alike.setdefault((what, frozenset(hosts)), []).append(user)
    for (what, where), users in alike.items():
        start = f"gives {words.listing(users)} {what}" if any(users) else what
        said.append(f"{start} on {fold(where)}")
    return said


def _by_hosts(verb: str, changes: Iterable[Change]) -> list[str]:
    return words.by_hosts(verb, ((own.resource, host) for own in changes for host in own.hosts))


def _grants(change: Change) -> Iterator[tuple[str, str]]:
    """What is given, and to which user. Without a user, what is done."""
    resource = ResourceId(change.resource)
    user = grants.holder(resource)
    lines = change.diff.splitlines()
    if user and resource.kind == "user":
        if change.action == "create" and change.component == "users":
            yield "an account", user
        for verb, _, value in (line.partition(" ") for line in lines):
            if verb == "join":
                yield f"the group {value}", user
            elif verb == "expires":
                yield f"access until {value}", user
    elif user and resource.name == grants.keys_file(user):
        if any(line.startswith(("+", "new content")) for line in lines):
            yield "a new SSH key", user
    elif user:
        yield "sudo", user
    elif change.component == "directory" and resource.kind in _FILES:
        yield "sets which users of the directory may log in", ""
    elif change.component == "firewall":
        yield "opens ports in the firewall", ""
    elif resource.kind in _FILES and resource.name.startswith("/etc/exports"):
        yield "sets which hosts may mount the NFS exports", ""
    elif resource.kind in _FILES and (
        resource.name.startswith("/etc/sudoers") or "authorized_keys" in resource.name
    ):
        yield f"gives the access that {resource.name} grants", ""
