"""What the watching asks of Slurm."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import SchedulerError, call
from hpcdeploy.agent.schedulers.slurm_listing import rows, short_format, sinfo, squeue
from hpcdeploy.agent.watch.processes import WATCHER

# Words that a job keeps in its Comment, for the controller and for `status`.
RESTART = "hpcdeploy-restart"
# This one stays. The controller then looks whether the job's nodes live.
WATCHED = "hpcdeploy-requeue"
IDLE_GPUS = "hpcdeploy-idle-gpus"
_OWN_WORD = re.compile(r"\s*hpcdeploy-(restart|idle-gpus)\S*")
COMMENTS = Run(
    f"squeue --all --noheader --states=R --format '{short_format('%i', '%u', '%k')}'", 30
)
_ANSWER_SECONDS = 4
REQUEUES_IN_GRACE = (24, 5)


@dataclass(frozen=True)
class JobState:
    state: str
    restarts: int
    requeues: bool
    preempted: bool
    # When Slurm will end it, in seconds since 1970.
    end: float | None
    comment: str


def scontrol(*words: str) -> bool:
    with contextlib.suppress(SchedulerError):
        call(["scontrol", *words])
        return True
    return False


def job_state(job: str) -> JobState | None:
    """None if Slurm does not answer."""
    fields = ["JobID", "State", "RestartCnt", "Requeue", "PreemptTime", "EndTime", "Comment"]
    try:
        listed = squeue(fields, "--states=all", f"--jobs={job}")
        # The id of an array's last task is also that of the whole array.
        _, state, restarts, requeues, preempted, end, comment = next(
            row for row in listed if row[0] == job
        )
    except (SchedulerError, StopIteration):
        return None
    return JobState(
        state,
        int(restarts),
        requeues=requeues == "1",
        preempted=preempted[:1].isdigit(),
        end=datetime.fromisoformat(end).timestamp() if end[:1].isdigit() else None,
        comment="" if comment == "(null)" else comment,
    )


def mark(job: str, word: str) -> None:
    """Puts the word in the job's comment, in place of our last one. The user's own text stays."""
    if now := job_state(job):
        kept = _OWN_WORD.sub("", now.comment)
        marked = kept if word in kept.split() else f"{kept} {word}".strip()
        if marked != now.comment:
            scontrol("update", f"JobId={job}", f"Comment={marked}")


def with_idle_gpus(comments: str) -> Iterator[tuple[str, str, int]]:
    """Each job that says so of itself, its user, and how many."""
    for job, user, comment in rows(comments, 3):
        if found := re.search(rf"{IDLE_GPUS}=(\d{{1,6}})", comment):
            yield job, user, int(found[1])


def ask_for_restart(job: str, lost: Sequence[str] = (), suspect: str | None = None) -> None:
    """The mark has the controller end the waits: for the lost hosts, and before the next start."""
    mark(job, f"{RESTART}={','.join(lost)}/{suspect or ''}")


def lost_and_suspected(comment: str, hosts: Collection[str]) -> tuple[list[str], list[str]]:
    """Those of `hosts` that the mark names."""
    asked = re.search(rf"{RESTART}=(\S*)", comment)
    lost, _, suspected = (asked[1] if asked else "").partition("/")
    own = set(hosts)
    return sorted(own.intersection(lost.split(","))), sorted(own.intersection([suspected]))


def requeue(job: str, run: int, lost: Sequence[str] = (), suspect: str | None = None) -> bool:
    """A run that was cut off or frozen must not put back the one that has taken its place."""
    now = job_state(job)
    if not now or now.restarts != run:
        return False
    ask_for_restart(job, lost, suspect)
    return scontrol("requeue", job)


def requeues_preempted() -> bool:
    """Whether Slurm itself deals with a preempted job that ends in its grace time. One that is
    requeued in any other way then runs once more after it has finished.
    """
    return _release() >= REQUEUES_IN_GRACE


@cache
def _release() -> tuple[int, ...]:
    with contextlib.suppress(SchedulerError):
        return tuple(map(int, re.findall(r"\d+", call(["scontrol", "--version"]))[:2]))
    return REQUEUES_IN_GRACE


def cancels_preempted(partition: str) -> bool:
    with contextlib.suppress(SchedulerError):
        return "PreemptMode=CANCEL" in call(["scontrol", "show", "partition", partition])
    return False


def step_on_each_host(job: str, hosts: int, command: Sequence[str]) -> subprocess.Popen[bytes]:
    """Beside the ranks. One that ends leaves the others running."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM_", "SRUN_")) or name.startswith("SLURM_CONF")
    }
    options = [f"--jobid={job}", f"--nodes={hosts}", f"--ntasks={hosts}", "--ntasks-per-node=1"]
    options += ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
    options += ["--job-name=hpcdeploy-watch", "--kill-on-bad-exit=0", "--wait=0", "--no-kill"]
    if _release() < (22, 5):
        # Steps could then share only their CPUs.
        options += ["--gres=none", "--mem=0"]
    return subprocess.Popen(
        ["srun", "--quiet", "--chdir=/", *options, *command],
        env={**inherited, WATCHER: "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def is_dead(address: str, port: int) -> bool:
    """Whether nothing answers at slurmd's port. A host that refuses the connection is alive, and
    its jobs run on. A frozen one accepts it, and then says nothing.
    """
    try:
        with socket.create_connection((address, port), _ANSWER_SECONDS) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    except (ConnectionError, socket.gaierror):
        return False
    except OSError:
        return True
    return False


def dead_among(hosts: Sequence[str]) -> list[str]:
    """None of them if the controller is silent too: then this host may be the one that is cut off."""
    try:
        listed = sinfo(
            ["NodeList", "NodeAddr", "Port"], "--all", "--Node", f"--nodes={','.join(hosts)}"
        )
    except SchedulerError:
        return []
    places = {name: (address, int(port)) for name, address, port in listed}
    with ThreadPoolExecutor(64) as pool:
        dead = pool.map(lambda place: is_dead(*place), places.values())
        return [name for name, gone in zip(places, dead) if gone]
