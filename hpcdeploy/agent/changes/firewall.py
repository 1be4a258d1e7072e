"""Lets the cluster's hosts through a firewall that is on, and leaves it on.

Jobs and srun listen on any port.
"""

from __future__ import annotations

import ipaddress
import json
import os
import re
import shlex
import socket
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from hpcdeploy.agent.changes.steps import Step, call, is_active, output, text_of, writing

Verb = Literal["add", "remove"]


class Opening(NamedTuple):
    source: str
    # 0 stands for all.
    port: int

    def __str__(self) -> str:
        return f"{self.source} to port {self.port}" if self.port else self.source


class Edit(NamedTuple):
    openings: list[Opening]
    script: str


def _resolved(source: str) -> list[str]:
    if re.fullmatch(r"[0-9.]+(/[0-9]+)?|.*:.*", source):
        return [source]
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(source, None)}
    except socket.gaierror:
        raise OSError(
            f"the firewall needs the address of {source}, whose name does not resolve"
        ) from None
    return sorted(address for address in found if not ipaddress.ip_address(address).is_loopback)


def _due(verb: Verb, is_open: dict[Opening, bool]) -> list[Opening]:
    if verb == "add":
        return [opening for opening in is_open if not is_open[opening]]
    return [opening for opening in is_open if is_open[opening]]


def _rich_rule(opening: Opening) -> str:
    family = "ipv6" if ":" in opening.source else "ipv4"
    return (
        f'rule family="{family}" source address="{opening.source}" port port="{opening.port}" '
        'protocol="tcp" accept'
    )


def firewalld_edits(
    verb: Verb, listed: Sequence[Opening], command: list[str], trusted: str, rules: str
) -> Iterator[Edit]:
    """`trusted` and `rules` are what `command` lists."""
    sources = trusted.split()
    if hosts := _due(verb, {own: own.source in sources for own in listed if not own.port}):
        options = [f"--{verb}-source={opening.source}" for opening in hosts]
        yield Edit(hosts, shlex.join([*command, "--zone=trusted", *options]))
    lines = rules.splitlines()
    if ports := _due(verb, {own: _rich_rule(own) in lines for own in listed if own.port}):
        options = [f"--{verb}-rich-rule={_rich_rule(opening)}" for opening in ports]
        yield Edit(ports, shlex.join([*command, *options]))


def _firewalld(verb: Verb, listed: Sequence[Opening]) -> Iterator[Edit]:
    # Both, because a reload would drop what an admin or Docker has added to the running rules.
    for command in (["firewall-cmd", "--permanent"], ["firewall-cmd"]):
        trusted = output(*command, "--zone=trusted", "--list-sources")
        has_ports = any(opening.port for opening in listed)
        rules = output(*command, "--list-rich-rules") if has_ports else ""
        yield from firewalld_edits(verb, listed, command, trusted, rules)


def _ufw_rule(opening: Opening) -> str:
    port = f" to any port {opening.port} proto tcp" if opening.port else ""
    return f"allow from {opening.source}{port}"


def ufw_edits(verb: Verb, listed: Sequence[Opening], shown: str) -> Iterator[Edit]:
    """`shown` is what `ufw show added` prints."""
    added = {line.partition(" comment ")[0] for line in shown.splitlines()}
    if due := _due(verb, {own: f"ufw {_ufw_rule(own)}" in added for own in listed}):
        form = "ufw prepend {} comment hpcdeploy" if verb == "add" else "ufw delete {}"
        yield Edit(due, "\n".join(form.format(_ufw_rule(opening)) for opening in due))


def _ufw(verb: Verb, listed: Sequence[Opening]) -> Iterator[Edit]:
    return ufw_edits(verb, listed, output("ufw", "show", "added"))


def openings(verb: Verb, declared: Sequence[tuple[str, int]], record: str) -> Iterator[Step]:
    """Adds those that are declared, or removes the others.

    `record` lists those that were made here.
    """
    made = [Opening(*stored) for stored in json.loads(text_of(record) or "[]")]
    if verb == "remove" and not made:
        return
    firewalls = {}
    if os.path.isdir("/etc/firewalld") and is_active("firewalld"):
        firewalls["firewalld"] = _firewalld
    if "Status: active" in call("ufw", "status").stdout:
        firewalls["ufw"] = _ufw
    if not firewalls:
        return
    wanted = [Opening(address, port) for source, port in declared for address in _resolved(source)]
    listed = wanted if verb == "add" else [opening for opening in made if opening not in wanted]
    if not listed:
        return
    for name, firewall in firewalls.items():
        for edit in firewall(verb, listed):
            named = ", ".join(map(str, edit.openings))
            if verb == "add":
                made = sorted({*made, *edit.openings})
                yield Step("", writing(record, json.dumps(made)))
                yield Step(f"{name}: let in {named}", edit.script)
            else:
                yield Step(f"{name}: no longer let in {named}", edit.script)
    if verb == "remove":
        kept = [opening for opening in made if opening in wanted]
        yield Step("forget them", writing(record, json.dumps(kept)))
