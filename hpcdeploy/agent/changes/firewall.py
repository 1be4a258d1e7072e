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

from hpcdeploy.agent.changes.steps import Step, call, is_active, output, text_of, writing

# A source, and a port or 0 for all.
Opening = tuple[str, int]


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


def _firewalld(verb: str, listed: Sequence[Opening]) -> Iterator[tuple[list[Opening], str]]:
    def rule(source: str, port: int) -> str:
        family = "ipv6" if ":" in source else "ipv4"
        return (
            f'rule family="{family}" source address="{source}" port port="{port}" '
            'protocol="tcp" accept'
        )

    # Both, because a reload would drop what an admin or Docker has added to the running rules.
    for base in (["firewall-cmd", "--permanent"], ["firewall-cmd"]):
        sources = output(*base, "--zone=trusted", "--list-sources").split()
        rules = (
            output(*base, "--list-rich-rules").splitlines()
            if any(port for _, port in listed)
            else []
        )
        due = [
            (s, p)
            for s, p in listed
            if (rule(s, p) in rules if p else s in sources) == (verb == "remove")
        ]
        if hosts := [f"--{verb}-source={source}" for source, port in due if not port]:
            yield due, shlex.join([*base, "--zone=trusted", *hosts])
        if ports := [f"--{verb}-rich-rule={rule(source, port)}" for source, port in due if port]:
            yield due, shlex.join([*base, *ports])


def _ufw(verb: str, listed: Sequence[Opening]) -> Iterator[tuple[list[Opening], str]]:
    def rule(source: str, port: int) -> str:
        return f"allow from {source}" + (f" to any port {port} proto tcp" if port else "")

    added = {line.partition(" comment ")[0] for line in output("ufw", "show", "added").splitlines()}
    if due := [
        opening for opening in listed if (f"ufw {rule(*opening)}" in added) == (verb == "remove")
    ]:
        form = "ufw prepend {} comment hpcdeploy" if verb == "add" else "ufw delete {}"
        yield due, "\n".join(form.format(rule(*opening)) for opening in due)


def openings(verb: str, declared: Sequence[Opening], record: str) -> Iterator[Step]:
    """Adds those that are declared, or removes the others.

    `record` lists those that were made here.
    """
    made: list[Opening] = [(source, port) for source, port in json.loads(text_of(record) or "[]")]
    if verb == "remove" and not made:
        return
    firewalls = (
        {"firewalld": _firewalld}
        if os.path.isdir("/etc/firewalld") and is_active("firewalld")
        else {}
    )
    firewalls |= {"ufw": _ufw} if "Status: active" in call("ufw", "status").stdout else {}
    wanted = (
        [(address, port) for source, port in declared for address in _resolved(source)]
        if firewalls
        else []
    )
    listed = wanted if verb == "add" else [opening for opening in made if opening not in wanted]
    for name, firewall in firewalls.items() if listed else ():
        for due, script in firewall(verb, listed):
            if verb == "add":
                yield Step("", writing(record, json.dumps(made := sorted({*made, *due}))))
            named = ", ".join(source + (f" to port {port}" if port else "") for source, port in due)
            yield Step(
                f"{name}: {'let in' if verb == 'add' else 'no longer let in'} {named}", script
            )
    if verb == "remove" and firewalls and listed:
        yield Step(
            "forget them",
            writing(record, json.dumps([opening for opening in made if opening in wanted])),
        )
