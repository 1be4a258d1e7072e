"""Reads what nvidia-smi says. A value that it gives as N/A, or not at all, is None or empty."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from xml.etree import ElementTree

from hpcdeploy.agent.probe.command import Output, Run

# The lists of possible clocks are most of the output, and nothing reads them.
STATE = Run(
    "code=0; xml=$(nvidia-smi -q -x) || code=$?\n"
    r"""printf '%s\n' "$xml" | sed '/<supported_mem_clock>/,/<\/supported_mem_clock>/d'; exit $code""",
    seconds=40,
)
LINKS = Run("nvidia-smi nvlink -s", seconds=40)

# nvidia-smi passes on the names of processes as they are.
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&(?!(?:lt|gt|amp|quot|apos);)")
_UNHEALTHY = re.compile(
    r"Unhealthy|Limited|Degraded|True|Incorrect|Incompatible|Insufficient|Invalid"
)
_AT_FULL_POWER = ("P0", "P1", "P2")
_EXIT_CODES = {
    4: "no permission",
    8: "a power cable is not attached",
    9: "the driver is not loaded",
    10: "an interrupt problem",
    12: "the NVML library is missing",
    14: "a corrupt infoROM",
    15: "a GPU has fallen off the bus",
}


@dataclass(frozen=True)
class GpuState:
    index: int
    bus: str
    name: str
    mib: int | None
    celsius: int | None
    # Otherwise it may lower its link's speed to save power.
    loaded: bool
    generation: int | None
    top_generation: int | None
    lanes: int | None
    top_lanes: int | None
    # The active reasons for a lower clock, as `hw_thermal_slowdown`. None where the GPU does not
    # say.
    slowed_by: frozenset[str] | None
    ecc: bool | None
    corrected: int
    uncorrected: int
    remapped: int
    awaits_repair: bool
    beyond_repair: bool
    needs_reset: bool
    # The number of instances, or None with MIG off.
    mig: int | None
    fabric: str
    unreadable: tuple[str, ...]
    # What the NVLink fabric says is wrong with it.
    fabric_faults: tuple[str, ...]
    watts: int | None
    replays: int
    # Whether the host is a virtual machine.
    virtual: bool
    serial: str
    # Its place on the board.
    module: str


@dataclass(frozen=True)
class State:
    driver: str
    gpus: tuple[GpuState, ...]


def read_state(output: Output) -> State | str:
    """The GPUs, or why there is no list. Output that is cut short is no list."""
    if output.code == 127:
        return "nvidia-smi is not installed"
    if output.code:
        meaning = f" ({_EXIT_CODES[output.code]})" if output.code in _EXIT_CODES else ""
        return f"nvidia-smi fails{meaning}: {output.gist()}"
    try:
        root = ElementTree.fromstring(_NOT_XML.sub("?", output.out.strip()))
    except ElementTree.ParseError:
        return "the output of nvidia-smi is incomplete"
    gpus, attached = root.findall("gpu"), _number(root, "attached_gpus")
    if attached is not None and attached != len(gpus):
        return f"the output of nvidia-smi is incomplete, with {len(gpus)} of {attached} GPUs"
    return State(
        _text(root, "driver_version"), tuple(read_gpu(index, gpu) for index, gpu in enumerate(gpus))
    )


def read_gpu(index: int, gpu: ElementTree.Element) -> GpuState:
    def says_yes(*tags: str) -> bool:
        return any(_text(gpu, f".//{tag}") == "Yes" for tag in tags)

    # Drivers from 535 on say `event` where older ones say `throttle`.
    reasons = [*gpu.findall("clocks_event_reasons/*"), *gpu.findall("clocks_throttle_reasons/*")]
    active = frozenset(e.tag.partition("_reason_")[2] for e in reasons if e.text == "Active")
    # Turing and later count by kind of memory, and Volta by the number of bits.
    counters = {
        e.tag: _number(e, "total" if len(e) else ".") or 0
        for e in gpu.findall("ecc_errors/volatile/*")
    }
    return GpuState(
        index=index,
        bus=gpu.get("id", "").lower()[-12:],
        name=_text(gpu, "product_name") or "unknown",
        mib=_number(gpu, "fb_memory_usage/total"),
        celsius=_number(gpu, "temperature/gpu_temp"),
        loaded=(_number(gpu, "utilization/gpu_util") or 0) >= 50
        and _text(gpu, "performance_state") in _AT_FULL_POWER,
        generation=_number(gpu, ".//current_link_gen"),
        top_generation=_number(gpu, ".//max_link_gen"),
        lanes=_number(gpu, ".//current_link_width"),
        top_lanes=_number(gpu, ".//max_link_width"),
        slowed_by=active if any("Active" in (e.text or "") for e in reasons) else None,
        ecc={"Enabled": True, "Disabled": False}.get(_text(gpu, "ecc_mode/current_ecc")),
        corrected=sum(
            n for tag, n in counters.items() if "_correctable" in tag or tag == "single_bit"
        ),
        uncorrected=sum(
            n for tag, n in counters.items() if "_uncorrectable" in tag or tag == "double_bit"
        ),
        remapped=_number(gpu, ".//remapped_row_unc") or 0,
        awaits_repair=says_yes(
            "remapped_row_pending",
            "pending_retirement",
            "pending_blacklist",
            "channel_repair_pending",
            "tpc_repair_pending",
        ),
        beyond_repair=says_yes(
            "remapped_row_failure", "sram_threshold_exceeded", "unrepairable_memory"
        ),
        needs_reset=says_yes("reset_required", "drain_and_reset_recommended")
        or bool(re.search("Reset|Reboot|Drain", _text(gpu, "gpu_recovery_action")))
        or any(re.search("GPU requires reset|GPU is lost", text) for text in gpu.itertext()),
        mig=len(gpu.findall("mig_devices/mig_device"))
        if _text(gpu, "mig_mode/current_mig") == "Enabled"
        else None,
        fabric=", ".join(filter(None, (_text(gpu, "fabric/state"), _text(gpu, "fabric/status")))),
        unreadable=tuple(e.tag for e in gpu.iter() if "Unknown Error" in (e.text or "")),
        fabric_faults=tuple(
            f"{e.tag.replace('_', ' ')}: {e.text}"
            for e in gpu.findall("fabric/health/*")
            if _UNHEALTHY.match(e.text or "") and e.tag != "partition_assigned"
        ),
        watts=_number(gpu, "gpu_power_readings/current_power_limit")
        or _number(gpu, "power_readings/enforced_power_limit"),
        replays=_number(gpu, "pci/replay_counter") or 0,
        virtual=_text(gpu, ".//virtualization_mode").upper() in ("PASS-THROUGH", "VGPU"),
        serial=_text(gpu, "serial") or _text(gpu, "uuid"),
        module=_text(gpu, ".//module_id") or _text(gpu, "gpu_module_id"),
    )


def read_links(output: Output) -> dict[int, list[float]]:
    """The speed of each NVLink of each GPU in GB/s, with 0 for an inactive one."""
    links: dict[int, list[float]] = {}
    for index, body in re.findall(r"(?ms)^GPU (\d+):(.*?)(?=^GPU \d+:|\Z)", output.out):
        links[int(index)] = [
            float(speed or 0)
            for speed in re.findall(r"Link \d+: (?:([\d.]+) GB/s|<inactive>)", body)
        ]
    return links


def named(indices: Iterable[int]) -> str:
    listed = sorted(indices)
    return f"GPU{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed))}"


def _text(element: ElementTree.Element, path: str) -> str:
    text = element.findtext(path, "").strip()
    return "" if text == "N/A" else text


def _number(element: ElementTree.Element, path: str) -> int | None:
    match = re.match(r"\d+", _text(element, path))
    return int(match[0]) if match else None
