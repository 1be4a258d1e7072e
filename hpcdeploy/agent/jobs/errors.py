"""The error that ended the first rank to fail, from a job's log.

A cause is stated only from that error's own lines. Any other error is quoted.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hpcdeploy.agent.schedulers.interface import Cause

_TAIL_BYTES = 2**21
_LAST_LINES = 5
_LONGEST_LINE = 2000
_QUOTED = 300
# An error with more lines of output after it than this was survived.
_AFTERMATH = 12
_FAILED = re.compile(r"hpcdeploy: rank (\d+) on (\S+) ended with exit code (\d+)")
# As torchrun says it of the ranks that it started.
_ROOT_CAUSE = re.compile(
    r"(?m)^Root Cause.*\n(?:.*\n){0,3}? +host +: (\S+)\n +rank +: (\d+).*\n +exitcode +: (-?\d+)"
)
# From here on, torchrun speaks of itself.
_LAUNCHER_ENDS = re.compile(r"failed \(exitcode: -?\d+\) local_rank|ChildFailedError")
_PREFIX = re.compile(r"(?:\[[a-z_]+\d+\]:)??(?:\[rank(\d+)\]: ?|(?!\[[a-z_]+\d+\]:))")
_NOISE = re.compile(
    r"hpcdeploy: |srun: |slurmstepd|frame #\d|Exception raised from |Compile with `TORCH_USE|"
    r"[WE]\d{4} .*torch/distributed/|(Terminated|Aborted|Killed)$|"
    r"(bash|environment): line \d+: +\d+ "
)
# The shell that starts a rank says so why it could not.
_SHELL = re.compile(r"^(bash|environment): line \d+: (exec: )?")
_TRACEBACK = "Traceback (most recent call last)"
_FATAL = re.compile(
    r"terminate called|thread terminated with exception|Watchdog caught collective|Fatal Python"
)
_WARNING = re.compile(r"(?i)\bwarn(ing)?\b|skipping|retrying")
# What a rank says when another has died.
_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exit|Broken pipe|SignalException"
)
_NOT_ITS_OWN = re.compile(r"KeyboardInterrupt|Dist(Network|Backend)Error|NCCL|terminate called")
_FABRIC = re.compile(r"NET/IB ?: Got completion from peer (\S+?)(?:<\d+>)? with .*")
_OOM_KILL = re.compile(r"(?m)^.*error: Detected \d+ oom[-_]kill event")
_NESTED = re.compile(r"(?m)^hpcdeploy: each of its ranks started (\w+), ")
_NOT_STARTED = re.compile(r"(?m)^srun: error: task (\d+) launch failed: .*")
_KILLED = (-9, -11, 137, 139)
_SIGNALS = {6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "a segmentation fault", 15: "SIGTERM"}
# The more particular come first.
_SIGNS = (
    (
        r"uncorrectable (ECC|NVLink) error|GPU has fallen off the bus|GPU is lost",
        "gpu",
        "a GPU had a hardware error",
        "It is not your job's doing. Submit it again, and tell the admin.",
    ),
    (
        r"Disk quota exceeded",
        "disk-quota",
        "your disk quota is used up",
        "Delete files, or ask for more.",
    ),
    (r"No space left on device", "disk", "a disk is full", "Delete files, or write elsewhere."),
    (
        r"ibv_(create_[cq][qp]|reg_mr\w*) failed.*Cannot allocate memory",
        "memlock",
        "it reached the limit on locked memory",
        "`ulimit -l` should say unlimited in a job. Tell the admin.",
    ),
    (
        r"unable to mmap \d{1,8} bytes from file </torch_.*Cannot allocate memory",
        "map-count",
        "it reached the limit on memory maps, vm.max_map_count",
        "Copy the tensors that you keep from the data loader, or ask the admin to raise it.",
    ),
    (
        r"CUDA out of memory\.(?! Tried to allocate more than 1EB)|CUDA error: out of memory|"
        r"Cuda failure (\d+ )?'out of memory'|Failed to CUDA calloc(?! host)|"
        r"RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor.*GPU",
        "cuda-memory",
        "a GPU ran out of memory",
        "Use a smaller batch, or more GPUs.",
    ),
    (
        r"\bMemoryError|_ArrayMemoryError|can't allocate memory|std::bad_alloc",
        "memory",
        "it ran out of RAM",
        "Load less at a time, or ask for more memory.",
    ),
    (
        r"Watchdog caught collective operation timeout",
        "nccl-timeout",
        "a collective of NCCL timed out",
        "One rank hung, or took another path through the code. `--stall` names it.",
    ),
)


class _Line(NamedTuple):
    # None if the line does not say.
    rank: int | None
    text: str


class _Failure(NamedTuple):
    rank: int | None
    host: str | None
    code: int


def tail(path: str | None, start: int = 0) -> str:
    """Of the log's last run, which begins no sooner than at `start`."""
    with contextlib.suppress(OSError), open(path or "", "rb") as log:
        size = log.seek(0, os.SEEK_END)
        log.seek(max(size - _TAIL_BYTES, start if start <= size else 0))
        return log.read().decode(errors="replace").rpartition("so the job starts again.")[2]
    return ""


def _lines(text: str) -> list[_Line]:
    found = []
    for line in text.splitlines():
        prefix = _PREFIX.match(line)
        rest = line[prefix.end() if prefix else 0 :][:_LONGEST_LINE].rstrip()
        if rest and not _NOISE.match(rest):
            rank = int(prefix[1]) if prefix and prefix[1] else None
            found.append(_Line(rank, _SHELL.sub("", rest)))
    return found


def _error(lines: Sequence[_Line], rank: int | None, killed: bool) -> list[str]:
    """The lines of the rank's last error, without its frames. Empty if it ended with none."""
    own = [line for line in lines if line.rank in (None, rank)]
    starts = [
        index
        for index, line in enumerate(own)
        if _FATAL.search(line.text) or (_TRACEBACK in line.text and not killed)
    ]
    # PyTorch names the rank only in an error that nothing caught.
    named = [index for index in starts if own[index].rank is not None]
    if not starts:
        return []
    start = (named or starts)[-1]
    block = own[start:]
    if _TRACEBACK in block[0].text:
        block = [line for line in block[1:] if line.rank == block[0].rank and line.text[0] != " "]
    is_last = named or len(block) <= _AFTERMATH or _FATAL.search(own[start].text)
    return [line.text.strip() for line in block] if is_last else []


def _known(error: Sequence[str]) -> tuple[Cause, str] | None:
    """The cause, and the line that shows it."""
    for line in error:
        if fabric := _FABRIC.search(line):
            adapter = re.search(r"hca (\w+)", line)
            through = f", through the adapter {adapter[1]}" if adapter else ""
            because = f"because the fabric failed on the way to the peer {fabric[1]}{through}"
            remedy = "Unless that peer had died first, submit it again, and tell the admin."
            return Cause("fabric", because, remedy), fabric[0]
    for pattern, cause, because, remedy in _SIGNS:
        for line in error:
            if sign := re.search(pattern, line):
                start = 0 if sign.end() < _QUOTED else sign.start()
                return Cause(cause, f"because {because}", remedy), line[start:]
    return None


def _first_failure(code: int, log: str) -> tuple[_Failure, str]:
    """And the log up to there."""
    first = _FAILED.search(log)
    before = log[: first.start() if first else None]
    if root := _ROOT_CAUSE.search(before):
        end = _LAUNCHER_ENDS.search(before)
        cut = before.rfind("\n", 0, end.start() if end else root.start()) + 1
        return _Failure(int(root[2]), root[1], int(root[3])), before[:cut]
    if first:
        return _Failure(int(first[1]), first[2], int(first[3])), before
    return _Failure(None, None, code), before


def _behind_echo(log: str, echoing: _Failure) -> tuple[_Failure, list[str]] | None:
    """A rank that lost its peer may end sooner than the peer, whose error came first."""
    lines = _lines(log)
    failed = {int(found[1]): (found[2], int(found[3])) for found in _FAILED.finditer(log)}
    failed |= {int(found[2]): (found[1], int(found[3])) for found in _ROOT_CAUSE.finditer(log)}
    by_rank: dict[int, list[_Line]] = {}
    for line in lines:
        if line.rank is not None and line.rank != echoing.rank:
            by_rank.setdefault(line.rank, []).append(line)
    for rank, own in by_rank.items():
        if (error := _error(own, rank, killed=False)) and not any(map(_ECHO.search, error)):
            return _Failure(rank, *failed.get(rank, (None, 1))), error
    return None


def in_log(code: int, log: str) -> Cause:
    if nested := _NESTED.search(log):
        return nested_launcher(nested[1])
    log = log.replace("\r\n", "\n")
    failure, before = _first_failure(code, log)
    lines = _lines(before)
    killed = failure.code in _KILLED
    # Slurm then kills the ranks that did start.
    unstarted = _NOT_STARTED.search("\n".join(before.splitlines()[-_AFTERMATH:]))
    if unstarted and (killed or failure.rank is None):
        remedy = f"Submit it again, and tell the admin. Slurm's error:{_quoted([unstarted[0]])}"
        return Cause("exit", f"because Slurm could not start its task {unstarted[1]}", remedy)
    error = _error(lines, failure.rank, killed)
    if any(map(_ECHO.search, error)) and not _known(error):
        failure, error = _behind_echo(log, failure) or (failure, error)
    own = [line.text for line in lines if line.rank in (None, failure.rank)]
    last = [] if killed else [line for line in own[-1:] if not _WARNING.search(line)]
    who = f"rank {failure.rank}{f' on {failure.host}' if failure.host else ''}"
    known = _known(error or last)
    if oom := _OOM_KILL.search(log):
        known = _known(["MemoryError"])
        known = known and (known[0], oom[0])
    if known:
        cause, line = known
        first = f" ({who} failed first)" if failure.rank is not None else ""
        remedy = f"{cause.remedy} Its error:{_quoted([line])}"
        return Cause(cause.cause, cause.because + first, remedy, failure.rank, failure.host)
    remedy = f"Its error:{_quoted(error[:_LAST_LINES])}"
    if not error:
        remedy = f"Its last lines:{_quoted(own[-_LAST_LINES:])}" if own else "It printed nothing."
    if failure.rank is None:
        return Cause("exit", f"with {_exit(code)}", remedy)
    because = f"because {who} failed first, with {_exit(failure.code)}"
    return Cause("rank", because, remedy, failure.rank, failure.host)


def is_the_programs(code: int, log: str) -> bool:
    """Whether the ranks ended with an exception or a crash of their own, and not with just an exit
    code, or because another rank had left.
    """
    log = log.replace("\r\n", "\n")
    failure, before = _first_failure(code, log)
    if failure.code in _KILLED:
        return True
    error = _error(_lines(before), failure.rank, killed=False)
    if any(map(_ECHO.search, error)):
        _, error = _behind_echo(log, failure) or (failure, [])
    return bool(error) and _TRACEBACK in log and not any(map(_NOT_ITS_OWN.search, error))


def _exit(code: int) -> str:
    """A shell adds 128 to the number of a signal, and torchrun negates it."""
    name = _SIGNALS.get(-code if code < 0 else code - 128)
    return f"exit code {code}, as after {name}" if name else f"exit code {code}"


def _quoted(lines: Sequence[str]) -> str:
    return "".join(f"\n    {line[:_QUOTED]}" for line in lines)


def full_disk(host: str | None, message: str, filled: str | None = None) -> Cause:
    """`filled` is the folder that the job is known to have filled."""
    found = Cause("disk", "", "Write less there, or write to shared storage.", host=host)
    if filled:
        return replace(found, because=f"because it filled {filled} on {host}")
    because = f"while a disk of {host} filled up: {message.rstrip('.')}"
    return replace(found, because=because, remedy=f"A job there filled it. {found.remedy}")


def nested_launcher(name: str) -> Cause:
    because = f"because each of its ranks started {name}, and so a whole copy of the training"
    return Cause(
        "launcher", because, "Submit it with --per-node, or with --no-per-node if you mean that."
    )
