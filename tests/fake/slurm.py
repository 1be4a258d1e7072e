"""A simulated Slurm. Its moves are those of node_mgr.c and ping_nodes.c in release 24.11, which
without accounting keeps the reason of a node that is back in service.

tests/scenarios.py holds it to the real one.
"""

import math
import re
import shlex
from dataclasses import dataclass
from typing import NamedTuple

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.base.hostlist import expand
from tests.fake import healing
from tests.fake.scheduler import FakeScheduler

_MARK = "|0123456789abcdef|"
_SILENT = "Not responding"
_LOAD_SECONDS = 40


@dataclass
class Queued:
    id: str
    seconds: float
    # The node that it asks for, and then the one that it has.
    wants: str | None = None
    name: str = "train"
    user: str = "ada"
    state: str = "PENDING"
    node: str | None = None
    running: object = None
    # The fault that it leaves on its node while it runs.
    makes: str | None = None


class Reservation(NamedTuple):
    nodes: str
    start: float
    end: float
    flags: str


class FakeSlurm(FakeScheduler):
    def __init__(self, site):
        super().__init__(site)
        self.timeout = 300
        # Jobs that went through the queue. Each takes a whole node.
        self.queue = []
        self.ended = []
        self.commands_run = 0
        self.reservations = {}
        # Called with the job and the node's name, once the prolog has let it start.
        self.on_start = lambda job, name: None
        self.on_resume = lambda name: None

    def commands(self):
        return {
            "scontrol --oneliner show reservation": self._show_reservations,
            "scontrol create ReservationName=": self._reserve,
            "scontrol update ReservationName=": self._reserve,
            "scontrol delete ReservationName=": self._reserve,
            "scontrol update ": self._update,
            "sinfo ": self._sinfo,
            "squeue ": self._squeue,
            "sbatch --quiet ": self._sbatch,
            "scancel --quiet ": self._scancel,
        }

    def state(self, name):
        node = self.nodes[name]
        mark = "*" if node.silent_since is not None else ""
        reserved = self._reserved(name)
        if any("MAINT" in one.flags for one in reserved):
            if not (node.drained or node.down or self.busy(name)):
                return "maint" + mark
            mark = "$"
        if node.drained:
            return ("draining" if self.busy(name) else "drained") + mark
        if node.down:
            return "down" + mark
        return ("mixed" if self.busy(name) else "reserved" if reserved else "idle") + mark

    def _reserved(self, name, seconds=0):
        """The reservations that it has at some time in the next `seconds`."""
        now = self._site.clock.time() if self.reservations else 0
        return [
            one
            for one in self.reservations.values()
            if one.start <= now + seconds and now < one.end and name in expand(one.nodes)
        ]

    def _show_reservations(self, script):
        listed = "".join(
            f"ReservationName={name} StartTime={one.start:.0f} EndTime={one.end:.0f} Duration=01:00:00 "
            f"Nodes={one.nodes} NodeCnt=1 PartitionName=(null) Flags={one.flags},SPEC_NODES\n"
            for name, one in self.reservations.items()
        )
        return listed or "No reservations in the system\n"

    def _reserve(self, script):
        _, verb, *words = shlex.split(script)
        given = dict(word.split("=", 1) for word in words)
        name = given["ReservationName"]
        if (verb == "create") == (name in self.reservations):
            return Output(1, "", "error: Requested reservation is invalid")
        if verb == "delete":
            del self.reservations[name]
        elif verb == "update":
            self.reservations[name] = self.reservations[name]._replace(nodes=given["Nodes"])
        else:
            now = math.floor(self._site.clock.time())
            start = now if given["StartTime"] == "now" else int(given["StartTime"][3:])
            end = int(given["EndTime"][3:]) if "EndTime" in given else now + 365 * 86400
            self.reservations[name] = Reservation(given["Nodes"], start, end, given["Flags"])
        return None

    def _sinfo(self, script):
        if "%a" in script:
            return "".join(f"{name} {state}\n" for name, state in self.closed.items())
        if "TimeStamp" in script:
            return ""
        only = script.partition(" --nodes ")[2].partition(" ")[0]
        members = [
            (name, partition)
            for partition, names in self.partitions.items()
            for name in names
            if only in ("", name)
        ]
        if "Extra" in script:
            return _listing((name, self.nodes[name].extra or "(null)") for name, _ in members)
        hardware = ("1000", "2", "(null)")
        return _listing(
            (name, partition, self.state(name), *hardware, self.nodes[name].reason or "none")
            for name, partition in members
        )

    def _squeue(self, script):
        partition = next(iter(self.partitions))
        rows = [
            {"i": job.id, "P": job.partition, "N": ",".join(job.nodes), "u": job.user}
            | {"j": job.name, "T": "RUNNING", "r": "None"}
            for job in self.jobs
        ] + [
            {"i": job.id, "P": partition, "N": "", "u": job.user}
            | {"j": job.name, "T": "PENDING", "r": "Resources"}
            for job in self.queue
            if job.state == "PENDING"
        ]
        codes = re.findall(r"%(\w)", script)
        return _listing([row.get(code, "") for code in codes] for row in rows)

    def _update(self, script):
        self.commands_run += 1
        if extra := re.fullmatch(r"scontrol update NodeName=(\S+) 'Extra=(.*)'", script, re.DOTALL):
            self.nodes[extra[1]].extra = extra[2].replace("'\"'\"'", "'")
            return None
        given = dict(word.split("=", 1) for word in shlex.split(script)[2:])
        refused = False
        for name in expand(given["NodeName"]):
            if "State" not in given:
                self.nodes[name].reason = given["Reason"]
            elif given["State"] == "DRAIN":
                self.drain(name, given["Reason"])
            elif given["State"] == "DOWN":
                self.nodes[name].reason = given["Reason"]
                self.set_down(name)
            elif self.nodes[name].drained or self.nodes[name].down:
                self.on_resume(name)
                reason = given.get("Reason", self.nodes[name].reason)
                self.resume(name)
                self.nodes[name].reason = reason
            else:
                refused = True
        return Output(1, "", "slurm_update error: Invalid node state") if refused else None

    def _sbatch(self, script):
        given = dict(word[2:].split("=", 1) for word in shlex.split(script) if "=" in word)
        self.submit(_LOAD_SECONDS, given["nodelist"], name=given["job-name"], user="root")

    def _scancel(self, script):
        for job in [job for job in self.queue if job.id in script.split()]:
            self._end(job, "CANCELLED")

    def submit(self, seconds, wants=None, **fields):
        self.queue.append(Queued(self.next_id(), seconds, wants, **fields))
        return self.queue[-1]

    def next_event(self):
        return min((job.running.ends for job in self.queue if job.running), default=float("inf"))

    def step(self):
        """What slurmctld and the slurmds do by themselves."""
        if not self.answering:
            return
        now = self._site.clock.now
        for name, node in self.nodes.items():
            self._ping(name, node, now)
        for job in list(self.queue):
            if job.running and self.nodes[job.node].silent_since is None:
                host = self._site.hosts[job.node]
                if job.user != "root" and host.is_broken(besides=job.makes):
                    self._end(job, "FAILED")
                elif job.running.ends <= now:
                    if job.user == "root":
                        healing.health_check(self._site, host, "load-test")
                    self._end(job, "COMPLETED")
        for job in sorted(self.queue, key=lambda job: job.user == "root"):
            if job.state == "PENDING":
                self._start(job)

    def _ping(self, name, node, now):
        host = self._site.hosts[name]
        if not host.reachable or "slurmd" in host.stopped:
            if node.silent_since is None:
                node.silent_since = now
            if now - node.silent_since >= self.timeout and not node.down:
                node.reason = f"{node.reason} : {_SILENT}" if node.reason else _SILENT
                self.set_down(name)
            return
        rebooted = node.boots != host.reboots
        if node.silent_since is None and not rebooted:
            return
        healing.health_check(self._site, host, "")
        node.silent_since = None
        node.boots = host.reboots
        returns_always = not self._site.interval
        if node.down and (returns_always or (node.reason == _SILENT and not rebooted)):
            node.down = False
        elif rebooted and not returns_always and not (node.drained and not self.busy(name)):
            if node.reason in ("", _SILENT):
                node.reason = "Node unexpectedly rebooted"
            self.set_down(name)

    def set_down(self, name):
        self.nodes[name].down = True
        for job in self.queue:
            if job.node == name and job.running:
                job.running.ends = self._site.clock.now
                job.running = job.node = None
                job.state = "PENDING"

    def _start(self, job):
        for name in [job.wants] if job.wants else self.nodes:
            if self.state(name) != "idle" or not self._site.hosts[name].reachable:
                continue
            if self._reserved(name, job.seconds):
                continue
            if healing.health_check(self._site, self._site.hosts[name], "before-job"):
                if not self.nodes[name].drained:
                    self.drain(name, "Prolog error")
                continue
            job.state = "RUNNING"
            job.node = name
            job.running = self.start_job(name, seconds=job.seconds, user=job.user)
            job.running.id = job.id
            job.running.name = job.name
            self.on_start(job, name)
            if job.makes:
                self._site.hosts[name].faults.add(job.makes)
            return

    def _end(self, job, state):
        job.state = state
        self.queue.remove(job)
        self.ended.append(job)
        if job.running:
            host = self._site.hosts[job.node]
            host.faults.discard(job.makes)
            healing.health_check(self._site, host, "after-job", job_failed=state != "COMPLETED")
            job.running.ends = self._site.clock.now


def _listing(rows):
    return "".join(_MARK.join(row) + _MARK + "\n" for row in rows)
