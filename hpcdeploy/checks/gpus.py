"""The declared GPUs are there."""

from collections.abc import Callable, Iterator
from xml.etree import ElementTree

from hpcdeploy import catalog
from hpcdeploy.checks.result import Result
from hpcdeploy.checks.survey import Survey
from hpcdeploy.probe.command import Output, Run
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models import NodeGroup

_QUERY = Run("nvidia-smi -q -x", seconds=60)


def read_models(output: Output) -> list[str] | str:
    """The name of each GPU, or why there is no list. Output that is cut short is no list."""
    if output.code == 127:
        return "nvidia-smi is not installed"
    if output.code:
        return f"nvidia-smi fails: {output.gist()}"
    try:
        return [gpu.findtext("product_name", "unknown") for gpu in ElementTree.fromstring(output.out).findall("gpu")]
    except ElementTree.ParseError:
        return "the output of nvidia-smi is incomplete"


def _check(survey: Survey, check: str, judge: Callable[[NodeGroup, list[str] | str], Result]) -> Iterator[Result]:
    def judge_host(host: Host, output: Output) -> Result:
        return judge(host.group.spec, read_models(output))

    return survey.judge(check, {host.name: _QUERY for host in survey.hosts if host.group.spec.gpus}, judge_host)


def count(survey: Survey) -> Iterator[Result]:
    return _check(survey, "gpu.count", judge_count)


def model(survey: Survey) -> Iterator[Result]:
    return _check(survey, "gpu.model", judge_model)


def judge_count(group: NodeGroup, models: list[str] | str) -> Result:
    declared = group.gpu_count
    if isinstance(models, str):
        message = f"No GPU is visible, {declared} declared: {models}."
        return Result("gpu.count", "fail", (), message, None, declared, "GPUs", "Install or mend the NVIDIA driver.")
    message = f"{len(models)} GPUs, {declared} declared."
    if len(models) == declared:
        return Result("gpu.count", "pass", (), message, len(models), declared, "GPUs")
    remedy = "Look in the kernel's log for a GPU that fell off the bus, or correct `gpus`."
    return Result(
        "gpu.count", "fail" if len(models) < declared else "warn", (), message, len(models), declared, "GPUs", remedy
    )


def judge_model(group: NodeGroup, models: list[str] | str) -> Result:
    if isinstance(models, str) or not models:
        return Result("gpu.model", "skip", (), "No GPU is visible.")
    found, declared = set(map(_canonical, models)), {_canonical(entry.model) for entry in group.gpus}
    measured, expected = ", ".join(sorted(found)), ", ".join(sorted(declared))
    if found == declared:
        return Result("gpu.model", "pass", (), f"The GPUs are {measured}.", measured, expected)
    message = f"The GPUs are {measured}, not {expected}."
    return Result("gpu.model", "fail", (), message, measured, expected, remedy="Correct `gpus`.")


def _canonical(name: str) -> str:
    return gpu.name if (gpu := catalog.gpu(name)) else catalog.gpu_key(name)
