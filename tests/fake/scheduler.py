"""A simulated scheduler, which answers the commands that list, drain and resume nodes."""

import json
import math
import re
import shlex
from dataclasses import dataclass
from urllib.parse import quote, unquote

from hpcdeploy.agent.probe.command import Output


@dataclass
class FakeNode:
    reason: str = ""
    drained: bool = False
    down: bool = False
    extra: str = ""
    silent_since: float | None = None
    # How often the host had booted when the scheduler last heard of it.
    boots: int = 0


@dataclass
class FakeJob:
    id: str
    nodes: tuple[str, ...]
    partition: str
    ends: float
    user: str
    name: str = "train"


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
        self._last_id = 0

    @property
    def jobs(self):
        self._jobs = [job for job in self._jobs if job.ends > self._site.clock.now]
        return self._jobs

    def next_id(self):
        self._last_id += 1
        return str(self._last_id)

    def next_event(self):
        return math.inf

    def step(self):
        pass

    def start_job(self, *nodes, seconds=math.inf, partition=None, user="ada"):
        ends = self._site.clock.now + seconds
        partition = partition or next(iter(self.partitions))
        self._jobs.append(FakeJob(self.next_id(), nodes, partition, ends, user))
        return self._jobs[-1]

    def busy(self, name):
        return any(name in job.nodes for job in self.jobs)

    def reasons(self):
        return {
            name: node.reason
            for name, node in self.nodes.items()
            if node.reason and (node.drained or node.down)
        }

    def drain(self, name, reason):
        self.nodes[name].reason = reason
        self.nodes[name].drained = True
        self._site.log.append((name, "drain"))

    def resume(self, name):
        node = self.nodes[name]
        node.reason = ""
        node.drained = node.down = False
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
            self.nodes = {
                name: self.nodes.get(name, FakeNode(boots=self._site.hosts[name].reboots))
                for name in members
            }

    def run(self, script):
        """None for a script that is not the scheduler's."""
        if "\nsystemctl " in script or "sha256sum" in script:
            return None
        for cue, command in self.commands().items():
            if cue in script:
                if not self.answering or not self.partitions:
                    return Output(1, "", "error: Unable to contact the controller")
                printed = command(script) or ""
                return printed if isinstance(printed, Output) else Output(0, printed, "")
        return None

    def commands(self):
        return {}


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
