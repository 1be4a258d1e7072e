"""The controller's look at the nodes of `--requeue` jobs. A timer runs it.

Slurm starts a job again only when its dead node is set down, and that ends every job on the node.
So a node is set down only if it gives no sign of life at all, and the controller can tell.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Collection, Mapping, Sequence

from hpcdeploy.agent.schedulers.interface import SchedulerError
from hpcdeploy.agent.watch.senses import Senses, SlurmNode, WatchedJob
from hpcdeploy.base.hostlist import brief

TICK_SECONDS = 10
SILENT_SECONDS = 20
# For a node that also has a job which has not asked to be restarted.
SHARED_SILENT_SECONDS = 30
# More nodes than this do not die at once: then a switch is at fault, or the controller's link.
MOST_SILENT = 2
_NEIGHBOURS = 8
_ROUND_SECONDS = 2
# A round that takes longer was held up on the controller, which heard nothing meanwhile.
_LONGEST_ROUND = 5


def _neighbours(nodes: Mapping[str, SlurmNode], suspects: Collection[str]) -> set[str]:
    """The nearest by name that Slurm counts on. They are likely to share a suspect's switch."""
    others = sorted(
        name for name, node in nodes.items() if node.is_in_service and name not in suspects
    )
    found: set[str] = set()
    for suspect in suspects:
        middle = bisect.bisect(others, suspect)
        found.update(others[max(middle - _NEIGHBOURS, 0) : middle + _NEIGHBOURS])
    return found


class _Inquiry:
    def __init__(
        self, senses: Senses, jobs: Sequence[WatchedJob], nodes: Mapping[str, SlurmNode]
    ) -> None:
        self._senses = senses
        self._jobs = jobs
        self._nodes = nodes
        hosts = {host for job in jobs for host in job.hosts if host in nodes}
        answers = senses.answers({host: nodes[host] for host in hosts if not nodes[host].is_down})
        self.suspects = {host for host, has_answered in answers.items() if not has_answered}
        self._last_beats: dict[str, float] = {}

    def _acquit(self, hosts: Collection[str], why: str) -> None:
        if hosts := self.suspects.intersection(hosts):
            self.suspects -= hosts
            self._senses.log(f"Left to Slurm's timeout, though silent: {brief(hosts)}. {why}")

    def ask_hosts(self) -> None:
        asked = self.suspects | _neighbours(self._nodes, self.suspects)
        answers = self._senses.answers({host: self._nodes[host] for host in asked})
        silent = {host for host, has_answered in answers.items() if not has_answered}
        self.suspects &= silent
        if len(silent) > MOST_SILENT or 2 * len(silent) > len(answers):
            self._acquit(self.suspects, "Too few nodes answer, so the network may be at fault.")

    def read_pulses(self) -> None:
        for job in self._jobs:
            if self.suspects.isdisjoint(job.hosts):
                continue
            if not (beat := self._senses.last_beat(job)):
                self._acquit(job.hosts, f"The folder of job {job.id}'s log cannot be read here.")
            elif self._last_beats.setdefault(job.id, beat.at) != beat.at:
                self._acquit([beat.host], f"Job {job.id} still writes from there.")

    def set_down(self, silent_seconds: float) -> None:
        for host in sorted(self.suspects):
            own = [job for job in self._jobs if host in job.hosts]
            is_shared = not {job.id for job in own}.issuperset(self._senses.jobs_on(host))
            if silent_seconds >= SHARED_SILENT_SECONDS or not is_shared:
                self._senses.set_down(host, [job.id for job in own])
                self._senses.log(f"{host} is set down: no sign of life for {silent_seconds:.0f} s.")
                self.suspects.remove(host)


def look(senses: Senses) -> None:
    """It stays for as long as a node is in doubt, so that nothing has to be stored."""
    with contextlib.suppress(SchedulerError):
        if not (jobs := senses.watched_jobs()):
            return
        last = senses.now()
        inquiry = _Inquiry(senses, jobs, senses.nodes())
        silent_seconds = 0.0
        while inquiry.suspects:
            senses.sleep(max(last + _ROUND_SECONDS - senses.now(), 0))
            inquiry.read_pulses()
            inquiry.ask_hosts()
            now = senses.now()
            silent_seconds += min(now - last, _LONGEST_ROUND)
            last = now
            if silent_seconds >= SILENT_SECONDS:
                inquiry.set_down(silent_seconds)
