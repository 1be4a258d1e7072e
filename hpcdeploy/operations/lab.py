"""lab up, lab down, lab exec and lab fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.lab import control, faults
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.spec import loader


@dataclass(frozen=True)
class LabUpRequest:
    file: Path
    vm: bool = False


@dataclass
class LabUpResult(Outcome):
    hosts: list[str] = field(default_factory=list)
    # Whether the file is of real hosts, so that commands reach the lab only with --lab.
    needs_lab_flag: bool = False


@dataclass
class LabDownResult(Outcome):
    was_up: bool = False


def up(request: LabUpRequest, listener: Listener) -> LabUpResult:
    result = LabUpResult()
    with result.catching():
        cluster = Source(request.file, lab=True).load(result, listener)
        for name, group in cluster.groups.items():
            if (system := group.declared_system) and system.lab_base != system.name:
                message = f"The lab's {system.name} is a stand-in, made from {system.lab_base}."
                remedy = "Expect other package versions."
                result.warn([cluster.document.problem(("nodes", name), "lab-os", message, remedy)])
        control.up(cluster, request.vm, listener.say)
        result.hosts = list(cluster.hosts)
        result.needs_lab_flag = cluster.spec.connection != "lab"
    return result


def down(file: Path, listener: Listener) -> LabDownResult:
    result = LabDownResult()
    with result.catching():
        try:
            cluster, _ = loader.load(file, lab=True)
        except BadInput:
            if not control.down(file, None):
                raise
            result.was_up = True
        else:
            result.was_up = control.down(file, cluster)
    return result


def exec_command(file: Path, host: str, command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment that run the command on a lab host."""
    return control.exec_command(loader.load(file, lab=True)[0], host, list(command))


@dataclass(frozen=True)
class LabFaultRequest:
    file: Path
    kind: str
    host: str
    clear: bool = False


def fault(request: LabFaultRequest, listener: Listener) -> Outcome:
    result = Outcome()
    with result.catching():
        cluster = Source(request.file, lab=True).load(result, listener)
        if not (host := cluster.hosts.get(request.host)):
            message = f"No host is named {request.host!r}."
            raise BadInput(
                Problem("unknown-reference", message, suggest(request.host, cluster.hosts))
            )
        faults.change(cluster, request.kind, host, request.clear)
    return result
