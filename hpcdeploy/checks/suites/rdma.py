"""RDMA ports are up, at their rate and MTU and with a usable GID."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health import port_counters
from hpcdeploy.agent.health.ports import LISTING, Port, likely_rails, named_rails, read_ports
from hpcdeploy.agent.health.result import Result, Status, folded, unanswered
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Fact, Survey, text_of
from hpcdeploy.checks.engine.verdicts import (
    grouped,
    hardware,
    usual_value,
)
from hpcdeploy.checks.suites.rdma_writes import writes
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.networks import Network

PORTS = Fact("net.rdma", LISTING)
COUNTERS = Fact("net.rdma.errors", port_counters.COUNTERS)
_ROCE_HEADERS = 96


@dataclass(frozen=True)
class Fabric:
    name: str
    hosts: list[Host]
    # None for the adapters of GPU hosts in a file that declares no fabric. Those are only compared
    # with their siblings.
    network: Network | None
    is_the_only_one: bool = True


def _fabrics(survey: Survey) -> list[Fabric]:
    networks = {
        name: network
        for name, network in sorted(survey.cluster.spec.networks.items())
        if network.kind != "ethernet"
    }
    if networks:
        return [
            Fabric(
                name, [h for h in survey.hosts if name in h.addresses], network, len(networks) == 1
            )
            for name, network in networks.items()
        ]
    hosts = [host for host in survey.hosts if host.group.spec.gpus]
    fabric = Fabric("the fabric", hosts, None)
    return [fabric] if any(rails(fabric, host, _ports(survey, host)) for host in hosts) else []


def _ports(survey: Survey, host: Host) -> list[Port]:
    return read_ports(text_of(survey.fact(PORTS)[host.name]))


def rails_of(survey: Survey, host: Host) -> list[Port]:
    """Its active ones, on all fabrics."""
    own = (rails(f, host, _ports(survey, host)) for f in _fabrics(survey) if host in f.hosts)
    return list({port: None for ports in own for port in ports if port.state == "active"})


def rails(fabric: Fabric, host: Host, ports: Sequence[Port], usual: int = 0) -> list[Port]:
    """The ports that belong to a fabric. `usual` is how many its siblings have."""
    network = fabric.network
    gpus = host.group.spec.gpu_count
    if network and network.adapters:
        return named_rails(ports, network.adapters)
    others = [port for port in ports if port.layer != "infiniband"]
    if network and network.kind == "roce":
        address = str(host.addresses[fabric.name])
        holding = [port for port in ports if address in dict(port.gids).values()]
        every = likely_rails(others, gpus, usual)
        # With a network for each rail, or on a card apart from the rails, the address tells.
        is_alone = fabric.is_the_only_one and set(holding) <= set(every)
        return every if not holding or (gpus and is_alone) else holding
    native = likely_rails([port for port in ports if port.layer == "infiniband"], gpus, usual)
    if network or native:
        return native
    # Most server cards speak RDMA. Only several fast ones make a fabric that nobody declared.
    found = likely_rails(others, gpus, usual)
    is_fabric = len(found) >= max(2, gpus // 2) and max(port.gbits or 0 for port in found) >= 100
    return found if is_fabric else []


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
            own |= {h.name: rails(fabric, h, _ports(survey, h), usual.ports) for h in siblings}
            results |= {
                host.name: judge_ports(fabric, answers[host.name], own[host.name], usual)
                for host in siblings
            }
        yield from folded(results)
        if survey.loads:
            sound = {
                host: own[host]
                for host, result in results.items()
                if result and result.status in ("pass", "warn")
            }
            yield from writes(survey, fabric.name, sound, untestable(survey, sound))


def untestable(survey: Survey, own: Mapping[str, Sequence[Port]]) -> dict[str, str]:
    """The hosts on which perftest cannot run, with the reason."""
    reasons = {}
    for host, ports in own.items():
        if any(port.layer == "unspecified" for port in ports):
            reasons[host] = "EFA has no connections for perftest. `nccl.allreduce.cluster` loads it"
        elif "ib_write_bw" not in text_of(survey.fact(PORTS)[host]):
            reasons[host] = "perftest is not installed"
    return reasons


@check("net.rdma.errors", facts=[COUNTERS])
def errors(survey: Survey) -> Iterator[Result]:
    if survey.evidence.can_give(COUNTERS.name):
        yield from survey.judge(
            "net.rdma.errors", survey.fact(COUNTERS), lambda _, said: port_counters.since_boot(said)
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
        wrong := [p for p in ports if (p.layer != "infiniband") != (network.kind == "roce")]
    ):
        return finding(
            "fail",
            f"{names(wrong)} is in {wrong[0].layer} mode",
            "Set the port's type, or correct `kind`.",
        )
    rate = round(network.speed * 8 / 1e9, 1) if network and network.speed else usual.gbits
    if slow := [port for port in ports if port.gbits and port.gbits < rate]:
        is_uneven = len({port.gbits for port in ports}) > 1
        status: Status = "fail" if is_uneven or (network and network.speed) else "warn"
        return finding(
            status,
            f"{names(slow)} runs at {slow[0].gbits:g} Gb/s, not {rate:g}",
            cable,
            slow[0].gbits or 0,
            rate,
        )
    if lost := [port for port in ports if port.layer == "ethernet" and port.mtu and not port.gids]:
        return finding(
            "fail" if network else "warn",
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
