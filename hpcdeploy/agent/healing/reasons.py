"""A node's reason in the scheduler: how it is written from the record, and read into one.

It is read when somebody else has written it: an admin, Slurm, the node, or an earlier release.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from hpcdeploy.agent.healing.record import CRASH, OFFENDER, Claim, Fault, Hold, Record, Work
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.schedulers.interface import Node

OF_WORK: dict[Work, str] = {
    "apply": "hpcdeploy apply is changing it",
    "reboot": "hpcdeploy is rebooting it",
    "update": "hpcdeploy is updating it",
}
BEHIND = "hpcdeploy: it has to catch up with the cluster file"
# The hold of `node power`.
SWITCHED_OFF = "switched off with hpcdeploy node power"
WINDOW = "hpcdeploy: maintenance window"
SILENT = "host.silent"
INVALID = "scheduler.invalid"
HOOK = "scheduler.hook"
# In `by`, for what was done with the scheduler's own commands.
OUTSIDE = "the scheduler's commands"
_SHORTEST_CUT = 79
_OFFENDER = "repeat offender"
_MARK = " (hpcdeploy): "
# The second form is what release 0.1.0 left on nodes.
_FAULT = re.compile(r"(\w+\.[\w.-]+) \(hpcdeploy\): ?(.*)|hpcdeploy: (\w+\.[\w.-]+): (.*)")
# From 23.02 Slurm adds these to the reason that a node has.
_APPENDED = re.compile(
    r"( : (Not responding|ResumeTimeout reached|reboot (issued|complete|timed out)))+$"
)
_SILENT = Fault(SILENT, "It did not answer Slurm.", closed_by="node")
_INVALID = Fault(INVALID, "", closed_by="node", excused=True)
# Only the site knows what its own prolog and epilog want.
_HOOK = Fault(HOOK, "", closed_by="admin")
_LAUNCH = Fault("scheduler.launch", "", closed_by="node")
# By how Slurm's reason starts. With no message, the reason is the message.
_SLURMS = {
    "Not responding": _SILENT,
    "ResumeTimeout reached": _SILENT,
    "Node unexpectedly rebooted": Fault(CRASH, "It rebooted unexpectedly.", closed_by="node"),
    "Kill task failed": Fault("host.unkillable", "", closed_by="empty node"),
    "SlurmdSpoolDir is full": Fault("host.disk", "", cure=Cure.CLEANUP),
    "Prolog error": _HOOK,
    "Epilog error": _HOOK,
    "Prolog/Epilog failure": _HOOK,
    "Job env setup error": _LAUNCH,
    "batch job complete failure": _LAUNCH,
    "Duplicate jobid": _LAUNCH,
    "Low RealMemory": _INVALID,
    "Low socket*core*thread count": _INVALID,
    "Low CPUs": _INVALID,
    "Low TmpDisk": _INVALID,
    "gres/gpu count": _INVALID,
}
NO_SLURMD = Fault("scheduler.nodes", "slurmd is not running.", closed_by="node")
_UNREACHABLE = Fault("host.reachable", "", closed_by="node")
# The faults that the node's report closes, or an admin, and not a check of the same id.
WITHOUT_A_CHECK = {
    fault.check: fault
    for fault in (*_SLURMS.values(), NO_SLURMD, _UNREACHABLE)
    if fault.closed_by != "check"
}


def one_line(text: str) -> str:
    """Without double quotes, which scontrol would take for its own."""
    return " ".join(text.split()).replace('"', "'")[:240].rstrip()


def of_fault(fault: Fault) -> str:
    """The check comes first, since `sinfo -R` shows only 20 characters."""
    topic = _OFFENDER if fault.check == OFFENDER else fault.check
    return one_line(f"{topic}{_MARK}{fault.message}")


def of(record: Record) -> str:
    """Empty for a node that is to be in service."""
    if record.hold:
        return record.hold.reason
    if record.claim and record.claim.work in OF_WORK:
        return OF_WORK[record.claim.work]
    if faults := record.draining_faults:
        if faults[0].in_window:
            return WINDOW
        # A message has figures that change, and a new reason would hide when the node left.
        shown = read(record.shown)
        is_shown = isinstance(shown, Fault) and shown.check == faults[0].check
        return record.shown if is_shown else of_fault(faults[0])
    if record.claim:
        return OF_WORK["reboot"]
    return BEHIND if record.must_catch_up else ""


def shared(record: Record) -> str:
    """The same for all nodes of an incident."""
    faults = record.draining_faults
    if record.hold or record.claim or not (faults and faults[0].incident):
        return of(record)
    return of_fault(replace(faults[0], message="Many nodes got this at once. See `status`."))


def text_of(node: Node) -> str:
    """Without what Slurm has appended."""
    return _APPENDED.sub("", node.reason)


def is_same(listed: str, written: str) -> bool:
    """OpenPBS keeps only the start of a long reason."""
    return listed == written or (len(listed) >= _SHORTEST_CUT and written.startswith(listed))


def read(text: str, now: float = 0) -> Fault | Claim | Hold:
    for work, reason in OF_WORK.items():
        if text == reason:
            return Claim(work, "an earlier run", now)
    if text.startswith(_OFFENDER + _MARK):
        return Fault(OFFENDER, text.partition(_MARK)[2], Harm.SLOWS_JOBS, closed_by="admin")
    if found := _FAULT.fullmatch(text):
        check = found[1] or found[3]
        message = found[2] or found[4] or ""
        # Release 0.2.0 had one id for a rail that is down and for one that a peer found slow.
        if check == "net.rdma" and message.startswith("RDMA writes"):
            check = "net.rdma.writes"
        return replace(WITHOUT_A_CHECK.get(check, Fault(check, "")), message=message)
    known = next((fault for start, fault in _SLURMS.items() if text.startswith(start)), None)
    if known:
        return replace(known, message=known.message or f"Slurm says: {text}.")
    return Hold(text, OUTSIDE, now)


def invalid(node: Node) -> Fault:
    return replace(_INVALID, message=f"Slurm says: {node.reason}.")


def is_an_admins(text: str) -> bool:
    """Whether it would be read back as a hold with that reason."""
    return (
        text not in ("", "none", "in service", BEHIND, WINDOW)
        and not _APPENDED.search(text)
        and isinstance(read(text), Hold)
    )


def claimed_for(work: Work, nodes: Mapping[str, Node] | None) -> set[str]:
    return {name for name, node in (nodes or {}).items() if text_of(node) == OF_WORK[work]}
