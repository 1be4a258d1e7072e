"""Turns one host's answers into what is pending there, and into what is refused."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from hpcdeploy.agent.probe.system import Describe
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy import compare, identity, revoking
from hpcdeploy.deploy.access import Access
from hpcdeploy.deploy.changes import Pending, Plan, ResourceChange
from hpcdeploy.deploy.compare import Conflict, Difference, NotApplicable
from hpcdeploy.deploy.records import read_records
from hpcdeploy.deploy.workload import Workload
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers.interface import Edit, Impact
from hpcdeploy.spec import squash
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state import ownership
from hpcdeploy.state.parts import Part, state_folder
from hpcdeploy.state.resources import (
    OUTDATED,
    Block,
    Command,
    File,
    Package,
    Resource,
    Service,
    User,
    UserGroup,
)


class Planner:
    def __init__(
        self,
        cluster: Cluster,
        parts: Sequence[Part],
        adopt: Collection[str],
        controller: Answers | None,
        running: Workload,
    ) -> None:
        self._cluster = cluster
        self._adopt = adopt
        self._controller = controller
        self._folder = state_folder(cluster)
        self._shared = {
            resource.id for part in parts for resource in part.resources if resource.storage
        }
        self._exports = squash.exports(cluster)
        self._running = running
        self._setup = setup_of(cluster)
        self._plan = Plan()
        # Each host and storage that is yet to be mounted. What lies at its path now says nothing of
        # it.
        self._unmounted: set[tuple[str, str]] = set()
        self._refusals: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        self._problems: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        self._warnings: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        self.access = Access(cluster, running.jobs, adopt, self._refusals, self._warnings)

    def finish(self) -> Plan:
        for found, problems in (
            (self._refusals, self._plan.refusals),
            (self._problems, self._plan.problems),
        ):
            problems += [
                Problem(code, f"{fold(hosts)}: {what}.", fix)
                for (code, what, fix), hosts in found.items()
            ]
        self._plan.problems += [
            Problem(code, f"{fold(hosts)}: {what}.", fix, "warning")
            for (code, what, fix), hosts in self._warnings.items()
        ]
        return self._plan

    def add(self, host: Host, parts: list[Part], answers: Answers) -> None:
        declared = {id for part in parts for r in part.resources for id in ownership.ids(r)}
        try:
            if refusal := self._unfit(host, answers):
                self._refusals[refusal].append(host.name)
                return
            self._plan.pending += [
                item for part in parts for item in self._staged(host, part, declared, answers)
            ]
        except Unknown as error:
            remedy = (
                "Until it can be, only users' access is taken back there. "
                "Look for a hung mount or a permission."
            )
            self._problems["unknown-state", f"the state cannot be read: {error}", remedy].append(
                host.name
            )
            self._plan.excluded.add(host.name)
            for part in (part for part in parts if part.component == revoking.COMPONENT):
                with contextlib.suppress(Unknown):
                    staged = self._staged(host, revoking.readable(part, answers), declared, answers)
                    self._plan.pending += [
                        revoking.without_bookkeeping(item)
                        for item in staged
                        if item.part.stage == "access"
                    ]

    def _staged(
        self, host: Host, part: Part, declared: set[str], answers: Answers
    ) -> list[Pending]:
        if not (item := self._pending(host, part, declared, answers)):
            return []
        if part.component != revoking.COMPONENT:
            return [item]
        first, rest = revoking.split(self._cluster, item, part, answers, self._running.jobs)
        return [half for half in (first, rest) if half.changes]

    def _unfit(self, host: Host, answers: Answers) -> tuple[str, str, str] | None:
        machine, system = answers[Describe()], host.group.system
        if not host.group.manage:
            return None
        if system and not system.is_release(machine.os_id, machine.os_version):
            return (
                "wrong-os",
                f"runs {machine.os_id} {machine.os_version}, not {system.name}",
                "Correct `os`.",
            )
        if machine.arch != host.group.arch:
            return "wrong-arch", f"is {machine.arch}, not {host.group.arch}", "Correct `arch`."
        if problem := self._setup.unfit(self._cluster, host, machine):
            return problem.code, problem.message, problem.remedy
        return None

    def _pending(
        self, host: Host, part: Part, declared: set[str], answers: Answers
    ) -> Pending | None:
        records = read_records(identity.own_records(self._cluster, answers))
        owned = {resource_id for record in records for resource_id in record.resources}
        own_records = [record for record in records if record.component == part.component]
        listed = dict.fromkeys(
            resource_id for record in own_records for resource_id in reversed(record.resources)
        )
        unrecorded = self.access.unrecorded(part, owned, answers)
        owned.update(unrecorded)
        undeclared = [id for id in listed | dict.fromkeys(unrecorded) if id not in declared]
        gone = [
            id
            for id in undeclared
            if ownership.can_remove(id)
            and id not in self._shared
            and not self._left_to_the_writer(host, part, id)
            and self.access.may_take(host, id, answers)
        ]
        kept = sorted(set(undeclared) - set(gone) - self._shared)
        gone.sort(key=lambda resource_id: not resource_id.startswith("service:"))

        undo = {
            resource_id: script
            for record in own_records
            for resource_id, script in record.undo.items()
        }
        found = list(self.access.removals(host, part.component, gone, undo))
        differing = [
            (r, r.id, difference)
            for r, difference in self._differences(part, owned, declared, answers)
        ]
        if not found and all(compare.is_internal(r, difference) for r, _, difference in differing):
            return None
        changes = {}
        held = rolls = False
        redefines = frozenset[str]()
        differs_in_files = any(resource.name in self._setup.files for resource, _, _ in differing)
        for resource, name, difference in (*found, *differing):
            if compare.is_internal(resource, difference):
                continue
            if resource.disturbs_jobs and not difference.harmless:
                impact = self._running.of_stopping([host.name])
                # A host that no scheduler has cannot be drained, but still takes its turn.
                rolls |= bool(impact.drains) or (resource.uses_gpus and not impact.held)
            elif resource.id == f"service:{self._setup.server_unit}" and not differs_in_files:
                # It drops what was made by hand, such as a partition with its jobs.
                impact = self._of_rereading(part)
            else:
                impact = self._of_file(host, resource, answers)
                redefines |= impact.drains
            self._plan.closing |= impact.closing
            if impact.held:
                held = True
                self._problems[
                    "jobs-running", f"changing {name} {impact.held[0]}", impact.held[1]
                ].append(host.name)
            cost = "drain" if impact != Impact() and resource.cost != "reboot" else resource.cost
            change = ResourceChange(part.component, name, difference.action, cost, difference.diff)
            changes[resource.id] = replace(
                change, consequence=difference.consequence, drains=impact.drains, jobs=impact.jobs
            )

        # The new record is written before the old ones go, and those go only after what they list.
        outdated = [record.path for record in own_records if set(gone) & set(record.resources)]
        claim, forget = (
            ownership.claim(part, self._folder, kept),
            ownership.forget(outdated, self._folder, gone),
        )
        resources = [
            *(r for r, _, _ in found),
            *([claim] if claim else []),
            *([forget] if gone else []),
        ]
        return Pending(
            replace(part, resources=(*resources, *_due(part, [r for r, _, _ in differing]))),
            changes,
            held,
            rolls,
            redefines,
            overwrites={
                resource.name: digest
                for resource, _, _ in differing
                if resource.id in owned and (digest := _overwritten(resource, answers))
            },
        )

    def _left_to_the_writer(self, host: Host, part: Part, resource_id: str) -> bool:
        """Whether it is a file that this host once wrote, where its root is now squashed."""
        path = resource_id.removeprefix("file:")
        export = self._exports.get(self._cluster.storage_of(host, path) or "")
        return bool(export and export.writer(host, part.section) is not host)

    def _differences(
        self, part: Part, owned: set[str], declared: set[str], answers: Answers
    ) -> Iterator[tuple[Resource, Difference]]:
        changed: list[str] = []
        for resource in part.resources:
            try:
                result = compare.compare(resource, answers, self._controller)
            except Conflict as error:
                remedy = (
                    resource.remedy if isinstance(resource, Command) else "Change one of the two."
                )
                self._refusals["conflict", str(error), remedy].append(part.host)
                continue
            except Unknown as error:
                if not isinstance(resource, Command) or not resource.isolated:
                    raise
                what = f"one step is left out, as its state cannot be read: {error}"
                self._problems["unknown-state", what, resource.remedy].append(part.host)
                continue
            if not result and (part.host, resource.storage) in self._unmounted:
                result = Difference(
                    "update", f"unless storage.{resource.storage} has it, once that is mounted"
                )
            if isinstance(result, NotApplicable):
                self._plan.not_applicable.setdefault(f"{resource.id}: {result.reason}", []).append(
                    part.host
                )
                continue
            if isinstance(resource, User | UserGroup):
                resource, result = self.access.review(
                    part, resource, result, owned, declared, answers
                )
            if (
                not result
                and isinstance(resource, Service)
                and (inputs := set(changed) & set(resource.inputs))
            ):
                if resource.reload and self._takes_reload(part, inputs, answers):
                    resource = replace(resource, reloading=True, cost="live")
                how = "reconfigure" if resource.reloading else "restart"
                result = Difference("update", f"{how} for {', '.join(sorted(inputs))}")
            elif result and isinstance(resource, Service) and result.diff.endswith(OUTDATED):
                resource = (
                    replace(resource, reloading=True, cost="live")
                    if set(changed).isdisjoint(resource.inputs)
                    else resource
                )
            if not result:
                continue
            if (
                result.replaces
                and resource.needs_adopt
                and resource.id not in owned
                and part.section not in self._adopt
            ):
                what = f"{resource.id} was there first, and differs from the cluster file"
                if isinstance(resource, Command):
                    what = (
                        f"{resource.id} would replace what was there first "
                        f"({'; '.join(result.diff.splitlines())})"
                    )
                remedy = (
                    f"Pass `--adopt {part.section}` to replace it, "
                    f"or leave `{part.section}` out of `manage`."
                )
                self._refusals["adopt", what, remedy].append(part.host)
            if isinstance(resource, Command) and result.consequence:
                # `apply` asks about it before it starts.
                resource = replace(resource, needs_consent=False)
            if isinstance(resource, Command) and resource.mounts:
                self._unmounted.add((part.host, resource.mounts))
            changed.append(resource.name)
            yield resource, result

    def _takes_reload(self, part: Part, inputs: set[str], answers: Answers) -> bool:
        """Whether the scheduler's daemon can take these changed files without a restart."""
        files = [r for r in part.resources if isinstance(r, File) and r.name in inputs]
        host = self._cluster.hosts[part.host]
        return inputs <= set(self._setup.files) and all(
            self._setup.takes_reload(self._cluster, host, _edit(file, answers)) for file in files
        )

    def _of_rereading(self, part: Part) -> Impact:
        main, *_ = (
            r for r in part.resources if isinstance(r, File) and r.name in self._setup.files
        )
        text = (main.content or b"").decode(errors="replace")
        impact = self._running.of_edit(Edit(main.name, text, text))
        return (
            Impact(jobs=impact.jobs, held=impact.held) if impact.held and impact.jobs else Impact()
        )

    def _of_file(self, host: Host, resource: Resource, answers: Answers) -> Impact:
        is_judged = host.has("controller") and resource.name in self._setup.files
        if not is_judged or not isinstance(resource, File):
            return Impact()
        edit = _edit(resource, answers)
        if edit.old == edit.new or not answers[compare.question(resource)].exists:
            return Impact()
        return self._running.of_edit(edit)


def _due(part: Part, differing: Sequence[Resource]) -> Iterator[Resource]:
    """Those that differ, and after a package those that have to be looked at again."""
    by_id = {resource.id: resource for resource in differing}
    installs = False
    for resource in part.resources:
        if resource.id in by_id:
            yield by_id[resource.id]
            installs |= isinstance(resource, Package)
        elif installs and compare.may_be_undone_by_packages(resource):
            yield resource


def _overwritten(resource: Resource, answers: Answers) -> str | None:
    """The SHA-256 of the text that is lost when the resource is written."""
    if not isinstance(resource, File | Block):
        return None
    found = answers[compare.question(resource)]
    if isinstance(resource, File):
        return found.sha256 if found.exists and found.sha256 != resource.sha256 else None
    _, begun, rest = (found.text or "").partition(f"{Block.BEGIN}\n")
    return hashlib.sha256(rest.partition(Block.END)[0].encode()).hexdigest() if begun else None


def _edit(file: File, answers: Answers) -> Edit:
    found = answers[compare.question(file)]
    new = (file.content or b"").decode(errors="replace")
    return Edit(file.name, new if found.sha256 == file.sha256 else found.text or "", new)
