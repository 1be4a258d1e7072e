"""The host has a link on each of its networks."""

from __future__ import annotations

from collections.abc import Iterator

from hpcdeploy.agent.health.expected import ExpectedNetwork
from hpcdeploy.agent.health.links import LINKS, Link, link_with
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, not_judged, passed
from hpcdeploy.agent.health.traits import Harm
from hpcdeploy.agent.probe.command import Output


@node_check(
    "net.mtu.link",
    "On each network an interface is up, with the declared MTU. Another MTU only slows jobs",
    asks=lambda expected: {"net.links": LINKS} if expected.networks else {},
    harm=Harm.BREAKS_JOBS,
)
def interfaces(node: Subject) -> Iterator[Result]:
    for network in node.expected.networks:
        yield link_mtu(network, node.output("net.links"))


def link_mtu(network: ExpectedNetwork, output: Output) -> Result:
    if output.code:
        return not_judged(f"`ip address` fails: {output.gist()}.", remedy="Install iproute2.")
    if not (link := link_with(output, network.subnet)):
        message = f"No interface has an address in {network.subnet} of {network.name}."
        return failed(message, remedy="Bring the link up, or correct `addresses`.")
    if not link.up:
        message = f"{link.name} on {network.name} is down."
        return failed(message, remedy="Check its cable and its switch port.")
    return judge_mtu(network.name, link, network.mtu)


def judge_mtu(network: str, link: Link, mtu: int | None) -> Result:
    message = f"{link.name} on {network} has MTU {link.mtu}"
    if mtu in (None, link.mtu):
        return passed(f"{message}.", measured=link.mtu, expected=mtu, unit="bytes")
    return failed(
        f"{message}, not {mtu}.",
        measured=link.mtu,
        expected=mtu,
        unit="bytes",
        remedy="Set it, or declare `mtu` and run `apply` with `network` managed.",
        harm=Harm.SLOWS_JOBS,
    )
