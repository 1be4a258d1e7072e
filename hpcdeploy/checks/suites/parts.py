"""The parts that findings name, with what a vendor needs to find them. It judges nothing."""

import re
from collections.abc import Iterator, Sequence

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.checks.engine.survey import Survey, has_gpus, text_of
from hpcdeploy.checks.reports import FailedPart
from hpcdeploy.checks.suites.gpu_state import STATE, state_of

_INVENTORY = Run(
    r"""set +e; exec 2>/dev/null
echo "host $(cat /sys/class/dmi/id/product_serial)"
for slot in /sys/bus/pci/slots/*; do echo "slot $(cat "$slot/address") ${slot##*/}"; done
for adapter in /sys/class/infiniband/*; do
  bus=$(basename "$(readlink -f "$adapter/device")")
  serial=$(lspci -vvs "$bus" | sed -n 's/.*Serial number: *//p' | head -n 1)
  echo "adapter ${adapter##*/} $bus ${serial:-$(cat "$adapter/node_guid")}"
done; true"""
)
_OF_HARDWARE = ("gpu.", "net.rdma", "net.cabling", "host.burn", "host.memory")


def failed_parts(survey: Survey, results: Sequence[Result]) -> list[FailedPart]:
    failed = [
        r for r in results if r.status == "fail" and r.pinned and r.id.startswith(_OF_HARDWARE)
    ]
    names = {name for result in failed for name in result.hosts}
    if not names or not survey.evidence.can_give("host.parts"):
        return []

    def gather() -> dict[str, str]:
        answers = survey.ask(dict.fromkeys(sorted(names), _INVENTORY))
        return {name: text_of(answer) for name, answer in answers.items()}

    lists = survey.evidence.keep("host.parts", dict[str, str], gather)
    return [
        part
        for result in failed
        for name in result.hosts
        for part in _parts(survey, name, lists.get(name, ""), result)
    ]


def _parts(survey: Survey, name: str, listed: str, result: Result) -> Iterator[FailedPart]:
    slots = dict(re.findall(r"(?m)^slot (\S+) (.+)$", listed))
    host_serial = "".join(re.findall(r"(?m)^host (.*)$", listed))

    def place(bus: str, module: str = "") -> str:
        slot = slots.get(bus.partition(".")[0])
        return ", ".join(
            filter(None, (slot and f"slot {slot}", module and f"module {module}", bus))
        )

    found = []
    host = survey.cluster.hosts[name]
    is_listed = has_gpus(host) and name in survey.evidence.record.pieces.get(STATE.name, ())
    state = state_of(survey, host) if is_listed else None
    for gpu in state.gpus if state and not isinstance(state, str) else ():
        if {f"GPU {gpu.index}", gpu.bus, gpu.bus.partition(".")[0]}.intersection(result.devices):
            found.append((f"GPU {gpu.index}, {gpu.name}", place(gpu.bus, gpu.module), gpu.serial))
    for adapter, bus, serial in re.findall(r"(?m)^adapter (\S+) (\S+) ?(.*)$", listed):
        if adapter in result.devices:
            found.append((adapter, place(bus), serial))
    for part, where, serial in found or [("", "", "")]:
        yield FailedPart(name, host_serial, part, where, serial, result)
