"""Brings what release 0.1.0 left on hosts into today's form.

A host is looked at until it has a mark, which it gets once nothing of that release is left.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.base.problems import Failure
from hpcdeploy.components.component import template
from hpcdeploy.deploy import compare, history, identity
from hpcdeploy.deploy.changes import Plan
from hpcdeploy.deploy.findings import Findings
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import grants
from hpcdeploy.state.parts import Part, state_folder
from hpcdeploy.state.resources import Block, Command, Resource, ResourceId, User

_COMPONENT = "upgrade"
# Each takes a round trip to read.
_PAST_STATES = 20


def _marking(cluster: Cluster) -> Command:
    folder = state_folder(cluster)
    return Command(
        name="mark the host as up to date",
        guard=f"test -e {folder}/migrated",
        script=f"umask 022; mkdir -p {folder}; touch {folder}/migrated",
    )


def _unmarking(cluster: Cluster) -> Command:
    path = f"{state_folder(cluster)}/migrated"
    return Command(name="forget the upgrade", guard=f"test ! -e {path}", script=f"rm -f {path}")


def question(cluster: Cluster) -> Run:
    return Run(_marking(cluster).guard)


def _people(parts: Sequence[Part]) -> Iterator[User]:
    return (r for part in parts for r in part.resources if isinstance(r, User) and r.home)


def _without_keys_files(
    resources: tuple[Resource, ...], ids: frozenset[ResourceId] | None
) -> list[User]:
    """The people whom release 0.1.0 made, by a host's records or else by the resources alone."""
    ids = frozenset(resource.id for resource in resources) if ids is None else ids
    return [
        user
        for user in resources
        if isinstance(user, User)
        and user.home
        and user.id in ids
        and ResourceId.of("file", grants.keys_file(user.name)) not in ids
    ]


class Migration:
    """Release 0.1.0 wrote the declared keys into each user's own authorized_keys.

    Those that the file no longer has are revoked there. The others go once every host reads them
    from outside the home, since hosts share homes.
    """

    def __init__(
        self,
        cluster: Cluster,
        by_host: Mapping[str, Sequence[Part]],
        answers: Mapping[str, Answers],
    ) -> None:
        self._cluster = cluster
        self._without_keys_files = cache(_without_keys_files)
        self._unmarked: list[str] = []
        self._rolled_back: list[str] = []
        self.parts: list[Part] = []
        self._clearing: dict[str, list[Command]] = {}
        for host, own in answers.items():
            with contextlib.suppress(Unknown):
                self._look_at(host, by_host[host], own)

    def _look_at(self, host: str, parts: Sequence[Part], answers: Answers) -> None:
        parts = [part for part in parts if part.section == "users"]
        if not any(_people(parts)):
            return
        if any(self._without_keys_files(part.resources, None) for part in parts):
            self._rolled_back.append(host)
        elif answers[question(self._cluster)].code:
            self._unmarked.append(host)
            if identity.own_records(self._cluster, answers):
                self._add(host, parts)

    def _add(self, host: str, parts: Sequence[Part]) -> None:
        contents = {r.name: getattr(r, "content", None) for part in parts for r in part.resources}
        revoking = []
        for user in _people(parts):
            declared = (contents[grants.keys_file(user.name)] or b"").decode().rstrip("\n")
            revoking.append(self._keeping_only(host, user, declared, "keys in the home of"))
        self.parts.append(Part(host, _COMPONENT, "users", "mounts", tuple(revoking)))
        self._clearing[host] = [
            self._keeping_only(host, user, "", "clear the old keys of") for user in _people(parts)
        ]

    def _keeping_only(self, host: str, user: User, keys: str, label: str) -> Command:
        assert user.home
        values = {"home": user.home, "uid": user.uid, "gid": user.gid, "keys": keys, "block": Block}
        return Command(
            name=f"{label} {user.name}",
            guard=template("old-keys.sh", **values, write=False),
            script=template("old-keys.sh", **values, write=True),
            storage=self._cluster.storage_of(self._cluster.hosts[host], user.home),
            isolated=True,
            remedy=(
                f"Let {user.name} write in {user.home}/.ssh, and apply again. "
                "Until then the key works."
            ),
        )

    def questions(self, host: str) -> list[Question[Any]]:
        return [compare.question(command) for command in self._clearing.get(host, ())]

    def finishing(self, plan: Plan) -> Plan:
        """Adds the bookkeeping."""
        managed = {name for name, host in self._cluster.hosts.items() if host.manages("users")}
        changing = any(item.part.section == "users" for item in plan.pending)
        all_read_the_new_keys = managed <= plan.read and not changing
        bookkeeping = {host: [_unmarking(self._cluster)] for host in self._rolled_back}
        for host in plan.read.intersection(self._unmarked):
            with contextlib.suppress(Unknown):
                answers = plan.looked.answers[host]
                clearing = self._clearing.get(host, [])
                left = [own for own in clearing if answers[compare.question(own)].code]
                if not left:
                    bookkeeping[host] = [_marking(self._cluster)]
                elif all_read_the_new_keys:
                    bookkeeping[host] = left
        return plan.with_bookkeeping(bookkeeping)


class UnrecordedGrants:
    """Release 0.1.0 recorded no groups and no ids of users. Only its history has them."""

    def __init__(self, cluster: Cluster, findings: Findings) -> None:
        self._cluster = cluster
        self._without_keys_files = cache(_without_keys_files)
        self._findings = findings

    def of(self, part: Part, owned: frozenset[ResourceId], answers: Answers) -> list[ResourceId]:
        found: list[ResourceId] = []
        for user in (
            self._without_keys_files(part.resources, owned) if part.section == "users" else ()
        ):
            if not (account := answers[compare.question(user)].account):
                continue
            past = [users[user.name] for users in self._past if user.name in users]
            now = replace(user, uid=account.uid, gid=account.gid)
            found += [number.id for then in (*past, now) for number in grants.numbers(then)]
            left = {group for then in past for group in then.groups} - set(user.groups)
            for group in sorted(left.intersection(account.groups)):
                if group in past[-1].groups:
                    found.append(grants.Membership(user.name, group).id)
                else:
                    # An admin may have given it again by hand since.
                    what = f"{user.name} is still in {group}, which an earlier file took away"
                    remedy = f"Unless that is meant, run `gpasswd -d {user.name} {group}` there."
                    self._findings.warn(part.host, "leftover-group", what, remedy)
        return found

    @cached_property
    def _past(self) -> list[dict[str, User]]:
        """The users of the latest states in the history, the oldest first."""
        try:
            entries = history.entries(self._cluster, [])
            latest = {entry.state: entry for entry in entries if entry.state}
            states = [
                history.state_of(self._cluster, entry)
                for entry in sorted(latest.values(), key=lambda entry: entry.id)[-_PAST_STATES:]
            ]
        except Failure:
            return []
        return [{user.name: user for user in _people(state.parts)} for state in states]
