"""A cluster of simulated hosts. It stands in for the transport, for Ansible and for the clock."""

import base64
import contextlib
import heapq
import io
import json

from hpcdeploy.agent.healing import healer
from hpcdeploy.agent.probe.question import Bundle
from hpcdeploy.agent.schedulers.interface import SchedulerError
from hpcdeploy.cli import app
from hpcdeploy.deploy import runner
from hpcdeploy.maintenance import drains, reboots, waiting
from hpcdeploy.operations import validate
from hpcdeploy.playbooks.role import RoleTask
from hpcdeploy.remote import transport
from hpcdeploy.spec import loader
from tests.fake import healing
from tests.fake.host import FakeHost
from tests.fake.scheduler import FakeGridEngine, FakePbs, FakeScheduler
from tests.fake.slurm import FakeSlurm

CLUSTER = """\
version: 1
name: test
os: debian-12
networks:
  cluster: {subnet: 192.0.2.0/24, mtu: 9000}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 192.0.2.1}}
  compute: {hosts: "node[1-3]", addresses: {cluster: 192.0.2.10 + n}, cpus: 2, memory: 4GiB}
users:
  ada: {uid: 2001}
scheduler:
  kind: slurm
  partitions:
    batch: {nodes: [compute], default: true}
    short: {nodes: [node1], max_time: 30m}
"""
_NO_ROUTE = "ssh: connect to host port 22: No route to host"
KINDS = {"slurm": FakeSlurm, "pbs": FakePbs, "gridengine": FakeGridEngine, "none": FakeScheduler}
_EPOCH = 1_800_000_000


def _answer(host, question):
    try:
        if isinstance(question, Bundle):
            return {"value": [_answer(host, one) for one in question.questions]}
        return {"value": host.answer(question)}
    except (KeyError, OSError, SchedulerError, ValueError) as error:
        return {"error": str(error)}


def _apart(step):
    return [RoleTask((one,), True) for one in step.resources] if step.is_for_users else [step]


class Clock:
    """Sleeping takes no time, and lets the cluster do what is due meanwhile."""

    def __init__(self, site):
        self._site = site
        self.now = 0.0
        self._readings = 0
        self._due = []
        # Called whenever a command sleeps.
        self.on_sleep = lambda: None

    def monotonic(self):
        return self.now

    def time(self):
        """No two readings are the same."""
        self._readings += 1
        return round(_EPOCH + self.now + self._readings * 1e-5, 5)

    def later(self, seconds, act):
        self._readings += 1
        heapq.heappush(self._due, (self.now + seconds, self._readings, act))

    def sleep(self, seconds):
        self.advance(seconds)
        assert self.now < 7 * 86400, "It would wait for ever."
        self.on_sleep()

    def advance(self, seconds):
        end = self.now + seconds
        scheduler = self._site.scheduler
        scheduler.step()
        while self.now < end:
            job_ends = scheduler.next_event()
            timer = self._due[0][0] if self._due else end
            self.now = min(end, max(timer, self.now), job_ends if job_ends > self.now else end)
            while self._due and self._due[0][0] <= self.now:
                heapq.heappop(self._due)[2]()
            scheduler.step()


class LockSession:
    def __init__(self, host, path, holder, pattern):
        self._host = host
        self._holder = holder
        self._replies = [{"held": not host.lock_holder, "holder": host.lock_holder or ""}]
        if host.reachable and not host.lock_holder:
            host.lock_holder = holder
            last = max(host.glob(pattern), default=None)
            self._replies[0]["last"] = last and [last, host.text(last)]

    @property
    def alive(self):
        return self._host.reachable and self._host.lock_holder is self._holder

    def send(self, line):
        if line.startswith("{") and self.alive:
            file = json.loads(line)
            self._host.write(file["path"], base64.b64decode(file["content"]), 0o600)
            self._replies.append({"error": None})

    def receive(self):
        if not self._host.reachable or not self._replies:
            raise transport.Unreachable(_NO_ROUTE)
        return self._replies.pop(0)

    def close(self):
        if self._host.lock_holder is self._holder:
            self._host.lock_holder = None


def _plain(answer):
    return {name: value for name, value in vars(answer).items() if not name.startswith("_")}


class FakeSite:
    def __init__(self, file, monkeypatch):
        self.file = file
        self.hosts = {}
        self.clock = Clock(self)
        # What happened, in order: a host, and a resource's id or `drain` or `resume`.
        self.log = []
        # The same for the resources that were applied to a host while a job ran on it.
        self.under_jobs = []
        # Called with the host's name and the resource before each is applied.
        self.before_applying = lambda host, resource: None
        # Called with the host's name: as it is told to reboot, once an admin has accepted it as it
        # is, and with what its own check has found.
        self.on_reboot = lambda host, by_healing: None
        self.on_accept = lambda host: None
        self.on_checked = lambda host, verdicts: None
        self._timers_run = False
        # What the last command wrote to standard error, and its exit code.
        self.said = ""
        self.code = 0
        self.edit()
        self.scheduler = KINDS[self.cluster.scheduler](self)
        self.stand_in(monkeypatch)

    def stand_in(self, monkeypatch):
        monkeypatch.setattr(transport, "current", self)
        monkeypatch.setattr(runner, "run", lambda jobs: [self._play(*job) for job in jobs])
        monkeypatch.setattr(validate, "quick_results", self._quick_results)
        for waiter in (drains, reboots, waiting):
            monkeypatch.setattr(waiter, "time", self.clock)
        # Writing YAML would take most of a test's time.
        for module in ("hpcdeploy.playbooks.role", "hpcdeploy.playbooks.tree"):
            monkeypatch.setattr(f"{module}.to_yaml", lambda data: json.dumps(data).encode())

    def _quick_results(self, cluster, hosts, listener, also=(), had=None):
        return healing.quick_results(self, [host.name for host in hosts], also)

    @property
    def interval(self):
        """Of the health check that is installed. 0 if there is none."""
        return healing.installed_rules(self).interval

    def start_timers(self):
        """Slurm's for the health check, and systemd's for a dead slurmd and for the healer."""

        def every(seconds, act):
            def again():
                if self.interval:
                    act()
                self.clock.later(seconds(self.interval or 300), again)

            self.clock.later(seconds(self.interval), again)

        if self.interval and not self._timers_run:
            self._timers_run = True
            every(lambda interval: interval, self._check_all)
            every(lambda interval: interval // 2, self._watch_slurmds)
            every(lambda interval: min(interval // 2, 15), self._tick)

    def check(self, host, occasion):
        if host.reachable:
            healing.health_check(self, host, occasion)

    def _check_all(self):
        for name, node in self.scheduler.nodes.items():
            if self.scheduler.answering and node.silent_since is None:
                self.check(self.hosts[name], "")

    def _watch_slurmds(self):
        for host in self.hosts.values():
            if "slurmd" in host.stopped:
                self.check(host, "without-slurmd")

    def _tick(self):
        controller = self.hosts[self.cluster.controller.name]
        if controller.reachable and controller.healing.is_active("hpcdeploy-heal.timer"):
            self.heal()

    def heal(self):
        name, place = drains.record_keeper(self.cluster)
        healer.main(place, self.hosts[name].healing)

    def edit(self, *replacements):
        """Replaces each (old, new) in the cluster file. A new host is empty."""
        text = self.file.read_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        self.file.write_text(text)
        self.cluster = loader.load(self.file)[0]
        for name, host in self.cluster.hosts.items():
            self.hosts.setdefault(name, FakeHost(self, host))

    def run(self, command, *arguments, code=0):
        """Gives the command's JSON document, and asserts its exit code."""
        out = io.StringIO()
        err = io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            ended = app.run([*command.split(), str(self.file), *arguments, "--json"])
        self.said = err.getvalue()
        self.code = ended
        document = json.loads(out.getvalue())
        assert code in (None, ended), f"{command} gave {ended}: {document['problems']}\n{self.said}"
        return document

    def apply(self, *arguments, code=0):
        return self.run("apply", "--no-validate", *arguments, code=code)

    def deployed(self):
        self.apply("--yes")
        self.log.clear()
        return self

    def ask(self, cluster, queries, together):
        return {query.host: self._reply(query) for query in queries}

    def _reply(self, query):
        host = self.hosts[query.host]
        if not host.reachable:
            return _NO_ROUTE
        answers = [_answer(host, question) for question in query.questions]
        plain = json.loads(json.dumps(answers, default=_plain))
        return transport.Reply(plain, 0, 0, seconds=[0] * len(answers))

    def start(self, cluster, host, function, *arguments):
        return LockSession(self.hosts[host], *arguments)

    def _play(self, tree, on_event):
        """As Ansible does: play by play, each task on all hosts before the next."""
        inventory = json.loads(tree.files["inventory.yml"])
        stopped = set()
        for name, role in tree.roles.items():
            hosts = inventory["all"]["children"][f"hpcdeploy_{name}"]["hosts"]
            for task, step in role.steps.items():
                for host in hosts if step.completes else ():
                    if host not in stopped:
                        for one in _apart(step):
                            kind, said = self._take(self.hosts[host], one.resources)
                            on_event(runner.TaskEvent(kind, host, task, one, said))
                            if kind != "ok" and not getattr(one.resources[0], "isolated", False):
                                stopped.add(host)
        self.start_timers()

    def _take(self, host, resources):
        for resource in resources:
            self.before_applying(host.name, resource)
            if not host.reachable:
                return "unreachable", _NO_ROUTE
            if resource.id in host.failing:
                return "failed", host.failing[resource.id]
            for sharer in self.hosts.values() if resource.storage else [host]:
                sharer.apply(resource)
            self.log.append((host.name, resource.id))
            if self.scheduler.busy(host.name):
                self.under_jobs.append((host.name, resource.id))
        return "ok", ""
