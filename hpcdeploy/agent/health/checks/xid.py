"""The errors that the NVIDIA driver has written to the kernel's log.

Time cures none of them. The log's clock drifts from every other, so it is compared only with itself.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, finding, not_judged, passed
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.health.xid_codes import REMEDIES, WERE_RESET, XIDS, Action
from hpcdeploy.agent.probe.command import Run

LOG = Run(
    r"""log=$(dmesg); printf '%s\n' "$log" | awk -F '[][]' '"""
    rf"""/Xid \(|{WERE_RESET}/ {{print}} /^\[[ 0-9.]+\]/ {{newest = $2}} """
    """END {if (newest) print "newest", newest}'"""
)
_FATAL = re.compile(r"(?<![\w-])Fatal\b")
_XID = re.compile(r"\b(S?Xid) \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d+)(.*)")
_RECOVERY = 154
_DAY = 24 * 3600


class XidEvent(NamedTuple):
    bus: str
    code: int
    # Xid for a GPU, and SXid for an NVSwitch.
    kind: str
    action: Action
    meaning: str


class Logged(NamedTuple):
    event: XidEvent
    # Tells this line from every other.
    mark: str
    is_recent: bool


def read_events(log: str) -> Iterator[XidEvent]:
    for kind, bus, number, text in _XID.findall(log):
        code = int(number)
        action, meaning = XIDS.get(code, ("watch", "not in the catalogue"))
        if kind == "SXid":
            # A further line of the same error has neither word.
            action = "reboot" if _FATAL.search(text) else "watch" if "fatal" in text else "none"
            meaning = "an NVSwitch error"
        elif code == _RECOVERY:
            asked = text.rpartition(" to ")[2]
            action = "reboot" if "Reboot" in asked else "reset" if "Reset" in asked else "none"
        elif action == "by_text":
            action = "reset" if _FATAL.search(text) else "watch"
        yield XidEvent(bus.lower(), code, kind, action, meaning)


def _since_reset(log: str) -> list[Logged]:
    """Without the errors that a later reset of the GPUs has cured."""
    newest = re.search(r"(?m)^newest +([\d.]+)$", log)
    since = float(newest[1]) - _DAY if newest else 0
    repeats: Counter[str] = Counter()
    logged: list[Logged] = []
    for line in log.splitlines():
        if line.endswith(WERE_RESET):
            logged = [one for one in logged if one.event.action != "reset"]
        repeats[line] += 1
        stamp = re.match(r"\[ *(\d+\.\d+)\]", line)
        mark = hashlib.sha256(f"{line} {repeats[line]}".encode()).hexdigest()[:12]
        is_recent = not stamp or float(stamp[1]) >= since
        logged += [Logged(event, mark, is_recent) for event in read_events(line)]
    return logged


def _without_recovered(node: Subject, logged: Sequence[Logged]) -> list[Logged]:
    """A GPU has been reset if the driver asked for that, and no longer does."""
    asked = {
        one.event.bus: place
        for place, one in enumerate(logged)
        if one.event.code == _RECOVERY and one.event.action == "reset"
    }
    gpus = smi.visible_gpus(node) if asked else ()
    recovered = {gpu.bus.partition(".")[0] for gpu in gpus if gpu.needs_no_recovery}
    return [
        one
        for place, one in enumerate(logged)
        if one.event.action != "reset"
        or one.event.bus not in recovered
        or place > asked.get(one.event.bus, -1)
    ]


@node_check(
    "gpu.xid",
    "The kernel's log has no [hardware Xid](#xids) that a reset or a reboot has yet to cure",
    asks=smi.asking({"gpu.xid": LOG}),
    harm=Harm.BREAKS_JOBS,
    cure=Cure.REBOOT,
)
def xid(node: Subject) -> Result:
    output = node.output("gpu.xid")
    if output.code:
        return not_judged(f"The kernel's log cannot be read: {output.gist()}.", remedy="Use root.")
    logged = _since_reset(output.out)
    serious = [one for one in logged if one.event.action not in ("none", "watch")]
    marks = [one.mark for one in serious]
    node.has["gpu.xid"] = marks[-1] if marks else "none"
    node.lasting.add("gpu.xid")
    accepted = node.had.get("gpu.xid")
    if accepted is None:
        # An old error on a host that is seen for the first time may have been cured unrecorded.
        serious = [one for one in serious if one.is_recent]
    elif accepted in marks:
        serious = serious[marks.index(accepted) + 1 :]
    watched = [one for one in logged if one.event.action == "watch" and one.is_recent]
    return judge_events(one.event for one in (*_without_recovered(node, serious), *watched))


def judge_events(events: Iterable[XidEvent]) -> Result:
    counts = Counter(event for event in events if event.action != "none")
    if not counts:
        return passed("No recent Xid points at the hardware.")
    order = sorted(counts, key=lambda event: (list(REMEDIES).index(event.action), event))
    message = "; ".join(
        f"{event.kind} {event.code} on {event.bus} ({event.meaning}, {counts[event]}x)"
        for event in order[:4]
    )
    worst = order[0].action
    return finding(
        "warn" if worst == "watch" else "fail",
        f"{message}.",
        remedy=REMEDIES[worst],
        cure=Cure.PERSON if worst == "inspect" else None,
        devices=dict.fromkeys(event.bus for event in order),
    )
