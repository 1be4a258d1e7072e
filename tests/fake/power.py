"""The BMCs of simulated hosts. tests/unit/power and the lab test the real protocols."""

from hpcdeploy.agent.healing import power_cycles
from hpcdeploy.agent.power import questions
from hpcdeploy.agent.power.bmc import BmcError, Client
from hpcdeploy.spec.bmcs import bmcs_of


class FakeBmc(Client):
    def __init__(self, site, host):
        self._site = site
        self._host = host

    def _reached(self):
        if not self._host.bmc_answers:
            raise BmcError("it does not answer")
        return self._host

    def is_on(self):
        return self._reached().has_power

    def identity(self):
        return self._reached().healing.identity()

    def switch(self, action):
        host = self._reached()
        self._site.on_power(host.name, action)
        self._site.log.append((host.name, f"power {action}"))
        if action != "on" or not host.has_power:
            host.is_frozen = False
            host.has_power = action != "off"
            if host.has_power:
                host.reboot()

    def events(self):
        return f"The events of {self._reached().name}\n"

    def inventory(self):
        return f"The parts of {self._reached().name}\n"


def give_bmcs(site, monkeypatch):
    """Each host has the BMC that the file gives it now. A later edit does not move a cable."""
    wired = {bmc.address: site.hosts[name] for name, bmc in bmcs_of(site.cluster).items()}
    site.on_power = lambda name, action: None
    monkeypatch.setattr(questions, "client", lambda bmc: FakeBmc(site, wired[bmc.address]))
    monkeypatch.setattr(power_cycles, "is_silent", lambda name, *_: not site.hosts[name].reachable)
    return site
