"""Runs one host's ranks of a job where the scheduler does not: it gives them GPUs and CPUs, and
ends them together.
"""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from hpcdeploy.agent.jobs.errors import nested_launcher
from hpcdeploy.agent.watch.processes import Family

GRACE = 10
_T = TypeVar("_T")
# It leads the ranks' process group. Its input ends however this process does, even by SIGKILL.
_WATCHDOG = "trap '' TERM; echo; read -r _; kill -KILL 0"
_held: list[socket.socket] = []


@dataclass(frozen=True)
class Order:
    command: Sequence[str]
    folder: str
    variables: dict[str, str]
    first_rank: int
    gpus: int
    cpus: int | None
    per_node: bool = False
    no_launcher: bool = False


def exit_code(returncode: int) -> int:
    """As a shell gives it."""
    return 128 - returncode if returncode < 0 else returncode


def _claim(kind: str, choices: Sequence[_T], count: int) -> list[_T]:
    """All of `count`, or none.

    An abstract socket's name is one user's at a time, and is free once its holder ends.
    """
    taken: dict[_T, socket.socket] = {}
    for choice in choices:
        holder = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            holder.bind(f"\0hpcdeploy-{kind}-{choice}")
            taken[choice] = holder
        if len(taken) == count:
            _held.extend(taken.values())
            return list(taken)
    return []


def _cpus_by_core() -> list[int]:
    """With a core's threads together, and a socket's cores."""

    def place(cpu: int) -> tuple[int, ...]:
        with contextlib.suppress(OSError):
            folder = f"/sys/devices/system/cpu/cpu{cpu}/topology"
            with (
                open(f"{folder}/physical_package_id") as package,
                open(f"{folder}/core_id") as core,
            ):
                return int(package.read()), int(core.read()), cpu
        return 0, cpu, cpu

    return sorted(os.sched_getaffinity(0), key=place)


def _devices(wanted: int) -> tuple[list[str], list[str]]:
    """Those that the job gets, and all that it could have."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    present = (
        visible.split(",")
        if visible
        else [str(n) for n in range(len(glob.glob("/dev/nvidia[0-9]*")))]
    )
    # The job before may still be ending.
    deadline = time.monotonic() + 2 * GRACE
    while wanted and not (own := _claim("gpu", present, wanted)):
        if len(present) < wanted or time.monotonic() > deadline:
            what = f"it has {len(present)}" if len(present) < wanted else "other jobs hold them"
            sys.exit(
                f"hpcdeploy: {os.uname().nodename} cannot give this job its {wanted} GPUs: {what}."
            )
        time.sleep(0.5)
    return own if wanted else [], present


def _enter(group: int, cpus: Sequence[int]) -> None:
    os.setpgid(0, group)
    if cpus:
        os.sched_setaffinity(0, cpus)


class _Nested:
    """Looks for a launcher below the ranks, less often as time goes on."""

    def __init__(self, ranks: Sequence[subprocess.Popen[bytes]]) -> None:
        self._pids = [rank.pid for rank in ranks]
        self._began = self._looked = time.monotonic()
        self.name: str | None = None

    def look(self) -> bool:
        now = time.monotonic()
        if self._pids and now - self._looked > min(max((now - self._began) / 10, 0.5), 30):
            self._looked = now
            names = Family(pids=self._pids).launchers()
            self.name = names[0] if len(names) >= min(len(self._pids), 2) else None
        return bool(self.name)


def run(order: Order, until_told: Callable[[], object] | None) -> int:
    """Gives the exit code of the rank that failed, or 0. When `until_told` returns, the ranks are
    ended.
    """
    if not os.path.isdir(order.folder):
        sys.exit(
            f"hpcdeploy: {os.uname().nodename} has no folder {order.folder}. "
            "Submit from shared storage."
        )
    (devices, present), cpus = _devices(order.gpus), _cpus_by_core()
    variables = {
        **os.environ,
        **order.variables,
        **({"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}),
    }
    pipe = subprocess.PIPE
    watchdog = subprocess.Popen(
        ["sh", "-c", _WATCHDOG], stdin=pipe, stdout=pipe, preexec_fn=os.setpgrp
    )
    assert watchdog.stdout
    watchdog.stdout.readline()
    ranks = []
    for local in range(1 if order.per_node else order.gpus or 1):
        # GPUs are numbered along the sockets, as a rule. A rank that finds too few CPUs free is not
        # bound.
        near = present.index(devices[local]) * len(cpus) // len(present) if devices else 0
        held = len(devices) if order.per_node else 1
        share = len(cpus) * held // len(present) if devices else len(cpus)
        own = _claim("cpu", cpus[near:] + cpus[:near], order.cpus or share)
        ranks.append(
            subprocess.Popen(
                order.command,
                cwd=order.folder,
                env={**variables, "RANK": str(order.first_rank + local), "LOCAL_RANK": str(local)},
                stdin=subprocess.DEVNULL,
                preexec_fn=partial(_enter, watchdog.pid, own),
            )
        )
    told = threading.Thread(target=until_told or threading.Event().wait, daemon=True)
    told.start()
    nested = _Nested(ranks if order.no_launcher else [])
    signalled = await_first_failure(ranks, lambda: not told.is_alive() or nested.look())
    if nested.name:
        cause = nested_launcher(nested.name)
        print(
            f"hpcdeploy: {cause.because.removeprefix('because ')}. {cause.remedy}", file=sys.stderr
        )
    codes = {
        order.first_rank + local: exit_code(rank.poll() or 0) for local, rank in enumerate(ranks)
    }
    for number, code in codes.items():
        if code and not signalled:
            print(
                f"hpcdeploy: rank {number} on {os.uname().nodename} ended with exit code {code}.",
                file=sys.stderr,
            )
    os.killpg(watchdog.pid, signal.SIGTERM)
    await_all(ranks, GRACE)
    watchdog.communicate()
    return signalled or max(*codes.values(), int(bool(nested.name)))


def await_first_failure(
    processes: Sequence[subprocess.Popen[bytes]], stop: Callable[[], bool] = bool
) -> int:
    """Or until all have ended. If a signal came first, gives its exit code."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(128 + number))
    while not signals and not stop():
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            break
        time.sleep(0.02)
    return signals[0] if signals else 0


def await_all(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
