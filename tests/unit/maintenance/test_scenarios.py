"""The stories of tests/scenarios.py, on simulated hosts."""

import contextlib
import shlex

import pytest

from tests.scenarios import CLUSTER, NODES, SCENARIOS, SLURMD_TIMEOUT


class Driver:
    def __init__(self, site):
        self._site = site
        self._slurm = site.scheduler
        self._slurm.timeout = SLURMD_TIMEOUT
        self.run = site.run
        self.wait = site.clock.advance

    def apply(self, replacement):
        self._site.edit(replacement)
        self._site.apply("--yes")

    def until(self, holds):
        for _ in range(40):
            if holds():
                return
            self.wait(5)
        raise AssertionError(f"It never held: {self.reasons()}")

    def reasons(self):
        return self._slurm.reasons()

    def fault(self, kind, node):
        self._site.hosts[node].faults.add(kind)

    def mend(self, kind, node):
        self._site.hosts[node].faults.discard(kind)

    def scontrol(self, *words):
        assert self._slurm.run(shlex.join(["scontrol", "update", *words])).code == 0

    def systemctl(self, host, verb, unit):
        stopped = self._site.hosts[host].stopped
        (stopped.add if verb == "stop" else stopped.discard)(unit)

    def submit(self, seconds, node=None):
        return self._slurm.submit(seconds, node)

    def job(self, job):
        return job.state, job.node

    def cancel(self, job):
        self._slurm.run(f"scancel --quiet {job.id}")

    def crash(self, node):
        self._site.hosts[node].reboot()

    def wait_out_the_boot(self):
        pass

    def while_waiting(self, meanwhile, *command):
        clock = self._site.clock
        acts = [meanwhile]
        clock.on_sleep = lambda: acts and acts.pop()()
        document = self.run(*command, code=None)
        assert not acts
        return document

    @contextlib.contextmanager
    def slow_boots(self, seconds):
        for node in NODES:
            self._site.hosts[node].boot_seconds = seconds
        yield

    @contextlib.contextmanager
    def noting_reasons(self, seen):
        self._site.clock.on_sleep = lambda: seen.update(self.reasons().values())
        yield


@pytest.mark.parametrize("story", SCENARIOS, ids=lambda story: story.__name__)
def test_scenario(story, fake):
    site = fake(CLUSTER.replace("connection: lab\n", "")).deployed()
    story(Driver(site))
    assert site.scheduler.reasons() == {}
