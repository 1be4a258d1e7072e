"""The watcher on each of a job's hosts. It measures, does what the lead says, and ends with it.

If the lead's own host dies, it takes the lead's last step.
"""

from __future__ import annotations

import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable

from hpcdeploy.agent.watch import channel, control, health, meter, pulse, record, restarting
from hpcdeploy.agent.watch.channel import Message
from hpcdeploy.agent.watch.processes import Family

BEAT_SECONDS = 2
# A host that has been silent for this long is asked whether it is there.
MISSED_SECONDS = 8
_METER_SECONDS = 15
# A job's first processes are seen sooner.
_EARLY_SECONDS = 60
_TERM_SECONDS = 3
# So many hosts stand by for the lead, one after the other.
_DEPUTIES = 4
_DEPUTY_SECONDS = 10


def _measure(job: str, outbox: queue.SimpleQueue[Message]) -> None:
    """In a thread, since reading a process or a GPU that is stuck may itself get stuck."""
    gauge = meter.Meter()
    began = time.monotonic()
    while True:
        family = Family(job)
        outbox.put({"reading": gauge.read(family), "launchers": family.launchers()})
        time.sleep(1 if time.monotonic() - began < _EARLY_SECONDS else _METER_SECONDS)


def _signal_savers(job: str, outbox: queue.SimpleQueue[Message]) -> None:
    savers = Family(job).savers()
    for process in savers:
        process.send(signal.SIGUSR1)
    outbox.put({"asked": len(savers)})


def _end_ranks(job: str) -> None:
    """Slurm would give a rank that is stuck in its handler 30 s."""
    family = Family(job)
    for process in family.members.values():
        process.send(signal.SIGTERM)
    deadline = time.monotonic() + _TERM_SECONDS
    while (left := Family(job).members) and time.monotonic() < deadline:
        time.sleep(0.2)
    for process in left.values():
        process.send(signal.SIGKILL)


def _check(began: float, outbox: queue.SimpleQueue[Message]) -> None:
    faults = health.check_now()
    filled = meter.filled_folder(began) if any(fault["by_job"] for fault in faults) else None
    outbox.put({"checked": faults, "filled": filled})


def _stand_in(job: str, beat: Message) -> bool:
    """Whether the lead's host is dead."""
    if not control.dead_among([beat["host"]]):
        return False
    now = control.job_state(job)
    # This host may be the one that was cut off, and the job have gone on elsewhere.
    if now and (now.state, now.restarts) == ("RUNNING", beat["run"]):
        runs = record.read(beat["log"], job)
        if runs.runs and not runs.runs[-1].ending:
            cause = restarting.node_died([beat["host"]])
            restarting.note(beat["log"], runs, cause, beat["requeue"], own_output=False)
        if beat["requeue"]:
            control.requeue(job, beat["run"], [beat["host"]])
    return bool(now)


def _beat_while_alone(job: str, beat: Message, is_alone: Callable[[], bool]) -> None:
    """The lead beats for the job. A host that no longer hears the lead has to beat for itself."""
    own = pulse.Pulse(beat["log"], job, beat["run"])
    while not is_alone() or own.beat():
        time.sleep(pulse.BEAT_SECONDS)
    own.end_run_here()


def main() -> int:
    job = os.environ["SLURM_JOB_ID"]
    place = int(os.environ["SLURM_PROCID"])
    turn = MISSED_SECONDS + _DEPUTY_SECONDS * max(place - 1, 0)
    began = time.time()
    # `scancel --signal` reaches every step.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    work = {
        "measure": lambda: _measure(job, outbox),
        "save": lambda: _signal_savers(job, outbox),
        "end": lambda: _end_ranks(job),
        "check": lambda: _check(began, outbox),
        "suspect": health.suspect,
    }
    threading.Thread(target=work["measure"], daemon=True).start()
    lead = channel.Receiver(sys.stdin.buffer)
    beat: Message | None = None
    heard = told = stood_in = time.monotonic()
    beating: threading.Thread | None = None

    def is_alone() -> bool:
        return time.monotonic() - heard >= MISSED_SECONDS

    while not lead.closed:
        for _, message in lead.receive(0.25):
            heard = time.monotonic()
            if message["do"] == "beat":
                beat = message
            elif message.get("on") in (None, channel.this_host()):
                threading.Thread(target=work[message["do"]], daemon=True).start()
        if beat and beat["requeue"] and not beating:
            beating = threading.Thread(
                target=_beat_while_alone, args=[job, beat, is_alone], daemon=True
            )
            beating.start()
        now = time.monotonic()
        if not is_alone():
            while not outbox.empty():
                channel.send(outbox.get())
            if now - told >= BEAT_SECONDS:
                told = now
                channel.send({"faults": health.faults()})
        elif beat and place < _DEPUTIES and now - max(heard, stood_in) >= turn:
            stood_in = now
            beat = None if _stand_in(job, beat) else beat
    return 0
