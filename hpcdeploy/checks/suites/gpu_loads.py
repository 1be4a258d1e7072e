"""Every GPU computes correctly, and is as fast as its model and its siblings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hpcdeploy import catalog
from hpcdeploy.agent.health.result import Result, failed, skipped, unanswered
from hpcdeploy.agent.health.smi import GpuState, labels, named, visible_gpus
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.checks.engine.launch import Solos, run_alone
from hpcdeploy.checks.engine.pythons import for_gpu_load
from hpcdeploy.checks.engine.registry import all_checks, check
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.engine.verdicts import (
    FAR_BEHIND,
    FLOOR_OF_PUBLISHED,
    SHARE_OF_PUBLISHED,
    Reading,
    hardware,
    judge_readings,
)
from hpcdeploy.checks.suites.gpu_state import STATE, states, unloadable
from hpcdeploy.spec.cluster import Host

# Shares of the catalogue's peak. Cards that draw their power from a slot or a cable throttle long
# before it.
_COMPUTE_ON_BOARD = 0.5
_COMPUTE_IN_SLOT = 0.25
_MEMORY = 0.55
_TRANSFER = 0.5
# A cloud may put several GPUs behind one narrower link, which the guest does not see.
_TRANSFER_IN_VM = 0.15
_REASON_BITS = {
    0x8: "hw_slowdown",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake_slowdown",
}


def _load(survey: Survey) -> Solos:
    unfit = unloadable(survey)
    hosts = [host for host in states(survey) if host.name not in unfit]
    solos = run_alone(
        survey,
        "gpu.load",
        hosts,
        partial(for_gpu_load, survey),
        "gpu",
        "cuda",
    )
    return Solos([job for job in solos.jobs if job.hosts[0] not in unfit], solos.taken | unfit)


def under_load(survey: Survey) -> tuple[dict[str, list[GpuState]], dict[str, str]]:
    """Each host's GPUs, with the link speed and the clock reasons that they showed while loaded;
    and for the other hosts, why that is not known.
    """
    solos = _load(survey)
    loaded = {}
    others = dict(solos.taken)
    for job in solos.jobs:
        name = job.hosts[0]
        seen = {
            record["index"]: match
            for record in job.records()
            if (match := re.fullmatch(r"(\d+), (0x\w+)", record["under_load"]))
        }
        gpus = visible_gpus(survey.node(survey.cluster.hosts[name]))
        if all(gpu.index in seen for gpu in gpus):
            loaded[name] = [_as_loaded(gpu, *seen[gpu.index].groups()) for gpu in gpus]
        else:
            others[name] = "not every GPU was seen under load"
    return loaded, others


def _as_loaded(gpu: GpuState, generation: str, bits: str) -> GpuState:
    reasons = frozenset(reason for bit, reason in _REASON_BITS.items() if int(bits, 16) & bit)
    return replace(gpu, loaded=True, generation=int(generation), slowed_by=reasons)


@dataclass(frozen=True)
class _Load:
    """One of the figures that the load measures."""

    check: str
    figure: str
    what: str
    floor: Callable[[catalog.Gpu, GpuState], float | None]
    remedy: str
    # The key of the record that says whether the result was right.
    proof: str | None = None
    # Of the siblings' median.
    warning_share: float = 0.85
    failing_share: float = FAR_BEHIND
    share_of_published: float = SHARE_OF_PUBLISHED
    # Whether it depends on how the GPU is built into its host.
    is_the_hosts: bool = False


def _reading(survey: Survey, load: _Load, host: Host, gpu: GpuState, value: float) -> Reading:
    known = catalog.gpu(gpu.name)
    given = survey.minimum(load.check)
    is_usual = not given and not (load.is_the_hosts and gpu.virtual)
    return Reading(
        host=host.name,
        device=f"GPU {gpu.index}",
        value=value,
        floor=given or (load.floor(known, gpu) if known else None),
        family=(gpu.name, hardware(host)) if load.is_the_hosts else gpu.name,
        published=known.published.get(load.figure) if known and is_usual else None,
        share_of_published=load.share_of_published,
    )


def _judge(survey: Survey, load: _Load) -> Iterator[Result]:
    solos = _load(survey)
    readings = []
    for job in solos.jobs:
        host = survey.cluster.hosts[job.hosts[0]]
        gpus = visible_gpus(survey.node(host))
        records: dict[int, dict[str, Any]] = {record["index"]: record for record in job.records()}
        if missing := [gpu.index for gpu in gpus if gpu.index not in records]:
            cause = job.failure() or "a job does not see it"
            yield replace(unanswered(f"at GPU {missing[0]}, {cause}"), hosts=job.hosts)
        elif wrong := [i for i, record in records.items() if load.proof and not record[load.proof]]:
            yield failed(
                f"{load.what} on {named(wrong)}: the result is wrong.",
                hosts=job.hosts,
                remedy="Replace the GPU.",
                harm=Harm.BREAKS_JOBS,
                devices=labels(wrong),
            )
        else:
            for gpu in gpus:
                readings.append(_reading(survey, load, host, gpu, records[gpu.index][load.figure]))
    yield from judge_readings(
        load.check,
        load.what,
        all_checks()[load.check].unit or "",
        readings,
        share=load.warning_share,
        remedy=load.remedy,
        failing_share=load.failing_share,
    )
    yield from skipped(solos.taken)


@check(
    "gpu.compute",
    "A 16-bit matrix product is exact, and reaches its [floor](#floors). A wrong result breaks "
    "jobs",
    needs=Needs.SIBLINGS | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE],
    level="full",
    unit="TFLOPS",
)
def compute(survey: Survey) -> Iterator[Result]:
    def floor(model: catalog.Gpu, _: GpuState) -> float | None:
        if published := model.published.get("compute"):
            return FLOOR_OF_PUBLISHED * published
        return model.flops and model.flops / 1e12 * (
            _COMPUTE_ON_BOARD if model.nvlink else _COMPUTE_IN_SLOT
        )

    load = _Load(
        check="gpu.compute",
        figure="compute",
        what="A 16-bit matrix product",
        floor=floor,
        remedy="Look at `gpu.throttle`, the power limit and any locked clocks.",
        proof="multiplies",
        # The published figures are of the shape that suits each GPU best.
        share_of_published=0.78,
    )
    return _judge(survey, load)


@check(
    "gpu.memory.bandwidth",
    "A copy in GPU memory is exact, and reaches its floor. A wrong result breaks jobs",
    needs=Needs.SIBLINGS | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE],
    level="full",
    unit="GB/s",
)
def memory_bandwidth(survey: Survey) -> Iterator[Result]:
    def floor(model: catalog.Gpu, _: GpuState) -> float:
        return model.bandwidth / 1e9 * _MEMORY

    load = _Load(
        check="gpu.memory.bandwidth",
        figure="memory",
        what="A copy in GPU memory",
        floor=floor,
        remedy="Look at the memory clock, and at `gpu.ecc`.",
        proof="copies",
    )
    return _judge(survey, load)


@check(
    "gpu.transfer",
    "A copy from pinned RAM reaches its floor",
    needs=Needs.SIBLINGS | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE],
    level="full",
    unit="GB/s",
)
def transfer(survey: Survey) -> Iterator[Result]:
    def floor(model: catalog.Gpu, gpu: GpuState) -> float:
        # The slot may be of an older generation than the GPU.
        slot = catalog.pcie_bandwidth(gpu.top_generation) if gpu.top_generation else model.pcie
        link = model.to_cpu or min(model.pcie, slot) * min(model.lanes, gpu.lanes or 16) / 16
        return link / 1e9 * (_TRANSFER_IN_VM if gpu.virtual else _TRANSFER)

    load = _Load(
        check="gpu.transfer",
        figure="transfer",
        what="A copy from RAM",
        floor=floor,
        remedy="Look at `gpu.pcie`.",
        # Some GPUs share a PCIe switch, and others have their own.
        warning_share=0.6,
        failing_share=0.4,
        is_the_hosts=True,
    )
    return _judge(survey, load)
