"""The host's GPUs are all there, with sound memory, at full speed and on full links."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.expected import GpuModel
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, finding, not_judged, passed
from hpcdeploy.agent.health.smi import NO_GPU, GpuState, labels, named
from hpcdeploy.agent.health.traits import Cure, Harm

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
_RESEAT = "Reseat the GPU, and check the slot's settings in the firmware."


def _which(gpus: Sequence[GpuState], holds: Callable[[GpuState], object]) -> list[int]:
    return [gpu.index for gpu in gpus if holds(gpu)]


def remembered_gpus(had: str) -> Iterator[tuple[str, str, str]]:
    """The bus address, serial number and module id of each GPU that `gpu.count` has seen."""
    for place in had.split():
        bus, _, rest = place.partition("=")
        serial, _, module = rest.partition("=")
        yield bus, serial, module


@node_check(
    "gpu.count",
    "The declared GPUs are there, and none is lost. More than declared is a warning",
    asks=smi.asking({}),
    harm=Harm.BREAKS_JOBS,
    cure=Cure.REBOOT,
)
def count(node: Subject) -> Result:
    state = node.read(smi.state_of)
    declared = node.expected.gpu_count
    if isinstance(state, str):
        return failed(
            f"No GPU is visible, {declared} declared: {state}.",
            expected=declared,
            unit="GPUs",
            remedy="Mend what `gpu.driver` names.",
            harm=Harm.UNSURE if state == smi.UNREADABLE else None,
        )
    found = [gpu for gpu in state.gpus if not gpu.lost]
    places = {gpu.bus for gpu in found}
    node.has["gpu.count"] = " ".join(
        f"{gpu.bus}={gpu.serial}={gpu.module if gpu.module.isdigit() else ''}" for gpu in found
    )
    message = f"{len(found)} GPUs, {declared} declared."
    lost = {gpu.bus: f"GPU {gpu.index} at {gpu.bus}" for gpu in state.gpus if gpu.lost}
    if len(found) < declared:
        for bus, serial, _ in remembered_gpus(node.had.get("gpu.count", "")):
            if bus not in places:
                lost.setdefault(bus, f"The GPU at {bus}, serial {serial},")
    if len(found) == declared and not lost:
        return passed(message, measured=len(found), expected=declared, unit="GPUs")
    return finding(
        "fail" if len(found) < declared or lost else "warn",
        message + "".join(f" {name} is lost." for name in lost.values()),
        measured=len(found),
        expected=declared,
        unit="GPUs",
        remedy="Look in the kernel's log for a GPU that fell off the bus, or correct `gpus`.",
        devices=lost,
    )


@node_check(
    "gpu.ecc",
    "There is no uncorrectable error since the driver was loaded, and no pending or failed "
    "remapping",
    asks=smi.asking({}),
    harm=Harm.BREAKS_JOBS,
    cure=Cure.REBOOT,
)
def ecc(node: Subject) -> Result | None:
    if not (gpus := smi.visible_gpus(node)):
        return NO_GPU
    if bad := _which(gpus, lambda gpu: gpu.beyond_repair):
        message = f"{named(bad)}: bad memory that cannot be remapped."
        return failed(message, remedy="Replace the GPU.", cure=Cure.PERSON, devices=labels(bad))
    if bad := _which(gpus, lambda gpu: gpu.uncorrected):
        errors = sum(gpu.uncorrected for gpu in gpus)
        return failed(
            f"{named(bad)}: {errors} uncorrectable memory errors since the driver was loaded.",
            measured=errors,
            expected=0,
            unit="errors",
            remedy=_RESET,
            devices=labels(bad),
        )
    remapped = sum(gpu.remapped for gpu in gpus)
    if bad := _which(gpus, lambda gpu: gpu.awaits_repair):
        message = f"bad memory is still in use, and waits to be remapped ({remapped} rows)"
        return failed(f"{named(bad)}: {message}.", remedy=_RESET, devices=labels(bad))
    if off := _which(gpus, lambda gpu: gpu.ecc is False):
        return not_judged(f"{named(off)}: ECC is off.", remedy="Run `nvidia-smi -e 1`, and reboot.")
    if mute := _which(gpus, lambda gpu: "ecc" in gpu.untold):
        return not_judged(f"{named(mute)}: nvidia-smi gives no ECC counters in a known form.")
    if not any(gpu.ecc for gpu in gpus):
        return None
    message = "No uncorrectable error and no pending repair."
    if corrected := sum(gpu.corrected for gpu in gpus):
        message += f" {corrected} errors were corrected."
    if remapped:
        message += f" {remapped} rows are remapped."
    return passed(message, measured=0, expected=0, unit="errors")


@node_check(
    "gpu.throttle",
    "The hardware slows no GPU for heat or the power brake. Other slowdowns are a warning",
    asks=smi.asking({}),
    harm=Harm.SLOWS_JOBS,
)
def throttle(node: Subject) -> Result:
    if not (gpus := smi.visible_gpus(node)):
        return NO_GPU
    result = judge_throttle(gpus)
    idle = [gpu for gpu in gpus if not gpu.loaded]
    if result.status == "fail" and judge_throttle(idle).status != "fail":
        # It shows under a job and would pass once that ends, so only a load may clear it.
        return replace(result, id="gpu.throttle.load")
    return result


def judge_throttle(gpus: Sequence[GpuState]) -> Result:
    """Reaching the power limit is how a loaded GPU normally runs, and is no finding."""
    slowed: dict[str, list[int]] = {}
    for gpu in gpus:
        if causes := [words for why, words in _SLOWDOWNS.items() if why in (gpu.slowed_by or ())]:
            slowed.setdefault(causes[0], []).append(gpu.index)
    if slowed:
        by_hardware = any(_CERTAIN.intersection(gpu.slowed_by or ()) for gpu in gpus)
        return finding(
            "fail" if by_hardware else "warn",
            " ".join(f"{named(indices)}: slowed by {cause}." for cause, indices in slowed.items()),
            remedy="Check the fans, the air flow and the power supplies.",
            devices=labels(index for indices in slowed.values() for index in indices),
        )
    if mute := _which(gpus, lambda gpu: gpu.slowed_by is None):
        return not_judged(f"{named(mute)}: nvidia-smi gives no clock reasons.")
    return passed("No GPU is slowed by heat or by the power brake.")


@node_check(
    "gpu.pcie",
    "Each PCIe link has its full width, and at most max(1,000, 10 x the host's median) replays. "
    "Up to 10,000 replays are a warning",
    asks=smi.asking({}),
    harm=Harm.SLOWS_JOBS,
)
def pcie(node: Subject) -> Iterator[Result]:
    gpus = smi.visible_gpus(node)
    yield _links(node, gpus) if gpus else NO_GPU
    # A job's load can show a slow link. Only a load on every GPU may clear it.
    if (speed := judge_link_speed(gpus)).status == "fail":
        yield replace(speed, id="gpu.pcie.load")


def _links(node: Subject, gpus: Sequence[GpuState]) -> Result:
    if mute := _which(gpus, lambda gpu: not (gpu.lanes and gpu.top_lanes)):
        return not_judged(f"{named(mute)}: nvidia-smi gives no link state.")
    if fault := _narrow(gpus, [smi.model_of(node, gpu) for gpu in gpus]):
        return fault
    # Healthy hosts show some hundreds.
    usual = statistics.median_low(gpu.replays for gpu in gpus)
    if noisy := _which(gpus, lambda gpu: gpu.replays > max(10 * usual, _MANY_REPLAYS)):
        most = max(gpu.replays for gpu in gpus)
        return finding(
            "fail" if most > 10 * _MANY_REPLAYS else "warn",
            f"{named(noisy)}: {most} PCIe replays, and the others {usual}.",
            measured=most,
            expected=usual,
            remedy=_RESEAT,
            devices=labels(noisy),
        )
    return passed("Every link has its full width.")


def _narrow(gpus: Sequence[GpuState], models: Sequence[GpuModel | None]) -> Result | None:
    narrow = [
        (gpu, model)
        for gpu, model in zip(gpus, models)
        # The GPU of a Grace chip reaches its CPU over C2C, and its PCIe link is only for control.
        if not gpu.has_c2c
        and (gpu.lanes or 0) < min(gpu.top_lanes or 0, model.lanes if model else 16)
    ]
    # Many servers and clouds give each card half of its lanes.
    halved = {gpu.lanes for gpu in gpus} == {8}
    if not narrow or (halved and gpus[0].virtual):
        return None
    worst, model = min(narrow, key=lambda pair: pair[0].lanes or 0)
    has_a_wider_twin = any(
        gpu.name == worst.name and (gpu.lanes or 0) > (worst.lanes or 0) for gpu in gpus
    )
    is_wrong = (model.nvlinks or not halved) if model else has_a_wider_twin
    indices = [gpu.index for gpu, _ in narrow]
    return finding(
        "fail" if is_wrong else "warn",
        f"{named(indices)}: the link is x{worst.lanes}, of x{worst.top_lanes}.",
        measured=worst.lanes,
        expected=worst.top_lanes,
        unit="lanes",
        remedy=_RESEAT,
        devices=labels(indices),
    )


def judge_link_speed(gpus: Sequence[GpuState]) -> Result:
    """An idle GPU lowers its link's speed to save power."""
    slow = [
        gpu
        for gpu in gpus
        if gpu.loaded
        and not gpu.has_c2c
        and gpu.generation
        and gpu.generation < (gpu.top_generation or 0)
    ]
    if slow:
        worst = min(slow, key=lambda gpu: gpu.generation or 0)
        indices = [gpu.index for gpu in slow]
        return failed(
            f"{named(indices)}: under load the link runs at gen {worst.generation}, "
            f"of {worst.top_generation}.",
            measured=worst.generation,
            expected=worst.top_generation,
            remedy=_RESEAT,
            devices=labels(indices),
        )
    if idle := _which(gpus, lambda gpu: not (gpu.loaded and gpu.generation and gpu.top_generation)):
        return not_judged(f"{named(idle)}: the link's speed was not seen under load.")
    return passed("Every link has its full speed under load.")


@node_check(
    "gpu.power",
    "Each GPU's power limit is within 5% of the highest on its host",
    asks=smi.asking({}),
    harm=Harm.SLOWS_JOBS,
)
def power(node: Subject) -> Result | None:
    """A limit that all share is the site's choice."""
    gpus = smi.visible_gpus(node)
    highest: dict[str, int] = {}
    for gpu in gpus:
        highest[gpu.name] = max(gpu.watts or 0, highest.get(gpu.name, 0))
    if low := [gpu for gpu in gpus if gpu.watts and gpu.watts < 0.95 * highest[gpu.name]]:
        top = highest[low[0].name]
        indices = [gpu.index for gpu in low]
        remedy = f"It holds every job back. Run `nvidia-smi -pl {top}`, and check its power cables."
        return failed(
            f"{named(indices)}: limited to {low[0].watts} W, and the others to {top}.",
            measured=low[0].watts,
            expected=top,
            unit="W",
            remedy=remedy,
            devices=labels(indices),
        )
    if len(gpus) < 2:
        return None
    if mute := _which(gpus, lambda gpu: "power" in gpu.untold):
        return not_judged(f"{named(mute)}: nvidia-smi gives no power limit in a known form.")
    return passed("The GPUs have the same power limit.") if any(highest.values()) else None
