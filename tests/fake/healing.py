"""What healing's own code finds on a simulated host: its files, its commands and its faults."""

import contextlib
import errno
import functools
import hashlib
import json

from hpcdeploy.agent.healing import node, rules
from hpcdeploy.agent.healing.examiner import Seen
from hpcdeploy.agent.healing.record import Load
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.health.verdict import Verdict
from hpcdeploy.agent.power.identity import identity_of
from hpcdeploy.agent.schedulers.interface import SchedulerError

# The faults of `lab fault`, each with the check that finds it.
FAULTS = {
    "gpu-lost": ("gpu.count", Harm.BREAKS_JOBS, Cure.REBOOT),
    "gpu-ecc": ("gpu.ecc", Harm.BREAKS_JOBS, Cure.REBOOT),
    "gpu-xid": ("gpu.xid", Harm.BREAKS_JOBS, Cure.REBOOT),
    "gpu-hot": ("gpu.throttle", Harm.SLOWS_JOBS, Cure.PERSON),
    "mount-lost": ("storage.mounted", Harm.BREAKS_JOBS, Cure.PERSON),
    "disk-full": ("host.disk", Harm.BREAKS_JOBS, Cure.CLEANUP),
}
# One that no node can find by itself.
PEER_FAULTS = {"slow-writes": ("net.rdma.writes", Harm.SLOWS_JOBS, Cure.PERSON)}
_PASSES = {check: Verdict(check, "pass", "Fine.") for check, _, _ in FAULTS.values()}


class Machine:
    """In the place of `ThisHost`."""

    def __init__(self, site, host):
        self._site = site
        self._host = host
        self.events = []
        self.journal = []
        self.disk_is_full = False
        # Called before each command and each write, which is where a run can be killed.
        self.before_acting = lambda: None

    def now(self):
        return self._site.clock.time()

    def sleep(self, seconds):
        pass

    def run(self, command):
        self.before_acting()
        output = self._host.run_at_once(command.script)
        if output.code:
            raise SchedulerError(output.gist())
        return output.out

    def read(self, path):
        return self._host.text(path) if path in self._host.files else None

    def write(self, path, text, durable=True):
        self.before_acting()
        if self.disk_is_full and not path.startswith("/run/"):
            raise OSError(errno.ENOSPC, "No space left on device")
        self._host.write(path, text, 0o600)

    def publish(self, path, text):
        self._host.write(path, text)

    def locked(self, path):
        return contextlib.nullcontext()

    def is_locked(self, path):
        return self._host.lock_holder is not None

    def read_events(self, folder):
        return self.events

    def append_events(self, folder, new):
        self.events += new

    def boot(self):
        return f"boot{self._host.reboots}"

    def identity(self):
        return identity_of(hashlib.md5(self._host.name.encode()).hexdigest(), "")

    def uptime(self):
        return self._site.clock.now - self._host.booted

    def is_active(self, unit):
        return unit in self._host.services and unit not in self._host.stopped

    def log(self, text):
        # Healing logs what it did not expect, and goes on. A test must not.
        if "Traceback" in text and "nodes.json" not in text:
            raise AssertionError(text[text.rfind("\n  File") :].strip())
        self.journal.append(text)


class Examiner:
    def __init__(self, site, host):
        self._site = site
        self._host = host

    def examine(self, had, max_age=0):
        host = self._host
        verdicts = dict(_PASSES)
        for kind in sorted(host.faults & FAULTS.keys()):
            check, harm, cure = FAULTS[kind]
            verdicts[check] = Verdict(check, "fail", f"It has {kind}.", harm, cure)
        for check in host.unjudged & verdicts.keys():
            verdicts[check] = Verdict(check, "unjudged", "Not tested.")
        self._site.on_checked(host.name, verdicts)
        return Seen(verdicts)

    def load(self):
        last = 360.0 if "gpu-slow" in self._host.faults else 600.0
        figures = {"compute": [600.0, last], "memory": [2500.0, 2500.0]}
        return Load(self._site.clock.time(), "h100", figures)


def installed_rules(site):
    controller = site.cluster.controller
    stored = controller and site.hosts[controller.name].files.get(rules.PATH)
    return _rules(stored.content if stored else b"{}")


@functools.cache
def _rules(content):
    return rules.Rules(**json.loads(content))


def health_check(site, host, occasion, job_failed=False):
    """Gives its exit code. A host that lacks the program passes."""
    if rules.HEALTH_CHECK not in host.files:
        return 0
    settings = node.Settings("alike", site.interval, "/var/lib/health.json")
    check = node.HealthCheck(host.name, settings, Examiner(site, host), host.healing)
    code = check.run(occasion, job_failed)
    if occasion == "accept":
        site.on_accept(host.name)
    return code


def quick_results(site, hosts, also):
    """What `validate` would find."""
    results = []
    for name in hosts:
        host = site.hosts[name]
        if not host.reachable:
            results.append(Result("host.reachable", "fail", (name,), "Not reachable."))
            continue
        results.append(Result("host.reachable", "pass", (name,), "Reachable."))
        if "slurmd" in host.stopped:
            message = node.NO_SLURMD.message
            results.append(Result("scheduler.nodes", "fail", (name,), message))
        found = {}
        for kind, (check, harm, cure) in (FAULTS | PEER_FAULTS).items():
            if kind in PEER_FAULTS and check not in also:
                continue
            if check in host.unjudged:
                found[check] = Result(check, "skip", (name,), "Not tested.")
            elif kind in host.faults:
                message = f"It has {kind}."
                found[check] = Result(check, "fail", (name,), message, harm=harm, cure=cure)
            else:
                found[check] = Result(check, "pass", (name,), "Fine.")
        results += found.values()
    return results
