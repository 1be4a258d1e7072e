"""Which Python loads a host."""

import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.checks.engine.survey import Survey, text_of
from hpcdeploy.envs.request import package_names, request
from hpcdeploy.remote.transport import FIND_PYTHON
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.lab import in_containers

ENVIRONMENT_PYTHON = '"$CONDA_PREFIX/bin/python"'
SYSTEM_PYTHON = f'"$({FIND_PYTHON})" -I'
NO_TORCH = "no Python with a PyTorch for it was found. Name one with --python"
LAB_LOAD = "lab-gpu-load"
# Counting GPUs makes no context on them.
_SEES = "import torch; print('yes' if {} else '')"


class Python(NamedTuple):
    # For a shell.
    command: str
    # The environment that is loaded first.
    environment: str | None = None


def torch_environments(cluster: Cluster, cuda: bool) -> dict[str, str]:
    """For each host that has one, the first environment with PyTorch."""
    return {
        host.name: name
        for name in sorted(cluster.spec.environments, reverse=True)
        if "pytorch" in package_names(cluster, name)
        and (not cuda or request(cluster, name).targets[0].cuda_families)
        for host in cluster.environment_hosts(name)
    }


def with_torch(survey: Survey, hosts: Iterable[Host], cuda: bool) -> dict[str, Python]:
    """The one that is named, else a declared environment's, else the login's if it will do.

    It reaches hosts, so it belongs inside what is gathered.
    """
    environments = torch_environments(survey.cluster, cuda)
    found = {}
    questions = {}
    for host in hosts:
        if named := survey.evidence.record.python or host.group.spec.python:
            # In `env`, so that the command may start with variables.
            found[host.name] = Python(f"env {named}")
        elif host.name in environments:
            found[host.name] = Python(ENVIRONMENT_PYTHON, environments[host.name])
        else:
            program = _SEES.format("torch.cuda.device_count()" if cuda else True)
            questions[host.name] = survey.as_user(host, f"python3 -c {shlex.quote(program)}", 120)
    for name, answer in survey.ask(questions).items():
        if "yes" in text_of(answer).split():
            found[name] = Python("python3")
    return found


def for_gpu_load(survey: Survey, hosts: Sequence[Host]) -> dict[str, Python]:
    """Nothing computes on a lab's simulated GPUs, so their stand-in answers in Python's place."""
    is_simulated = in_containers(survey.cluster) and not survey.evidence.record.python
    questions = {
        host.name: Run(f"command -v {LAB_LOAD} || true")
        for host in hosts
        if is_simulated and not host.group.spec.python
    }
    answers = survey.ask(questions)
    found = {name: Python(LAB_LOAD) for name, answer in answers.items() if text_of(answer).strip()}
    return found | with_torch(survey, (host for host in hosts if host.name not in found), cuda=True)


def of_the_system(hosts: Iterable[Host]) -> dict[str, Python]:
    return {host.name: Python(SYSTEM_PYTHON) for host in hosts}
