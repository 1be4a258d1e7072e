"""Roles from the names of an inventory's groups, and the clusters that those names tell apart."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from hpcdeploy.base.hostlist import brief
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.importers.ansible_parser import Inventory
from hpcdeploy.importers.site import Site
from hpcdeploy.spec.models.base import Role
from hpcdeploy.spec.text import Place

# For each role: the words that only clusters use, and those that any service may use.
_ROLE_WORDS: dict[Role, tuple[str, str]] = {
    "controller": ("head ?(node)?s?|slurm ?(ctld?|servers?|masters?)", "control(ler)?s?|masters?"),
    "login": ("log(in|on) ?(node)?s?|submit|user interfaces?", "front ?ends?|ui|interactive"),
    "storage": ("nfs ?servers?|file ?servers?", "storage"),
    "compute": ("compute ?(node)?s?|slurmd|slurm ?(exec ?hosts?|nodes?)", "workers?"),
}
# These say `compute` only of a host that has no other role.
_VAGUE_WORDS = ("[cg]pu ?(node)?s?|(big|hi|high|large) ?mem", "nodes?")
# They say nothing about whose group it is.
_NEUTRAL = re.compile(
    r"slurm|pbs|sge|openhpc|ohpc|hpc|cluster|nodes?|hosts?|servers?|vms?|[cg]pus?|primary|backup"
    r"|secondary|(big|hi|high|large)?mem|big|high|large|small|fat|dgx|hgx|[abhlptv][0-9]+s?|[0-9]+"
)
_SCHEDULERS = {"slurm", "pbs", "sge", "openhpc", "ohpc"}
_NOT_THE_CLUSTER = {"kube", "kubernetes", "k8s", "k3s", "etcd", "ansible", "db", "ldap"}
# Two controllers in two of these are one cluster's.
_PLACES = re.compile("rack|row|room|zone|switch|chassis|cabinet|leaf")


class _Hint(NamedTuple):
    """What a group's name says of its hosts."""

    group: str
    hosts: frozenset[str]
    role: Role
    is_vague: bool
    # Whether the role's word is one that only clusters use.
    is_specific: bool
    names_scheduler: bool
    # The other words, as `east` of east_head or `desktop` of desktop_masters.
    owner: tuple[str, ...]

    @property
    def exactness(self) -> int:
        return 0 if self.owner else 2 if self.names_scheduler else 1


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", re.sub("(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower())


def _hint(name: str, hosts: frozenset[str], own_words: Collection[str]) -> _Hint | None:
    words = _words(name)
    if _NOT_THE_CLUSTER.intersection(words).difference(own_words):
        return None
    text = " ".join(words)
    choices = [(role, False, patterns) for role, patterns in _ROLE_WORDS.items()]
    for role, is_vague, patterns in [*choices, ("compute", True, _VAGUE_WORDS)]:
        for pattern in patterns:
            rest, count = re.subn(rf"\b({pattern})[0-9]*\b", " ", text)
            if count:
                owner = [
                    w for w in rest.split() if w not in own_words and not _NEUTRAL.fullmatch(w)
                ]
                names_scheduler = "slurm" in text or bool(_SCHEDULERS.intersection(words))
                is_specific = pattern == patterns[0]
                return _Hint(
                    name, hosts, role, is_vague, is_specific, names_scheduler, tuple(owner)
                )
    return None


def picked_hosts(inventory: Inventory, picked: Sequence[str]) -> set[str]:
    """Of the groups that have one of these names, or else have its words in theirs."""
    hosts: set[str] = set()
    for name in picked:
        words = set(_words(name))
        groups = [group for group in inventory.groups if words and words <= set(_words(group))]
        if name in inventory.groups and inventory.groups[name].hosts:
            groups = [name]
        if not groups:
            message = f"No group is called {name[:80]!r}, or has that in its name."
            remedy = f"The groups are {brief(inventory.groups)}."
            raise BadInput(Problem("usage", message, remedy, path="--limit"))
        hosts.update(*(inventory.groups[group].hosts for group in groups))
    return hosts


def guess(
    site: Site, inventory: Inventory, place: Place, picked: Sequence[str], with_gpus: Set[str]
) -> None:
    groups = {
        name: hosts
        for name, group in inventory.groups.items()
        if (hosts := frozenset(filter(site.nodes.__contains__, group.hosts)))
    }
    own_words = [word for name in picked for word in _words(name)]
    hints = [hint for name, hosts in groups.items() if (hint := _hint(name, hosts, own_words))]
    believed = list(_believed(hints))
    if clusters := _clusters(believed, groups):
        message = (
            f"This looks like {len(clusters)} clusters, not one: {', '.join(clusters[:20])}. "
            "The file has the hosts of several, and no controller."
        )
        remedy = f"To pick one, remove the file and run `init` again with `--limit {clusters[0]}`."
        site.warn(place, "several-clusters", message, remedy)
        believed = [hint for hint in believed if hint.role != "controller"]
    # Each host's node group follows the smallest group that tells what it does.
    for hint in sorted(believed, key=lambda hint: (hint.is_vague, len(hint.hosts))):
        nodes = [site.nodes[host] for host in hint.hosts]
        new = [n for n in nodes if not (n.roles if hint.is_vague else hint.role in n.roles)]
        for node in new:
            node.roles.add(hint.role)
        if new:
            names = brief(node.name for node in new)
            site.guesses.append(f"{names}: {hint.role}, from the group {hint.group[:80]}.")
    for hint in sorted(believed, key=lambda hint: len(hint.hosts)):
        if hint.group in site.sets and (hint.is_specific or not hint.is_vague):
            for host in hint.hosts:
                site.nodes[host].family = site.nodes[host].family or hint.group
    _guess_the_rest(site, hints, with_gpus)


def _believed(hints: list[_Hint]) -> Iterator[_Hint]:
    """Beside `slurmctld`, `desktop_masters` are no controllers, and `ci_workers` no nodes."""
    roles_of: dict[tuple[str, ...], set[Role]] = {}
    best: dict[Role, int] = {}
    for hint in hints:
        roles_of.setdefault(hint.owner, set()).add(hint.role)
        if not hint.is_vague:
            best[hint.role] = max(best.get(hint.role, 0), hint.exactness)
    for hint in hints:
        most = best.get(hint.role, 0)
        if hint.role != "controller":
            if hint.is_specific or not hint.owner or not most:
                yield hint
        # Someone's masters count only if that someone has compute hosts too.
        elif hint.exactness == most and (
            hint.is_specific or not hint.owner or "compute" in roles_of[hint.owner]
        ):
            yield hint


def _clusters(hints: list[_Hint], groups: dict[str, frozenset[str]]) -> list[str]:
    """The names of several sets of hosts that share none, each with a controller and nodes."""
    controllers = _hosts(hint for hint in hints if hint.role == "controller")
    nodes = _hosts(hint for hint in hints if hint.role == "compute") - controllers
    if len(controllers) < 2:
        return []
    by_owner: dict[str, frozenset[str]] = {}
    for hint in hints:
        # With its number, as in cluster2_head.
        numbered = [
            word for word in _words(hint.group) if re.fullmatch("(cluster|hpc)?[0-9]+", word)
        ]
        if name := "_".join(hint.owner or numbered):
            by_owner[name] = by_owner.get(name, frozenset()) | hint.hosts
    for candidates in (groups, by_owner):
        found: list[str] = []
        taken: set[str] = set()
        for name, hosts in sorted(candidates.items(), key=lambda item: -len(item[1])):
            is_whole = hosts & controllers and hosts & nodes and not _PLACES.search(name.lower())
            if is_whole and not controllers <= hosts and taken.isdisjoint(hosts):
                found.append(name)
                taken |= hosts
        if len(found) > 1:
            return sorted(found)
    return []


def _hosts(hints: Iterable[_Hint]) -> frozenset[str]:
    return frozenset().union(*(hint.hosts for hint in hints))


def _guess_the_rest(site: Site, hints: list[_Hint], with_gpus: Set[str]) -> None:
    """Hosts that no group has given a role."""
    left = {name for name, node in site.nodes.items() if not node.roles}
    if any("compute" in node.roles for node in site.nodes.values()) or left & with_gpus:
        compute, why = left & with_gpus, "its variables give it GPUs"
    else:
        compute, why = left - _hosts(hints), "no group is called like compute nodes"
    for name in compute:
        site.nodes[name].roles.add("compute")
    if compute:
        site.guesses.append(f"{brief(compute)}: compute, since {why}.")
    if left - compute:
        site.guesses.append(
            f"{brief(left - compute)}: no role, since no group says one for certain."
        )
