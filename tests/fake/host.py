"""One simulated host: it answers the probe's questions, and takes resources."""

import base64
import fnmatch
import gzip
import hashlib
import re
import shlex
from dataclasses import dataclass

from hpcdeploy.agent.healing import questions, rules
from hpcdeploy.agent.health import events
from hpcdeploy.agent.health.traits import Harm
from hpcdeploy.agent.power import questions as power
from hpcdeploy.agent.probe import audit, history, system
from hpcdeploy.agent.probe.command import Evaluate, Output, Run
from hpcdeploy.agent.probe.homes import HasHome, HasJobKey
from hpcdeploy.agent.probe.packages import HasDeb
from hpcdeploy.agent.probe.rehearsal import Rehearse, Transaction
from hpcdeploy.deploy import compare
from hpcdeploy.maintenance import reboots, updates
from hpcdeploy.state import resources as r
from tests.fake import healing

SAVED_NAME = "/var/spool/slurmctld/clustername"
# The processes of the services whose names differ from theirs.
_DAEMONS = {"gridengine-master": "sge_qmaster", "gridengine-exec": "sge_execd"}


@dataclass
class Stored:
    # None for a folder.
    content: bytes | None
    mode: int = 0o644
    owner: str = "root"
    written: float = 0


class FakeHost:
    def __init__(self, site, host):
        self._site = site
        self.name = host.name
        os_id, _, os_version = host.group.system.name.partition("-")
        self.machine = system.Machine(
            os_id, os_version, host.group.arch, 64, 2**40, "root", "root", True
        )
        self._pbs_daemon = "pbs_server.bin" if host.has("controller") else "pbs_mom"
        self.reachable = True
        self.has_power = True
        self.is_frozen = False
        self.bmc_answers = True
        self.files = {}
        self.packages = set()
        self.accounts = {}
        # The gid of each group that is not a user's own.
        self.groups = {"sudo": 27, "video": 44}
        # The users who have processes.
        self.logged_in = set()
        # The guard of each command that is in place, by the command's name.
        self.commands = {}
        # The guard of each service that runs and what its inputs held when it started, by its name.
        self.services = {}
        # Programs that run besides the services.
        self.processes = set()
        # What applying a resource fails with, by its id.
        self.failing = {}
        # The Output of every script that holds the key. It goes before all simulation.
        self.outputs = {}
        # A function from a question to its answer, by the question's class.
        self.answers = {}
        self.lock_holder = None
        self.reboots = 0
        self.booted = -86400.0
        self.boot_seconds = 20
        # The kinds of `lab fault` that it has, and the checks that cannot judge it.
        self.faults = set()
        self.unjudged = set()
        # The services that are in place, and do not run.
        self.stopped = set()
        # The packages that have an update.
        self.updates = []
        self.healing = healing.Machine(site, self)

    @property
    def reachable(self):
        return self._reachable and self.has_power and not self.is_frozen

    @reachable.setter
    def reachable(self, value):
        self._reachable = value

    def is_broken(self, besides=None):
        kinds = (self.faults & healing.FAULTS.keys()) - {besides}
        return any(healing.FAULTS[kind][1] is Harm.BREAKS_JOBS for kind in kinds)

    def reboot(self):
        """It ends what a boot empties: the kernel's log, /run, and stopped services."""

        def back():
            self.reachable = True
            self.booted = self._site.clock.now

        self.reachable = False
        self.reboots += 1
        self.faults.discard("gpu-xid")
        self.stopped.clear()
        self._site.clock.later(self.boot_seconds, back)

    def write(self, path, content, mode=0o644):
        content = content.encode() if isinstance(content, str) else content
        self.files[path] = Stored(content, mode, written=self._site.clock.now)

    def text(self, path):
        return self.files[path].content.decode()

    def answer(self, question):
        if type(question) in self.answers:
            return self.answers[type(question)](question)
        match question:
            case (
                questions.Settle() | questions.Oversee() | questions.Offenders() | questions.Pasts()
            ):
                return question.answer(self.healing)
            case questions.ReadRecords():
                return question.answer(self.healing)
            case power.Identify():
                return self.healing.identity()
            case power.ReadPower() | power.SwitchPower() | power.ReadBmc():
                return question.answer()
            case events.ReadEvents():
                return self.healing.events
            case events.RecordEvents():
                return self.healing.append_events(question.folder, question.events)
            case audit.WriteEntry():
                return self.write(question.path, question.text, 0o600)
            case system.Describe():
                return self.machine
            case system.ReadFile():
                return self._read_file(question)
            case system.ReadFiles():
                return {path: self.text(path) for path in self.glob(question.pattern)}
            case system.ReadBytes():
                return base64.b64encode(self.files[question.path].content).decode()
            case history.ReadStateGists():
                recent = self.glob(question.pattern)[-question.count :]
                return {
                    path: history.gist(gzip.decompress(self.files[path].content)) for path in recent
                }
            case system.Running():
                return sorted(self._running().intersection(question.names))
            case system.ReadAccount():
                return self._read_account(question)
            case system.ReadGroup():
                gids = {gid: name for name, gid in self.groups.items()}
                return system.GroupState(self.groups.get(question.name), gids.get(question.gid))
            case Rehearse():
                return [Transaction() for _ in question.requests]
            case HasDeb():
                return question.name in self.packages
            case HasHome() | HasJobKey():
                return self._run(repr(question))
            case Run(script=script) | Evaluate(source=script):
                return self._run(script)
        raise NotImplementedError(f"simulated hosts cannot answer {type(question).__name__}")

    def glob(self, pattern):
        return sorted(fnmatch.filter(self.files, pattern))

    def _running(self):
        daemons = _DAEMONS | {"pbs": self._pbs_daemon}
        return self.processes | {daemons.get(name, name) for name in self.services}

    def _read_file(self, question):
        if not (file := self.files.get(question.path)):
            return system.FileState()
        content = file.content or b""
        digest = hashlib.sha256(content).hexdigest()
        wanted = question.with_text and digest != question.known_sha256
        text = content.decode() if wanted else None
        return system.FileState(
            True, file.content is None, file.mode, file.owner, file.owner, digest, text
        )

    def _read_account(self, question):
        account = self.accounts.get(question.name)
        uids = {other.uid: name for name, other in self.accounts.items()}
        gids = {other.gid: name for name, other in self.accounts.items()}
        return system.AccountState(
            account,
            account and account.gid,
            uids.get(question.uid),
            gids.get(question.gid),
            [group for group in question.groups if group not in self.groups],
            question.name in self.logged_in,
        )

    def _run(self, script):
        for cue, output in self.outputs.items():
            if cue in script:
                return output
        if script in self.commands.values():
            return Output(0, "", "")
        for name, (guard, inputs) in self.services.items():
            if script == guard and name not in self.stopped and inputs == self._contents(inputs):
                return Output(0, "", "")
        if script.startswith("cat -- ") and (path := shlex.split(script)[2]) in self.files:
            minutes = re.search(r"-mmin -(\d+)", script)
            age = self._site.clock.now - self.files[path].written
            return Output(int(bool(minutes) and age > 60 * int(minutes[1])), self.text(path), "")
        if script.startswith("rm -f /var/lib/hpcdeploy/"):
            self.files.pop(script.split()[2], None)
            return Output(0, "", "")
        if script.startswith("rpm -q "):
            return Output(int(script.split()[3] not in self.packages), "", "")
        if stopped := re.fullmatch(r"systemctl stop (\S+)", script):
            self.services.pop(stopped[1], None)
            self._site.log.append((self.name, script))
            return Output(0, "", "")
        return self.run_at_once(script)

    def run_at_once(self, script):
        """A command that is no guard."""
        site = self._site
        printed = ""
        if script in ("systemctl reboot", reboots.REBOOT.script):
            site.log.append((self.name, "reboot"))
            site.on_reboot(self.name, by_healing=script == "systemctl reboot")
            self.reboot()
        elif script == reboots.BOOT_ID.script:
            printed = self.healing.boot()
        elif script == updates.PENDING.script:
            printed = " ".join(self.updates)
        elif script == updates.INSTALL.script:
            printed = " ".join(self.updates)
            self.updates = []
        elif script == "systemctl start hpcdeploy-heal.service":
            site.heal()
        elif script.startswith("systemd-run") and rules.HEALTH_CHECK in script:
            delay = 20 if "--on-active" in script else 1
            site.clock.later(delay, lambda: site.check(self, script.split()[-1]))
        elif script.startswith("SLURMD_NODENAME="):
            healing.health_check(site, self, script.split()[-1])
        elif script != reboots.STARTED.script:
            return site.scheduler.run(script) or Output(1, "not in place", "")
        return Output(0, printed, "")

    def _contents(self, paths):
        return {path: path in self.files and self.files[path].content for path in paths}

    def apply(self, resource):
        match resource:
            case r.Package():
                self.packages.add(resource.name)
            case r.File(content=None):
                self.files.pop(resource.name, None)
            case r.File():
                self._store(resource, resource.content)
            case r.Folder():
                self._store(resource, None)
            case r.Secret():
                source = self._site.hosts[resource.controller].files[resource.source]
                self._store(resource, source.content)
            case r.Block():
                self.write(resource.name, f"{resource.BEGIN}\n{resource.text}\n{resource.END}\n")
            case r.UserGroup():
                self.groups[resource.name] = resource.gid or 999
            case r.User():
                before = self.accounts.get(resource.name)
                self.accounts[resource.name] = system.UnixAccount(
                    resource.uid,
                    resource.gid,
                    resource.home or "/nonexistent",
                    resource.shell or "/usr/sbin/nologin",
                    sorted({resource.name, *resource.groups, *(before.groups if before else ())}),
                    str(resource.expiry_day or ""),
                    resource.full_name or "",
                )
            case r.Service():
                self.stopped.discard(resource.name)
                self.services[resource.name] = (resource.guard, self._contents(resource.inputs))
                self._site.scheduler.started(self, resource)
                if resource.name == "slurmctld":
                    self.write(SAVED_NAME, self._site.cluster.name)
            case r.Home() | r.JobKey():
                self.commands[resource.name] = repr(compare.question(resource))
            case r.Command():
                self._command(resource)

    def _store(self, resource, content):
        self.files[resource.name] = Stored(content, resource.mode, resource.owner or "root")

    def _command(self, command):
        verb, _, rest = command.name.partition(" ")
        self.reboots += isinstance(command, r.Reboot)
        if command.name == "record the cluster's id":
            *_, cluster_id, path = command.guard.split()
            self.write(path, f"{cluster_id}\n")
        elif command.name.startswith("keep the edited "):
            self.files[command.guard.split()[-1]] = self.files[command.name.split()[-1]]
        elif verb == "record":
            record = re.search(r"""printf "%s\\n" ('\{.*?\n\}')""", command.script, re.DOTALL)
            self.write(command.guard.split()[-1], shlex.split(record[1])[0])
        elif verb == "forget":
            for path in shlex.split(command.script)[2:]:
                self.files.pop(path, None)
        elif verb == "remove" and command.guard == "false":
            self.remove(rest)
        else:
            if command.name == "munge key":
                self.write(command.guard.split()[2], f"a key of {self.name}", 0o600)
            self.commands[command.name] = command.guard

    def remove(self, resource_id):
        """Also for a test that wants a resource to differ."""
        kind, _, name = resource_id.partition(":")
        if kind == "user":
            fields = vars(self.accounts[name]) | {"expiry_day": r.LOCKED_DAY}
            self.accounts[name] = system.UnixAccount(**fields)
        elif kind == "membership":
            user, _, group = name.partition(":")
            self.accounts[user].groups.remove(group)
        else:
            {"command": self.commands, "service": self.services}.get(kind, self.files).pop(name, 0)
