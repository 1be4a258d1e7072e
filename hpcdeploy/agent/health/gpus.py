"""Judges the state of a host's GPUs. None says that a check does not apply to them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health.result import Result, Status
from hpcdeploy.agent.health.smi import GpuState, State, named, read_links
from hpcdeploy.agent.probe.command import Output

_SLOWDOWNS = {
    "hw_power_brake_slowdown": "the power brake",
    "hw_thermal_slowdown": "heat",
    "sw_thermal_slowdown": "heat",
    # Set along with the two that are more exact, and so named last.
    "hw_slowdown": "a hardware slowdown",
}
# A bare hw_slowdown is also set for a moment while the clocks change.
_CERTAIN = frozenset({"hw_power_brake_slowdown", "hw_thermal_slowdown"})
_MANY_REPLAYS = 1000
_RESET = "Drain the host and reset the GPU (`nvidia-smi -r`), or reboot."


@dataclass(frozen=True)
class Declared:
    """What the cluster file and the catalogue say about a host's GPUs."""

    count: int
    driver: str | None = None
    # The narrowest PCIe link that is normal for the model. None for a model that the catalogue
    # lacks.
    lanes: int | None = None
    # The NVLinks that each GPU must have up, where the board fixes that.
    nvlinks: int | None = None
    # Whether the GPUs sit on one board, which links them all.
    on_board: bool = False


def count(declared: Declared, state: State | str) -> Result:
    if isinstance(state, str):
        message = f"No GPU is visible, {declared.count} declared: {state}."
        remedy = "Mend what `gpu.driver` names."
        return Result("gpu.count", "fail", (), message, None, declared.count, "GPUs", remedy)
    found = len(state.gpus)
    message = f"{found} GPUs, {declared.count} declared."
    if found == declared.count:
        return Result("gpu.count", "pass", (), message, found, declared.count, "GPUs")
    remedy = "Look in the kernel's log for a GPU that fell off the bus, or correct `gpus`."
    return Result(
        "gpu.count",
        "fail" if found < declared.count else "warn",
        (),
        message,
        found,
        declared.count,
        "GPUs",
        remedy,
    )


def _which(gpus: Sequence[GpuState], holds: Callable[[GpuState], object]) -> str:
    indices = [gpu.index for gpu in gpus if holds(gpu)]
    return named(indices) if indices else ""


def ecc(declared: Declared, gpus: Sequence[GpuState]) -> Result | None:
    if which := _which(gpus, lambda gpu: gpu.beyond_repair):
        return Result(
            "gpu.ecc",
            "fail",
            (),
            f"{which}: bad memory that cannot be remapped.",
            remedy="Replace the GPU.",
        )
    if which := _which(gpus, lambda gpu: gpu.uncorrected):
        errors = sum(gpu.uncorrected for gpu in gpus)
        message = f"{which}: {errors} uncorrectable memory errors since the driver was loaded."
        return Result("gpu.ecc", "fail", (), message, errors, 0, "errors", _RESET)
    if which := _which(gpus, lambda gpu: gpu.awaits_repair):
        message = (
            f"{which}: bad memory is still in use, "
            f"and waits to be remapped ({sum(g.remapped for g in gpus)} rows)."
        )
        return Result("gpu.ecc", "fail", (), message, remedy=_RESET)
    if which := _which(gpus, lambda gpu: gpu.ecc is False):
        return Result(
            "gpu.ecc",
            "skip",
            (),
            f"{which}: ECC is off.",
            remedy="Run `nvidia-smi -e 1`, and reboot.",
        )
    if not any(gpu.ecc for gpu in gpus):
        return None
    past = [
        (sum(g.corrected for g in gpus), "errors were corrected"),
        (sum(g.remapped for g in gpus), "rows are remapped"),
    ]
    message = "".join(f" {number} {what}." for number, what in past if number)
    return Result(
        "gpu.ecc",
        "pass",
        (),
        f"No uncorrectable error and no pending repair.{message}",
        0,
        0,
        "errors",
    )


def throttle(declared: Declared, gpus: Sequence[GpuState]) -> Result:
    """Reaching the power limit is how a loaded GPU normally runs, and is no finding."""
    causes = {gpu.index: _cause(gpu) for gpu in gpus}
    by_cause = {
        cause: [i for i in causes if causes[i] == cause] for cause in causes.values() if cause
    }
    if by_cause:
        message = " ".join(
            f"{named(indices)}: slowed by {cause}." for cause, indices in by_cause.items()
        )
        by_hardware = any(_CERTAIN.intersection(gpu.slowed_by or ()) for gpu in gpus)
        remedy = "Check the fans, the air flow and the power supplies."
        return Result("gpu.throttle", "fail" if by_hardware else "warn", (), message, remedy=remedy)
    if which := _which(gpus, lambda gpu: gpu.slowed_by is None):
        return Result("gpu.throttle", "skip", (), f"{which}: nvidia-smi gives no clock reasons.")
    return Result("gpu.throttle", "pass", (), "No GPU is slowed by heat or by the power brake.")


def _cause(gpu: GpuState) -> str | None:
    return next(
        (words for reason, words in _SLOWDOWNS.items() if reason in (gpu.slowed_by or ())), None
    )


def pcie(declared: Declared, gpus: Sequence[GpuState]) -> Result:
    remedy = "Reseat the GPU, and check the slot's settings in the firmware."
    if which := _which(gpus, lambda gpu: not (gpu.lanes and gpu.top_lanes)):
        return Result("gpu.pcie", "skip", (), f"{which}: nvidia-smi gives no link state.")
    narrow = [g for g in gpus if (g.lanes or 0) < min(g.top_lanes or 0, declared.lanes or 16)]
    # Many servers and clouds give each card half of its lanes.
    halved = {gpu.lanes for gpu in gpus} == {8}
    if narrow and not (halved and gpus[0].virtual):
        lanes, top = min((gpu.lanes, gpu.top_lanes) for gpu in narrow)
        message = f"{named(gpu.index for gpu in narrow)}: the link is x{lanes}, of x{top}."
        return Result(
            "gpu.pcie",
            "fail" if declared.lanes and (declared.on_board or not halved) else "warn",
            (),
            message,
            lanes,
            top,
            "lanes",
            remedy,
        )
    loaded = [gpu for gpu in gpus if gpu.loaded]
    if slow := [
        gpu for gpu in loaded if gpu.generation and gpu.generation < (gpu.top_generation or 0)
    ]:
        generation, top = min((gpu.generation, gpu.top_generation) for gpu in slow)
        message = (
            f"{named(gpu.index for gpu in slow)}: "
            f"under load the link runs at gen {generation}, of {top}."
        )
        return Result("gpu.pcie", "fail", (), message, generation, top, remedy=remedy)
    # Healthy hosts show some hundreds.
    usual = statistics.median_low(gpu.replays for gpu in gpus)
    if noisy := [gpu for gpu in gpus if gpu.replays > max(10 * usual, _MANY_REPLAYS)]:
        most = max(gpu.replays for gpu in noisy)
        message = f"{named(g.index for g in noisy)}: {most} PCIe replays, and the others {usual}."
        status: Status = "fail" if most > 10 * _MANY_REPLAYS else "warn"
        return Result("gpu.pcie", status, (), message, most, usual, remedy=remedy)
    what = (
        "width and speed" if len(loaded) == len(gpus) else "width. Speed is judged only under load"
    )
    return Result("gpu.pcie", "pass", (), f"Every link has its full {what}.")


def power(declared: Declared, gpus: Sequence[GpuState]) -> Result | None:
    """A limit that all share is the site's choice."""
    highest: dict[str, int] = {}
    for gpu in gpus:
        highest[gpu.name] = max(gpu.watts or 0, highest.get(gpu.name, 0))
    if low := [gpu for gpu in gpus if gpu.watts and gpu.watts < 0.95 * highest[gpu.name]]:
        watts, top = low[0].watts, highest[low[0].name]
        message = f"{named(g.index for g in low)}: limited to {watts} W, and the others to {top}."
        remedy = f"It holds every job back. Run `nvidia-smi -pl {top}`, and check its power cables."
        return Result("gpu.power", "fail", (), message, watts, top, "W", remedy)
    if len(gpus) > 1 and any(highest.values()):
        return Result("gpu.power", "pass", (), "The GPUs have the same power limit.")
    return None


def nvlink(declared: Declared, gpus: Sequence[GpuState], output: Output) -> Result | None:
    if unwell := [gpu for gpu in gpus if gpu.fabric_faults]:
        said = ", ".join(unwell[0].fabric_faults)
        message = (
            f"{named(gpu.index for gpu in unwell)}: the NVLink fabric is not healthy ({said})."
        )
        return Result("gpu.nvlink", "fail", (), message, remedy="Look in Fabric Manager's log.")
    listed = read_links(output)
    links = {gpu.index: listed.get(gpu.index, []) for gpu in gpus if gpu.mig is None}
    up = {index: sum(map(bool, speeds)) for index, speeds in links.items()}
    if not links:
        return (
            Result("gpu.nvlink", "skip", (), "MIG is on, and hides the NVLinks.")
            if declared.nvlinks
            else None
        )
    if not (expected := declared.nvlinks or max(up.values())):
        return None
    remedy = "Reset the GPUs. If the links stay down, have the board or the bridge looked at."
    # Where bridges are optional, a GPU with no link at all may just have none.
    is_wired = bool(declared.nvlinks or declared.on_board)
    if short := {index: n for index, n in up.items() if n < expected and (n or is_wired)}:
        message = f"{_counts(short)} of {expected} NVLinks up."
        status: Status = "fail" if declared.nvlinks or not min(short.values()) else "warn"
        return Result(
            "gpu.nvlink", status, (), message, min(short.values()), expected, "links", remedy
        )
    top = max(speed for speeds in links.values() for speed in speeds)
    if slow := [
        index for index, speeds in links.items() if any(0 < speed < top for speed in speeds)
    ]:
        return Result(
            "gpu.nvlink",
            "fail",
            (),
            f"{named(slow)}: an NVLink runs below {top:g} GB/s.",
            remedy=remedy,
        )
    return Result(
        "gpu.nvlink",
        "pass",
        (),
        f"{expected} NVLinks are up, at {top:g} GB/s.",
        expected,
        expected,
        "links",
    )


def _counts(up: Mapping[int, int]) -> str:
    return "; ".join(
        f"{named(i for i in up if up[i] == number)}: {number}"
        for number in sorted(set(up.values()))
    )
