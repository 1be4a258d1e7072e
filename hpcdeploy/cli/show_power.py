"""What `node power` and `node evidence` print for people."""

from typing import TYPE_CHECKING

from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base.hostlist import fold

if TYPE_CHECKING:
    from hpcdeploy.operations.evidence import EvidenceResult
    from hpcdeploy.operations.power import PowerResult


def power(result: "PowerResult") -> None:
    from hpcdeploy.cli.tables import print_checks

    if result.exit_code == 2:
        return
    if result.checks:
        print_checks(result.checks)
    if result.switched:
        print(f"Switched {fold(result.switched)}.")
    for state in ("on", "off", "unknown"):
        if names := [name for name, own in result.power.items() if own == state]:
            print(f"Power {state}: {fold(names)}")
    if result.jobs:
        print(f"The power was cut under {job_list(result.jobs)}.")
    if result.resumed:
        print(f"Back in service: {fold(result.resumed)}")
    alike: dict[str, list[str]] = {}
    for name, reason in result.still_out.items():
        alike.setdefault(reason, []).append(name)
    for reason, names in alike.items():
        print(f"Still out of service: {fold(names)} ({reason})")


def evidence(result: "EvidenceResult") -> None:
    for gpu in result.gpus:
        if gpu.state == "lost":
            slot = f" ({gpu.slot})" if gpu.slot else ""
            print(f"The GPU at {gpu.bus}{slot}, serial {gpu.serial}, is lost.")
    if result.archive:
        print(f"Wrote {result.archive}. Start with its summary.txt.")
