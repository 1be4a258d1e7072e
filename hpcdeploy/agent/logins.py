"""Ends a user's logins on this host, and leaves the processes of jobs alone."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_JOB_DAEMONS = ("slurmstepd", "sge_shepherd", "pbs_mom")
_JOB_CGROUP = re.compile(r"(?m)^(?!.*/user\.slice/).*(/slurm|slurmstepd|/gridengine-exec|/pbs)")
# As "sshd: ada@pts/0", or "sshd-session: ada@notty".
_CONNECTION = re.compile(r"sshd(-session)?: ")
# A process may start another while it is being ended.
_ROUNDS = 5


class Process(NamedTuple):
    parent: int
    uid: int
    name: str
    title: str = ""
    has_terminal: bool = False
    cgroups: str = ""


def processes() -> dict[int, Process]:
    found = {}
    for folder in map(Path, glob.glob("/proc/[0-9]*")):
        with contextlib.suppress(OSError):
            status = (folder / "status").read_text(errors="replace")
            name, _, rest = (folder / "stat").read_text(errors="replace").rpartition(")")
            state, parent, _, _, terminal, *_ = rest.split()
            name = name.partition("(")[2]
            # Reading the title of a process that hangs in the kernel may hang too.
            title = (folder / "cmdline").read_text(errors="replace") if "sshd" in name else ""
            if state != "Z":
                found[int(folder.name)] = Process(
                    parent=int(parent),
                    uid=int(status.partition("\nUid:")[2].split()[0]),
                    name=name,
                    title=title,
                    has_terminal=terminal != "0" or "@pts/" in title,
                    cgroups=(folder / "cgroup").read_text(errors="replace"),
                )
    return found


def _lineage(pid: int, table: Mapping[int, Process]) -> Iterator[Process]:
    seen = set()
    while pid in table and pid not in seen:
        seen.add(pid)
        yield table[pid]
        pid = table[pid].parent


def _is_of_a_job(pid: int, table: Mapping[int, Process]) -> bool:
    lineage = list(_lineage(pid, table))
    if any(process.uid == 0 and process.name in _JOB_DAEMONS for process in lineage):
        return True
    # pam_slurm_adopt puts logins into a job's cgroup too.
    is_login = any(_CONNECTION.match(process.title) for process in lineage)
    return not is_login and bool(_JOB_CGROUP.search(table[pid].cgroups))


def to_end(
    table: Mapping[int, Process], uid: int, only_connections: bool, only_terminals: bool
) -> list[int]:
    return [
        pid
        for pid, process in table.items()
        if process.uid == uid
        and (not only_connections or _CONNECTION.match(process.title))
        and (not only_terminals or process.has_terminal)
        and not _is_of_a_job(pid, table)
    ]


def end(user: str, only_connections: bool, only_terminals: bool) -> None:
    """`only_connections` spares what outlives a login, such as tmux.

    `only_terminals` spares the ssh by which a job starts its ranks on this host.
    """
    try:
        uid = pwd.getpwnam(user).pw_uid
    except KeyError:
        return
    for _ in range(_ROUNDS if uid else 0):
        if not (pids := to_end(processes(), uid, only_connections, only_terminals)):
            return
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def end_expired(days: Mapping[str, int], holds: Mapping[str, str], only_terminals: bool) -> int:
    """`days` count from 1970, as in /etc/shadow. `holds` has scripts that hold a user's jobs."""
    for user, day in days.items():
        if time.time() >= day * 86400:
            end(user, False, only_terminals)
            if user in holds:
                subprocess.run(["sh", "-c", holds[user]], capture_output=True)
    return 0
