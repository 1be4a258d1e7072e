"""A host's rails are like its siblings', and each carries its rate."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health.checks.rails import CABLE, judge_rails, other_mtu
from hpcdeploy.agent.health.expected import ExpectedFabric
from hpcdeploy.agent.health.ports import LISTING, Port, ports_of, rails
from hpcdeploy.agent.health.result import Result, failed, folded, passed, skipped, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Fact, Survey, text_of
from hpcdeploy.checks.engine.verdicts import grouped, hardware, usual_value
from hpcdeploy.checks.suites.rdma_writes import writes
from hpcdeploy.spec.cluster import Host

PORTS = Fact("net.rdma", LISTING)


def _ports(survey: Survey, host: Host) -> list[Port] | None:
    """None if they cannot be read, which `net.rdma` reports."""
    answer = survey.fact(PORTS)[host.name]
    is_read = isinstance(answer, Output) and not answer.code
    return survey.node(host).read(ports_of) if is_read else None


def _rails(survey: Survey, fabric: ExpectedFabric, host: Host, usual: int = 0) -> list[Port]:
    return rails(fabric, host.group.spec.gpu_count, _ports(survey, host) or [], usual)


def _fabrics(survey: Survey) -> dict[ExpectedFabric, list[Host]]:
    """Those that the file declares, or that some GPU host is found to be on."""
    hosts: dict[ExpectedFabric, list[Host]] = {}
    for host in survey.hosts:
        for fabric in survey.node(host).expected.fabrics:
            hosts.setdefault(fabric, []).append(host)
    return {
        fabric: own
        for fabric, own in hosts.items()
        if fabric.kind or any(_rails(survey, fabric, host) for host in own)
    }


def rails_of(survey: Survey, host: Host) -> list[Port]:
    """Its active ones, on all fabrics."""
    own = (_rails(survey, fabric, host) for fabric in survey.node(host).expected.fabrics)
    return list({port: None for ports in own for port in ports if port.state == "active"})


@dataclass(frozen=True)
class Usual:
    """What a host's siblings have."""

    ports: int
    gbits: float
    mtu: int | None


@check(
    "net.rdma.siblings",
    "The host has as many rails as its siblings, with the `active_mtu` of most hosts. A rail that "
    "is down breaks jobs, and rails that are all slower are a warning",
    needs=Needs.SIBLINGS,
    harm=Harm.SLOWS_JOBS,
    facts=[PORTS],
    part_of="net.rdma",
)
def siblings(survey: Survey) -> Iterator[Result]:
    for fabric, hosts in _fabrics(survey).items():
        read = [host for host in hosts if _ports(survey, host) is not None]
        own = {host: _rails(survey, fabric, host) for host in read}
        active = {host: [port for port in own[host] if port.state == "active"] for host in read}
        mtus = [port.mtu for ports in active.values() for port in ports if port.mtu]
        results = {}
        declared = Counter(map(hardware, survey.cluster.hosts.values()))
        for alike in grouped(read, hardware) if len(read) > 1 else ():
            if len(alike) == 1 and declared[hardware(alike[0])] > 1:
                # Alone it would pass, with however few rails.
                continue
            usual = Usual(
                ports=usual_value(len(own[host]) for host in alike),
                gbits=max((port.gbits or 0 for host in alike for port in active[host]), default=0),
                mtu=usual_value(mtus) if mtus else None,
            )
            for host in alike:
                widened = _rails(survey, fabric, host, usual.ports)
                results[host.name] = judge_against_siblings(fabric, own[host], widened, usual)
        yield from folded(results)


def judge_against_siblings(
    fabric: ExpectedFabric, own: Sequence[Port], widened: Sequence[Port], usual: Usual
) -> Result | None:
    """`widened` are the ports that must be rails, if the host is built as its siblings are."""
    is_absent = not own and bool(fabric.kind or not usual.ports)
    if is_absent or any(port.state != "active" for port in own):
        # `net.rdma` has said so.
        return None
    if len(own) < usual.ports:
        message = (
            f"{fabric.name}: {len(own)} ports are active at full rate, "
            f"and its siblings have {usual.ports}."
        )
        if not (odd := [port for port in widened if port not in own]):
            return warned(message, measured=len(own), expected=usual.ports, remedy=CABLE)
        names = [port.adapter for port in odd]
        return failed(
            f"{message} Look at {', '.join(names)}.",
            measured=len(own),
            expected=usual.ports,
            remedy=CABLE,
            harm=Harm.BREAKS_JOBS if any(port.state != "active" for port in odd) else None,
            devices=names,
        )
    fastest = max(port.gbits or 0 for port in own)
    if not fabric.gbits and 0 < fastest < usual.gbits:
        message = f"{fabric.name}: its rails run at {fastest:g} Gb/s, not {usual.gbits:g}."
        return warned(message, measured=fastest, expected=usual.gbits, remedy=CABLE)
    is_set_by_file = fabric.kind == "roce" and fabric.mtu
    if not is_set_by_file and (fault := other_mtu(fabric, own, usual.mtu)):
        return fault
    return passed(f"{fabric.name}: the rails are like the other hosts'.")


@check(
    "net.rdma.writes",
    "`ib_write_bw` gives 70% of the port's rate on each rail",
    needs=Needs.PEER | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[PORTS],
    level="full",
    unit="GB/s",
    part_of="net.rdma",
)
def rail_writes(survey: Survey) -> Iterator[Result]:
    if len(survey.cluster.hosts) < 2:
        return
    for fabric, hosts in _fabrics(survey).items():
        own = {host.name: _rails(survey, fabric, host) for host in hosts}
        # EFA has no connections for perftest. `nccl.allreduce.cluster` loads it.
        own = {
            h: ports for h, ports in own.items() if not _is_efa(ports) and (ports or fabric.kind)
        }
        unsound = {h for h, ports in own.items() if judge_rails(fabric, ports, {}).status == "fail"}
        if sound := {host: ports for host, ports in own.items() if host not in unsound}:
            yield from writes(survey, fabric.name, sound, untestable(survey, sound))
        yield from skipped(dict.fromkeys(unsound, "its rails do not pass `net.rdma`"))


def _is_efa(ports: Sequence[Port]) -> bool:
    return any(port.layer == "unspecified" for port in ports)


def untestable(survey: Survey, own: Mapping[str, Sequence[Port]]) -> dict[str, str]:
    """The hosts on which perftest cannot run, with the reason."""
    reasons = {}
    for host, ports in own.items():
        if _is_efa(ports):
            reasons[host] = "EFA has no connections for perftest. `nccl.allreduce.cluster` loads it"
        elif "ib_write_bw" not in text_of(survey.fact(PORTS)[host]):
            reasons[host] = "perftest is not installed"
    return reasons
