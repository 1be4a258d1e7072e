"""Looks at this host's ranks for some seconds: at their stacks, with py-spy, and at what moves."""

from __future__ import annotations

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from hpcdeploy.agent.jobs import launchers
from hpcdeploy.agent.watch import channel, places, processes
from hpcdeploy.agent.watch.hangs import Seen
from hpcdeploy.agent.watch.places import Frame, Sources, Stack
from hpcdeploy.agent.watch.processes import Family, Process

SECONDS = 10
_PAUSE = 0.2
_DUMP_SECONDS = 8
_DEEPEST = 60
_SOURCE_BYTES = 2**22
# Less than this is the noise of loggers and of waiting.
_BUSY_CPU = 0.2
_BUSY_BYTES = 2**20
_WAKE_UPS = 3
# More often than this a second, it polls.
_POLLS = 50
_PYTHON = re.compile(r"python[\d.t]*")


class _Sample(NamedTuple):
    stack: Stack
    state: str
    helper_runs: bool


@dataclass(frozen=True)
class _Counters:
    cpu: float
    helpers_cpu: float
    # Read and written by the main thread, and by all of the rank's processes.
    own_bytes: int
    all_bytes: int
    wake_ups: int


def _is_python(process: Process) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(process.program).removesuffix(" (deleted)")))


def ranks_of(family: Family) -> dict[int, Process]:
    """For each rank its first Python process that is no launcher, or else its first process."""

    def role(process: Process) -> tuple[str, str]:
        variables = process.variables
        rank = variables.get("RANK") or variables.get("SLURM_PROCID") or "0"
        return rank, variables.get("LOCAL_RANK") or variables.get("SLURM_LOCALID") or "0"

    members = [one for one in family.members.values() if "SLURM_STEP_ID" in one.variables]
    pythons = [one for one in members if _is_python(one) and not launchers.is_running(one.words)]
    found: dict[tuple[str, str], Process] = {}
    # A parent comes before its children.
    for process in pythons:
        found.setdefault(role(process), process)
    tasks = {process.variables.get("SLURM_PROCID") for process in pythons}
    for process in members:
        if process.variables.get("SLURM_PROCID") not in tasks:
            found.setdefault(role(process), process)
    if len({rank for rank, _ in found}) == len(found):
        return {_number(rank): process for (rank, _), process in found.items()}
    # A program that starts the ranks of its host itself, and gives them only LOCAL_RANK.
    return {
        _number(rank) * len(found) + _number(local): process
        for (rank, local), process in found.items()
    }


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _py_spy(prefix: str, process: Process) -> str | None:
    folders = [f"{prefix}/tools/py-spy/{os.uname().machine}/bin", process.variables.get("PATH", "")]
    return shutil.which("py-spy", path=":".join(filter(None, folders)))


def _dump(py_spy: str, pid: int) -> Stack:
    """Of the main thread. It does not stop the process, so now and then it fails."""
    words = [py_spy, "dump", "--json", "--nonblocking", f"--pid={pid}"]
    # Not `run`, which would wait for ever for one that a dead file system holds.
    dump = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        printed, said = dump.communicate(timeout=_DUMP_SECONDS)
    except subprocess.TimeoutExpired:
        dump.kill()
        raise LookupError("py-spy did not answer") from None
    if dump.returncode:
        raise LookupError(
            f"py-spy says: {said.decode(errors='replace').strip().partition(chr(10))[0]}"
        )
    threads = json.loads(printed)
    main = [t for t in threads if t["os_thread_id"] == pid or t["thread_name"] == "MainThread"]
    frames = (main or threads)[-1]["frames"]
    return [Frame(frame["filename"], frame["line"], frame["name"]) for frame in frames]


def _source(pid: int, file: str) -> str:
    """As the process sees it, which may be inside an image."""
    path = Path(f"/proc/{pid}/root{file}" if file.startswith("/") else f"/proc/{pid}/cwd/{file}")
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size < _SOURCE_BYTES:
            return path.read_text("utf-8", "replace")
    return ""


def _counters(tree: Sequence[Process]) -> _Counters:
    main = tree[0]
    now = [process for one in tree if (process := processes.read(one.pid))]

    def moved(table: dict[str, str]) -> int:
        return int(table.get("rchar", 0)) + int(table.get("wchar", 0))

    return _Counters(
        cpu=sum(process.cpu_seconds for process in now),
        helpers_cpu=sum(process.cpu_seconds for process in now if process.pid != main.pid),
        own_bytes=moved(main.table(f"task/{main.pid}/io")),
        all_bytes=sum(moved(process.table("io")) for process in now),
        wake_ups=int(main.table("status").get("voluntary_ctxt_switches", 0)),
    )


def _waiting_share(samples: Sequence[_Sample], sources: Sources) -> float:
    def waits(sample: _Sample) -> bool:
        doing = places.doing(sample.stack, sources)
        on_gpu = places.source_line(sample.stack[0], sources).count(".item(")
        # On a CPU, a backward pass computes before it waits.
        return doing == "collective" or (doing == "device" and bool(on_gpu or sample.state != "R"))

    return sum(map(waits, samples)) / max(len(samples), 1)


def _stuck_worker(py_spy: str, tree: Sequence[Process]) -> Stack | None:
    """A worker of the data loader that is in the user's code."""
    for worker in filter(_is_python, tree[1:17]):
        with contextlib.suppress(LookupError, ValueError, OSError):
            stack = _dump(py_spy, worker.pid)
            names = [frame.function for frame in stack]
            if any(map(places.is_own, stack[: names.index("_worker_loop")])):
                return stack
    return None


def _samples(py_spy: str | None, tree: Sequence[Process], errors: list[str]) -> Iterator[_Sample]:
    main = tree[0]
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        states = [process.table("status").get("State", "Z")[0].upper() for process in tree]
        stack: Stack = []
        try:
            stack = _dump(py_spy, main.pid) if py_spy else []
        except (LookupError, ValueError, OSError) as error:
            errors.append(str(error))
        yield _Sample(stack, states[0], "R" in states[1:])
        # At random, so as not to keep in step with the program.
        time.sleep(random.uniform(0, 2 * _PAUSE))


def _observe(prefix: str, family: Family, rank: int, main: Process) -> Seen:
    py_spy = _py_spy(prefix, main) if _is_python(main) else None
    errors = ["there is no py-spy" if _is_python(main) else "it is not Python"]
    tree = family.tree(main)
    before = _counters(tree)
    samples = list(_samples(py_spy, tree, errors))
    after = _counters(tree)
    state, _ = Counter(sample.state for sample in samples).most_common(1)[0]
    helpers_work = (
        after.helpers_cpu - before.helpers_cpu > _BUSY_CPU * SECONDS
        or sum(sample.helper_runs for sample in samples) > _BUSY_CPU * len(samples)
        or after.all_bytes - before.all_bytes > _BUSY_BYTES
    )
    computes = state == "R" or after.cpu - before.cpu > _BUSY_CPU * SECONDS
    transfers = after.own_bytes > before.own_bytes
    wake_ups = after.wake_ups - before.wake_ups
    variables = main.variables
    seen = Seen(
        rank,
        channel.this_host(),
        state,
        world=_number(variables.get("WORLD_SIZE", "")),
        has_gpus=bool(variables.get("CUDA_VISIBLE_DEVICES")),
        computes=computes,
        moves=helpers_work or transfers or wake_ups >= _WAKE_UPS or state == "Z",
    )
    if not py_spy or not (read := [sample for sample in samples if sample.stack]):
        return replace(seen, unread=errors[-1])

    sources = cache(partial(_source, main.pid))
    stacks = Counter(places.settled(sample.stack, sources) for sample in read)
    stack, count = stacks.most_common(1)[0]
    usual = next(one.stack for one in read if places.settled(one.stack, sources) == stack)
    doing = places.doing(usual, sources)
    idly = places.spins_idly(usual, sources)
    # One odd stack may be a bad reading.
    goes_on = len(read) - count >= 2
    wakes = wake_ups >= _WAKE_UPS
    shown: Stack = stack
    if doing == "polling" and places.loads_data(stack):
        shown = _stuck_worker(py_spy, tree) or stack
    frame = places.own_frame(shown)
    half = len(read) // 2
    return replace(
        seen,
        computes=computes and not idly,
        moves=goes_on or helpers_work or (transfers and not idly) or (wakes and doing == "other"),
        advances=goes_on or (wakes and wake_ups < _POLLS * SECONDS),
        doing=doing,
        long_work=places.is_long_work(stack, sources),
        waiting=[_waiting_share(part, sources) for part in (read[:half], read[half:])],
        where=f"{frame.file.removeprefix(os.path.realpath(f'/proc/{main.pid}/cwd') + '/')}:{frame.line}",
        function=frame.function,
        in_worker=shown is not stack,
        stack=[f"{one.file}:{one.line} in {one.function}" for one in shown[:_DEEPEST]],
    )


def main(prefix: str) -> int:
    family = Family(os.environ["SLURM_JOB_ID"])
    ranks = ranks_of(family)
    with ThreadPoolExecutor(len(ranks) or 1) as pool:
        seen = list(pool.map(partial(_observe, prefix, family), ranks, ranks.values()))
    channel.send({"ranks": [asdict(one) for one in seen]})
    return 0
