"""Takes the place of a job's batch script: it starts the ranks, and watches over them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdeploy.agent.jobs.ranks import exit_code
from hpcdeploy.agent.watch import channel, control
from hpcdeploy.base.hostlist import expand

_MOST_RESTARTS = 100
# For the job to be queued again before Slurm ends it.
_LAST_SECONDS = 10


@dataclass(frozen=True)
class Orders:
    # The seconds that the ranks have to save. None if they are not asked to.
    grace: int | None
    requeue: bool


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"hpcdeploy: {text}", file=sys.stderr, flush=True)


def main(own: str, orders: Orders, command: Sequence[str]) -> int:
    job = os.environ["SLURM_JOB_ID"]
    hosts = expand(os.environ["SLURM_JOB_NODELIST"])
    signals: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    ranks = subprocess.Popen(command)
    nodes = control.step_on_each_host(job, len(hosts), [own, "watch-node"])
    assert nodes.stdin and nodes.stdout
    control.mark(job, "")
    while ranks.poll() is None and signal.SIGUSR1 not in signals:
        time.sleep(0.2)
    if ranks.poll() is None and orders.grace:
        now = control.job_state(job)
        preempted = bool(now and now.preempted)
        deadline = time.time() + orders.grace
        if now and now.end:
            deadline = min(deadline, now.end - _LAST_SECONDS)
        why = "it was preempted" if preempted else "its time is up"
        say(f"{why}. The ranks get SIGUSR1, and {max(deadline - time.time(), 0):.0f} s to save.")
        with contextlib.suppress(OSError):
            nodes.stdin.write(channel.lines_of("lead", {"do": "save"}))
            nodes.stdin.flush()
        receiver = channel.Receiver(nodes.stdout)
        asked: dict[str, int] = {}
        unheeded = False
        while ranks.poll() is None and time.time() < deadline and not (preempted and unheeded):
            asked.update((host, message["asked"]) for host, message in receiver.receive(0.2))
            unheeded = len(asked) == len(hosts) and not any(asked.values())
        finished = ranks.poll() is not None and unheeded
        if orders.requeue and not finished and signal.SIGTERM not in signals:
            if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= _MOST_RESTARTS:
                return 1
            say(f"{why}, so the job starts again.")
            if preempted and control.requeues_preempted():
                control.mark(job, f"{control.RESTART}=")
                return 1
            control.requeue(job)
            ranks.wait()
            return 1
    code = exit_code(ranks.wait())
    with contextlib.suppress(OSError):
        nodes.stdin.close()
    if signal.SIGTERM in signals:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    return code
