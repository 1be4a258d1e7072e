"""No scheduler: a job is a detached process on the host where it was submitted, with a folder that
keeps its state.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from hpcdeploy.agent.schedulers.interface import (
    Listed,
    Runner,
    SchedulerError,
    Shape,
    Spent,
    Status,
)
from hpcdeploy.base.hostlist import fold

FORMAT = 1
# The trap lets it outlive a cancel, and write the exit code.
_KEEPER = 'trap : TERM; {run}; echo $? > "$0/exit.new"; mv "$0/exit.new" "$0/exit"'
_ONE = 'bash "$0/script"'
# xargs would stop at a task that is killed or exits with 255.
_MANY = (
    "seq {tasks} | xargs -P {at_once} --process-slot-var=HPCDEPLOY_TEAM -n 1 "
    """sh -c 'HPCDEPLOY_TASK=$1 bash "$0/script" || exit 1' "$0\""""
)


def _birth(pid: int) -> str | None:
    """Tells a process from a later one with its id. None if it has ended."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[18] if state != "Z" else None
    return None


class Direct(Runner):
    title, submitter, number, task = "this cluster", "bash", "RANDOM", "HPCDEPLOY_TASK"
    remote_shell = "ssh"

    def __init__(self, cluster: str) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._folder = Path(state, "hpcdeploy", cluster, "jobs")

    def directives(self, shape: Shape) -> list[str]:
        return []

    def find_hosts(self, shape: Shape) -> list[str]:
        if not shape.array:
            return [f"hosts=({shlex.join(shape.hosts[: shape.nodes])})"]
        teams = shlex.join(shape.hosts[: shape.nodes * shape.array.at_once])
        return [
            f"teams=({teams})",
            f'hosts=("${{teams[@]:HPCDEPLOY_TEAM * {shape.nodes}:{shape.nodes}}}")',
        ]

    def submit(self, script: str, shape: Shape, waited_for: bool) -> tuple[str, str]:
        job = self._new_job()
        folder, array = self._folder / job, shape.array
        (folder / "script").write_bytes(os.fsencode(script))
        run = _MANY.format(tasks=array.tasks, at_once=array.at_once) if array else _ONE
        log = f"{array.folder}/job-{job}.log" if array else f"{shape.name}-{job}.log"
        with open(log, "ab") as output:
            words = ["bash", "-c", _KEEPER.format(run=run), str(folder)]
            supervisor = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        record = {
            "format": FORMAT,
            "host": os.uname().nodename,
            "pid": supervisor.pid,
            "birth": _birth(supervisor.pid),
        }
        hosts = shape.hosts[: shape.nodes * (array.at_once if array else 1)]
        (folder / "job.json").write_text(json.dumps({**record, "hosts": hosts}))
        return job, log

    def _jobs(self) -> list[str]:
        return (
            [name for name in os.listdir(self._folder) if name.isdigit()]
            if self._folder.exists()
            else []
        )

    def _new_job(self) -> str:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (self._folder / (job := str(max(map(int, self._jobs()), default=0) + 1))).mkdir()
                return job

    def _record(self, job: str) -> dict[str, Any] | None:
        try:
            record: dict[str, Any] = json.loads((self._folder / job / "job.json").read_bytes())
        except (OSError, ValueError):
            return None
        if record["format"] != FORMAT:
            raise SchedulerError(f"job {job} was started by a newer hpcdeploy")
        return record

    def busy_hosts(self) -> list[str]:
        """Each once for every job of this user's that runs on it."""
        records = (self._record(job) for job in self._jobs() if not self.poll(job).over)
        return [host for record in records if record for host in record["hosts"]]

    def own_jobs(self) -> list[Listed]:
        records = {
            job: self._record(job)
            for job in sorted(self._jobs(), key=int)
            if not self.poll(job).over
        }
        return [
            Listed(job, "running", "", "", fold(own["hosts"]))
            for job, own in records.items()
            if own
        ]

    def poll(self, job: str) -> Status:
        if not (record := self._record(job)):
            return Status("unknown")
        elsewhere = record["host"] != os.uname().nodename
        alive = elsewhere or (record["birth"] and _birth(record["pid"]) == record["birth"])
        with contextlib.suppress(FileNotFoundError):
            code = int((self._folder / job / "exit").read_text())
            return Status("ended", code, "over its time" if code == 124 else "")
        if not alive:
            return Status("ended", 137, "killed")
        return Status(
            "running", detail=(f"as far as is known outside {record['host']}" if elsewhere else "")
        )

    def spent(self, job: str) -> Spent:
        if not (record := self._record(job)):
            return Spent()
        hosts = list(dict.fromkeys(record["hosts"]))
        folder = self._folder / job
        # One that was killed has left no time of its end.
        with contextlib.suppress(FileNotFoundError):
            end = (folder / "exit").stat().st_mtime if self.poll(job).over else time.time()
            return Spent(hosts, round(end - (folder / "script").stat().st_mtime))
        return Spent(hosts)

    def cancel(self, job: str) -> None:
        if not (record := self._record(job)) or self.poll(job).over:
            return
        if record["host"] != os.uname().nodename:
            raise SchedulerError(
                f"job {job} can be cancelled only on {record['host']}, where it was submitted"
            )
        with contextlib.suppress(ProcessLookupError):
            os.killpg(record["pid"], signal.SIGTERM)
