"""Every GPU computes correctly, and is as fast as its model and its siblings."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hpcdeploy import catalog
from hpcdeploy.agent.health.result import Result, skipped, unanswered
from hpcdeploy.agent.health.smi import GpuState, named
from hpcdeploy.checks.engine.launch import Solos, run_alone
from hpcdeploy.checks.engine.pythons import for_gpu_load
from hpcdeploy.checks.engine.registry import all_checks, check
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.engine.verdicts import Reading, hardware, judge_readings
from hpcdeploy.checks.suites.gpu_state import STATE, states, unloadable
from hpcdeploy.spec.cluster import Host

# Shares of the catalogue's peak. Cards that draw their power from a slot or a cable throttle long
# before it.
_COMPUTE_ON_BOARD, _COMPUTE_IN_SLOT = 0.5, 0.25
_MEMORY, _TRANSFER = 0.55, 0.5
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


def as_under_load(
    survey: Survey, idle: Mapping[Host, Sequence[GpuState]]
) -> dict[Host, Sequence[GpuState]]:
    """The GPUs with the link speed and the clock reasons that they showed while loaded."""
    seen = {
        (job.hosts[0], record["index"]): record["under_load"]
        for job in _load(survey).jobs
        for record in job.records()
    }

    def loaded(host: Host, gpu: GpuState) -> GpuState:
        if not (match := re.fullmatch(r"(\d+), (0x\w+)", seen.get((host.name, gpu.index), ""))):
            return gpu
        reasons = {reason for bit, reason in _REASON_BITS.items() if int(match[2], 16) & bit}
        return replace(
            gpu,
            loaded=True,
            generation=int(match[1]),
            slowed_by=frozenset(reasons.union(gpu.slowed_by or ())),
        )

    return {host: [loaded(host, gpu) for gpu in gpus] for host, gpus in idle.items()}


def _judge(
    survey: Survey,
    check_id: str,
    figure: str,
    what: str,
    floor: Callable[[catalog.Gpu, GpuState], float | None],
    share: float,
    remedy: str,
    proof: str | None = None,
) -> Iterator[Result]:
    solos, readings = _load(survey), []
    for job in solos.jobs:
        host = survey.cluster.hosts[job.hosts[0]]
        state = states(survey)[host]
        assert not isinstance(state, str)
        records: dict[int, dict[str, Any]] = {record["index"]: record for record in job.records()}
        if missing := [gpu.index for gpu in state.gpus if gpu.index not in records]:
            cause = job.failure() or "a job does not see it"
            yield replace(unanswered(check_id, f"at GPU {missing[0]}, {cause}"), hosts=job.hosts)
        elif wrong := [index for index, record in records.items() if proof and not record[proof]]:
            yield Result(
                check_id,
                "fail",
                job.hosts,
                f"{what} on {named(wrong)}: the result is wrong.",
                remedy="Replace the GPU.",
            )
        else:
            for gpu in state.gpus:
                known = catalog.gpu(gpu.name)
                lowest = survey.minimum(check_id) or (floor(known, gpu) if known else None)
                # A GPU's way to the RAM is the host's, and the rest is its own.
                family = (gpu.name, hardware(host)) if figure == "transfer" else gpu.name
                is_usual = not (figure == "transfer" and gpu.virtual)
                published = known.published.get(figure) if known and is_usual else None
                value = records[gpu.index][figure]
                readings.append(
                    Reading(
                        host.name,
                        f"GPU {gpu.index}",
                        value,
                        lowest,
                        family,
                        None if survey.minimum(check_id) else published,
                    )
                )
    yield from judge_readings(
        check_id, what, all_checks()[check_id].unit or "", readings, share, remedy
    )
    yield from skipped(check_id, solos.taken)


@check("gpu.compute", facts=[STATE], level="full", unit="TFLOPS")
def compute(survey: Survey) -> Iterator[Result]:
    def floor(model: catalog.Gpu, _: GpuState) -> float | None:
        return model.flops and model.flops / 1e12 * (
            _COMPUTE_ON_BOARD if model.nvlink else _COMPUTE_IN_SLOT
        )

    remedy = "Look at `gpu.throttle`, the power limit and any locked clocks."
    return _judge(
        survey,
        "gpu.compute",
        "compute",
        "A 16-bit matrix product",
        floor,
        0.85,
        remedy,
        "multiplies",
    )


@check("gpu.memory.bandwidth", facts=[STATE], level="full", unit="GB/s")
def memory_bandwidth(survey: Survey) -> Iterator[Result]:
    def floor(model: catalog.Gpu, _: GpuState) -> float:
        return model.bandwidth / 1e9 * _MEMORY

    remedy = "Look at the memory clock, and at `gpu.ecc`."
    return _judge(
        survey,
        "gpu.memory.bandwidth",
        "memory",
        "A copy in GPU memory",
        floor,
        0.85,
        remedy,
        "copies",
    )


@check("gpu.transfer", facts=[STATE], level="full", unit="GB/s")
def transfer(survey: Survey) -> Iterator[Result]:
    def floor(model: catalog.Gpu, gpu: GpuState) -> float:
        # The slot may be of an older generation than the GPU.
        slot = catalog.pcie_bandwidth(gpu.top_generation) if gpu.top_generation else model.pcie
        link = model.to_cpu or min(model.pcie, slot) * min(model.lanes, gpu.lanes or 16) / 16
        return link / 1e9 * (_TRANSFER_IN_VM if gpu.virtual else _TRANSFER)

    # GPUs on the far socket are somewhat slower by design.
    return _judge(
        survey, "gpu.transfer", "transfer", "A copy from RAM", floor, 0.6, "Look at `gpu.pcie`."
    )
