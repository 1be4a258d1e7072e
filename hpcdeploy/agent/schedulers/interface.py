"""What every scheduler answers to. Its configuration is its component's work.

This runs on login hosts too, as do the schedulers' modules: with Python 3.9 and its standard
library.
"""

from __future__ import annotations

import os
import pwd
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import expand, fold, natural
from hpcdeploy.base.log import running

# The seconds that a job has to save, unless it asks for more, and those that it then needs to end.
GRACE = 150
AFTER_GRACE = 25


@dataclass(frozen=True)
class Node:
    """States have Slurm's names, whatever the scheduler."""

    partitions: frozenset[str]
    state: str
    reason: str
    mib: int
    cpus: int
    gpus: int
    # Whether it is marked so. A node may also be down for a reason, and not be drained.
    drained: bool = False
    # Whether it is in service, and the scheduler still keeps why it once was not.
    has_old_reason: bool = False

    @property
    def answers(self) -> bool:
        return not self.state.endswith("*")

    @property
    def idle(self) -> bool:
        return self.state == "idle"

    @property
    def invalid(self) -> bool:
        return self.state.startswith("inval")

    @property
    def is_in_maintenance(self) -> bool:
        """Idle, and in a reservation for maintenance."""
        return self.state.startswith("maint")

    @property
    def parked(self) -> bool:
        """Out of service with no job left on it."""
        # In a reservation for maintenance, Slurm puts a $ after `drained` and `down`.
        return self.state.rstrip("*$") in ("drained", "down", "inval", "maint", "fail")

    @property
    def healthy(self) -> bool:
        # A trailing * means not responding; the other marks are for power saving, reboots and
        # reservations.
        usable = ("idle", "mixed", "allocated", "completing", "planned", "reserved")
        return self.state.rstrip("~#!%$@^+-") in usable

    def plain_state(self, has_jobs: bool) -> Literal["idle", "busy", "draining", "drained", "down"]:
        if self.drained or self.is_in_maintenance:
            return "draining" if has_jobs else "drained"
        if not self.healthy:
            return "down"
        return "busy" if has_jobs else "idle"


@dataclass(frozen=True)
class Job:
    id: str
    partitions: tuple[str, ...]
    nodes: frozenset[str]
    user: str = ""


def job_list(ids: Collection[str]) -> str:
    """For a message."""
    first = ", ".join(sorted(ids, key=natural)[:10])
    more = f" and {len(ids) - 10:,} more" if len(ids) > 10 else ""
    return f"jobs {first}{more}" if len(ids) > 1 else f"job {first}"


@dataclass(frozen=True)
class Array:
    tasks: int
    at_once: int
    # For the scheduler's logs.
    folder: str


@dataclass(frozen=True)
class Shape:
    """What a job asks for."""

    name: str
    partition: str
    nodes: int
    # On each host.
    gpus: int
    # For each rank. None where nobody knows what the hosts have.
    cpus: int | None
    # The hosts of the partition that it may have, and those that it may not.
    hosts: tuple[str, ...]
    excluded: tuple[str, ...] = ()
    # Whether a host has fewer CPUs than ranks.
    crowded: bool = False
    seconds: int | None = None
    account: str | None = None
    qos: str | None = None
    # The user's own directives.
    extra: tuple[str, ...] = ()
    array: Array | None = None
    # Whether one process on each host has all of its GPUs.
    per_node: bool = False
    # The job that has to end well first.
    after: str | None = None
    # Whether it starts again when its time is up.
    requeue: bool = False
    # The seconds that its ranks have to save, before its time ends. None if they are not told.
    grace: int | None = None

    @property
    def ranks(self) -> int:
        """On each host."""
        return 1 if self.per_node else self.gpus or 1

    @property
    def notice(self) -> int | None:
        """How many seconds before its time ends it is told."""
        return self.grace and self.grace + AFTER_GRACE

    @property
    def host_cpus(self) -> int:
        return 1 if self.crowded else self.ranks * (self.cpus or 1)


@dataclass(frozen=True)
class Status:
    # `unknown` is for a job that the scheduler never had, or has forgotten.
    state: Literal["queued", "running", "ended", "unknown"]
    code: int | None = None
    detail: str = ""

    @property
    def over(self) -> bool:
        return self.state in ("ended", "unknown")


@dataclass(frozen=True)
class Listed:
    job_id: str
    state: str
    name: str
    partition: str
    # Its hosts, or why it waits.
    where: str
    elapsed: str = ""


@dataclass(frozen=True)
class Cause:
    # A word for scripts.
    cause: str
    # It goes on from "Job 12 waits" or "Job 12 died".
    because: str
    remedy: str
    rank: int | None = None
    host: str | None = None
    # As `train.py:88`.
    where: str | None = None


@dataclass(frozen=True)
class JobFacts:
    log: str | None = None
    # Why it waits, or why the scheduler ended it.
    cause: Cause | None = None
    # What the health check found on one of its nodes meanwhile.
    node_fault: str | None = None
    # Where it runs, if its ranks can be looked at there.
    hosts: Sequence[str] = ()
    restarts: int = 0
    # Why its last run ended, if it waits for another.
    requeued: Cause | None = None


@dataclass(frozen=True)
class Spent:
    """Of a job's latest run. Each is empty where the scheduler does not tell."""

    hosts: Sequence[str] = ()
    seconds: int | None = None
    restarts: int = 0


def summary(tasks: Sequence[Status]) -> Status:
    """Of a job, from those of its array's tasks."""
    order = ("ended", "queued", "running")
    return max(
        tasks, key=lambda task: (order.index(task.state), task.code or 0), default=Status("unknown")
    )


class SchedulerError(Exception):
    """A scheduler's command failed. The text is what it said."""

    @property
    def unanswered(self) -> bool:
        """As against an answer that is no."""
        signs = (
            "unable to (contact|send)|cannot (connect|be read)|commlib|timed "
            "out|authenticat|configuration|on the PATH"
        )
        return bool(re.search(signs, str(self), re.IGNORECASE)) and "node configuration" not in str(
            self
        )


class Runner(ABC):
    """Runs a user's jobs."""

    title: str
    # The command that starts a kept script.
    submitter: str
    # Shell arithmetic in a job: a number that other jobs are unlikely to have, and the task's place
    # in its array.
    number: str
    task: str
    # Whether it starts a job's ranks itself, and gives them their GPUs and their group's variables.
    starts_ranks = False
    # Otherwise, how `launch` reaches the job's other hosts.
    remote_shell = ""
    # Whether a rank there gets the variables that the job's script has set.
    passes_variables = True
    runs_mpiexec = True
    has_qos = False
    requeues = False

    @abstractmethod
    def directives(self, shape: Shape) -> list[str]:
        """The lines at the head of a script."""

    @abstractmethod
    def find_hosts(self, shape: Shape) -> list[str]:
        """Lines of bash that put the job's hosts into the array `hosts`."""

    @abstractmethod
    def submit(self, script: str, shape: Shape, waited_for: bool) -> tuple[str, str]:
        """Gives the job's id and, unless it is an array, its log."""

    @abstractmethod
    def poll(self, job: str) -> Status: ...

    @abstractmethod
    def cancel(self, job: str) -> None: ...

    @abstractmethod
    def own_jobs(self) -> list[Listed]:
        """The user's jobs that wait or run."""

    def before_and_after(self, shape: Shape, cluster: str) -> tuple[list[str], list[str]]:
        """Lines of bash for the start of a script, and for when its ranks have ended well."""
        return [], []

    def preemption_grace(self, partition: str) -> int | None:
        """The seconds that a job has when it is preempted there. None if it never is."""
        return None

    def facts(self, job: str) -> JobFacts:
        """What it knows beyond `poll`."""
        return JobFacts()

    def spent(self, job: str) -> Spent:
        running = (own for own in self.own_jobs() if own.job_id == job and own.state == "running")
        return Spent([host for own in running for host in expand(own.where)])

    def interactive(self, shape: Shape, script: str) -> list[str] | None:
        """The command that runs a script of bash on a terminal, on one host."""
        return None


class Scheduler(Runner):
    """A runner with a queue, and with nodes that can be taken out of service."""

    # As they are named among a host's processes. The last is there while a job runs.
    server_daemon: str
    node_daemon: str
    job_daemon: str
    # For remedies.
    server_log: str
    node_log: str
    open_by_hand: str
    # The commands that list them. The jobs are those that are queued, running, suspended or ending.
    nodes: Run
    jobs: Run
    # Prints a line for each partition that takes or starts no jobs: its name and its state.
    closed_partitions: Run
    # Prints NAME|SINCE|GRES for each node: when it got its reason, and what its jobs hold.
    node_details: Run | None = None
    # Whether a node's daemon may still run, with no job, on a host that has left this scheduler.
    idles_after_leaving = False
    places_by_switches = False

    @abstractmethod
    def read_nodes(self, output: str) -> dict[str, Node]:
        """This and `read_jobs` raise Refused for a broken listing, which must not pass for an empty
        one.
        """

    @abstractmethod
    def read_jobs(self, output: str) -> list[Job]: ...

    @abstractmethod
    def drain(self, hosts: Sequence[str], reason: str) -> Iterator[Run]:
        """Their running jobs go on."""

    @abstractmethod
    def hold(self, user: str) -> str:
        """A script that holds the user's waiting jobs, until an admin releases them."""

    @abstractmethod
    def resume(self, hosts: Sequence[str]) -> Iterator[Run]: ...

    def own_jobs(self) -> list[Listed]:
        user = pwd.getpwuid(os.getuid()).pw_name
        return [
            Listed(
                job.id,
                "running" if job.nodes else "queued",
                "",
                ",".join(job.partitions),
                fold(job.nodes),
            )
            for job in self.read_jobs(call(["sh", "-ec", self.jobs.script]))
            if job.user == user
        ]

    def test_job(self, partition: str, host: str) -> str:
        """Without `starts_ranks`: the command that submits its input to one host, for a minute."""
        raise NotImplementedError

    def command(self, script: str) -> str:
        """A script that calls the scheduler's programs, made to find them."""
        return script


def environment(dropped: Collection[str] = ()) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in dropped}


def shell_functions() -> list[str]:
    """The variables that hold them, such as Lmod's `module`. qsub mangles their line breaks."""
    return [name for name in os.environ if name.startswith("BASH_FUNC_")]


def call(words: Sequence[str], text: str = "", variables: dict[str, str] | None = None) -> str:
    """What a command prints when it is given `text`, and `variables` in place of this process's."""
    try:
        with running(words):
            done = subprocess.run(
                words, input=os.fsencode(text), capture_output=True, env=variables
            )
    except FileNotFoundError:
        raise SchedulerError(f"{words[0]} is not on the PATH") from None
    if done.returncode:
        said = " ".join((done.stderr.strip() or done.stdout).decode(errors="replace").split())
        raise SchedulerError(said.rstrip(".") or f"{words[0]} gave exit status {done.returncode}")
    return done.stdout.decode(errors="replace")
