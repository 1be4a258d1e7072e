"""Folds hosts that are alike into node groups."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from hpcdeploy.base import hostlist
from hpcdeploy.importers.reach import ssh_keys
from hpcdeploy.importers.site import Layout, Node, Selection, Site, as_name, size_text, stem
from hpcdeploy.schedulers.slurm import weights
from hpcdeploy.spec.models.base import Role
from hpcdeploy.spec.values import UNKNOWN_GPU, IPAddress

ROLES: tuple[Role, ...] = get_args(Role)


@dataclass
class Group:
    nodes: list[Node]
    ssh: dict[str, str | int]


class Groups:
    def __init__(self, site: Site) -> None:
        self._site = site
        usual = next(iter(site.networks), None)
        alike: dict[object, Group] = {}
        for name in hostlist.expand_words(",".join(hostlist.compact(site.nodes))):
            node = site.nodes[name]
            ssh = ssh_keys(site, node, usual)
            alike.setdefault(_likeness(node, ssh), Group([], ssh)).nodes.append(node)
        self.by_name = self._named(sorted(alike.values(), key=_rank))
        self._group_of = {
            node.name: name for name, group in self.by_name.items() for node in group.nodes
        }

    @property
    def sets(self) -> dict[str, Selection]:
        """Those that have not become a group."""
        return {
            name: selection
            for name, selection in self._site.sets.items()
            if name not in self.by_name
        }

    def _named(self, groups: list[Group]) -> dict[str, Group]:
        """By role or GPU. Where that is not enough, by memory, by what the hosts are called, or by
        number.
        """
        choices = [_names(group) for group in groups]
        uses = Counter(name for names in choices for name in set(names))
        numbers: Counter[str] = Counter()
        named: dict[str, Group] = {}
        for names, group in zip(choices, groups, strict=True):
            kind = names[0]
            name = next(
                (name for name in names if uses[name] == 1 and not self._is_taken(name)), kind
            )
            family = group.nodes[0].family
            if family and len(self._site.sets[family].hosts) == len(group.nodes):
                named[family] = group
                continue
            while name in named or self._is_taken(name):
                numbers[kind] += 1
                name = f"{kind}-{numbers[kind] + 1}"
            named[name] = group
        return named

    def _is_taken(self, name: str) -> bool:
        return name == "all" or name in self._site.nodes or name in self._site.sets

    def selector(self, selection: Selection) -> list[str]:
        """The sets, the groups that are selected whole, and ranges for the rest."""
        if "all" in selection.sets or len(selection.hosts) == len(self._site.nodes):
            return ["all"]
        hosts = selection.hosts.difference(
            *(self._site.sets[name].hosts for name in selection.sets)
        )
        counts = Counter(self._group_of[host] for host in hosts)
        whole = {name for name, count in counts.items() if count == len(self.by_name[name].nodes)}
        rest = hostlist.compact(host for host in hosts if self._group_of[host] not in whole)
        # Many small groups say it at greater length than their hosts do.
        terms = min(
            [*sorted(whole, key=hostlist.natural), *rest], hostlist.compact(hosts), key=_cost
        )
        return [*selection.sets, *terms]


def _cost(terms: list[str]) -> int:
    return len(terms) if len(terms) > 4 else 0


def _likeness(node: Node, ssh: Mapping[str, object]) -> object:
    tables = (
        frozenset(item for item in node.settings.items() if item[0] != "Weight"),
        frozenset(node.own_settings),
        frozenset(ssh.items()),
    )
    return (
        frozenset(node.roles),
        node.os,
        node.arch,
        node.cpus,
        node.memory,
        node.gpus,
        node.scratch,
        node.family,
        *tables,
        *node.remarks,
    )


def _rank(group: Group) -> tuple[object, ...]:
    node = group.nodes[0]
    return (
        min(map(ROLES.index, node.roles), default=len(ROLES)),
        -len(group.nodes),
        hostlist.natural(node.name),
    )


def _names(group: Group) -> list[str]:
    kind, memory = (
        (group.nodes[0].family or _kind(group.nodes[0]))[:32],
        round((group.nodes[0].memory or 0) / 2**30),
    )
    stems = {stem(node.name) for node in group.nodes}
    own = [as_name(stems.pop(), kind)[:32]] if len(stems) == 1 and len(group.nodes) > 1 else []
    by_memory = [f"{kind[:28]}-{memory}g"] if memory else []
    return [kind, *by_memory, *own]


def _kind(node: Node) -> str:
    if node.roles != {"compute"}:
        return next((role for role in ROLES if role in node.roles), "other")
    if len(node.gpus) != 1:
        return "gpu" if node.gpus else "compute"
    gpus = node.gpus[0]
    return as_name(
        (gpus.type or "gpu" if gpus.model == UNKNOWN_GPU else gpus.model).lower()[:28], "gpu"
    )


def group_keys(group: Group) -> dict[str, Any]:
    """The group as the file has it. What it does not have is empty."""
    node, names = group.nodes[0], [node.name for node in group.nodes]
    settings = dict(node.settings)
    for key in node.own_settings:
        values = [member.own_settings[key] for member in group.nodes]
        settings[key] = values[0] if len(set(values)) == 1 else _list_of(key, values)
    if any("Weight" in member.settings for member in group.nodes):
        # Slurm's default is 1.
        settings["Weight"] = weights.fold(m.settings.get("Weight", "1") for m in group.nodes)
    networks = sorted({network for member in group.nodes for network in member.addresses})
    cpus = node.cpus._asdict() if isinstance(node.cpus, Layout) else node.cpus
    gpus = [
        {"model": g.model, "count": g.number}
        | ({"type": g.type} if g.type else {})
        | ({"mig": list(g.mig)} if g.mig else {})
        for g in node.gpus
    ]
    ranges = hostlist.ranges(names, inside=True)
    return {
        "hosts": joined if len(joined := ",".join(ranges)) < 90 or len(ranges) == 1 else ranges,
        "roles": None
        if node.roles == {"compute"}
        else [role for role in ROLES if role in node.roles],
        "os": node.os,
        "arch": node.arch,
        "ssh": dict(group.ssh),
        "addresses": {network: _addresses(group, network) for network in networks},
        "cpus": cpus,
        "memory": node.memory and size_text(node.memory),
        "gpus": gpus[0] if len(gpus) == 1 else gpus or None,
        "scratch": node.scratch,
        "settings": settings,
    }


def _list_of(key: str, values: list[str]) -> str:
    return ",".join(values if key.lower() == "port" else hostlist.ranges(values))


def _addresses(group: Group, network: str) -> str | dict[str, str]:
    own = {node.name: node.addresses[network] for node in group.nodes if network in node.addresses}
    if len(group.nodes) == 1:
        return str(own[group.nodes[0].name])
    bases = {_base(name, address) for name, address in own.items()}
    if len(own) == len(group.nodes) and len(bases) == 1 and None not in bases:
        return f"{bases.pop()} + n"
    return {name: str(address) for name, address in own.items()}


def _base(name: str, address: IPAddress) -> IPAddress | None:
    number = re.search(r"[0-9]+$", name.partition(".")[0])
    return address - int(number[0]) if number and int(number[0]) <= int(address) else None
