"""Which Slurm each host has, and which hosts an `apply` takes to the declared one."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import ReadFile
from hpcdeploy.agent.slurm_upgrade.order import Progress, progress_file
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.catalog import version
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers.releases import Releases, Upgrade
from hpcdeploy.schedulers.slurm import conf, packages, upgrade_orders, upgrade_refusals
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.parts import Part


class Installed(NamedTuple):
    release: str
    # The release that an upgrade which has not ended was to bring.
    bound_for: str | None = None


def _has_slurm(host: Host) -> bool:
    return host.manages("scheduler") and host.has("controller", "login", "compute")


def _package_question(cluster: Cluster, host: Host) -> Run:
    assert host.group.system
    client = packages.client(cluster, host.group.system)
    if host.group.system.installer == "apt":
        return Run(f"dpkg-query -Wf '${{db:Status-Status}} ${{Version}}' {client}", 60)
    return Run(f"rpm -q --qf 'installed %{{VERSION}}' {client}", 60)


def _progress_question(cluster: Cluster) -> ReadFile:
    return ReadFile(progress_file(upgrade_orders.folder(cluster)), with_text=True)


def questions(cluster: Cluster, host: Host) -> Iterator[Question[Any]]:
    if _has_slurm(host):
        yield from (_package_question(cluster, host), _progress_question(cluster))
    if host is cluster.controller:
        yield from upgrade_refusals.questions(cluster)


def _installed(cluster: Cluster, host: Host, answers: Answers) -> Installed | None:
    """None for a host with no Slurm, or with one that is not from the packages."""
    with contextlib.suppress(Unknown):
        if text := answers[_progress_question(cluster)].text:
            progress = Progress(**json.loads(text))
            if not progress.is_over:
                return Installed(progress.old, progress.new)
        said = answers[_package_question(cluster, host)].out
        if found := re.match(r"installed (?:\d+:)?(\d+\.\d+)", said):
            return Installed(found[1])
    return None


def review(
    cluster: Cluster,
    parts: Sequence[Part],
    answers: Mapping[str, Answers],
    selected: Collection[str],
    installing: Mapping[str, Collection[str]],
) -> Releases:
    """`installing` has the packages that the same plan gives each host."""
    hosts = [host for name in answers if _has_slurm(host := cluster.hosts[name])]
    found = {h.name: own for h in hosts if (own := _installed(cluster, h, answers[h.name]))}
    declared = {name: conf.release(cluster, cluster.hosts[name].group) for name in found}
    differing = {name: own.release for name, own in found.items() if own.release != declared[name]}
    begun = {name: own.bound_for for name, own in found.items() if own.bound_for}
    if not differing and not begun:
        return Releases()
    assert cluster.spec.scheduler and cluster.controller

    called_off = [name for name in begun if begun[name] != declared[name] and name in selected]
    behind = {
        name: release
        for name, release in differing.items()
        if cluster.spec.scheduler.version and version(release) < version(declared[name])
    }
    obstacle = _obstacle(cluster, behind, answers.keys(), selected)
    going = [] if obstacle else [name for name in behind if name in selected]
    left = {name: differing[name] for name in differing if name in selected and name not in going}
    remedy = "Run `apply`." if cluster.spec.scheduler.version else None
    named = Releases(
        differing=tuple(_named(differing, declared, obstacle or remedy)),
        left=tuple(_named(left, declared, obstacle)),
    )
    # A command such as `rotate-key` plans for one component alone.
    is_whole = any(part.component == upgrade_orders.COMPONENT and part.resources for part in parts)
    if not is_whole or not (taking_part := called_off or going):
        return named

    members = [cluster.hosts[name] for name in taking_part]
    controllers = [host.name for host in members if host.has("controller")]
    first = cluster.controller.name
    upgrade = Upgrade(
        release=declared[taking_part[0]],
        old={name: found[name].release for name in taking_part},
        orders=upgrade_orders.orders(cluster, parts, members),
        controller=first if first in controllers else None,
        standbys=tuple(name for name in controllers if name != first),
        nodes=tuple(h.name for h in members if h.has("compute") and not h.has("controller")),
        logins=tuple(h.name for h in members if not h.has("compute", "controller")),
        begun=frozenset(begun).intersection(taking_part),
        called_off=bool(called_off),
    )
    if upgrade.begun:
        return replace(named, upgrade=upgrade)
    refusals = upgrade_refusals.refusals(cluster, upgrade, answers[first], installing)
    return replace(named, upgrade=upgrade, refusals=tuple(refusals))


def _obstacle(
    cluster: Cluster, behind: Collection[str], reached: Collection[str], selected: Collection[str]
) -> str | None:
    """Why this run upgrades nothing, as a remedy. No host may get ahead of the controllers."""
    assert cluster.controller
    if not behind:
        return None
    controllers = [host.name for host in cluster.with_role("controller")]
    if not cluster.controller.manages("scheduler"):
        return "Upgrade them together with the controller, whose Slurm is not managed."
    if cluster.controller.name not in reached:
        return f"The upgrade waits until {cluster.controller.name} can be reached."
    if cluster.controller.name not in behind:
        return None
    if any(_has_slurm(host) and name not in selected for name, host in cluster.hosts.items()):
        return "Run `apply` without --limit: an upgrade begins with a look at every host."
    if away := set(controllers).difference(reached):
        return f"The upgrade waits until {fold(away)} can be reached."
    return None


def _named(
    hosts: Mapping[str, str], declared: Mapping[str, str], to_upgrade: str | None
) -> Iterator[Problem]:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, release in hosts.items():
        alike[release, declared[name]].append(name)
    for (release, wanted), names in alike.items():
        if version(release) > version(wanted):
            remedy = f'Slurm cannot go back. Write `scheduler.version: "{release}"`.'
        else:
            remedy = to_upgrade or f'To upgrade them, write `scheduler.version: "{wanted}"`.'
        message = f"{fold(names)}: Slurm is {release}, and the file declares {wanted}."
        yield Problem("slurm-version", message, remedy, "warning")
