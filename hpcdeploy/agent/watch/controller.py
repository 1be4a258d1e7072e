"""What the controller does when a job that asked to start again has left its nodes.

Slurm would wait SlurmdTimeout for a dead node, and then two minutes more. A user may end neither
wait, so the job asks in its comment, and the controller believes only what it sees itself.
"""

from __future__ import annotations

import contextlib
import os
import time
from datetime import datetime

from hpcdeploy.agent.schedulers.interface import SchedulerError, call
from hpcdeploy.agent.schedulers.slurm_listing import squeue
from hpcdeploy.agent.watch import control, dead_nodes
from hpcdeploy.agent.watch.senses import Senses
from hpcdeploy.base.hostlist import expand

# After this, Slurm's own waits are over as well.
_PATIENCE_SECONDS = 300
# A node takes the job again only with a credential that is newer than the end of the last run.
_CREDENTIAL_SECONDS = 2
_AGAIN_SECONDS = 5
# Longer than the healer takes to start one.
_LOAD_TEST_SECONDS = 20
# Before the end of a grace time.
LAST_CALL_SECONDS = 20


def _is_unused(host: str) -> bool:
    """To set a node down ends its jobs, and only this one has asked for that."""
    with contextlib.suppress(SchedulerError):
        return not Senses().jobs_on(host)
    return False


def _give_up(job: str, lost: list[str]) -> None:
    """A node that has other jobs is left to the timer, which asks for more proof."""
    if not lost:
        return
    senses = Senses()
    with contextlib.suppress(SchedulerError):
        up = [name for name, node in senses.nodes(*lost).items() if not node.is_down]
        unused = list(filter(_is_unused, up))
        for host in control.dead_among(unused) if unused else ():
            if _is_unused(host):
                senses.set_down(host)
                senses.log(f"{host} is set down: it answers neither job {job} nor the controller.")


def _hurry(job: str, lost: list[str], suspects: list[str]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    _give_up(job, lost)
    asked = time.monotonic()
    while not (now := control.job_state(job)) or now.state == "COMPLETING":
        if time.monotonic() > deadline:
            return
        if time.monotonic() - asked > _AGAIN_SECONDS:
            _give_up(job, lost)
            asked = time.monotonic()
        time.sleep(1)
    if now.state == "PENDING":
        time.sleep(_CREDENTIAL_SECONDS)
        # Once its load test has the node, the job goes elsewhere. If it cannot, the test gives way.
        deadline = time.monotonic() + _LOAD_TEST_SECONDS
        while any(map(_is_unused, suspects)) and time.monotonic() < deadline:
            time.sleep(1)
        control.scontrol("update", f"JobId={job}", "StartTime=now")


def _end_grace(partitions: str) -> None:
    """Slurm tells only a job's steps that it is preempted. If the script then outlasts the grace
    time, Slurm 24.05 and later run the job once more after it has finished.
    """
    fields = ["JobID", "PreemptTime", "EndTime"]
    for job, preempted, end in squeue(fields, "--states=R", f"--partition={partitions}"):
        is_timed = preempted[:1].isdigit() and end[:1].isdigit()
        if is_timed and datetime.fromisoformat(end).timestamp() - time.time() <= LAST_CALL_SECONDS:
            with contextlib.suppress(SchedulerError):
                call(["scancel", "--full", "--signal=TERM", job])


def main(arguments: list[str]) -> int:
    """As EpilogSlurmctld, or from a timer."""
    if arguments[:1] == ["end-grace"]:
        with contextlib.suppress(SchedulerError):
            _end_grace(arguments[1])
        return 0
    if arguments == ["dead-nodes"]:
        dead_nodes.look(Senses())
        return 0
    job = os.environ["SLURM_JOB_ID"]
    if arguments == ["preempted"]:
        # Before 24.05, Slurm takes a job that ends in its grace time for finished or failed.
        now = control.job_state(job)
        if now and now.preempted and now.requeues and now.state not in ("CANCELLED", "PENDING"):
            control.scontrol("requeue", job)
        return 0
    lost, suspects = control.lost_and_suspected(
        os.environ.get("SLURM_JOB_COMMENT", ""), expand(os.environ["SLURM_JOB_NODELIST"])
    )
    # The job counts as completing until this program has ended.
    if not os.fork():
        os.setsid()
        _hurry(job, lost, suspects)
    else:
        # Slurm kills this process group at its end.
        time.sleep(0.2)
    return 0
