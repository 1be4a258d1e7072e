"""All that the look for dead nodes touches. The simulation puts its own in this one's place."""

from __future__ import annotations

import contextlib
import os
import pwd
import socket
import subprocess
import syslog
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hpcdeploy.agent.probe import echo
from hpcdeploy.agent.schedulers import slurm_causes
from hpcdeploy.agent.schedulers.interface import call
from hpcdeploy.agent.schedulers.slurm_listing import sinfo, squeue
from hpcdeploy.agent.watch import control, pulse
from hpcdeploy.base.hostlist import expand

# Slurm's own reason, by which it lets the node return.
_SILENT = "Not responding"
_SSH_PORT = 22
_ECHO_SECONDS = 1
_CONNECT_SECONDS = 2
_READ_SECONDS = 5


class WatchedJob(NamedTuple):
    id: str
    uid: int
    hosts: Sequence[str]


class SlurmNode(NamedTuple):
    address: str
    port: int
    # As sinfo has it, such as `mixed` or `down*`.
    state: str
    reason: str

    @property
    def is_down(self) -> bool:
        """sinfo calls a node that is both down and drained `drained`."""
        return self.state.startswith(("down", "drained"))

    @property
    def is_in_service(self) -> bool:
        """Any other may be switched off on purpose."""
        usable = ("idle", "mixed", "allocated", "completing", "planned", "reserved", "draining")
        return self.state.rstrip("*+-$@") in usable

    @property
    def reason_once_down(self) -> str:
        """As Slurm would write it: the reason of a drain stays."""
        is_drained = self.state.startswith(("drain", "fail")) and self.reason
        if not is_drained:
            return _SILENT
        return self.reason if self.reason.endswith(_SILENT) else f"{self.reason} : {_SILENT}"


def _address(name: str) -> str | None:
    """None for a name that does not resolve, and for this host, which proves nothing."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(name, 0, type=socket.SOCK_DGRAM)[0]
    except OSError:
        return None
    with contextlib.suppress(OSError), socket.socket(family, kind) as link:
        # This only chooses a route, and sends nothing.
        link.connect((place[0], _SSH_PORT))
        if link.getsockname()[0] == place[0]:
            return None
    return str(place[0])


def kernel_answers(address: str, port: int) -> bool:
    """A kernel accepts or refuses a connection however slow the programs above it are."""
    try:
        socket.create_connection((address, port), _CONNECT_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionError)
    return True


class Senses:
    def __init__(self) -> None:
        self._logs: dict[str, str | None] = {}

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def log(self, text: str) -> None:
        syslog.openlog("hpcdeploy")
        syslog.syslog(syslog.LOG_NOTICE, text)

    def watched_jobs(self) -> list[WatchedJob]:
        fields = ["JobID", "UserID", "NodeList", "Requeue", "Comment"]
        return [
            WatchedJob(job, int(uid), expand(hosts))
            for job, uid, hosts, requeues, comment in squeue(fields, "--all", "--states=R,CG")
            if hosts and requeues == "1" and control.WATCHED in comment.split()
        ]

    def jobs_on(self, host: str) -> list[str]:
        return [job for (job,) in squeue(["JobID"], "--all", "--states=R,S", f"--nodelist={host}")]

    def nodes(self, *names: str) -> dict[str, SlurmNode]:
        only = [f"--nodes={','.join(names)}"] if names else []
        fields = ["NodeList", "NodeAddr", "Port", "StateLong", "Reason"]
        return {
            name: SlurmNode(address, int(port), state, "" if reason == "none" else reason)
            for name, address, port, state, reason in sinfo(fields, "--all", "--Node", *only)
        }

    def answers(self, nodes: Mapping[str, SlurmNode]) -> dict[str, bool]:
        """Of those that can be asked. An echo comes first, since it leaves no line in their logs."""
        addresses = {name: at for name, node in nodes.items() if (at := _address(node.address))}
        heard = echo.answering(set(addresses.values()), _ECHO_SECONDS)
        places = [
            (address, port)
            for name, address in addresses.items()
            if address not in heard
            for port in (nodes[name].port, _SSH_PORT)
        ]
        with ThreadPoolExecutor(256) as pool:
            answered = pool.map(lambda place: kernel_answers(*place), places)
            heard.update(address for (address, _), yes in zip(places, answered) if yes)
        return {name: address in heard for name, address in addresses.items()}

    def last_beat(self, job: WatchedJob) -> pulse.Beat | None:
        """It is read as the job's user, who chose the path, and by a process that can be ended."""
        if job.id not in self._logs:
            self._logs[job.id] = slurm_causes.log_of(job.id)
        if not (log := self._logs[job.id]):
            return None
        with contextlib.suppress(OSError, KeyError, subprocess.SubprocessError):
            user = pwd.getpwuid(job.uid)
            text = subprocess.check_output(
                pulse.reading(log),
                user=user.pw_uid,
                group=user.pw_gid,
                extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
                stderr=subprocess.DEVNULL,
                timeout=_READ_SECONDS,
            )
            return pulse.beat_in(text)
        return None

    def set_down(self, host: str, jobs: Sequence[str] = ()) -> None:
        """`jobs` are to start again at once."""
        for job in set(jobs).intersection(self.jobs_on(host) if jobs else ()):
            control.ask_for_restart(job, [host])
        reason = self.nodes(host)[host].reason_once_down
        call(["scontrol", "update", f"NodeName={host}", "State=DOWN", f"Reason={reason}"])
