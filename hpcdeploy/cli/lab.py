"""lab up, lab down and lab exec."""

import os
import shlex
from pathlib import Path

from hpcdeploy.agent.hostlist import fold
from hpcdeploy.agent.problems import BadInput
from hpcdeploy.agent.report import Report
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.source import Source
from hpcdeploy.lab import control
from hpcdeploy.spec import loader


def up(report: Report, file: Path, vm: bool) -> None:
    cluster = Source(file, lab=True).load(report)
    for name, group in cluster.groups.items():
        if group.declared_system and group.system and group.declared_system != group.system:
            message = (
                f"The lab has no {group.declared_system.name}, "
                f"so these hosts run {group.system.name}."
            )
            report.warn(
                [
                    cluster.document.problem(
                        ("nodes", name), "lab-os", message, "Expect other package versions."
                    )
                ]
            )
    with Progress() as progress:
        control.up(cluster, vm, progress.say)
    report.fields["hosts"] = list(cluster.hosts)
    flag = "" if cluster.spec.connection == "lab" else " --lab"
    report.print(
        f"The lab is up: {fold(cluster.hosts)}. "
        f"Next: hpcdeploy apply {shlex.quote(str(file))}{flag}"
    )


def down(report: Report, file: Path) -> None:
    try:
        cluster, _ = loader.load(file, lab=True)
    except BadInput:
        if not control.down(file, None):
            raise
        found = True
    else:
        found = control.down(file, cluster)
    report.print("The lab is down." if found else "No lab of this file was up.")


def execute(file: Path, host: str, command: list[str]) -> None:
    arguments, environment = control.exec_command(loader.load(file, lab=True)[0], host, command)
    os.execvpe(arguments[0], arguments, environment)
