"""Which hosts share which InfiniBand switches, from ibstat and ibnetdiscover."""

import itertools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.hostlist import natural
from hpcdeploy.spec.topology import Branch

PORTS = Run('PATH="$PATH:/usr/sbin" ibstat', seconds=40)
_MOST_FABRICS = 32
_MOST_FAILURES = 3
_CABLE = re.compile(
    r'(?m)^\[\d+\]\S*\s+"([SH])-(\w+)"\[\d+\](?:\((\w+)\))?[^#]*#\s*"(.*)".* (\S+)$'
)


class OwnPort(NamedTuple):
    adapter: str
    number: int
    guid: int
    gbits: float


class End(NamedTuple):
    """An adapter's port, as a switch sees it."""

    switch: str
    guid: int
    # Usually the host's name and the adapter's. Until rdma-ndd has run, it names only the model.
    description: str
    rate: str


@dataclass
class Scans:
    """What ibnetdiscover printed, once for each fabric."""

    texts: list[str] = field(default_factory=list)
    # Why some fabric was not seen.
    problem: str = ""


@dataclass
class Cabling:
    branches: list[Branch]
    # The hosts with a rail on other switches than their other rails.
    crossed: list[str]


def active_ports(listing: str) -> list[OwnPort]:
    ports = []
    for adapter, block in re.findall(r"(?ms)^CA '(\S+)'(.*?)(?=^CA '|\Z)", listing):
        for number, body in re.findall(r"(?s)Port (\d+):(.*?)(?=Port \d+:|\Z)", block):
            guid = re.search(r"Port GUID: (0x[0-9a-f]+)", body)
            rate = re.search(r"Rate: (\d+)", body)
            if guid and rate and "State: Active" in body and "Ethernet" not in body:
                ports.append(OwnPort(adapter, int(number), int(guid[1], 16), float(rate[1])))
    return ports


def scan(listings: Mapping[str, str], ask: Callable[[str, Run], Output]) -> Scans:
    """From each of the hosts' fastest ports that no earlier scan has seen.

    Slower ones lead to storage, or to the host's own NVSwitches.
    """
    scans = Scans()
    seen: set[int] = set()
    failures: list[str] = []
    for host, listing in listings.items():
        ports = active_ports(listing)
        for port in ports:
            if port.guid in seen or port.gbits < max(other.gbits for other in ports):
                continue
            if len(scans.texts) == _MOST_FABRICS:
                return Scans(scans.texts, f"there are more than {_MOST_FABRICS} fabrics")
            answer = ask(host, _scan_from(port))
            if answer.code or "Topology file" not in answer.out:
                failures.append(f"ibnetdiscover fails on {host}: {answer.gist()}")
                break
            scans.texts.append(answer.out)
            seen.update(end.guid for end in _read(answer.out)[0])
        if len(failures) == _MOST_FAILURES:
            break
    unseen = any(
        ports and seen.isdisjoint(port.guid for port in ports)
        for ports in map(active_ports, listings.values())
    )
    return Scans(scans.texts, failures[0] if failures and unseen else "")


def _scan_from(port: OwnPort) -> Run:
    command = f"ibnetdiscover -C {shlex.quote(port.adapter)} -P {port.number}"
    # Only root may send management packets.
    script = f'if [ "$(id -u)" = 0 ]; then {command}; else sudo -n {command}; fi'
    return Run(f'PATH="$PATH:/usr/sbin"; {script}', seconds=300)


def _read(text: str) -> tuple[list[End], list[tuple[str, str]]]:
    """The adapters' ports, and the cables between switches."""
    ends = []
    cables = []
    for switch, block in re.findall(r'(?ms)^Switch\s+\d+\s+"S-(\w+)"(.*?)(?=^$|\Z)', text):
        for kind, node, port, description, rate in _CABLE.findall(block):
            if kind == "S":
                cables.append((switch, node))
            else:
                ends.append(End(switch, int(port or node, 16), description, rate))
    return ends, cables


class _Groups:
    """Disjoint sets of switches."""

    def __init__(self) -> None:
        self._above: dict[str, str] = {}

    def of(self, switch: str) -> str:
        while (above := self._above.get(switch, switch)) != switch:
            self._above[switch] = self._above.get(above, above)
            switch = above
        return switch

    def join(self, one: str, other: str) -> None:
        self._above[self.of(one)] = self.of(other)


def cabling(listings: Mapping[str, str], scans: Scans) -> Cabling:
    """`listings` has what ibstat printed, or nothing, for each host that is to be placed.

    The leaves of all rails of the same hosts count as one switch, and so do the spines above them.
    """
    read = [_read(text) for text in scans.texts]
    leaves_of = _leaves_of_hosts(listings, [ends for ends, _ in read])
    groups = _join_rails(leaves_of)
    members: dict[str, list[str]] = defaultdict(list)
    crossed = []
    for host in sorted(leaves_of, key=natural):
        own = Counter(map(groups.of, leaves_of[host]))
        members[own.most_common(1)[0][0]].append(host)
        crossed += [host] if len(own) > 1 else []
    branches = [
        Branch(f"leaf{number}", "Nodes", tuple(hosts))
        for number, hosts in enumerate(members.values(), 1)
    ]
    tops = dict(zip(members, (branch.name for branch in branches), strict=True))
    leaves = {leaf for own in leaves_of.values() for leaf in own}
    cables = [cable for _, own in read for cable in own]
    return Cabling(branches + _upper(tops, groups, _by_level(leaves, cables)), crossed)


def _leaves_of_hosts(listings: Mapping[str, str], fabrics: list[list[End]]) -> dict[str, list[str]]:
    """For each host, the switches of its rails: the ports of which it has most of a kind."""
    by_guid = {port.guid: host for host, text in listings.items() for port in active_ports(text)}
    answered = set(by_guid.values())
    by_name = {host.partition(".")[0].lower(): host for host in listings if host not in answered}
    kinds: dict[str, dict[tuple[int, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for fabric, ends in enumerate(fabrics):
        for end in ends:
            name = re.split(r"[ .]", end.description.lower())[0]
            if host := by_guid.get(end.guid) or by_name.get(name):
                kinds[host][fabric, end.rate].append(end.switch)
    found = {}
    for host, own in kinds.items():
        most = max(map(len, own.values()))
        found[host] = [leaf for leaves in own.values() if len(leaves) == most for leaf in leaves]
    return found


def _join_rails(leaves_of: Mapping[str, list[str]]) -> _Groups:
    """Leaves that have most of their hosts in common. One crossed cable joins nothing."""
    sizes = Counter(leaf for leaves in leaves_of.values() for leaf in set(leaves))
    shared = Counter(
        pair
        for leaves in leaves_of.values()
        for pair in itertools.combinations(sorted(set(leaves)), 2)
    )
    groups = _Groups()
    for (one, other), count in shared.items():
        if 2 * count > min(sizes[one], sizes[other]):
            groups.join(one, other)
    return groups


def _by_level(leaves: set[str], cables: list[tuple[str, str]]) -> Iterable[list[tuple[str, str]]]:
    """The cables from the leaves, then those from the switches that these reach, and so on."""
    neighbours = defaultdict(set)
    for one, other in cables:
        neighbours[one].add(other)
    reached = set(leaves)
    level = leaves
    while level:
        yield [(switch, other) for switch in level for other in neighbours[switch]]
        level = {other for switch in level for other in neighbours[switch]} - reached
        reached |= level


def _upper(
    tops: dict[str, str], groups: _Groups, levels: Iterable[list[tuple[str, str]]]
) -> list[Branch]:
    """`tops` names the branch of one switch of each group. Each fabric gets a root of its own."""
    spines: dict[str, tuple[str, ...]] = {}
    for cables in levels:
        for one, other in cables:
            groups.join(one, other)
        joined = defaultdict(list)
        for switch, name in tops.items():
            joined[groups.of(switch)].append(name)
        tops = {}
        for switch, names in joined.items():
            tops[switch] = names[0]
            if len(names) > 1:
                tops[switch] = f"spine{len(spines) + 1}"
                spines[tops[switch]] = tuple(names)
    roots = {f"fabric{n}": spines.pop(top, (top,)) for n, top in enumerate(tops.values(), 1)}
    return [Branch(name, "Switches", below) for name, below in (spines | roots).items()]
