"""The scheduler's nodes and queue, as a file for the node exporter's textfile collector."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hpcdeploy.agent.healing.machine import ThisHost
from hpcdeploy.agent.healing.questions import Oversee, Overview
from hpcdeploy.agent.healing.rules import Place
from hpcdeploy.agent.health.traits import Harm
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Job, Node, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.agent.schedulers.slurm import count_gpus


def _line(name: str, value: float, **labels: str) -> str:
    inner = ",".join(
        f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items()
    )
    return f"hpcdeploy_{name}{{{inner}}} {value}\n"


def lines(nodes: Mapping[str, Node], jobs: Sequence[Job], overview: Overview) -> Iterator[str]:
    busy = {name for job in jobs for name in job.nodes}
    records = overview.records
    for name, node in nodes.items():
        is_in_window = name in records and records[name].window
        state = "maintenance" if is_in_window else node.plain_state(name in busy)
        yield _line("node_state", 1, host=name, state=state)
    faults = [
        (name, one)
        for name, own in records.items()
        for one in own.faults.values()
        if not own.window
    ]
    for name, fault in faults:
        yield _line("node_fault", 1, host=name, check=fault.check)
    yield _line("healing_held_nodes", len({name for name, _ in faults if not records[name].is_out}))
    yield _line("healing_doubtful_faults", sum(fault.harm is Harm.UNSURE for _, fault in faults))
    yield _line("healing_unchecked_nodes", len(overview.unchecked))
    if overview.heals:
        yield _line("healer_up", int(not overview.healer_trouble))
    counts = Counter((job.partitions[0], bool(job.nodes)) for job in jobs)
    for partition in sorted({name for node in nodes.values() for name in node.partitions}):
        yield _line("jobs", counts[partition, True], partition=partition, state="running")
        yield _line("jobs", counts[partition, False], partition=partition, state="waiting")
    yield _line("gpus", sum(node.gpus for node in nodes.values() if node.healthy))


def failed_jobs(host: ThisHost) -> str:
    """Slurm lists a job for MinJobAge after its end, which is 5 minutes by default."""
    listed = host.run(Run("squeue --noheader --all --array --states=FAILED,NODE_FAIL --format=%i"))
    return _line("jobs_failed", len(listed.split()))


def _gather(place: Place) -> list[str]:
    host = ThisHost()
    scheduler = SCHEDULERS[place.scheduler]
    nodes = scheduler.read_nodes(host.run(scheduler.nodes))
    jobs = scheduler.read_jobs(host.run(scheduler.jobs))
    try:
        overview = Oversee(place).answer()
    except (OSError, ValueError) as error:
        overview = Overview({}, heals=True, healer_trouble=str(error))
    found = list(lines(nodes, jobs, overview))
    if scheduler.node_details:
        rows = (line.split("|", 2) for line in host.run(scheduler.node_details).splitlines())
        found.append(_line("gpus_used", sum({row[0]: count_gpus(row[2]) for row in rows}.values())))
    if place.scheduler == "slurm":
        found.append(failed_jobs(host))
    return found


def main(place: Place, path: str) -> int:
    try:
        found = [_line("scheduler_up", 1), *_gather(place)]
    except SchedulerError:
        found = [_line("scheduler_up", 0)]
    found.append(_line("scheduler_timestamp_seconds", round(time.time())))
    Path(f"{path}.new").write_text("".join(found), "utf-8")
    os.replace(f"{path}.new", path)
    return 0
