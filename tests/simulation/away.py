"""The steps of maintenance windows, and of nodes that miss an apply."""

from hpcdeploy.operations import nodes
from hpcdeploy.operations.listener import Listener


class AwaySteps:
    """A part of `World`."""

    def _window(self, step, host):
        request = nodes.DrainRequest(self, host.name, "fans", f"{step.seconds}s", "3m")
        nodes.drain(request, Listener())

    def _cancel_window(self, step, host):
        nodes.drain(nodes.DrainRequest(self, host.name, None, cancel=True), Listener())

    def _misses_apply(self, step, host):
        """The node does not answer, with or without an admin's drain, while the file changes."""
        if not host.reachable:
            return
        host.reachable = False
        self.clock.later(100 + step.seconds, lambda: setattr(host, "reachable", True))
        if step.seconds < 35:
            self._drain(step, host)
        else:
            self.clock.advance(90)
        self.scheduler.submit(20, host.name)
        self._edit(step, host)
        self._apply(step._replace(seconds=20), host)
        if step.seconds in (5, 35):
            self.clock.advance(300)
            self._scontrol_resume(step, host)
