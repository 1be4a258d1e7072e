"""The steps and the invariants of power. Like the others, they rest on no record."""

import contextlib

from hpcdeploy.operations import power
from hpcdeploy.operations.listener import Listener
from tests.simulation.histories import NODES

FROZEN_AFTER = 60
MAX_OUT = 1


class PowerSteps:
    """A part of `World`."""

    def _watch_power(self):
        self.on_power = self._power_is_switched
        self._admin_who_switches = None
        self._is_healing = False
        # When healing cycled each node, if it has not been in service since.
        self._cycled = {}

    def _freeze(self, step, host):
        if host.reachable:
            host.is_frozen = True
            host.boot_seconds = step.seconds

    def _freeze_for_long(self, step, host):
        self._freeze(step, host)
        self.clock.advance(3 * FROZEN_AFTER)

    def _controller_is_cut_off(self, step, host):
        reached = [self.hosts[name] for name in NODES if self.hosts[name].reachable]
        for own in reached:
            own.reachable = False
        cycled = set(self._cycled)
        was_whole = len(reached) == len(NODES)
        self.clock.advance(3 * FROZEN_AFTER)
        assert not was_whole or self._cycled.keys() <= cycled, (
            "The controller is cut off, and cuts power"
        )
        for own in reached:
            own.reachable = True

    def _bmc_fails(self, step, host):
        host.bmc_answers = False
        self._for(step, lambda: setattr(host, "bmc_answers", True))

    def _power(self, step, host, action):
        request = power.PowerRequest(self, host.name, action, yes=step.seconds > 35)
        before = self._admin_who_switches
        self._admin_who_switches = request
        try:
            power.power(request, Listener())
        finally:
            self._admin_who_switches = before

    def _power_off(self, step, host):
        self._power(step, host, "off")

    def _power_on(self, step, host):
        self._power(step, host, "on")

    def _power_cycle(self, step, host):
        host.boot_seconds = step.seconds
        self._power(step, host, "cycle")

    def _power_is_switched(self, name, action):
        host = self.hosts[name]
        if not self._is_healing:
            agreed = action == "on" or self._admin_who_switches.yes
            is_taken = name in self.watcher.taken_from_a_rollout
            assert agreed or is_taken or not self.scheduler.busy(name), f"{name} is cut unasked"
            return
        assert action == "cycle"
        assert host.has_power, f"Healing turns {name} on"
        assert not host.reachable, f"Healing cuts {name}, which answers"
        assert not self.scheduler.busy(name), f"Healing cuts {name} under a job"
        assert name not in self.watcher.holds, f"Healing cuts {name}, which is held"
        assert not self._controller.lock_holder, f"Healing cuts {name} during a run"
        assert name not in self._cycled, f"{name} gets a second power cycle"
        booting = [
            other
            for other, at in self._cycled.items()
            if self.hosts[other].has_power
            and not self.hosts[other].is_frozen
            and self.hosts[other].booted < at
            # The end of another step's silence lets a simulated host answer while it boots.
            and not self.hosts[other].reachable
        ]
        assert len(booting) < MAX_OUT, f"{name} is cycled past the brake, while {booting} boots"
        self._cycled[name] = self.clock.now

    @contextlib.contextmanager
    def _healing(self):
        self._is_healing = True
        try:
            yield
        finally:
            self._is_healing = False
            self._forget_cycles()

    def _forget_cycles(self):
        if self._cycled:
            out = self.scheduler.reasons()
            self._cycled = {name: at for name, at in self._cycled.items() if name in out}

    def _restore_power(self):
        """A person sees to the nodes that are still off or frozen."""
        for name in NODES:
            host = self.hosts[name]
            host.bmc_answers = True
            if host.is_frozen or not host.has_power:
                host.is_frozen = False
                host.has_power = True
                host.reboot()
