"""Which fields of `nvidia-smi -q -x` healthy GPUs agree in, and what a difference means.

A field that is in neither table is compared too, and a difference is a warning.
"""

from __future__ import annotations

import re
from functools import cache

from hpcdeploy.agent.health.compare import Meaning
from hpcdeploy.agent.health.smi import GpuState
from hpcdeploy.agent.health.traits import Harm

_BREAKS = Harm.BREAKS_JOBS
_SLOWS = Harm.SLOWS_JOBS
# By the end of a field's path.
MEANINGS = {
    "mig_mode/current_mig": Meaning("MIG", _BREAKS),
    "ecc_mode/current_ecc": Meaning("ECC", _BREAKS),
    "compute_mode": Meaning("the compute mode", _BREAKS),
    "fb_memory_usage/total": Meaning("the memory", _BREAKS, is_limit=True),
    "fabric/cliqueId": Meaning("the NVLink clique", _BREAKS),
    "fabric/clusterUuid": Meaning("the NVLink domain", _BREAKS),
    "c2c_mode": Meaning("the link to the CPU", _SLOWS),
    "max_link_gen": Meaning("the highest PCIe generation", _SLOWS, is_limit=True),
    "max_link_width": Meaning("the widest PCIe link", _SLOWS, is_limit=True),
    "bar1_memory_usage/total": Meaning("the BAR1 size", _SLOWS, is_limit=True),
    "applications_clocks/graphics_clock": Meaning("the set clock", _SLOWS, is_limit=True),
    "applications_clocks/mem_clock": Meaning("the set memory clock", _SLOWS, is_limit=True),
    "max_clocks/sm_clock": Meaning("the highest clock", _SLOWS, is_limit=True),
    "max_clocks/mem_clock": Meaning("the highest memory clock", _SLOWS, is_limit=True),
    "power_limit": Meaning("the power limit", _SLOWS, is_limit=True),
    "driver_version": Meaning("the driver"),
    "vbios_version": Meaning("the VBIOS"),
    "persistence_mode": Meaning("persistence mode"),
}
# Every driver has had these. If one is gone, the driver has renamed it.
_ALWAYS_THERE = ("compute_mode", "fb_memory_usage/total", "max_link_gen", "vbios_version")
_NOT_COMPARED = re.compile(
    "|".join(
        (
            # What tells one GPU from another.
            r"^(serial|uuid|pdi|minor_number|board_id|gpu_module_id|platformInfo/.*)$",
            r"^pci/pci_(bus|bus_id|device|domain)$",
            # What moves with the load.
            r"^(utilization|processes|accounted_processes|encoder_stats|fbc_stats|voltage)\b",
            r"^(clocks|supported_clocks|mig_devices|inforom_bbx_flush|fan_speed)\b",
            r"^(performance_state|display_\w+|clocks_(event|throttle)_reasons\w*)\b",
            r"/(used|free|reserved|[tr]x_util|power_state|\w*power_draw|\w*current_link_gen)$",
            r"^temperature/(?!.*threshold)",
            # What another check judges.
            r"^(ecc_errors|retired_pages|remapped_rows|gpu_reset_status|gpu_recovery_action)\b",
            r"^fabric/(state|status|health)\b|^pci/replay|/current_link_width$",
            r"/((current|requested|enforced)_)?power_limit$",
            # What only repeats another field.
            r"/max_(device|host)_link_gen$",
        )
    )
)
# A job may set these for as long as it runs.
_SET_BY_JOBS = re.compile(r"compute_mode|applications_clocks/")
# Hosts differ in these by design.
_OF_THE_HOST = re.compile(r"fabric/")


@cache
def meaning_of(field: str) -> Meaning | None:
    return next((one for end, one in MEANINGS.items() if f"/{field}".endswith(f"/{end}")), None)


@cache
def _is_compared(field: str) -> bool:
    return not _NOT_COMPARED.search(field)


def compared_fields(gpu: GpuState) -> dict[str, str]:
    return {
        field: value
        for field, value in gpu.fields.items()
        if _is_compared(field) and not (gpu.in_use and _SET_BY_JOBS.match(field))
    }


def is_compared_between_hosts(field: str) -> bool:
    return not _OF_THE_HOST.match(field)


def renamed_fields(gpu: GpuState) -> list[str]:
    there = {meaning_of(field) for field in gpu.fields}
    return [MEANINGS[end].title for end in _ALWAYS_THERE if MEANINGS[end] not in there]
