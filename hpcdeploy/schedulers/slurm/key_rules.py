"""What `lint` knows of Slurm's own keys, release by release."""

import difflib
from collections.abc import Iterator

from hpcdeploy.catalog import slurm as facts
from hpcdeploy.schedulers.slurm import conf, weights
from hpcdeploy.schedulers.slurm.rules import setting_fault
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import MANAGE, Finding, Findings, rule
from hpcdeploy.spec.rules.scheduler import configured, native_settings

_SAY_VERSION = "If yours is another release, say so in `scheduler.version`."


def _scope(place: KeyPath) -> facts.Scope:
    return "node" if place[0] == "nodes" else "partition" if "partitions" in place else "cluster"


def _release(cluster: Cluster) -> str | None:
    assert cluster.spec.scheduler
    group = cluster.controller.group if cluster.controller else None
    return (
        conf.version(cluster, group) if group and group.system else cluster.spec.scheduler.version
    )


@rule("scheduler.version", "os", "nodes.*.os", "nodes.*.roles", *MANAGE)
def slurm_has_the_keys(cluster: Cluster) -> Findings:
    release = _release(cluster)
    for place, settings in native_settings(cluster):
        for key, value in settings.items():
            if value and not setting_fault(key, value):
                for finding in _of_key((*place, key), _scope(place), key, value, release):
                    # A Slurm that someone else configures never sees the key.
                    yield finding if configured(cluster) else finding._replace(severity="warning")


def _of_key(
    path: KeyPath, scope: facts.Scope, name: str, value: str, release: str | None
) -> Iterator[Finding]:
    known = facts.conf_keys(scope)
    if not (key := known.get(name.lower())):
        message = f"Slurm has no key {name} there, and does not start with one that it lacks."
        if near := difflib.get_close_matches(name.lower(), known, 1, 0.8):
            yield Finding(
                path, "unknown-setting", message, f"Did you mean {known[near[0]].name!r}?"
            )
        else:
            remedy = f"Remove it, unless yours is later than {facts.releases()[-1].name}."
            yield Finding(path, "unknown-setting", message, remedy, "warning")
        return
    if not release:
        return
    remedy = f"Use {key.instead}." if key.instead else "Remove it."
    state = key.state(release)
    if state == "ignored":
        yield Finding(path, "outdated", f"Slurm {release} ignores {name}.", remedy, "warning")
    elif state != "read":
        when = f"came in {key.added}" if state == "too-new" else f"went in {key.gone}"
        message = f"Slurm {release} does not start with {name}, which {when}."
        yield Finding(path, "unknown-setting", message, f"{remedy} {_SAY_VERSION}")
    for word in value.split(","):
        if (gone := facts.gone_value(word)) and facts.has_reached(release, gone[0]):
            message = f"Slurm has not had {word} since {gone[0]}."
            yield Finding(path, "outdated", message, f"Use {gone[1]}. {_SAY_VERSION}", "warning")


@rule("nodes.*.hosts")
def each_host_has_a_weight(cluster: Cluster) -> Findings:
    for name, group in cluster.spec.nodes.items():
        for key, value in group.settings.items():
            count = len(weights.expand(value)) if key.lower() == "weight" and value else 1
            if count not in (1, len(group.hosts)):
                message = f"These are {count} weights, for {len(group.hosts)} hosts."
                remedy = "Give one, or one for each host, as `1,2,10(x6)`."
                yield Finding(("nodes", name, "settings", key), "invalid", message, remedy)
