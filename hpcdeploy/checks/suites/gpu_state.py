"""What nvidia-smi says on each host that declares GPUs.

Several checks read it, and it is asked once.
"""

from hpcdeploy.agent.health import smi
from hpcdeploy.checks.engine.survey import Fact, Survey, has_gpus
from hpcdeploy.spec.cluster import Host

STATE = Fact("gpu.state", smi.STATE, has_gpus)


def state_of(survey: Survey, host: Host) -> smi.State | str:
    """Its GPUs, or why there is no list."""
    return survey.node(host).read(smi.state_of)


def states(survey: Survey) -> dict[Host, smi.State | str]:
    return {host: state_of(survey, host) for host in survey.hosts if has_gpus(host)}


def unloadable(survey: Survey) -> dict[str, str]:
    """The hosts whose GPUs cannot be tested whole, with the reason."""
    reasons = {}
    for host in filter(has_gpus, survey.hosts):
        gpus = smi.visible_gpus(survey.node(host))
        if len(gpus) < host.group.spec.gpu_count:
            reasons[host.name] = "not all its GPUs are visible"
        elif any(gpu.mig is not None for gpu in gpus):
            reasons[host.name] = "MIG is on"
    return reasons
