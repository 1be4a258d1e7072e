"""The GPUs are of the declared model, and hold their speed under load."""

from collections.abc import Callable, Iterator, Sequence

from hpcdeploy import catalog
from hpcdeploy.agent.health.checks import gpus
from hpcdeploy.agent.health.result import Result, failed, folded, not_judged, passed, skipped
from hpcdeploy.agent.health.smi import NO_GPU, GpuState, visible_gpus
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, has_gpus
from hpcdeploy.checks.suites import gpu_loads
from hpcdeploy.checks.suites.gpu_state import STATE
from hpcdeploy.spec.models.hosts import NodeGroup
from hpcdeploy.spec.values import UNKNOWN_GPU


@check(
    "gpu.model",
    "The GPUs are of the declared model",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
    facts=[STATE],
)
def model(survey: Survey) -> Iterator[Result]:
    return survey.judge_each(
        filter(has_gpus, survey.hosts),
        lambda host: judge_model(host.group.spec, visible_gpus(survey.node(host))),
    )


def judge_model(group: NodeGroup, found: Sequence[GpuState]) -> Result:
    if not found:
        return NO_GPU
    models = {_canonical(gpu.name) for gpu in found}
    declared = {_canonical(entry.model) for entry in group.gpus}
    measured = ", ".join(sorted(models))
    expected = ", ".join(sorted(declared))
    if UNKNOWN_GPU in declared:
        message = f"The GPUs are {measured}, and the file does not say what they should be."
        return not_judged(message, measured=measured, remedy="Put that in `model`.")
    if models == declared:
        return passed(f"The GPUs are {measured}.", measured=measured, expected=expected)
    message = f"The GPUs are {measured}, not {expected}."
    return failed(message, measured=measured, expected=expected, remedy="Correct `gpus`.")


def _canonical(name: str) -> str:
    return gpu.name if (gpu := catalog.gpu(name)) else catalog.gpu_key(name)


def _under_load(survey: Survey, judge: Callable[[Sequence[GpuState]], Result]) -> Iterator[Result]:
    loaded, others = gpu_loads.under_load(survey)
    yield from folded({host: judge(own) for host, own in loaded.items()})
    yield from skipped(others)


@check(
    "gpu.throttle.load",
    "Under load, no GPU is slowed by heat or the power brake",
    needs=Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE],
    level="full",
    part_of="gpu.throttle",
)
def throttle(survey: Survey) -> Iterator[Result]:
    return _under_load(survey, gpus.judge_throttle)


@check(
    "gpu.pcie.load",
    "Under load, every PCIe link has its full speed",
    needs=Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE],
    level="full",
    part_of="gpu.pcie",
)
def pcie(survey: Survey) -> Iterator[Result]:
    return _under_load(survey, gpus.judge_link_speed)
