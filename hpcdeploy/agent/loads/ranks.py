"""Starts one host's ranks of a job, ends them at the time limit, and prints what each said.

Its argument is a JSON object. Every line that it prints is short and names its host, since srun
mixes the lines of all hosts and splits long ones.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, NamedTuple

# How long the other ranks get to say their piece once one has failed.
GRACE = 3
MAX_LINES = 200
IMEX = "/dev/nvidia-caps-imex-channels"


class Rank(NamedTuple):
    process: subprocess.Popen[bytes]
    out: IO[bytes]
    err: IO[bytes]
    # NCCL's. On standard output, it would be written in blocks that end inside the rank's lines.
    log: IO[bytes]


def main(job: dict[str, Any]) -> int:
    host = os.environ.get("SLURMD_NODENAME") or job["here"]
    deadline = time.monotonic() + job["seconds"]
    ranks = [start(job, job["hosts"].index(host), local) for local in range(job["per_host"])]
    failed = False
    while time.monotonic() < deadline and any(rank.process.poll() is None for rank in ranks):
        if not failed and any(rank.process.poll() for rank in ranks):
            failed, deadline = True, min(deadline, time.monotonic() + GRACE)
        time.sleep(0.05)
    for local, (process, out, err, log) in enumerate(ranks):
        code = process.poll()
        end = (
            str(code)
            if code is not None
            else "ended"
            if failed
            else "frozen"
            if is_frozen(process.pid)
            else "late"
        )
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        said = [("out", line) for file in (log, out) for line in distinct(file, job["keep"])]
        said += [("err", line) for line in distinct(err, "")[-6:]]
        log.close()
        for kind, text in [*said, ("end", end)]:
            os.write(1, f"hpcdeploy {host} {local} {kind} ".encode() + text.encode()[:800] + b"\n")
    # At the time limit it exits 0, or srun would kill the other hosts before they have said which
    # rank hung.
    return int(any(rank.process.returncode for rank in ranks))


def start(job: dict[str, Any], position: int, local: int) -> Rank:
    per_host = job["per_host"]
    numbers = {
        "RANK": position * per_host + local,
        "LOCAL_RANK": local,
        "WORLD_SIZE": len(job["hosts"]) * per_host,
    }
    environment = {
        **os.environ,
        **job["variables"],
        **{name: str(number) for name, number in numbers.items()},
    }
    log = tempfile.NamedTemporaryFile()  # noqa: SIM115
    environment["NCCL_DEBUG_FILE"] = log.name
    if "SLURM_JOB_ID" not in environment and os.path.isdir(IMEX) and not os.listdir(IMEX):
        # Slurm gives a channel only to its jobs, and without one NCCL stops on a rack's NVLink.
        environment["NCCL_MNNVL_ENABLE"] = "0"
    out, err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
    # Open files are passed on, because PMI-2 talks over one.
    process = subprocess.Popen(
        ["sh", "-c", job["command"]],
        env=environment,
        stdout=out,
        stderr=err,
        close_fds=False,
        start_new_session=True,
    )
    return Rank(process, out, err, log)


def is_frozen(pid: int) -> bool:
    """Stopped, or asleep in the kernel. A rank that only waits for others is neither."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] in "TtD"
    return False


def distinct(file: IO[bytes], keep: str) -> list[str]:
    """The lines that match `keep`.

    NCCL names a route once for each channel, and one of those is enough.
    """
    file.seek(0)
    lines = (
        line
        for line in file.read().decode(errors="replace").splitlines()
        if line.strip() and re.search(keep, line)
    )
    return list({line.rpartition(" via ")[2]: line for line in lines}.values())[-MAX_LINES:]


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
