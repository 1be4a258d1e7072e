"""The healer's look at a silent node and at its BMC, and the power cycle."""

from __future__ import annotations

import json
from collections.abc import Mapping

from hpcdeploy.agent.healing.controller import Controller
from hpcdeploy.agent.healing.observations import Frozen, Spared
from hpcdeploy.agent.healing.record import Record
from hpcdeploy.agent.healing.rules import BMCS
from hpcdeploy.agent.power import questions
from hpcdeploy.agent.power.bmc import Bmc, BmcError, Client
from hpcdeploy.agent.power.identity import Owners
from hpcdeploy.agent.watch import control

# The others are for an answer that does not keep to the standard.
_FAILURES = (BmcError, LookupError, TypeError, AttributeError)


def is_silent(name: str, ssh_address: str, ssh_port: int) -> bool:
    """Neither slurmd nor sshd says a word."""
    return control.is_dead(ssh_address, ssh_port) and bool(control.dead_among([name]))


def try_on(controller: Controller, name: str, records: Mapping[str, Record]) -> None:
    """Call it without the lock, since a BMC may be slow. The decision is made again under it."""
    stored = json.loads(controller.host.read(BMCS) or "{}").get(name)
    if not stored:
        return
    bmc = questions.client(Bmc(**stored["bmc"]))
    why = "It still answers at the port of slurmd or sshd."
    if is_silent(name, *stored["ssh"]):
        why = _objection(controller, name, bmc, records)
    with controller.locked():
        if not why:
            settled = controller.settle([Frozen(name)])
            if settled.unwritten or settled.records[name].cycled != settled.now:
                return
            try:
                controller.host.log(f"{name} is frozen, and gets a power cycle.")
                bmc.switch("cycle")
                return
            except _FAILURES as error:
                why = f"Its BMC: {error}."
        controller.settle([Spared(name, why)])


def _objection(
    controller: Controller, name: str, bmc: Client, records: Mapping[str, Record]
) -> str:
    known = {host: record.identity for host, record in records.items()}
    own = controller.host.identity()
    if own not in known.values():
        known["the controller"] = own
    try:
        if not bmc.is_on():
            return "Its power is off."
        owner = Owners(known).of(bmc.identity())
    except _FAILURES as error:
        return f"Its BMC: {error}."
    if owner == name:
        return ""
    return f"Its `bmc.address` is that of {owner or 'a machine that is not known'}."
