"""Every idle host sends and receives over TCP as fast as its siblings do."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from hpcdeploy.agent.health.result import Result, finding, folded, passed, skipped
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.stream import Stream
from hpcdeploy.checks.engine.idle import idle
from hpcdeploy.checks.engine.launch import random_port
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.search import Measurement, Pair, Pool, Pools, search
from hpcdeploy.checks.engine.survey import Fact, Survey, text_of
from hpcdeploy.checks.engine.verdicts import (
    Wording,
    grouped,
    judge_pairs,
    matrix,
    rate_fault,
    rate_floor,
)
from hpcdeploy.checks.suites.network import LINKS, Segment, segments
from hpcdeploy.remote.ask import Unknown

SPEEDS = Fact("net.speeds", Run("cd /sys/class/net; grep -sH . */speed || true"))
# What a few TCP streams can be held to, in GB/s, however fast the link. `net.rdma` proves the rest.
TCP_CEILING = 1.25


def _link_speeds(survey: Survey, segment: Segment) -> dict[str, int]:
    """What each link has negotiated, in Mb/s. Virtual adapters say -1, and are left out."""
    listings = survey.fact(SPEEDS)
    speeds = {}
    for host, link in segment.links.items():
        by_name = dict(line.split("/speed:") for line in text_of(listings[host]).splitlines())
        if (speed := int(by_name.get(link.name, 0))) > 0:
            speeds[host] = speed
    return speeds


def _negotiated(survey: Survey, segment: Segment) -> float | None:
    """The slowest link's bytes a second. A lab's links claim a rate that they do not have."""
    if survey.cluster.connection == "lab" or not survey.evidence.can_give(SPEEDS.name):
        return None
    return min(_link_speeds(survey, segment).values(), default=0) * 1e6 / 8 or None


def _expected_speeds(segment: Segment, speeds: Mapping[str, int]) -> dict[str, int]:
    """The fastest link of each host's node group.

    A login host may well have a slower one than the nodes.
    """
    groups = grouped(segment.hosts, lambda host: host.group)
    return {
        host.name: top
        for group in groups
        for top in [max(speeds.get(h.name, 0) for h in group)]
        for host in group
    }


@check(
    "net.speed",
    "An Ethernet link has negotiated the declared `speed`. Without one, less than its node group "
    "is a warning",
    needs=Needs.SIBLINGS,
    harm=Harm.SLOWS_JOBS,
    facts=[LINKS, SPEEDS],
)
def link_speed(survey: Survey) -> Iterator[Result]:
    for segment in segments(survey):
        network = survey.cluster.spec.networks[segment.name]
        speeds = _link_speeds(survey, segment)
        # On InfiniBand and Omni-Path the rate is the port's, which `net.rdma` judges.
        if network.kind in ("ethernet", "roce"):
            usual = _expected_speeds(segment, speeds)
            declared = network.speed and round(network.speed * 8 / 1e6)
            yield from folded(
                {
                    h: judge_speed(segment.name, s, declared or usual[h], bool(declared))
                    for h, s in speeds.items()
                }
            )


def judge_speed(network: str, speed: int, expected: int, declared: bool) -> Result:
    message = f"The link on {network} runs at {speed / 1000:g} Gb/s"
    if speed >= expected:
        return passed(f"{message}.", measured=speed / 1000, expected=expected / 1000, unit="Gb/s")
    message += (
        f", not the {expected / 1000:g} {'declared' if declared else 'of others in its group'}."
    )
    remedy = "Check the cable, the transceivers and the port's settings."
    return finding(
        "fail" if declared else "warn",
        message,
        measured=speed / 1000,
        expected=expected / 1000,
        unit="Gb/s",
        remedy=remedy,
    )


@check(
    "net.bandwidth",
    "TCP, each way, gives half of what other pairs do, and half of min(`speed`, 10 Gb/s)",
    needs=Needs.PEER | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[LINKS, SPEEDS],
    level="full",
    unit="GB/s",
)
def bandwidth(survey: Survey) -> Iterator[Result]:
    for segment in segments(survey):
        if sum(segment.name in host.addresses for host in survey.cluster.hosts.values()) < 2:
            continue
        speed = survey.cluster.spec.networks[segment.name].speed or _negotiated(survey, segment)
        lowest = survey.minimum("net.bandwidth") or (speed and min(speed / 1e9, TCP_CEILING) / 2)
        found = survey.evidence.keep(
            f"net.bandwidth {segment.name}", Pools, partial(_gather, survey, segment, lowest)
        )
        what = f"TCP on {segment.name}"
        remedy = "Check the host's port, cable and traffic shaping, and any firewall."
        judged: set[str] = set()
        for pool in found.pools:
            floor = rate_floor(lowest)(pool.trials)
            words = Wording(
                unit="GB/s",
                figure=f"{what}: {{:g}} GB/s or more, each way".format,
                fault=rate_fault(what, floor),
                remedy=remedy,
            )
            survey.charts.append(matrix(what, "GB/s", pool.hosts, pool.trials, floor))
            for result in judge_pairs(pool.hosts, pool.trials, floor, words):
                # A partner that was lent by another pool has been judged there.
                own = tuple(host for host in result.hosts if host not in judged)
                yield replace(
                    result, hosts=own, by_host={h: v for h, v in result.by_host.items() if h in own}
                )
            judged.update(pool.hosts)
        yield from skipped(found.taken)


def _gather(survey: Survey, segment: Segment, lowest: float | None) -> Pools:
    taken = idle(survey, segment.hosts).taken
    speeds = _expected_speeds(segment, _link_speeds(survey, segment))
    free = [host for host in segment.hosts if host.name not in taken]
    if len(free) < 2:
        return Pools(
            [], taken | {host.name: f"no second host on {segment.name} is idle" for host in free}
        )
    teams = sorted(
        ([h.name for h in alike] for alike in grouped(free, lambda h: speeds[h.name])),
        key=len,
        reverse=True,
    )
    if len(teams[0]) == 1:
        teams[:2] = [teams[0] + teams[1]]
    teams = [team if len(team) > 1 else [*team, teams[0][0]] for team in teams]
    measure = partial(_measure, survey, segment.name)
    return Pools(
        [Pool(team, search(team, measure, rate_floor(lowest), relative=True)) for team in teams],
        taken,
    )


def _measure(survey: Survey, network: str, pairs: list[Pair]) -> Iterator[Measurement]:
    port = random_port()
    token = secrets.token_hex(8)
    hosts = survey.cluster.hosts
    questions = {
        h: Stream(str(hosts[pair[0]].addresses[network]), port, token, h == pair[0])
        for pair in pairs
        for h in pair
    }
    answers = survey.ask(questions)
    for pair in pairs:
        rates = [answer for host in pair if not isinstance(answer := answers[host], Unknown)]
        # The connecting end has the more telling error.
        error = next(
            (
                f"no connection ({answers[h]})"
                for h in reversed(pair)
                if isinstance(answers[h], Unknown)
            ),
            None,
        )
        yield (
            Measurement(pair, 0, error)
            if error
            else Measurement(pair, min(rates) / 1e9, "" if min(rates) else "no data gets through")
        )
