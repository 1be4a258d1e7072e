"""A simulated scheduler, which answers the commands that list, drain and resume nodes."""

import json
import math
import re
import shlex
from dataclasses import dataclass
from urllib.parse import quote, unquote

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.base.hostlist import expand


@dataclass
class FakeNode:
    reason: str = ""
    drained: bool = False
    down: bool = False


@dataclass
class FakeJob:
    id: str
    nodes: tuple[str, ...]
    partition: str
    ends: float
    user: str


class FakeScheduler:
    """As it is, it stands for no scheduler."""

    def __init__(self, site):
        self._site = site
        self.answering = True
        self.nodes = {}
        # The hosts of each.
        self.partitions = {}
        # The state of each that is not up.
        self.closed = {}
        self._jobs = []

    @property
    def jobs(self):
        return [job for job in self._jobs if job.ends > self._site.clock.now]

    def start_job(self, *nodes, seconds=math.inf, partition=None, user="ada"):
        ends = self._site.clock.now + seconds
        partition = partition or next(iter(self.partitions))
        self._jobs.append(FakeJob(str(len(self._jobs) + 1), nodes, partition, ends, user))
        return self._jobs[-1]

    def busy(self, name):
        return any(name in job.nodes for job in self.jobs)

    def reasons(self):
        return {name: node.reason for name, node in self.nodes.items() if node.reason}

    def drain(self, name, reason):
        self.nodes[name].reason = reason
        self.nodes[name].drained = True
        self._site.log.append((name, "drain"))

    def resume(self, name):
        self.nodes[name] = FakeNode()
        self._site.log.append((name, "resume"))

    def started(self, host, service):
        """The controller's daemon takes the nodes and partitions of the cluster file."""
        if service.name in ("slurmctld", "pbs", "gridengine-master"):
            cluster = self._site.cluster
            self.partitions = {
                name: [member.name for member in cluster.partition_hosts(name)]
                for name in cluster.partitions
            }
            members = (name for names in self.partitions.values() for name in names)
            self.nodes = {name: self.nodes.get(name, FakeNode()) for name in members}

    def run(self, script):
        """None for a script that is not the scheduler's."""
        if "\nsystemctl " in script or "sha256sum" in script:
            return None
        for cue, command in self.commands().items():
            if cue in script:
                if not self.answering or not self.partitions:
                    return Output(1, "", "error: Unable to contact the controller")
                return Output(0, command(script) or "", "")
        return None

    def commands(self):
        return {}


class FakeSlurm(FakeScheduler):
    def commands(self):
        return {"sinfo ": self._sinfo, "squeue ": self._squeue, "scontrol update ": self._update}

    def _state(self, name):
        if self.nodes[name].drained:
            return "draining" if self.busy(name) else "drained"
        if self.nodes[name].down:
            return "down"
        return "mixed" if self.busy(name) else "idle"

    def _listing(self, script, rows):
        words = shlex.split(script)
        form = words[words.index("--format") + 1]
        return "".join(re.sub(r"%(\w)", lambda m, row=row: row[m[1]], form) + "\n" for row in rows)

    def _sinfo(self, script):
        if "%a" in script:
            return "".join(f"{name} {state}\n" for name, state in self.closed.items())
        hardware = {"m": "1000", "c": "2", "G": "(null)"}
        rows = [
            {"N": name, "R": partition, "T": self._state(name), **hardware}
            | {"E": self.nodes[name].reason or "none"}
            for partition, names in self.partitions.items()
            for name in names
        ]
        return self._listing(script, rows)

    def _squeue(self, script):
        rows = [
            {"i": job.id, "P": job.partition, "N": ",".join(job.nodes), "u": job.user}
            for job in self.jobs
        ]
        return self._listing(script, rows)

    def _update(self, script):
        given = dict(word.split("=", 1) for word in shlex.split(script)[2:])
        for name in expand(given["NodeName"]):
            if given["State"] == "DRAIN":
                self.drain(name, given["Reason"])
            else:
                self.resume(name)


class FakePbs(FakeScheduler):
    def commands(self):
        return {"pbsnodes -a": self._nodes, "pbsnodes -": self._mark, "qstat -f": self._qstat}

    def _nodes(self, script):
        listed = {}
        for name, node in self.nodes.items():
            states = [s for s, on in {"offline": node.drained, "down": node.down}.items() if on]
            queues = [queue for queue, names in self.partitions.items() if name in names]
            listed[name] = {
                "state": ",".join(states) or "free",
                "comment": node.reason,
                "jobs": [job.id for job in self.jobs if name in job.nodes],
                "resources_available": {"queues": ",".join(queues)},
            }
        return json.dumps({"nodes": listed})

    def _qstat(self, script):
        return "".join(
            f"Job Id: {job.id}\n    Job_Owner = {job.user}@head1\n    queue = {job.partition}\n"
            f"    exec_host = {'+'.join(f'{name}/0' for name in job.nodes)}\n"
            for job in self.jobs
        )

    def _mark(self, script):
        _, option, _, comment, *names = shlex.split(script.partition("; ")[2])
        for name in names:
            if option == "-o":
                self.drain(name, comment)
            else:
                self.resume(name)


class FakeGridEngine(FakeScheduler):
    def commands(self):
        return {"qstat -f": self._qstat, "qmod -": self._qmod}

    def _qstat(self, script):
        instances = [
            self._instance(queue, name)
            for queue, names in self.partitions.items()
            for name in names
        ]
        return f"<job_info><queue_info>{''.join(instances)}</queue_info></job_info>"

    def _instance(self, queue, name):
        node = self.nodes[name]
        marks = "".join(mark for mark, on in {"d": node.drained, "u": node.down}.items() if on)
        jobs = [
            f"<job_list><JB_job_number>{job.id}</JB_job_number>"
            f"<JB_owner>{job.user}</JB_owner></job_list>"
            for job in self.jobs
            if name in job.nodes and job.partition == queue
        ]
        return (
            f"<Queue-List><name>{queue}@{name}</name><slots_used>{len(jobs)}</slots_used>"
            f"<slots_total>2</slots_total><state>{marks}</state>"
            f'<resource name="drain_reason">{quote(node.reason) or "NONE"}</resource>'
            f"{''.join(jobs)}</Queue-List>"
        )

    def _qmod(self, script):
        for name in re.findall(r"\*@([\w-]+)", script):
            if "qmod -d" in script:
                self.drain(name, unquote(re.search(r"drain_reason=([^\s']+)", script)[1]))
            else:
                self.resume(name)


KINDS = {"slurm": FakeSlurm, "pbs": FakePbs, "gridengine": FakeGridEngine, "none": FakeScheduler}
