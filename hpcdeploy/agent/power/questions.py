"""What the admin's machine has the controller ask of a BMC."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Literal

from hpcdeploy.agent.power import identity
from hpcdeploy.agent.power.bmc import Action, Bmc, BmcError, Client
from hpcdeploy.agent.power.identity import Identity
from hpcdeploy.agent.power.ipmi import Ipmi
from hpcdeploy.agent.power.redfish import Redfish
from hpcdeploy.agent.probe.question import Question

_SWITCH_SECONDS = 60


def client(bmc: Bmc) -> Client:
    return Redfish(bmc) if bmc.protocol == "redfish" else Ipmi(bmc)


@dataclass(frozen=True)
class Reading:
    is_on: bool
    identity: Identity


@dataclass(frozen=True)
class ReadPower(Question[Reading]):
    bmc: Bmc

    def time_limit(self) -> float:
        return 100.0

    def answer(self) -> Reading:
        asked = client(self.bmc)
        return Reading(asked.is_on(), asked.identity())


@dataclass(frozen=True)
class SwitchPower(Question[None]):
    """`on` and `off` end once the BMC shows the new state."""

    bmc: Bmc
    action: Action

    def time_limit(self) -> float:
        return 2.0 * _SWITCH_SECONDS

    def answer(self) -> None:
        asked = client(self.bmc)
        asked.switch(self.action)
        deadline = time.monotonic() + _SWITCH_SECONDS
        while self.action != "cycle" and asked.is_on() != (self.action == "on"):
            if time.monotonic() > deadline:
                raise BmcError(f"the power is still not {self.action} after {_SWITCH_SECONDS} s")
            time.sleep(1)


@dataclass(frozen=True)
class ReadBmc(Question[str]):
    bmc: Bmc
    what: Literal["events", "inventory"]

    def time_limit(self) -> float:
        return 180.0

    def answer(self) -> str:
        asked = client(self.bmc)
        return asked.events() if self.what == "events" else asked.inventory()


@dataclass(frozen=True)
class Identify(Question[Identity]):
    """For the host itself."""

    def answer(self) -> Identity:
        return identity.own()
