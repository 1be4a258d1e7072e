"""The watcher on each of a job's hosts. It does what the lead says, and ends with the lead."""

from __future__ import annotations

import os
import signal
import sys

from hpcdeploy.agent.watch import channel
from hpcdeploy.agent.watch.processes import Family


def main() -> int:
    job = os.environ["SLURM_JOB_ID"]
    # `scancel --signal` reaches every step.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    lead = channel.Receiver(sys.stdin.buffer)
    while not lead.closed:
        for _, message in lead.receive(2):
            if message["do"] == "save":
                savers = Family(job).savers()
                for process in savers:
                    process.send(signal.SIGUSR1)
                channel.send({"asked": len(savers)})
    return 0
