"""Frames of the declared MTU leave each host and cross the network."""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial

from hpcdeploy.checks.result import Result, folded
from hpcdeploy.checks.survey import Survey
from hpcdeploy.probe.command import Output, Run
from hpcdeploy.probe.echo import LargestEcho
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host

_ADDRESSES = Run("ip -json address show")
_ALL_PAIRS_UP_TO = 8

Pair = tuple[str, str]
Measure = Callable[[list[Pair]], dict[Pair, int]]


def _networks(survey: Survey) -> Iterator[tuple[str, int | None, list[Host]]]:
    for name, network in sorted(survey.cluster.spec.networks.items()):
        yield name, network.mtu, [host for host in survey.hosts if name in host.addresses]


def read_link(output: Output | Unknown, address: str) -> tuple[str, int] | None:
    """The name and MTU of the interface that has the address."""
    links = [] if isinstance(output, Unknown) or output.code else json.loads(output.out)
    own = (link for link in links if any(entry.get("local") == address for entry in link.get("addr_info", [])))
    return next(((link["ifname"], link["mtu"]) for link in own), None)


def link_mtu(survey: Survey) -> Iterator[Result]:
    for name, mtu, hosts in _networks(survey):
        yield from survey.judge("net.mtu.link", {h.name: _ADDRESSES for h in hosts}, partial(_judge_link, name, mtu))


def _judge_link(network: str, mtu: int | None, host: Host, output: Output) -> Result:
    if not (link := read_link(output, str(host.addresses[network]))):
        message = f"No interface has the address {host.addresses[network]} of {network}."
        return Result("net.mtu.link", "fail", (), message, remedy="Bring the link up, or correct `addresses`.")
    message = f"{link[0]} on {network} has MTU {link[1]}"
    if mtu in (None, link[1]):
        return Result("net.mtu.link", "pass", (), f"{message}.", link[1], mtu, "bytes")
    remedy = "Run `apply`, with `network` managed."
    return Result("net.mtu.link", "fail", (), f"{message}, not {mtu}.", link[1], mtu, "bytes", remedy)


def path_mtu(survey: Survey) -> Iterator[Result]:
    for name, mtu, hosts in _networks(survey):
        if not mtu or not hosts:
            continue
        names = tuple(host.name for host in hosts)
        if len(hosts) < 2:
            yield Result("net.mtu.path", "skip", names, f"No second host on {name} can be asked.")
            continue
        try:
            largest = locate(list(names), mtu, partial(_measure, survey, name, mtu))
        except Unknown as error:
            yield Result(
                "net.mtu.path", "skip", names, f"Cannot send test frames: {error}.", remedy="Run it with root."
            )
            continue
        outputs = survey.ask({host: _ADDRESSES for host in names if largest[host] < mtu})
        links = {h: read_link(output, str(survey.cluster.hosts[h].addresses[name])) for h, output in outputs.items()}
        yield from folded({host: judge_path(name, mtu, largest[host], links.get(host)) for host in names})


def _measure(survey: Survey, network: str, mtu: int, pairs: list[Pair]) -> dict[Pair, int]:
    targets: dict[str, list[str]] = {}
    for source, target in pairs:
        targets.setdefault(source, []).append(target)
    hosts = survey.cluster.hosts
    answers = survey.ask_many(
        {s: [LargestEcho(str(hosts[t].addresses[network]), mtu) for t in ts] for s, ts in targets.items()}
    )
    sizes = {}
    for source, own in targets.items():
        for target, answer in zip(own, answers[source], strict=True):
            if isinstance(answer, Unknown) and "Errno 13" in str(answer):
                raise answer
            sizes[source, target] = 0 if isinstance(answer, Unknown) else answer
    return sizes


def locate(hosts: list[str], mtu: int, measure: Measure) -> dict[str, int]:
    """The largest frame that each host exchanges with any other.

    One good pair clears both its hosts. So a ring clears most, and the rest are tried against hosts that it cleared.
    """
    largest = dict.fromkeys(hosts, 0)

    def try_pairs(pairs: list[Pair]) -> None:
        for pair, size in (measure(pairs) if pairs else {}).items():
            largest.update({host: max(largest[host], size) for host in pair})

    try_pairs(list(zip(hosts, [*hosts[1:], hosts[0]], strict=True)))
    if mtu not in largest.values() and len(hosts) > 3:
        try_pairs(list(itertools.combinations(hosts[:_ALL_PAIRS_UP_TO], 2)))
    good = [host for host in hosts if largest[host] == mtu]
    try_pairs(list(zip((host for host in hosts if largest[host] < mtu), itertools.cycle(good), strict=False)))
    return largest


def judge_path(network: str, mtu: int, largest: int, link: tuple[str, int] | None) -> Result:
    if largest == mtu:
        return Result("net.mtu.path", "pass", (), f"{mtu}-byte frames cross {network}.", mtu, mtu, "bytes")
    if not largest:
        message, remedy = f"Even small frames are lost on {network}.", "Check the cable, the VLAN and any ICMP filter."
    else:
        message = f"{mtu}-byte frames are lost on {network}, {largest} pass."
        remedy = "The hosts are set correctly; check their switch ports."
        if link and link[1] < mtu:
            remedy = f"The host's own MTU is {link[1]}. Run `apply`, with `network` managed."
    return Result("net.mtu.path", "fail", (), message, largest, mtu, "bytes", remedy)
