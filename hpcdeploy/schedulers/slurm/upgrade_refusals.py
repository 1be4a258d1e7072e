"""What must not happen in an upgrade, or in the same run as one.

The other changes of a run are made first, and so meet the old release.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.catalog import slurm as facts
from hpcdeploy.catalog import version
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers.releases import Upgrade
from hpcdeploy.schedulers.slurm import accounts, conf, upgrades
from hpcdeploy.spec.cluster import Cluster

_DATABASE_RELEASE = Run("sacctmgr show config", 20)
_AFTERWARDS = "Upgrade first, and make that change in an `apply` of its own."


def questions(cluster: Cluster) -> list[Run]:
    """For the controller."""
    assert cluster.spec.scheduler
    is_the_sites = "accountingstoragehost" in conf.site_settings(cluster)
    asked = cluster.spec.scheduler.version and is_the_sites and not accounts.own_database(cluster)
    return [_DATABASE_RELEASE] if asked else []


def refusals(
    cluster: Cluster,
    upgrade: Upgrade,
    controller: Answers,
    installing: Mapping[str, Collection[str]],
) -> Iterator[Problem]:
    found = [*_new_keys(cluster, upgrade), *_new_packages(upgrade, installing)]
    if upgrade.controller:
        found += [*_too_far(upgrade), *_old_database(cluster, upgrade, controller)]
    for message, remedy in found:
        yield cluster.document.problem(("scheduler", "version"), "slurm-upgrade", message, remedy)


def _too_far(upgrade: Upgrade) -> Iterator[tuple[str, str]]:
    if not (wanted := facts.release(upgrade.release)):
        yield (
            f"hpcdeploy does not know which releases Slurm {upgrade.release} can follow.",
            f"Name a release up to {facts.releases()[-1].name}, or upgrade by hand.",
        )
        return
    for old in sorted(set(upgrade.old.values())):
        if not (own := facts.release(old)) or not wanted.accepts(own):
            hosts = fold(host for host, release in upgrade.old.items() if release == old)
            yield (
                f"{hosts}: Slurm cannot be upgraded from {old} to {wanted.name} in one step.",
                f"{upgrades.way(own, wanted)}." if own else "Upgrade it by hand.",
            )


def _old_database(
    cluster: Cluster, upgrade: Upgrade, controller: Answers
) -> Iterator[tuple[str, str]]:
    if not questions(cluster):
        return
    found = None
    with contextlib.suppress(Unknown):
        found = re.search(r"SLURMDBD_VERSION\s*= (\d+\.\d+)", controller[_DATABASE_RELEASE].out)
    if not found or version(found[1]) < version(upgrade.release):
        state = f"has Slurm {found[1]}" if found else "does not answer"
        yield (
            f"The site's slurmdbd {state}, and must not be older than the controller.",
            f"Upgrade it to {upgrade.release} first.",
        )


def _new_keys(cluster: Cluster, upgrade: Upgrade) -> Iterator[tuple[str, str]]:
    assert cluster.spec.scheduler
    oldest = min(upgrade.old.values(), key=version)
    given: dict[facts.Scope, list[str]] = {
        "cluster": list(conf.settings(cluster)),
        "node": [key for group in cluster.groups.values() for key in group.spec.settings],
        "partition": [key for own in cluster.partitions.values() for key in own.settings],
    }
    known = (facts.conf_keys(scope).get(key.lower()) for scope in given for key in given[scope])
    if names := sorted({key.name for key in known if key and key.state(oldest) == "too-new"}):
        yield f"Slurm {oldest} would stop at {', '.join(names)}.", _AFTERWARDS
    turns_on = cluster.spec.scheduler.cgroups is None and conf.uses_cgroups(cluster)
    if turns_on and not facts.has_reached(oldest, "22.05"):
        yield (
            f"Slurm {oldest} cannot use the cgroups that {upgrade.release} gets by default.",
            "Write `scheduler.cgroups: false` until the upgrade is done.",
        )


def _new_packages(
    upgrade: Upgrade, installing: Mapping[str, Collection[str]]
) -> Iterator[tuple[str, str]]:
    """They would be of the new release, and bring the host's other packages along."""
    early = {
        host: own
        for host, names in installing.items()
        if (upgrade.controller or host in upgrade.old)
        and (own := [name for name in names if "slurm" in name])
    }
    if early:
        names = sorted({name for own in early.values() for name in own})
        message = f"{fold(early)}: {', '.join(names)} would be installed ahead of the upgrade."
        yield message, _AFTERWARDS
