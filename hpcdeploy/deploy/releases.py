"""The passes that put an upgrade of the scheduler into a plan, and that rehearse it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hpcdeploy.agent.slurm_upgrade.rehearsal import OfferedPlugin, RehearseUpgrade
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.catalog import slurm
from hpcdeploy.deploy import packages
from hpcdeploy.deploy.changes import Pending, Plan
from hpcdeploy.deploy.findings import Findings
from hpcdeploy.deploy.workload import Workload
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.schedulers.interface import Edit
from hpcdeploy.schedulers.releases import Upgrade
from hpcdeploy.spec.cluster import Cluster, Group
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import File, Package

# A host in the middle of an upgrade may look like that.
_PASSING_REFUSALS = ("adopt", "conflict")


def review(
    cluster: Cluster,
    parts: Sequence[Part],
    selected: Collection[str],
    running: Workload,
    plan: Plan,
) -> Plan:
    installing: dict[str, list[str]] = defaultdict(list)
    for item in plan.pending:
        installing[item.part.host] += packages.installed_by([item])
    read = {host: own for host, own in plan.looked.answers.items() if host in cluster.hosts}
    found = setup_of(cluster).releases(cluster, parts, read, selected, installing)
    plan = replace(plan, releases=found).noting(*found.left)
    if not (upgrade := found.upgrade):
        return plan
    if upgrade.begun:
        return _only_the_upgrade(plan, upgrade.begun)
    if not any(refusal.code == "slurm-upgrade" for refusal in plan.refusals):
        plan = plan.refusing(*found.refusals)
    if upgrade.controller:
        plan = plan.refusing(*_jobs_lost_by_a_restart(cluster, parts, running))
    return plan


def _only_the_upgrade(plan: Plan, begun: Collection[str]) -> Plan:
    """Nothing else can be judged while daemons are stopped and packages half installed."""
    message = f"An upgrade of Slurm has begun on {fold(begun)}, and has not ended."
    remedy = "`apply` finishes it first, and then looks for other changes."
    return replace(
        plan,
        pending=(),
        to_resume=(),
        refusals=tuple(one for one in plan.refusals if one.code not in _PASSING_REFUSALS),
        problems=(
            *(problem for problem in plan.problems if problem.code == "unreachable"),
            Problem("upgrade-begun", message, remedy, "warning"),
        ),
    )


def _jobs_lost_by_a_restart(
    cluster: Cluster, parts: Sequence[Part], running: Workload
) -> list[Problem]:
    """Those in a partition that was made by hand."""
    assert cluster.controller
    judged = setup_of(cluster).files
    own = (r for part in parts if part.host == cluster.controller.name for r in part.resources)
    if not (main := next((r for r in own if isinstance(r, File) and r.name in judged), None)):
        return []
    text = (main.content or b"").decode(errors="replace")
    impact = running.of_edit(Edit(main.name, text, text))
    if not (impact.held and impact.jobs):
        return []
    why, remedy = impact.held
    return [Problem("jobs-running", f"The upgrade of Slurm {why}.", remedy)]


def rehearse(cluster: Cluster, plan: Plan) -> Plan:
    pending: dict[str, list[Pending]] = defaultdict(list)
    for item in plan.pending:
        pending[item.part.host].append(item)
    findings = Findings()
    if not (upgrade := plan.releases.upgrade) or not upgrade.controller:
        _rehearse_plugins(cluster, pending, findings)
    if upgrade and not upgrade.begun:
        _rehearse_upgrade(cluster, upgrade, pending, findings)
    return plan.refusing(*findings.refusals)


def _rehearse_plugins(
    cluster: Cluster, pending: Mapping[str, Sequence[Pending]], findings: Findings
) -> None:
    """One host of a group looks into the package. Each looks again once it has installed it."""
    due: dict[tuple[Group, Package], list[str]] = defaultdict(list)
    for host, items in pending.items():
        for item in items:
            for own in item.part.resources:
                if isinstance(own, Package) and own.plugin_of and own.id in item.changes:
                    due[cluster.hosts[host].group, own].append(host)
    for (_, package), hosts in due.items():
        first = hosts[0]
        question = OfferedPlugin(package.installer, package.name, packages.settings(pending[first]))
        try:
            release = ask(cluster, {first: [question]}).of(first)[question]
            what = f"{package.name} was built for Slurm {release}, not {package.plugin_of}"
        except Unknown as error:
            release = "unknown"
            what = f"{package.name} cannot be looked into: {error}"
        for host in hosts if release not in ("", package.plugin_of) else ():
            findings.refuse(host, "other-slurm", what, package.remedy)


def _rehearse_upgrade(
    cluster: Cluster, upgrade: Upgrade, pending: Mapping[str, Sequence[Pending]], findings: Findings
) -> None:
    """Each host's package manager says whether it can have the new release."""
    questions = {
        host: RehearseUpgrade(
            order.installer,
            order.release,
            order.client,
            order.folder,
            order.plugins,
            packages.settings(pending.get(host, ())),
        )
        for host, order in upgrade.orders.items()
    }
    asked = ask(cluster, {host: [question] for host, question in questions.items()})
    wanted = slurm.release(upgrade.release)
    for host, question in questions.items():
        try:
            outlook = asked.of(host)[question]
        except Unknown as error:
            what = f"the package manager does not say what it would do: {error}"
            findings.refuse(host, "no-package", what, "Check that it reaches its repositories.")
            continue
        if outlook.objection:
            remedy = (
                "Give the host a repository with that release under `packages.repositories`, "
                "and keep the old one until the upgrade is done."
            )
            findings.refuse(host, "no-package", outlook.objection, remedy)
        older = slurm.release(outlook.older_jobs) if outlook.older_jobs else None
        if upgrade.controller and wanted and older and not wanted.accepts(older):
            what = f"jobs still run on Slurm {older.name}, and {wanted.name} would end them"
            findings.refuse(host, "slurm-upgrade", what, "Wait until they have ended.")
