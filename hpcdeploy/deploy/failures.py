"""Explains failed steps: the hosts, the step, what it said, the daemon's journal, and the remedy."""

import contextlib
import textwrap
from dataclasses import dataclass

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy.hiding import hider
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import words
from hpcdeploy.state.resources import Resource, Service

_JOURNAL_LINES = 12
_MOST_NAMES = 3


@dataclass(frozen=True)
class Failed:
    host: str
    task: str
    resources: tuple[Resource, ...]
    said: str
    unreachable: bool = False


def explain(cluster: Cluster, failures: list[Failed], seconds_since_start: float) -> list[Problem]:
    """One problem for each distinct failure, with the journal of the first host that had it."""
    alike: dict[tuple[str, str], list[Failed]] = {}
    for failed in failures:
        alike.setdefault((failed.task, failed.said), []).append(failed)
    if not alike:
        return []
    hide = hider(cluster)
    problems = []
    for first, *others in alike.values():
        hosts = fold(failed.host for failed in (first, *others))
        what = "The connection was lost at" if first.unreachable else "Failed at"
        step = words.things((resource.id for resource in first.resources), _MOST_NAMES)
        lines = [f"{hosts}: {what} {step}:", textwrap.indent(hide(first.said), "    ")]
        if journal := _journal(cluster, first, seconds_since_start):
            lines += [
                f"  Journal of {first.resources[0].name} on {first.host}:",
                textwrap.indent(hide(journal), "    "),
            ]
        remedy = first.resources[0].remedy
        if first.unreachable:
            remedy = (
                "Apply again once ssh reaches the host. "
                f"{remedy if first.resources[0].disturbs_jobs else ''}"
            )
        problems.append(
            Problem(
                "unreachable" if first.unreachable else "failed", "\n".join(lines), remedy.strip()
            )
        )
    return problems


def _journal(cluster: Cluster, failed: Failed, seconds: float) -> str:
    if failed.unreachable or not isinstance(service := failed.resources[0], Service):
        return ""
    # By its name too: the journal cannot tell the unit of a process that has already ended.
    matches = (
        f"_SYSTEMD_UNIT={service.name}.service + UNIT={service.name}.service + "
        f"SYSLOG_IDENTIFIER={service.name}"
    )
    question = Run(
        f"journalctl --quiet --output cat --since=-{seconds + 1:.0f}s --lines 200 {matches}"
    )
    with contextlib.suppress(Unknown, KeyError):
        lines = (
            ask(cluster, {failed.host: [question]}).answers[failed.host][question].out.splitlines()
        )
        # A daemon that systemd keeps restarting repeats itself.
        return "\n".join(list(dict.fromkeys(lines))[-_JOURNAL_LINES:])
    return ""
