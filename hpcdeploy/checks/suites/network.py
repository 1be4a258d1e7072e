"""Frames of the declared MTU leave each host and cross the network, without delay."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from hpcdeploy.agent.health import links
from hpcdeploy.agent.health.checks.interfaces import judge_mtu
from hpcdeploy.agent.health.links import Link
from hpcdeploy.agent.health.result import Result, failed, folded, passed, skipped, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.probe.echo import LargestEcho
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.search import Measurement, Pair, search
from hpcdeploy.checks.engine.survey import Fact, Survey
from hpcdeploy.checks.engine.verdicts import Wording, judge_pairs, matrix, short, usual_value
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host

LINKS = Fact("net.links", links.LINKS)
# A round trip is slow above this many milliseconds, if it is also this many times the median.
_SLOW_MS = 1.0
_SLOW_TIMES = 10


@dataclass(frozen=True)
class Segment:
    """A network, with those of its hosts that are under test."""

    name: str
    subnet: str
    hosts: list[Host]
    # The interface of each host that has its address.
    links: dict[str, Link]
    # The declared one, or else what most hosts have.
    mtu: int | None


def segments(survey: Survey) -> Iterator[Segment]:
    for name, network in sorted(survey.cluster.spec.networks.items()):
        if hosts := [host for host in survey.hosts if name in host.addresses]:
            outputs = {
                host: output
                for host, output in survey.fact(LINKS).items()
                if not isinstance(output, Unknown)
            }
            found = {
                h.name: links.link_with(outputs[h.name], str(h.addresses[name]))
                for h in hosts
                if h.name in outputs
            }
            own = {host: link for host, link in found.items() if link}
            yield Segment(
                name,
                str(network.subnet),
                hosts,
                own,
                network.mtu or (usual_value(link.mtu for link in own.values()) if own else None),
            )


@check(
    "net.mtu.link.address",
    "An interface that is up has the host's own address on each network",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
    facts=[LINKS],
    part_of="net.mtu.link",
)
def address(survey: Survey) -> Iterator[Result]:
    for segment in segments(survey):
        answers = {host.name: survey.fact(LINKS)[host.name] for host in segment.hosts}
        yield from survey.judge(answers, partial(_judge_address, segment))


def _judge_address(segment: Segment, host: Host, output: Output) -> Result | None:
    address = host.addresses[segment.name]
    if not any(link.up for link in links.read_links(output) if link.is_in(segment.subnet)):
        # `net.mtu.link` has said so.
        return None
    link = segment.links.get(host.name)
    if link and link.up:
        return passed(f"The host has its address on {segment.name}.")
    return failed(
        f"No interface that is up has {address} of {segment.name}.",
        remedy="Bring the link up, or correct `addresses`.",
    )


@check(
    "net.mtu.link.siblings",
    "On a network with no declared MTU, the host has the one that most hosts have",
    needs=Needs.SIBLINGS,
    harm=Harm.SLOWS_JOBS,
    facts=[LINKS],
    part_of="net.mtu.link",
)
def usual_mtu(survey: Survey) -> Iterator[Result]:
    for segment in segments(survey):
        if not survey.cluster.spec.networks[segment.name].mtu and len(segment.links) > 1:
            yield from folded(
                {
                    host: judge_mtu(segment.name, link, segment.mtu)
                    for host, link in segment.links.items()
                }
            )


@dataclass
class Echoes:
    size: int
    trials: list[Measurement]
    # Why no test frame could be sent, if so.
    refusal: str = ""


def _echoes(survey: Survey, segment: Segment) -> Echoes:
    size = segment.mtu or 1500

    def gather() -> Echoes:
        if len(segment.hosts) < 2:
            return Echoes(size, [], f"no second host on {segment.name} can be asked")
        try:
            names = [host.name for host in segment.hosts]
            return Echoes(
                size, search(names, partial(_echo, survey, segment.name, size), lambda _: size)
            )
        except PermissionError:
            return Echoes(size, [], "only root may send test frames here")

    echoes = survey.evidence.keep(f"net.echo {segment.name}", Echoes, gather)
    return (
        echoes
        if echoes.size >= size
        else Echoes(size, [], f"the evidence has frames of {echoes.size} bytes only")
    )


def _echo(survey: Survey, network: str, size: int, pairs: list[Pair]) -> Iterator[Measurement]:
    hosts = survey.cluster.hosts
    answers = survey.ask(
        {
            source: LargestEcho(str(hosts[target].addresses[network]), size)
            for source, target in pairs
        }
    )
    for pair in pairs:
        if not isinstance(echo := answers[pair[0]], Unknown):
            yield Measurement(
                pair, echo.size, detail={"ms": echo.seconds * 1000} if echo.size else {}
            )
        elif "Errno 13" in str(echo):
            raise PermissionError
        else:
            yield Measurement(pair, 0, str(echo))


@check(
    "net.mtu.path",
    "Echoes of the network's MTU come back unfragmented. No echo at all breaks jobs",
    needs=Needs.PEER,
    harm=Harm.SLOWS_JOBS,
    facts=[LINKS],
)
def path_mtu(survey: Survey) -> Iterator[Result]:
    for segment in segments(survey):
        echoes = _echoes(survey, segment)
        names = [host.name for host in segment.hosts]
        size = segment.mtu or 1500
        if echoes.refusal:
            yield from skipped(dict.fromkeys(names, echoes.refusal))
            continue
        survey.charts.append(
            matrix(f"Largest frame on {segment.name}", "bytes", names, echoes.trials, size)
        )
        yield from judge_path(
            segment.name,
            size,
            names,
            echoes.trials,
            {h: link.mtu for h, link in segment.links.items()},
        )


def judge_path(
    network: str, mtu: int, hosts: list[str], trials: list[Measurement], own: dict[str, int]
) -> Iterator[Result]:
    def fault(trial: Measurement) -> str:
        if not trial.value:
            return f"Even small frames are lost on {network}"
        return f"{mtu}-byte frames are lost on {network}, {trial.value:.0f} pass"

    # A host that is set too low explains every pair that it is in, and those say nothing about its
    # partner.
    too_low = {host: own[host] for host in hosts if own.get(host, mtu) < mtu}
    results: dict[str, Result | None] = {}
    for host, own_mtu in too_low.items():
        largest = max(
            (trial for trial in trials if host in trial.hosts), key=lambda trial: trial.value
        )
        remedy = f"The host's own MTU is {own_mtu}. Run `apply`, with `network` managed."
        results[host] = failed(
            f"{fault(largest)}.",
            measured=int(largest.value),
            expected=mtu,
            unit="bytes",
            remedy=remedy,
        )
    others = [host for host in hosts if host not in too_low]
    trials = [trial for trial in trials if too_low.keys().isdisjoint(trial.hosts)]
    remedy = "The hosts are set correctly; check their switch ports."
    words = Wording(
        unit="bytes",
        figure=lambda _: f"{mtu}-byte frames cross {network}",
        fault=fault,
        remedy=remedy,
    )
    for result in judge_pairs(others, trials, mtu, words):
        is_cut_off = result.measured == 0 and result.pinned
        if is_cut_off:
            remedy = "Check the cable, the VLAN and any ICMP filter."
            result = replace(result, remedy=remedy, harm=Harm.BREAKS_JOBS)
        yield result
    yield from folded(results)
    tested = {host for trial in trials for host in trial.hosts}
    yield from skipped(
        {host: "no partner has the right MTU" for host in others if host not in tested}
    )


@check(
    "net.latency",
    "A round trip takes under 1 ms, or under ten times the median. A warning",
    needs=Needs.PEER,
    harm=Harm.SLOWS_JOBS,
    facts=[LINKS],
)
def latency(survey: Survey) -> Iterator[Result]:
    for segment in segments(survey):
        echoes = _echoes(survey, segment)
        best = dict[str, float]()
        for trial in echoes.trials:
            best |= {
                h: min(trial.detail["ms"], best.get(h, 1e9))
                for h in trial.hosts
                if "ms" in trial.detail
            }
        yield from judge_latency(segment.name, best)
        why = echoes.refusal or f"no echo came back on {segment.name}"
        yield from skipped({host.name: why for host in segment.hosts if host.name not in best})


def judge_latency(network: str, best: dict[str, float]) -> Iterator[Result]:
    if not best:
        return
    usual = statistics.median_low(best.values())
    limit = short(max(_SLOW_MS, _SLOW_TIMES * usual))
    figures = {host: short(ms) for host, ms in best.items() if ms <= limit}
    message = f"A round trip on {network} takes {max(figures.values()):g} ms at most."
    yield passed(
        message,
        hosts=figures,
        measured=max(figures.values()),
        expected=limit,
        unit="ms",
        by_host=figures,
    )
    for host in (host for host in best if host not in figures):
        message = (
            f"A round trip on {network} takes {short(best[host]):g} ms, "
            f"where others take {short(usual):g}."
        )
        yield warned(
            message,
            hosts=(host,),
            measured=short(best[host]),
            expected=limit,
            unit="ms",
            remedy="Look for a congested or shaped port.",
        )
