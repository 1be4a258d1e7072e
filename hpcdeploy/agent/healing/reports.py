"""How a node and the controller talk: through the node's `Extra` field in Slurm.

The node writes what it found. The controller may add an order. Each writes the whole state and not
a change, so whatever one overwrites of the other's is written again.
"""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from typing import Any, NamedTuple

from hpcdeploy.agent.healing.observations import NodeReport
from hpcdeploy.agent.healing.record import Load, read_fault
from hpcdeploy.agent.power.identity import Identity
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.slurm_listing import long_format, rows

_MARK = "hpcdeploy:"
_OURS = re.compile(rf"(.*?) ?{_MARK}(.*)", re.DOTALL)
_OF_A_FAULT = ("check", "message", "harm", "cure", "closed_by", "excused")


class Extra(NamedTuple):
    # What the site keeps in the field. It stays.
    foreign: str = ""
    report: NodeReport | None = None
    # It is for the boot that the report is of.
    order: str = ""


def listing(node: str | None = None) -> Run:
    chosen = f" --nodes {shlex.quote(node)}" if node else ""
    fields = long_format("NodeList", "Extra")
    return Run(f"sinfo --all --noheader --Node{chosen} --Format '{fields}'", seconds=10)


def read(output: str) -> dict[str, Extra]:
    return {name: _extra(text) for name, text in rows(output, 2)}


def _extra(text: str) -> Extra:
    if not (parts := _OURS.fullmatch(text)):
        return Extra("" if text == "(null)" else text)
    # What another release wrote is no report.
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads(parts[2])
        return Extra(parts[1], read_report(stored["report"]), stored.get("order", ""))
    return Extra(parts[1])


def read_report(stored: dict[str, Any]) -> NodeReport:
    return NodeReport(
        stored["at"],
        stored["boot"],
        stored["kind"],
        tuple(stored.get("passed", ())),
        tuple(map(read_fault, stored.get("failed", ()))),
        tuple(stored.get("never_passed", ())),
        stored.get("had", {}),
        Load(**stored["load"]) if "load" in stored else None,
        stored.get("suspected", 0),
        Identity(**stored.get("identity", {})),
    )


def stored_report(report: NodeReport) -> dict[str, Any]:
    """Without what is empty, since `scontrol show node` prints it all."""
    failed = [{key: vars(fault)[key] for key in _OF_A_FAULT} for fault in report.failed]
    fields = {**vars(report), "failed": failed, "load": report.load and vars(report.load)}
    fields["identity"] = report.identity and vars(report.identity)
    return {key: value for key, value in fields.items() if value or key in ("at", "boot")}


def writing(node: str, extra: Extra) -> Run:
    assert extra.report
    stored = {
        "report": stored_report(extra.report),
        **({"order": extra.order} if extra.order else {}),
    }
    text = f"{extra.foreign} {_MARK}{json.dumps(stored, separators=(',', ':'))}".lstrip()
    return Run(shlex.join(["scontrol", "update", f"NodeName={node}", f"Extra={text}"]), seconds=10)
