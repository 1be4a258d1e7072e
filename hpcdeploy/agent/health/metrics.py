"""The scheduler's nodes and queue, as a file for the node exporter's textfile collector."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hpcdeploy.agent.health import policy, reports
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import Job, Node, SchedulerError
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.agent.schedulers.slurm import count_gpus


def _line(name: str, value: float, **labels: str) -> str:
    inner = ",".join(
        f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items()
    )
    return f"hpcdeploy_{name}{{{inner}}} {value}\n"


def lines(nodes: Mapping[str, Node], jobs: Sequence[Job], held: Mapping[str, str]) -> Iterator[str]:
    """`held` has the failed check of each node that is still in service."""
    busy = {name for job in jobs for name in job.nodes}
    for name, node in nodes.items():
        yield _line("node_state", 1, host=name, state=node.plain_state(name in busy))
    faults = {name: fault.check for name, node in nodes.items() if (fault := policy.fault_of(node))}
    for name, check in {**held, **faults}.items():
        yield _line("node_fault", 1, host=name, check=check)
    yield _line("healing_held_nodes", len(held))
    counts = Counter((job.partitions[0], bool(job.nodes)) for job in jobs)
    for partition in sorted({name for node in nodes.values() for name in node.partitions}):
        yield _line("jobs", counts[partition, True], partition=partition, state="running")
        yield _line("jobs", counts[partition, False], partition=partition, state="waiting")
    yield _line("gpus", sum(node.gpus for node in nodes.values() if node.healthy))


def _text(command: Run) -> str:
    output = command.answer()
    if output.code:
        raise SchedulerError(output.gist())
    return output.out


def _gather(kind: str, heals: bool) -> list[str]:
    scheduler = SCHEDULERS[kind]
    nodes = scheduler.read_nodes(_text(scheduler.nodes))
    extras = reports.read(_text(reports.listing())) if heals else {}
    held = {name: report.check for name, report in reports.held(extras, nodes).items()}
    found = list(lines(nodes, scheduler.read_jobs(_text(scheduler.jobs)), held))
    if scheduler.node_details:
        rows = (line.split("|", 2) for line in _text(scheduler.node_details).splitlines())
        found.append(_line("gpus_used", sum({row[0]: count_gpus(row[2]) for row in rows}.values())))
    return found


def main(kind: str, heals: bool, path: str) -> int:
    try:
        found = [_line("scheduler_up", 1), *_gather(kind, heals)]
    except (SchedulerError, TimeoutError):
        found = [_line("scheduler_up", 0)]
    found.append(_line("scheduler_timestamp_seconds", round(time.time())))
    Path(f"{path}.new").write_text("".join(found), "utf-8")
    os.replace(f"{path}.new", path)
    return 0
