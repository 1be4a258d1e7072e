"""Turns each host's answers into what is pending there, and into what is refused."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from hpcdeploy.agent.probe.system import Describe
from hpcdeploy.deploy import compare, identity, revoking
from hpcdeploy.deploy.access import Access
from hpcdeploy.deploy.asking import Asking
from hpcdeploy.deploy.changes import Pending, Plan
from hpcdeploy.deploy.costs import Costs, Due
from hpcdeploy.deploy.differences import Differences, overwrites
from hpcdeploy.deploy.findings import Finding, Findings
from hpcdeploy.deploy.host_state import HostState, Records, declared_in, records_in
from hpcdeploy.deploy.migrations import UnrecordedGrants
from hpcdeploy.deploy.records import DamagedRecord
from hpcdeploy.deploy.workload import Workload
from hpcdeploy.remote.ask import Answers, Round, Unknown
from hpcdeploy.spec import squash
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state import ownership
from hpcdeploy.state.parts import Part, state_folder
from hpcdeploy.state.resources import (
    Command,
    Package,
    Resource,
    ResourceId,
)


class _Leftovers(NamedTuple):
    """What a component's records list, and the file no longer declares."""

    gone: list[ResourceId]
    kept: list[ResourceId]
    # The script that takes a command back, by its id.
    undo: dict[str, str]
    # The paths of the records that list what goes.
    outdated: list[str]


class Planner:
    def __init__(
        self,
        cluster: Cluster,
        parts: Sequence[Part],
        adopt: Collection[str],
        controller: Answers | None,
        running: Workload,
        asking: Asking,
    ) -> None:
        self._asking = asking
        self._cluster = cluster
        self._running = running
        self._folder = state_folder(cluster)
        distinct = dict.fromkeys(part.resources for part in parts)
        self._shared = {resource.id for own in distinct for resource in own if resource.storage}
        self._order = {(part.host, part.component): index for index, part in enumerate(parts)}
        self._exports = squash.exports(cluster)
        self._findings = Findings()
        # Most hosts have the same records and accounts, which are then gone through once.
        self._records = cache(records_in)
        self._declared = cache(declared_in)
        self._undeclared = cache(self._find_undeclared)
        self._claim = cache(self._make_claim)
        self._access = Access(cluster, running.jobs, adopt, self._findings)
        self._costs = Costs(cluster, running, self._findings)
        self._differences = Differences(
            asking, adopt, controller, self._access, self._costs, self._findings
        )
        self._unrecorded = UnrecordedGrants(cluster, self._findings)

    def plan(
        self,
        by_host: Mapping[str, Sequence[Part]],
        selected: Sequence[Host],
        looked: Round,
        known_out: Collection[str] = (),
    ) -> Plan:
        pending: list[Pending] = []
        excluded = set(looked.unreachable)
        for name, answers in looked.answers.items():
            host = self._cluster.hosts[name]
            try:
                pending += self._of_host(host, by_host[name], answers)
            except Unknown as error:
                remedy = (
                    "Until it can be, only users' access is taken back there. "
                    "Look for a hung mount or a permission."
                )
                if isinstance(error, DamagedRecord):
                    remedy = error.remedy
                what = f"the state cannot be read: {error}"
                tell = self._findings.warn if name in known_out else self._findings.error
                tell(name, "unknown-state", what, remedy)
                excluded.add(name)
                with contextlib.suppress(Unknown):
                    pending += self._of_unreadable_host(host, by_host[name], answers)
        # Component by component: hosts that share a play must reach it in the same order.
        pending.sort(key=lambda item: self._order[item.part.host, item.part.component])
        plan = Plan(
            looked,
            tuple(pending),
            read=frozenset(host.name for host in selected if host.group.manage) - excluded,
            excluded=frozenset(excluded),
            problems=self._findings.problems,
            refusals=self._findings.refusals,
            not_applicable=dict(self._differences.not_applicable),
        )
        return plan.refusing(*self._access.refusals(plan))

    def _state(self, host: Host, parts: Sequence[Part], answers: Answers) -> HostState:
        records = self._records(*identity.own_records(self._cluster, answers).items())
        return HostState(
            host,
            answers,
            records,
            owned=records.owned,
            declared=self._declared(*(part.resources for part in parts)),
            unmounted=set(),
        )

    def _of_host(self, host: Host, parts: Sequence[Part], answers: Answers) -> list[Pending]:
        if refusal := self._unfit(host, answers):
            self._findings.refuse(host.name, *refusal)
            return []
        if not parts:
            return []
        state = self._state(host, parts, answers)
        return [item for part in parts for item in self._staged(state, part)]

    def _of_unreadable_host(
        self, host: Host, parts: Sequence[Part], answers: Answers
    ) -> list[Pending]:
        state = self._state(host, parts, answers)
        return [
            revoking.without_bookkeeping(item)
            for part in parts
            if part.component == revoking.COMPONENT
            for item in self._staged(state, revoking.readable(part, answers))
            if item.part.stage == "access"
        ]

    def _unfit(self, host: Host, answers: Answers) -> Finding | None:
        machine = answers[Describe()]
        system = host.group.system
        if not host.group.manage:
            return None
        if system and not system.is_release(machine.os_id, machine.os_version):
            what = f"runs {machine.os_id} {machine.os_version}, not {system.name}"
            return Finding("wrong-os", what, "Correct `os`.")
        if machine.arch != host.group.arch:
            what = f"is {machine.arch}, not {host.group.arch}"
            return Finding("wrong-arch", what, "Correct `arch`.")
        if problem := setup_of(self._cluster).unfit(self._cluster, host, machine):
            return Finding(problem.code, problem.message, problem.remedy)
        return None

    def _staged(self, state: HostState, part: Part) -> list[Pending]:
        if not (item := self._pending(state, part)):
            return []
        if part.component != revoking.COMPONENT:
            return [item]
        first, rest = revoking.split(self._cluster, item, part, state.answers, self._running.jobs)
        return [half for half in (first, rest) if half.changes]

    def _pending(self, state: HostState, part: Part) -> Pending | None:
        if unrecorded := self._unrecorded.of(part, state.owned, state.answers):
            state = replace(state, owned=state.owned.union(unrecorded))
        left = self._leftovers(state, part, unrecorded)
        taken = self._access.removals(state.host, part.component, left.gone, left.undo)
        removals = [Due(*removal) for removal in taken]
        differing = list(self._differences.of(state, part))
        visible = [
            due for due in differing if not compare.is_internal(due.resource, due.difference)
        ]
        if not removals and not visible:
            return None
        # The new record is written before the old ones go, and those go only after what they list.
        resources = [due.resource for due in removals]
        if claim := self._claim(part.component, part.resources, tuple(left.kept)):
            resources.append(claim)
        if left.gone:
            resources.append(ownership.forget(left.outdated, self._folder, left.gone))
        elif claim and (superseded := self._superseded(state, part, claim)):
            resources.append(ownership.supersede(superseded))
        resources += _to_apply(part, [due.resource for due in differing])
        return replace(
            self._costs.pending(part, [*removals, *visible], state.answers),
            part=replace(part, resources=tuple(resources)),
            overwrites=overwrites(state, differing),
        )

    def _make_claim(
        self, component: str, resources: tuple[Resource, ...], kept: tuple[str, ...]
    ) -> Command | None:
        return ownership.claim(component, resources, self._folder, kept)

    def _superseded(self, state: HostState, part: Part, claim: Command) -> list[str]:
        """Each record of users lists them all, so old ones must not pile up."""
        if not self._asking.of(part).bundles:
            return []
        own = (record for record in state.records.each if record.component == part.component)
        return [record.path for record in own if record.path not in claim.guard]

    def _find_undeclared(
        self, records: Records, component: str, declared: frozenset[ResourceId]
    ) -> list[ResourceId]:
        own = (record for record in records.each if record.component == component)
        listed = (id for record in own for id in reversed(record.resources))
        return [id for id in listed if id not in declared and id not in self._shared]

    def _leftovers(
        self, state: HostState, part: Part, unrecorded: Sequence[ResourceId]
    ) -> _Leftovers:
        listed = self._undeclared(state.records, part.component, state.declared)
        undeclared = dict.fromkeys(
            [*listed, *(id for id in unrecorded if id not in state.declared)]
        )
        if not undeclared:
            return _Leftovers(gone=[], kept=[], undo={}, outdated=[])
        records = [record for record in state.records.each if record.component == part.component]
        gone = [id for id in undeclared if self._may_remove(state, part, id)]
        return _Leftovers(
            gone=sorted(gone, key=lambda id: id.kind != "service"),
            kept=sorted(set(undeclared) - set(gone)),
            undo={id: script for record in records for id, script in record.undo.items()},
            outdated=[own.path for own in records if gone and set(gone) & set(own.resources)],
        )

    def _may_remove(self, state: HostState, part: Part, resource_id: ResourceId) -> bool:
        host = state.host
        if resource_id.kind == "file":
            # A host may once have written a file where its root is now squashed.
            export = self._exports.get(self._cluster.storage_of(host, resource_id.name) or "")
            if export and export.writer(host, part.section) is not host:
                return False
        if not ownership.can_remove(resource_id) or ownership.may_be_called(part, resource_id):
            return False
        return self._access.may_take(host, resource_id, state.answers)


def _to_apply(part: Part, differing: Sequence[Resource]) -> Iterator[Resource]:
    """Those that differ, and after a package those that have to be looked at again."""
    by_id = {resource.id: resource for resource in differing}
    installs = False
    for resource in part.resources:
        if resource.id in by_id:
            yield by_id[resource.id]
            installs |= isinstance(resource, Package)
        elif installs and compare.may_be_undone_by_packages(resource):
            yield resource
