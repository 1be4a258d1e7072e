"""Compares the desired state with what the hosts have, in one round trip each. It writes nothing on any host."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hpcdeploy.deploy import compare
from hpcdeploy.deploy.changes import Change, Pending, Plan
from hpcdeploy.deploy.compare import Conflict, Difference, NotApplicable
from hpcdeploy.deploy.records import read_records
from hpcdeploy.hostlist import fold
from hpcdeploy.probe.question import Question
from hpcdeploy.probe.system import Describe, ReadFiles
from hpcdeploy.problems import Problem
from hpcdeploy.remote.ask import Answers, Unknown, ask, unreachable_problems
from hpcdeploy.schedulers import slurm, slurm_conf
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state import ownership
from hpcdeploy.state.parts import Part, state_folder
from hpcdeploy.state.resources import File, Resource, Secret, Service, User


def make_plan(cluster: Cluster, parts: Sequence[Part], selected: Sequence[Host], adopt: Collection[str]) -> Plan:
    """`parts` is the desired state of every host, and `selected` are those to plan for."""
    by_host: dict[str, list[Part]] = {host.name: [] for host in selected}
    # The controller is always read: it has the secrets, and knows where jobs run.
    controller = cluster.controller.name if cluster.controller and cluster.spec.scheduler else None
    outsider = controller if controller not in by_host else None
    by_host |= {outsider: []} if outsider else {}
    for part in parts:
        if part.host in by_host and (part.host != outsider or part.stage == "controller"):
            by_host[part.host].append(part)

    records = ReadFiles(ownership.records_pattern(state_folder(cluster)))
    questions: dict[str, list[Question[Any]]] = {
        host: [Describe(), records, *(compare.question(r) for part in own for r in part.resources)]
        for host, own in by_host.items()
    }
    if controller:
        secrets = {r for part in parts for r in part.resources if isinstance(r, Secret)}
        questions[controller] += [slurm.BUSY, *(q for secret in secrets for q in compare.source_questions(secret))]
    looked = ask(cluster, questions)

    planner = _Planner(cluster, parts, adopt, looked.answers.get(controller or ""), records)
    for host, answers in looked.answers.items():
        planner.add(cluster.hosts[host], by_host[host], answers)
    plan = planner.finish()
    # Component by component, as `parts` is: hosts that share a play must reach it in the same order.
    order = {(part.host, part.component): index for index, part in enumerate(parts)}
    plan.pending.sort(key=lambda item: order[item.part.host, item.part.component])
    plan.unreachable = list(looked.unreachable)
    plan.excluded |= set(looked.unreachable)
    plan.problems += unreachable_problems(cluster, looked.unreachable)
    if outsider:
        if any(item.part.host == outsider for item in plan.pending):
            plan.excluded.add(outsider)
        plan.pending = [item for item in plan.pending if item.part.host != outsider]
    return plan


class _Planner:
    def __init__(
        self,
        cluster: Cluster,
        parts: Sequence[Part],
        adopt: Collection[str],
        controller: Answers | None,
        records: ReadFiles,
    ) -> None:
        self._cluster, self._adopt, self._controller, self._records = cluster, adopt, controller, records
        self._folder = state_folder(cluster)
        self._shared = {resource.id for part in parts for resource in part.resources if resource.storage}
        self._busy: frozenset[str] = frozenset()
        # Where squeue fails no controller runs, and then changes are what will bring it back.
        with contextlib.suppress(Unknown):
            self._busy = slurm.read_busy(controller[slurm.BUSY].out) if controller else frozenset()
        self._plan = Plan()
        self._refusals: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        self._problems: dict[tuple[str, str, str], list[str]] = defaultdict(list)

    def finish(self) -> Plan:
        for found, problems in ((self._refusals, self._plan.refusals), (self._problems, self._plan.problems)):
            problems += [Problem(code, f"{fold(hosts)}: {what}.", fix) for (code, what, fix), hosts in found.items()]
        return self._plan

    def add(self, host: Host, parts: list[Part], answers: Answers) -> None:
        try:
            if refusal := self._unfit(host, answers):
                self._refusals[refusal].append(host.name)
                return
            declared = {resource.id for part in parts for resource in part.resources}
            self._plan.pending += [item for part in parts if (item := self._pending(host, part, declared, answers))]
        except Unknown as error:
            remedy = "Nothing is changed there until it can be. Look for a hung mount or a permission."
            self._problems["unknown-state", f"the state cannot be read: {error}", remedy].append(host.name)
            self._plan.excluded.add(host.name)

    def _unfit(self, host: Host, answers: Answers) -> tuple[str, str, str] | None:
        machine, system = answers[Describe()], host.group.system
        if not host.group.manage:
            return None
        if system and not system.is_release(machine.os_id, machine.os_version):
            return "wrong-os", f"runs {machine.os_id} {machine.os_version}, not {system.name}", "Correct `os`."
        if machine.arch != host.group.arch:
            return "wrong-arch", f"is {machine.arch}, not {host.group.arch}", "Correct `arch`."
        runs_slurmd = self._cluster.scheduler == "slurm" and host.has("compute") and host.manages("scheduler")
        if runs_slurmd and slurm_conf.uses_cgroups(self._cluster) and not machine.cgroups_writable:
            return "no-cgroups", "has no cgroups that Slurm could use", "Set `scheduler.cgroups: false`."
        return None

    def _pending(self, host: Host, part: Part, declared: set[str], answers: Answers) -> Pending | None:
        records = read_records(answers[self._records])
        owned = {resource_id for record in records for resource_id in record.resources}
        own_records = [record for record in records if record.component == part.component]
        listed = dict.fromkeys(resource_id for record in own_records for resource_id in reversed(record.resources))
        # Never the account that is used to reach the host.
        gone = [id for id in listed if id not in {*declared, *self._shared, f"user:{answers[Describe()].login}"}]
        gone.sort(key=lambda resource_id: not resource_id.startswith("service:"))

        found = [(ownership.removal(id, self._folder), id, Difference("remove", "")) for id in gone]
        differing = [(r, r.id, difference) for r, difference in self._differences(part, owned, answers)]
        if not found and not differing:
            return None
        changes, held = {}, False
        for resource, name, difference in (*found, *differing):
            if harmed := self._harmed(host, resource, answers):
                held = True
                remedy = (
                    f"Run `scontrol update NodeName={fold(harmed)} State=DRAIN Reason=hpcdeploy`, wait for the jobs, "
                    "apply again, and resume the nodes."
                )
                self._problems["jobs-running", f"changing {name} would harm jobs on {fold(harmed)}", remedy] += [
                    host.name
                ]
            cost = "drain" if harmed else resource.cost
            changes[resource.id] = Change(part.component, name, difference.action, cost, difference.diff)

        # The new record is written before the old ones go, and those go only after what they list.
        outdated = [record.path for record in own_records if set(gone) & set(record.resources)]
        claim, forget = ownership.claim(part, self._folder), ownership.forget(outdated, self._folder, gone)
        resources = [*([claim] if claim else []), *(r for r, _, _ in found), *([forget] if gone else [])]
        return Pending(replace(part, resources=(*resources, *(r for r, _, _ in differing))), changes, held)

    def _differences(self, part: Part, owned: set[str], answers: Answers) -> Iterator[tuple[Resource, Difference]]:
        changed: list[str] = []
        for resource in part.resources:
            try:
                result = compare.compare(resource, answers, self._controller)
            except Conflict as error:
                self._refusals["conflict", str(error), "Change one of the two."].append(part.host)
                continue
            if isinstance(result, NotApplicable):
                self._plan.not_applicable.setdefault(f"{resource.id}: {result.reason}", []).append(part.host)
                continue
            if not result and isinstance(resource, Service) and (inputs := set(changed) & set(resource.inputs)):
                result = Difference("update", f"restart for {', '.join(sorted(inputs))}")
            if not result:
                continue
            if result.replaces and resource.precious and resource.id not in owned and part.section not in self._adopt:
                what = f"{resource.id} was there first, and differs from the cluster file"
                remedy = f"Pass `--adopt {part.section}` to replace it, or leave `{part.section}` out of `manage`."
                self._refusals["adopt", what, remedy].append(part.host)
            if isinstance(resource, User) and compare.is_locked(answers[compare.question(resource)]):
                resource = replace(resource, unlock=True)
            changed.append(resource.name)
            yield resource, result

    def _harmed(self, host: Host, resource: Resource, answers: Answers) -> frozenset[str]:
        """The hosts whose running jobs a change would harm."""
        if not self._busy:
            return self._busy
        is_conf = isinstance(resource, File) and resource.name == f"{slurm_conf.FOLDER}/slurm.conf"
        if is_conf and isinstance(resource, File) and host.has("controller"):
            # Slurm kills the jobs of a node that is removed, or whose GPUs change.
            old = slurm_conf.node_definitions(answers[compare.question(resource)].text or "")
            new = slurm_conf.node_definitions((resource.content or b"").decode())
            return frozenset(name for name in self._busy if name in old and old[name] != new.get(name))
        return self._busy & {host.name} if resource.disturbs_jobs else frozenset()
