"""The state of the GPUs, against the cluster file and the catalogue."""

from collections.abc import Callable, Iterator, Sequence

from hpcdeploy import catalog
from hpcdeploy.agent.health import driver as drivers
from hpcdeploy.agent.health import gpus, smi
from hpcdeploy.agent.health import xid as xids
from hpcdeploy.agent.health.gpus import Declared
from hpcdeploy.agent.health.result import Result, folded, skipped
from hpcdeploy.agent.health.smi import GpuState
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Fact, Survey, has_gpus
from hpcdeploy.checks.suites import gpu_loads
from hpcdeploy.checks.suites.gpu_state import STATE, states
from hpcdeploy.components.health import declared_gpus
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.hosts import NodeGroup
from hpcdeploy.spec.values import UNKNOWN_GPU

DRIVER = Fact("gpu.driver", drivers.FACTS, has_gpus)
NVLINKS = Fact("gpu.nvlink", smi.LINKS, has_gpus)
XIDS = Fact("gpu.xid", xids.recent(24 * 3600), has_gpus)


def _declared(survey: Survey, host: Host) -> Declared:
    return declared_gpus(survey.cluster, host.group)


def _visible(
    survey: Survey, check_id: str
) -> tuple[dict[Host, Sequence[GpuState]], Iterator[Result]]:
    """The GPUs of each host that shows any, and a `skip` for the others."""
    found = states(survey)
    visible = {
        host: state.gpus
        for host, state in found.items()
        if not isinstance(state, str) and state.gpus
    }
    return dict(visible), skipped(
        check_id, {host.name: "no GPU is visible" for host in found if host not in visible}
    )


@check("gpu.count", facts=[STATE])
def count(survey: Survey) -> Iterator[Result]:
    return folded(
        {
            host.name: gpus.count(_declared(survey, host), state)
            for host, state in states(survey).items()
        }
    )


@check("gpu.model", facts=[STATE])
def model(survey: Survey) -> Iterator[Result]:
    visible, others = _visible(survey, "gpu.model")
    yield from folded(
        {host.name: judge_model(host.group.spec, own) for host, own in visible.items()}
    )
    yield from others


def judge_model(group: NodeGroup, found: Sequence[GpuState]) -> Result:
    models, declared = (
        {_canonical(gpu.name) for gpu in found},
        {_canonical(entry.model) for entry in group.gpus},
    )
    measured, expected = ", ".join(sorted(models)), ", ".join(sorted(declared))
    if UNKNOWN_GPU in declared:
        message = f"The GPUs are {measured}, and the file does not say what they should be."
        return Result("gpu.model", "skip", (), message, measured, remedy="Put that in `model`.")
    if models == declared:
        return Result("gpu.model", "pass", (), f"The GPUs are {measured}.", measured, expected)
    message = f"The GPUs are {measured}, not {expected}."
    return Result("gpu.model", "fail", (), message, measured, expected, remedy="Correct `gpus`.")


def _canonical(name: str) -> str:
    return gpu.name if (gpu := catalog.gpu(name)) else catalog.gpu_key(name)


@check("gpu.driver", facts=[STATE, DRIVER])
def driver(survey: Survey) -> Iterator[Result]:
    found = states(survey)
    return survey.judge(
        "gpu.driver",
        survey.fact(DRIVER),
        lambda h, facts: drivers.driver(_declared(survey, h), found[h], facts),
    )


def _by_state(
    survey: Survey,
    check_id: str,
    judge: Callable[[Declared, Sequence[GpuState]], Result | None],
    under_load: bool = False,
) -> Iterator[Result]:
    visible, others = _visible(survey, check_id)
    if under_load and survey.loads:
        visible = gpu_loads.as_under_load(survey, visible)
    yield from folded(
        {host.name: judge(_declared(survey, host), own) for host, own in visible.items()}
    )
    yield from others


@check("gpu.ecc", facts=[STATE])
def ecc(survey: Survey) -> Iterator[Result]:
    return _by_state(survey, "gpu.ecc", gpus.ecc)


@check("gpu.throttle", facts=[STATE])
def throttle(survey: Survey) -> Iterator[Result]:
    return _by_state(survey, "gpu.throttle", gpus.throttle, under_load=True)


@check("gpu.pcie", facts=[STATE])
def pcie(survey: Survey) -> Iterator[Result]:
    return _by_state(survey, "gpu.pcie", gpus.pcie, under_load=True)


@check("gpu.power", facts=[STATE])
def power(survey: Survey) -> Iterator[Result]:
    visible, _ = _visible(survey, "gpu.power")
    return folded({h.name: gpus.power(_declared(survey, h), own) for h, own in visible.items()})


@check("gpu.nvlink", facts=[STATE, NVLINKS])
def nvlink(survey: Survey) -> Iterator[Result]:
    visible, others = _visible(survey, "gpu.nvlink")
    answers = {
        name: answer
        for name, answer in survey.fact(NVLINKS).items()
        if survey.cluster.hosts[name] in visible
    }
    yield from survey.judge(
        "gpu.nvlink", answers, lambda h, links: gpus.nvlink(_declared(survey, h), visible[h], links)
    )
    yield from others


@check("gpu.xid", facts=[XIDS])
def xid(survey: Survey) -> Iterator[Result]:
    return survey.judge("gpu.xid", survey.fact(XIDS), lambda _, log: xids.xid(log))
