"""What nvidia-smi says on each host that declares GPUs.

Several checks read it, and it is asked once.
"""

from functools import lru_cache

from hpcdeploy.agent.health import smi
from hpcdeploy.checks.engine.survey import Fact, Survey, has_gpus
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host

STATE = Fact("gpu.state", smi.STATE, has_gpus)


@lru_cache(1)
def states(survey: Survey) -> dict[Host, smi.State | str]:
    """Each host's GPUs, or why there is no list."""
    return {
        survey.cluster.hosts[name]: f"nvidia-smi gives {answer}"
        if isinstance(answer, Unknown)
        else smi.read_state(answer)
        for name, answer in survey.fact(STATE).items()
    }


def unloadable(survey: Survey) -> dict[str, str]:
    """The hosts whose GPUs cannot be tested whole, with the reason."""
    reasons = {}
    for host, state in states(survey).items():
        if isinstance(state, str) or len(state.gpus) < host.group.spec.gpu_count:
            reasons[host.name] = "not all its GPUs are visible"
        elif any(gpu.mig is not None for gpu in state.gpus):
            reasons[host.name] = "MIG is on"
    return reasons
