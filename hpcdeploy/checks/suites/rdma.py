"""RDMA ports are up, at their rate and MTU and with a usable GID."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health.result import Result, Status, folded, unanswered
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Fact, Survey, text_of
from hpcdeploy.checks.engine.verdicts import (
    grouped,
    hardware,
    usual_value,
)
from hpcdeploy.checks.readers.rdma import Port, read_ports
from hpcdeploy.checks.suites.rdma_writes import writes
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.networks import Network

_NO_TOOL = 127
PORTS = Fact(
    "net.rdma",
    Run(
        "command -v ib_write_bw || true\n"
        "if command -v ibv_devinfo; then ibv_devinfo -v 2>&1 || true; elif command -v ibstat; "
        "then ibstat || true\n"
        f'elif [ -n "$(ls /sys/class/infiniband 2>/dev/null)" ]; then exit {_NO_TOOL}; fi'
    ),
)
_ROCE_HEADERS = 96


@dataclass(frozen=True)
class Fabric:
    name: str
    hosts: list[Host]
    # None for the adapters of GPU hosts in a file that declares no fabric. Those are only compared
    # with their siblings.
    network: Network | None


def _fabrics(survey: Survey) -> list[Fabric]:
    networks = {
        name: network
        for name, network in sorted(survey.cluster.spec.networks.items())
        if network.kind != "ethernet"
    }
    if networks:
        return [
            Fabric(name, [h for h in survey.hosts if name in h.addresses], network)
            for name, network in networks.items()
        ]
    hosts = [host for host in survey.hosts if host.group.spec.gpus]
    return (
        [Fabric("the fabric", hosts, None)]
        if any(active_ports(survey, host) for host in hosts)
        else []
    )


def active_ports(survey: Survey, host: Host) -> list[Port]:
    return [
        port
        for port in read_ports(text_of(survey.fact(PORTS)[host.name]))
        if port.state == "active"
    ]


def rails(fabric: Fabric, host: Host, ports: Sequence[Port]) -> list[Port]:
    """The ports that belong to a fabric.

    Unless the file names the adapters, one that is down may just be unused.
    """
    network, active = fabric.network, [port for port in ports if port.state == "active"]
    if network and network.adapters:
        # The second port of an adapter counts only when the first is not the one that is cabled.
        own = [[port for port in ports if port.adapter == name] for name in network.adapters]
        return [max(found, key=lambda port: port.state == "active") for found in own if found]
    if network and network.kind == "roce":
        if holding := [
            port
            for port in ports
            if any(gid == str(host.addresses[fabric.name]) for _, gid in port.gids)
        ]:
            return holding
        active = [port for port in active if port.layer == "ethernet"]
    elif network or any(port.layer == "infiniband" for port in active):
        active = [port for port in active if port.layer == "infiniband"]
    # Slower ones are for storage or management. A rail that has slowed down then shows as a missing
    # port.
    top = max((port.gbits or 0 for port in active), default=0)
    return [port for port in active if (port.gbits or 0) == top]


@check("net.rdma", facts=[PORTS], unit="GB/s")
def rdma(survey: Survey) -> Iterator[Result]:
    for fabric in _fabrics(survey):
        answers = survey.fact(PORTS)
        own = {
            host.name: rails(fabric, host, read_ports(text_of(answers[host.name])))
            for host in fabric.hosts
        }
        mtus = [
            port.mtu
            for ports in own.values()
            for port in ports
            if port.mtu and port.state == "active"
        ]
        results: dict[str, Result | None] = {}
        for siblings in grouped(fabric.hosts, hardware):
            usual = Usual(
                usual_value(len(own[host.name]) for host in siblings),
                max((port.gbits or 0 for host in siblings for port in own[host.name]), default=0),
                usual_value(mtus) if mtus else None,
            )
            results |= {
                host.name: judge_ports(fabric, answers[host.name], own[host.name], usual)
                for host in siblings
            }
        yield from folded(results)
        if survey.evidence.record.level == "full":
            sound = {
                host: own[host]
                for host, result in results.items()
                if result and result.status in ("pass", "warn")
            }
            yield from writes(
                survey,
                fabric.name,
                sound,
                [h for h in sound if "ib_write_bw" not in text_of(answers[h])],
            )


@dataclass(frozen=True)
class Usual:
    """What a host's siblings have."""

    ports: int
    gbits: float
    mtu: int | None


def judge_ports(
    fabric: Fabric, answer: Output | Unknown, ports: Sequence[Port], usual: Usual
) -> Result | None:
    """What the file declares is a failure when missing. What only siblings have is a warning."""
    network = fabric.network

    def finding(
        status: Status,
        message: str,
        remedy: str,
        measured: float | None = None,
        expected: float | None = None,
    ) -> Result:
        return Result(
            "net.rdma", status, (), f"{fabric.name}: {message}.", measured, expected, remedy=remedy
        )

    def names(some: Sequence[Port]) -> str:
        return ", ".join(port.adapter for port in some)

    if isinstance(answer, Unknown):
        return unanswered("net.rdma", answer)
    if answer.code:
        return finding(
            "skip", "the ports cannot be read", "Install ibverbs-utils (libibverbs-utils on EL)."
        )
    cable = "Check the cable and the switch port."
    if absent := [
        name
        for name in (network and network.adapters) or ()
        if name not in {p.adapter for p in ports}
    ]:
        return finding(
            "fail",
            f"there is no adapter {', '.join(absent)}",
            "Check its driver, or correct `adapters`.",
        )
    if down := [port for port in ports if port.state != "active"]:
        remedy = "Start a subnet manager." if down[0].state.startswith("init") else cable
        return finding("fail", f"{names(down)} is {down[0].state}", remedy)
    if not ports and network:
        return finding(
            "fail",
            "no RDMA port is active",
            "Check the adapter's driver, its cable and the subnet manager.",
        )
    if len(ports) < usual.ports:
        return finding(
            "warn",
            f"{len(ports)} ports are active at full rate, and its siblings have {usual.ports}",
            cable,
            len(ports),
            usual.ports,
        )
    if not ports:
        return None
    if network and (
        wrong := [p for p in ports if (p.layer == "ethernet") != (network.kind == "roce")]
    ):
        return finding(
            "fail",
            f"{names(wrong)} is in {wrong[0].layer} mode",
            "Set the port's type, or correct `kind`.",
        )
    rate = round(network.speed * 8 / 1e9, 1) if network and network.speed else usual.gbits
    if slow := [port for port in ports if port.gbits and port.gbits < rate]:
        status: Status = "fail" if network and network.speed else "warn"
        return finding(
            status,
            f"{names(slow)} runs at {slow[0].gbits:g} Gb/s, not {rate:g}",
            cable,
            slow[0].gbits or 0,
            rate,
        )
    if lost := [port for port in ports if port.layer == "ethernet" and port.mtu and not port.gids]:
        return finding(
            "fail",
            f"{names(lost)} has no RoCE v2 GID with a routable address",
            "Give its interface an address.",
        )
    return _judge_mtu(fabric, ports, usual.mtu) or Result(
        "net.rdma",
        "pass",
        (),
        f"{fabric.name}: {len(ports)} active at {rate:g} Gb/s"
        + (
            f", with MTU {ports[0].mtu}."
            if ports[0].mtu
            else ". ibstat does not tell the MTU or the GIDs."
        ),
    )


def _judge_mtu(fabric: Fabric, ports: Sequence[Port], usual: int | None) -> Result | None:
    network, expected = fabric.network, usual
    if network and network.kind == "roce" and network.mtu:
        expected = max(
            size for size in (256, 512, 1024, 2048, 4096) if size <= network.mtu - _ROCE_HEADERS
        )
    remedy = (
        "On RoCE, 4096 needs an Ethernet MTU of 4192 or more. "
        "On InfiniBand the subnet manager sets it."
    )
    if odd := [port for port in ports if port.mtu and port.mtu != expected]:
        message = (
            f"{fabric.name}: {odd[0].adapter} has active_mtu {odd[0].mtu}, not {expected}, "
            "which can hang NCCL."
        )
        return Result("net.rdma", "fail", (), message, odd[0].mtu, expected, "bytes", remedy)
    if expected and expected < 4096:
        message = (
            f"{fabric.name}: active_mtu is {expected} everywhere, and parts of NCCL assume 4096."
        )
        return Result("net.rdma", "warn", (), message, expected, 4096, "bytes", remedy)
    return None
