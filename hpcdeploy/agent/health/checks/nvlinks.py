"""The NVLinks of the host's GPUs are all up, equally fast, and free of errors."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, finding, not_judged, passed
from hpcdeploy.agent.health.smi import NO_GPU, labels, named
from hpcdeploy.agent.health.traits import Cure, Harm

_REMEDY = "Reset the GPUs. If the links stay down, have the board or the bridge looked at."
# A link repeats a packet now and then, and no job notices.
_MANY_ERRORS = 10_000


@node_check(
    "gpu.nvlink",
    "All NVLinks of a board are up and equally fast, and the NVLink fabric is healthy. On other "
    "hosts, a GPU with fewer links than its neighbours is a warning, and one that has lost a "
    "link fails. A slow link only slows jobs",
    asks=smi.asking({"gpu.nvlink": smi.LINKS}),
    harm=Harm.BREAKS_JOBS,
    cure=Cure.REBOOT,
)
def nvlink(node: Subject) -> Result | None:
    if not (gpus := smi.visible_gpus(node)):
        return NO_GPU
    if unwell := [gpu for gpu in gpus if gpu.fabric_faults]:
        indices = [gpu.index for gpu in unwell]
        said = ", ".join(unwell[0].fabric_faults)
        message = f"{named(indices)}: the NVLink fabric is not healthy ({said})."
        return failed(message, remedy="Look in Fabric Manager's log.", devices=labels(indices))
    model = smi.model_of(node, gpus[0]) if len({gpu.name for gpu in gpus}) == 1 else None
    wired = model.nvlinks if model else None
    # A virtual machine with part of a board, and a workstation, have fewer links up.
    fixed = wired if model and len(gpus) >= model.on_board else None
    output = node.output("gpu.nvlink")
    listed = smi.read_links(output)
    links = {gpu.index: listed.get(gpu.index, []) for gpu in gpus if gpu.mig is None}
    if not links:
        return not_judged("MIG is on, and hides the NVLinks.") if fixed else None
    up = {index: sum(map(bool, speeds)) for index, speeds in links.items()}
    had = dict(pair.split("=") for pair in node.had.get("gpu.nvlink", "").split())
    before = {gpu.index: int(had.get(gpu.bus, 0)) for gpu in gpus}
    expected = fixed or max([*up.values(), *before.values()])
    if not expected and wired and len(gpus) >= 4 and not gpus[0].virtual:
        expected = wired
    if not expected:
        return None
    if output.code and not listed:
        return not_judged(f"`nvidia-smi nvlink` fails: {output.gist()}.")
    node.has["gpu.nvlink"] = " ".join(f"{g.bus}={up[g.index]}" for g in gpus if g.index in up)
    # Where bridges are optional, a GPU with no link at all may just have none.
    short = {i: n for i, n in up.items() if n < expected and (n or wired or before[i])}
    if short:
        is_lost = any(n == 0 or n < before[index] for index, n in short.items())
        return finding(
            "fail" if fixed or is_lost else "warn",
            f"{_counts(short)} of {expected} NVLinks up.",
            measured=min(short.values()),
            expected=expected,
            unit="links",
            remedy=_REMEDY,
            devices=labels(short),
        )
    top = max(speed for speeds in links.values() for speed in speeds)
    if slow := [i for i, speeds in links.items() if any(0 < speed < top for speed in speeds)]:
        message = f"{named(slow)}: an NVLink runs below {top:g} GB/s."
        return failed(message, remedy=_REMEDY, harm=Harm.SLOWS_JOBS, devices=labels(slow))
    message = f"{expected} NVLinks are up, at {top:g} GB/s."
    return passed(message, measured=expected, expected=expected, unit="links")


def _counts(up: Mapping[int, int]) -> str:
    return "; ".join(
        f"{named(i for i in up if up[i] == number)}: {number}"
        for number in sorted(set(up.values()))
    )


@node_check(
    "gpu.nvlink.errors",
    "Each GPU's NVLink errors are at most max(10,000, 10 x the host's median), and at most a "
    "million",
    asks=smi.asking({"gpu.nvlink": smi.LINKS, "gpu.nvlink.errors": smi.LINK_ERRORS}),
    harm=Harm.SLOWS_JOBS,
    cure=Cure.REBOOT,
)
def errors(node: Subject) -> Result | None:
    if not any(map(any, smi.read_links(node.output("gpu.nvlink")).values())):
        return None
    if not (counts := smi.read_link_errors(node.output("gpu.nvlink.errors"))):
        return not_judged("Not tested: nvidia-smi gives no NVLink error counters in a known form.")
    usual = statistics.median_low(counts.values())
    limit = min(max(10 * usual, _MANY_ERRORS), 100 * _MANY_ERRORS)
    if noisy := [index for index, count in counts.items() if count > limit]:
        return failed(
            f"{named(noisy)}: {max(counts.values())} NVLink errors, where most have {usual}.",
            measured=max(counts.values()),
            expected=usual,
            unit="errors",
            remedy="Reset the GPUs. If the errors come back, have the board looked at.",
            devices=labels(noisy),
        )
    return passed("No NVLink has many errors.")
