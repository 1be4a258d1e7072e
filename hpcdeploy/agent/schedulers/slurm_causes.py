"""Slurm's reasons and states, in words that a user can act on."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Mapping
from datetime import datetime, timedelta

from hpcdeploy.agent.schedulers.interface import Cause, JobFacts, SchedulerError, call
from hpcdeploy.agent.schedulers.slurm_listing import sacct, sinfo, squeue
from hpcdeploy.base.hostlist import brief, expand

# What is known of a job, each with its name in squeue.
_LIVE = {
    "JobId": "JobID",
    "JobState": "State",
    "JobName": "Name",
    "ArrayJobId": "ArrayJobID",
    "ArrayTaskId": "ArrayTaskID",
    "UserName": "UserName",
    "Account": "Account",
    "QOS": "QOS",
    "Partition": "Partition",
    "Reason": "Reason",
    "Dependency": "Dependency",
    "TimeLimit": "TimeLimit",
    "NodeList": "NodeList",
    "StartTime": "StartTime",
    "EndTime": "EndTime",
    "WorkDir": "WorkDir",
    "StdOut": "STDOUT",
    "Restarts": "RestartCnt",
}
# The same in sacct.
_ACCOUNTED = {
    "JobId": "JobID",
    "JobState": "State",
    "TimeLimit": "Timelimit",
    "NodeList": "NodeList",
    "WorkDir": "WorkDir",
    "StartTime": "Start",
    "EndTime": "End",
}
# In the name of a job's log.
_PATTERNS = {"j": "JobId", "A": "ArrayJobId", "a": "ArrayTaskId", "u": "UserName", "x": "JobName"}
# A node, the time and the reason, as the health check drains with it.
_DRAINED = re.compile(r"(?m)^([^|]+)\|(\d[^|]+)\|(\S+\.\S+) \(hpcdeploy\)(: .*)")
_EPILOG_SECONDS = 40
_WAIT = "Wait, or ask for less."
_ADMIN = "Ask the cluster's admin."
# By the start of Slurm's reason.
_WAITS = {
    "DependencyNeverSatisfied": (
        "dependency",
        "for a job that has failed, so it never starts",
        "Cancel it.",
    ),
    "Dependency": ("dependency", "for another job to end: {Dependency}", "Wait."),
    "Resources": ("resources", "because the nodes that it needs are busy, and it is next", _WAIT),
    "Priority": ("priority", "behind jobs of a higher priority{share}", _WAIT),
    "JobHeldUser": ("held", "because you have held it", "Run `scontrol release {JobId}`."),
    "JobHeld": ("held", "because an admin or Slurm has held it", _ADMIN),
    "BeginTime": ("begin-time", "for its earliest start", "Wait."),
    "JobArrayTaskLimit": ("limit", "for the other tasks of its array", "Wait."),
    "PartitionTimeLimit": (
        "limit",
        "for ever: it asks for more time than {Partition} allows",
        "Ask for less.",
    ),
    "PartitionNodeLimit": (
        "limit",
        "for ever: it asks for more nodes than {Partition} allows",
        "Ask for less.",
    ),
    "Partition": ("partition", "because {Partition} is closed, or cannot hold it", _ADMIN),
    "ReqNodeNotAvail": ("nodes", "for nodes that are out of service or reserved", _ADMIN),
    "Nodes required": (
        "nodes",
        "for nodes that are out of service, or kept for another partition",
        _WAIT,
    ),
    "Reservation": ("nodes", "for its reservation to begin", "Wait."),
    "None": ("new", "for Slurm to look at it", "Wait a moment."),
}
_ENDS = {
    "TIMEOUT": (
        "time",
        "because it reached its time limit of {TimeLimit}",
        "Give a longer --time, or --requeue with checkpoints.",
    ),
    "OUT_OF_MEMORY": (
        "memory",
        "because it used more RAM than it was given",
        "Ask for more --cpus, or `--directive=--mem=SIZE`.",
    ),
    "NODE_FAIL": ("node", "because one of its nodes failed: {NodeList}", "Submit it again."),
    "BOOT_FAIL": ("node", "because one of its nodes did not boot", "Submit it again."),
    "PREEMPTED": (
        "preempted",
        "because a job of a higher priority took its nodes",
        "Use --requeue with checkpoints.",
    ),
    "DEADLINE": ("time", "because it could not end by its deadline", "Give a later one."),
    "CANCELLED": (
        "cancelled",
        "because it was cancelled",
        "Submit it again if that was not meant.",
    ),
}
# What a limit is of, and the fields of sacctmgr that may hold it.
_LIMITS = (
    ("Minutes", "budget", "GrpTRESMins"),
    ("GRES", "GPUs", "GrpTRES,MaxTRESPerUser,MaxTRES"),
    ("Cpu", "CPUs", "GrpTRES,MaxTRESPerUser,MaxTRES"),
    ("Jobs", "running jobs", "GrpJobs,MaxJobsPerUser,MaxJobs"),
    ("Wall", "time", "MaxWall"),
)


def _output(*words: str) -> str:
    with contextlib.suppress(SchedulerError):
        return call(words).strip()
    return ""


def _accounted(job: str) -> dict[str, str]:
    with contextlib.suppress(SchedulerError, IndexError):
        return dict(zip(_ACCOUNTED, sacct(list(_ACCOUNTED.values()), "-X", f"--jobs={job}")[-1]))
    return {}


def _queued(job: str) -> dict[str, str]:
    with contextlib.suppress(SchedulerError, IndexError):
        return dict(zip(_LIVE, squeue(list(_LIVE.values()), "--states=all", f"--jobs={job}")[0]))
    return {}


def _live(job: str) -> dict[str, str]:
    """A job that is completing is waited for: the check after it may yet find a fault."""
    deadline = time.monotonic() + _EPILOG_SECONDS
    while True:
        fields = _queued(job)
        if fields.get("JobState") != "COMPLETING" or time.monotonic() > deadline:
            return fields
        time.sleep(0.5)


def _node_fault(fields: Mapping[str, str]) -> str | None:
    """Slurm tells why nodes are out now and, with accounting, why they were."""
    nodes = fields.get("NodeList", "")
    start, end = fields.get("StartTime", ""), fields.get("EndTime", "")
    if not (nodes and start[:1].isdigit() and end[:1].isdigit()):
        return None
    now = ""
    with contextlib.suppress(SchedulerError):
        listed = sinfo(["NodeList", "TimeStamp", "Reason"], "--Node", f"--nodes={nodes}")
        now = "\n".join("|".join(row).replace("\n", " ") for row in listed)
    events = ("show", "event", f"nodes={nodes}", f"start={start}", "format=NodeName,Start,Reason")
    earlier = _output("sacctmgr", "--noheader", "--parsable2", *events)
    return fault_during(f"{now}\n{earlier}", start, end)


def fault_during(drains: str, start: str, end: str) -> str | None:
    """What a node was drained for while a job ran, or by the check after it."""
    last = datetime.fromisoformat(end) + timedelta(seconds=_EPILOG_SECONDS)
    for node, when, check, message in _DRAINED.findall(drains):
        if start <= when <= last.isoformat():
            return f"{node}: {check}{message}"
    return None


def _log(fields: Mapping[str, str]) -> str | None:
    """squeue gives the name as it was asked for, such as `run-%4j.log`."""

    def filled(pattern: re.Match[str]) -> str:
        if pattern[2] == "%":
            return "%"
        value = fields.get(_PATTERNS[pattern[2]], pattern[0])
        return value.zfill(int(pattern[1] or 0)) if value.isdigit() else value

    if not fields.get("WorkDir"):
        return None
    name = fields.get("StdOut") or "slurm-%j.out"
    return os.path.join(fields["WorkDir"], re.sub(r"%(\d*)([%jAaux])", filled, name))


def log_of(job: str) -> str | None:
    return _log(_queued(job))


def facts(job: str) -> JobFacts:
    fields = _live(job) or _accounted(job)
    restarts = int(fields.get("Restarts") or 0)
    if fields.get("JobState") == "RUNNING":
        hosts = expand(fields["NodeList"])
        return JobFacts(_log(fields), _silent_nodes(fields), hosts=hosts, restarts=restarts)
    requeued = _requeued(job) if restarts and fields["JobState"] == "PENDING" else None
    return JobFacts(
        _log(fields), cause_of(fields), _node_fault(fields), restarts=restarts, requeued=requeued
    )


def _silent_nodes(fields: Mapping[str, str]) -> Cause | None:
    with contextlib.suppress(SchedulerError):
        listed = sinfo(["NodeList", "StateLong"], "--Node", f"--nodes={fields['NodeList']}")
        if silent := sorted({name for name, state in listed if state.endswith("*")}):
            return Cause("node", f"because {brief(silent)} stopped answering", "", host=silent[0])
    return None


def _requeued(job: str) -> Cause:
    """Only the accounts keep the earlier runs of a job."""
    with contextlib.suppress(SchedulerError, IndexError):
        runs = sacct(["State", "NodeList"], "-X", "--duplicates", f"--jobs={job}")
        state, nodes = [run for run in runs if run[0] != "PENDING"][-1]
        if state == "PREEMPTED":
            return Cause("preempted", f"because it was preempted on {nodes}", "")
        if state == "NODE_FAIL":
            return Cause("node", f"because one of its nodes failed: {nodes}", "")
    return Cause("requeued", "because it was preempted or requeued, or one of its nodes failed", "")


def cause_of(fields: Mapping[str, str]) -> Cause | None:
    state = fields.get("JobState", "").partition(" ")[0]
    reason = fields.get("Reason", "None")
    if state == "CANCELLED" and reason.startswith("Dependency"):
        return Cause("dependency", "because the job before it failed", "Look at that job.")
    if state in _ENDS:
        cause, because, remedy = (text.format_map(fields) for text in _ENDS[state])
        return Cause(cause, because, remedy)
    if state != "PENDING":
        return None
    start = fields.get("StartTime", "")
    when = f". It may start at {start}" if start[:1].isdigit() else ""
    if reason.startswith(("Assoc", "QOS", "Max")):
        return _limit(fields, reason, when)
    texts = next((row for name, row in _WAITS.items() if reason.startswith(name)), None)
    if not texts:
        return Cause("other", f"for this reason of Slurm's: {reason}{when}", _ADMIN)
    values = {**fields, "share": _share(fields) if reason == "Priority" else ""}
    cause, because, remedy = (text.format_map(values) for text in texts)
    return Cause(cause, because + when, remedy)


def ending_in(log: str, job: str) -> Cause | None:
    """slurmstepd writes into a job's log why it ends the job. That outlasts Slurm's memory."""
    found = re.findall(rf"\*\*\* JOB {re.escape(job)} ON \S+ CANCELLED AT \S+ (.*?)\*\*\*", log)
    if not found:
        return None
    if "TIME LIMIT" in found[-1]:
        return Cause("time", "because it reached its time limit", _ENDS["TIMEOUT"][2])
    if "PREEMPTION" in found[-1]:
        return Cause(*_ENDS["PREEMPTED"])
    if "NODE FAILURE" in found[-1]:
        return Cause("node", "because one of its nodes failed", _ENDS["NODE_FAIL"][2])
    # A job that was requeued, and that Slurm knows no more, was cancelled while it waited.
    return Cause(*_ENDS["CANCELLED"])


def _share(fields: Mapping[str, str]) -> str:
    account = fields.get("Account", "")
    row = _output("sshare", "-nP", f"--accounts={account}", "--format=NormShares,EffectvUsage")
    if not (found := re.match(r"([\d.]+)\|([\d.]+)", row)):
        return ""
    return (
        f". {account} has a share of {float(found[1]):.0%}, "
        f"and {float(found[2]):.0%} of the recent use"
    )


def _limit(fields: Mapping[str, str], reason: str, when: str) -> Cause:
    what, keys = next((row[1:] for row in _LIMITS if row[0] in reason), ("resources", "GrpTRES"))
    user = fields.get("UserName", "")
    account = fields.get("Account", "")
    show = ("sacctmgr", "--noheader", "--parsable2", "show")
    if reason.startswith("Assoc"):
        own = ",".join(key for key in keys.split(",") if "PerUser" not in key)
        rows = _output(
            *show, "association", f"account={account}", "woplimits", f"format=User,{own}"
        )
        limits = {row.split("|")[0]: row.split("|")[1:] for row in rows.splitlines()}
        holders = (
            (f"your own limit in {account}", user),
            (f"the limit of the account {account}", ""),
        )
        whose, values = next(
            ((whose, limits[name]) for whose, name in holders if any(limits.get(name, ()))),
            (f"the limit of an account above {account}", []),
        )
    else:
        whose = f"the limit of the QoS {fields.get('QOS')}"
        values = _output(*show, "qos", fields.get("QOS", ""), f"format={keys}").split("|")
    amount = f" ({', '.join(filter(None, values))})" if any(values) else ""
    remedy = (
        _ADMIN if what == "budget" else "It starts when other jobs under that limit have ended."
    )
    return Cause("limit", f"because it would pass {whose} on {what}{amount}{when}", remedy)
