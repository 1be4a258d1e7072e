"""Makes a queue from a backup safe to run, before slurmctld first starts on it.

As it is, Slurm would start the jobs that were waiting, requeue those that have ended since, and
hand out ids again. So a slurmctld whose partitions are all down runs first, and those jobs are held.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hpcdeploy.agent.schedulers.interface import SchedulerError, call
from hpcdeploy.agent.schedulers.slurm_listing import squeue
from hpcdeploy.base.hostlist import expand

# In the folder of the state, until that is safe.
UNSETTLED = "hpcdeploy-unsettled"
# job_state begins with a text, the protocol's number, a time and the next job's id.
HEADER = struct.Struct(">21sBxqI")
NOTE = "restored from a backup, and may have run since"
_FIELDS = ("JobID", "JobArrayID", "State", "Reason", "EligibleTime", "NodeList")
_START_SECONDS = 300

Command = list[str]


def set_next_id(state: Path, next_id: int) -> None:
    with open(state, "r+b") as file:
        file.seek(HEADER.size - 4)
        file.write(struct.pack(">I", next_id))


def closed(conf: str) -> str:
    """The same slurm.conf, with which no job starts."""

    def down(line: re.Match[str]) -> str:
        return re.sub(r"(?i)\sState=\S+|\s#.*", "", line[0]) + " State=DOWN"

    conf = re.sub(r"(?im)^JobComp\w+=.*\n", "", conf)
    return re.sub(r"(?im)^PartitionName=.*", down, conf)


def remedies(
    jobs: Sequence[Sequence[str]], now: str, alive: Collection[int], unseen: Collection[str]
) -> Iterator[tuple[Command, Command | None]]:
    """Commands, each with the one to run if Slurm refuses it. `jobs` have the `_FIELDS`."""
    for number, name, state, reason, eligible, nodes in jobs:
        # Without an array's limit on tasks at once.
        name = re.sub(r"%\d+", "", name)
        note = ["scontrol", "update", f"JobId={name}", f"AdminComment={NOTE}"]
        if state == "PENDING":
            is_yet_to_come = eligible[:1].isdigit() and eligible > now
            if not is_yet_to_come and not reason.startswith("JobHeld"):
                yield ["scontrol", "uhold", name], None
                yield note, ["true"]
        elif state in ("RUNNING", "SUSPENDED", "CONFIGURING") and int(number) not in alive:
            if any(node in unseen for node in expand(nodes)):
                yield ["scontrol", "update", f"JobId={name}", "Requeue=0"], ["true"]
            else:
                # It has ended, or was requeued. Its owner knows which.
                yield note, ["true"]
                yield ["scontrol", "requeuehold", name], ["scancel", name]


@contextlib.contextmanager
def _closed_controller(folder: str) -> Iterator[None]:
    # slurmctld looks for its other files beside slurm.conf.
    with tempfile.TemporaryDirectory(dir="/run") as own:
        os.chmod(own, 0o755)
        for file in Path(folder).iterdir():
            if file.name != "slurm.conf":
                Path(own, file.name).symlink_to(file)
        conf = Path(own, "slurm.conf")
        conf.write_text(closed(Path(folder, "slurm.conf").read_text("utf-8")), "utf-8")
        conf.chmod(0o644)
        os.environ.update(SLURM_CONF=str(conf), SLURM_BITSTR_LEN="0")
        with subprocess.Popen(["slurmctld", "-D"]) as daemon:
            try:
                _await_answer(daemon)
                yield
            finally:
                # It saves its state as it stops.
                daemon.terminate()


def _await_answer(daemon: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while subprocess.run(["sinfo"], capture_output=True).returncode:
        if daemon.poll() is not None or time.monotonic() > deadline:
            raise SchedulerError("slurmctld does not start on the restored queue")
        time.sleep(1)


def _hold(next_id: int, alive: Collection[int], unseen: Collection[str]) -> None:
    # Users may be submitting already.
    jobs = [job for job in squeue(_FIELDS, "--all") if int(job[0]) < next_id]
    for command, otherwise in remedies(jobs, time.strftime("%FT%T"), alive, unseen):
        try:
            call(command)
        except SchedulerError as error:
            # A job may end meanwhile.
            if otherwise:
                subprocess.run(otherwise)
            elif "already" not in str(error):
                raise


def main(state: str, conf: str, next_id: int, alive: list[int], unseen: list[str]) -> int:
    marker = Path(state, UNSETTLED)
    if marker.exists():
        # A second attempt must not take back the ids that the first gave out.
        if not marker.read_text():
            set_next_id(Path(state, "job_state"), next_id)
            marker.write_text("the next id is set\n")
        with _closed_controller(conf):
            _hold(next_id, set(alive), set(unseen))
        marker.unlink()
    return 0
