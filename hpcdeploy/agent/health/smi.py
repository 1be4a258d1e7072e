"""Reads what nvidia-smi says. A value that it gives as N/A, or not at all, is None or empty."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from xml.etree import ElementTree

from hpcdeploy.agent.health.expected import GpuModel
from hpcdeploy.agent.health.node_check import Questions, Subject
from hpcdeploy.agent.health.result import not_judged
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.gpu_names import gpu_key

# The lists of possible clocks are most of the output, and nothing reads them.
STATE = Run(
    "code=0; xml=$(nvidia-smi -q -x) || code=$?\n"
    r"""printf '%s\n' "$xml" | sed '/<supported_mem_clock>/,/<\/supported_mem_clock>/d'; exit $code""",
    seconds=40,
)
LINKS = Run("nvidia-smi nvlink -s", seconds=40)
LINK_ERRORS = Run("nvidia-smi nvlink -e", seconds=40)
NO_GPU = not_judged("Not tested: no GPU is visible.")
UNREADABLE = "the output of nvidia-smi is incomplete"

# nvidia-smi passes on the names of processes as they are.
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&(?!(?:lt|gt|amp|quot|apos);)")
_UNHEALTHY = re.compile(
    r"Unhealthy|Limited|Degraded|True|Incorrect|Incompatible|Insufficient|Invalid"
)
# Newest first.
_POWER_LIMITS = (
    "gpu_power_readings/gpu_ceiling_power_limit/current_power_limit",
    "gpu_power_readings/current_power_limit",
    "power_readings/enforced_power_limit",
)
_OF_ONE_GPU = re.compile(r"(?ms)^GPU (\d+):(.*?)(?=^GPU \d+:|\Z)")
# Blackwell also counts packets, and the raw errors that its links correct by design.
_LINK_ERRORS = re.compile(
    r"(?im)^\s*Link \d+: (?!.*(?:raw|fec))[\w ]*(?:errors|failed events): (\d+)$"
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
    # In per cent.
    busy: int
    # By processes, or None if it has none.
    process_mib: int | None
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
    # It is still listed, and no longer answers.
    lost: bool
    # Whether the driver says so. Older ones do not.
    needs_no_recovery: bool
    has_c2c: bool
    # The topics, `ecc` and `power`, whose fields this driver's output does not have at all.
    untold: frozenset[str]
    # Every field by its path, as `ecc_mode/current_ecc`.
    fields: Mapping[str, str] = field(compare=False, repr=False)

    @property
    def in_use(self) -> bool:
        return bool(self.busy) or self.process_mib is not None

    @property
    def held_mib(self) -> int:
        return self.process_mib or 0


@dataclass(frozen=True)
class State:
    driver: str
    gpus: tuple[GpuState, ...]


def asking(more: Mapping[str, Run]) -> Questions:
    """The questions of a check that applies to hosts with GPUs."""
    return lambda expected: {"gpu.state": STATE, **more} if expected.gpus else {}


def state_of(node: Subject) -> State | str:
    answer = node.answer("gpu.state")
    return f"nvidia-smi gives {answer}" if isinstance(answer, Exception) else read_state(answer)


def visible_gpus(node: Subject) -> list[GpuState]:
    state = node.read(state_of)
    return [] if isinstance(state, str) else [gpu for gpu in state.gpus if not gpu.lost]


def model_of(node: Subject, gpu: GpuState) -> GpuModel | None:
    """By the name that the GPU gives, where the cluster file does not name one model."""
    assert node.expected.gpus
    models = dict(node.expected.gpus.models)
    return models.get(gpu_key(gpu.name)) or models.get("")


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
        return UNREADABLE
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
    busy = _number(gpu, "utilization/gpu_util") or 0
    processes = gpu.findall("processes/process_info")
    fields = dict(_fields(gpu))
    ecc = {"Enabled": True, "Disabled": False}.get(_text(gpu, "ecc_mode/current_ecc"))
    limits = [path for path in _POWER_LIMITS if path in fields]
    has_counters = any("_uncorrectable" in tag or tag == "double_bit" for tag in counters)
    told = {"ecc": has_counters if ecc else "ecc_mode/current_ecc" in fields, "power": limits}
    return GpuState(
        index=index,
        bus=gpu.get("id", "").lower()[-12:],
        name=_text(gpu, "product_name") or "unknown",
        mib=_number(gpu, "fb_memory_usage/total"),
        celsius=_number(gpu, "temperature/gpu_temp"),
        busy=busy,
        process_mib=sum(_number(one, "used_memory") or 0 for one in processes)
        if processes
        else None,
        loaded=busy >= 50 and _text(gpu, "performance_state") in _AT_FULL_POWER,
        generation=_number(gpu, ".//current_link_gen"),
        top_generation=_number(gpu, ".//max_link_gen"),
        lanes=_number(gpu, ".//current_link_width"),
        top_lanes=_number(gpu, ".//max_link_width"),
        slowed_by=active if any("Active" in (e.text or "") for e in reasons) else None,
        ecc=ecc,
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
        or any("GPU requires reset" in text for text in gpu.itertext()),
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
        watts=next(filter(None, (_number(gpu, path) for path in limits)), None),
        replays=_number(gpu, "pci/replay_counter") or 0,
        virtual=_text(gpu, ".//virtualization_mode").upper() in ("PASS-THROUGH", "VGPU"),
        serial=_text(gpu, "serial") or _text(gpu, "uuid"),
        module=_text(gpu, ".//module_id") or _text(gpu, "gpu_module_id"),
        lost="GPU is lost" in fields.values(),
        needs_no_recovery=fields.get("gpu_recovery_action") == "None",
        has_c2c=fields.get("c2c_mode") == "Enabled",
        untold=frozenset(topic for topic, is_told in told.items() if not is_told),
        fields=fields,
    )


def _fields(element: ElementTree.Element, above: str = "") -> Iterator[tuple[str, str]]:
    for child in element:
        if len(child):
            yield from _fields(child, f"{above}{child.tag}/")
        else:
            yield above + child.tag, (child.text or "").strip()


def read_links(output: Output) -> dict[int, list[float]]:
    """The speed of each NVLink of each GPU in GB/s, with 0 for an inactive one."""
    links: dict[int, list[float]] = {}
    for index, body in _OF_ONE_GPU.findall(output.out):
        links[int(index)] = [
            float(speed or 0)
            for speed in re.findall(r"Link \d+: (?:([\d.]+) GB/s|<inactive>)", body)
        ]
    return links


def read_link_errors(output: Output) -> dict[int, int]:
    """Of each GPU that counts them, on all its links together."""
    counts = {int(i): _LINK_ERRORS.findall(body) for i, body in _OF_ONE_GPU.findall(output.out)}
    return {index: sum(map(int, own)) for index, own in counts.items() if own}


def named(indices: Iterable[int]) -> str:
    listed = sorted(indices)
    return f"GPU{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed))}"


def labels(indices: Iterable[int]) -> list[str]:
    """For a finding's `devices`."""
    return [f"GPU {index}" for index in sorted(indices)]


def _text(element: ElementTree.Element, path: str) -> str:
    text = element.findtext(path, "").strip()
    return "" if text == "N/A" else text


def _number(element: ElementTree.Element, path: str) -> int | None:
    match = re.match(r"\d+", _text(element, path))
    return int(match[0]) if match else None
