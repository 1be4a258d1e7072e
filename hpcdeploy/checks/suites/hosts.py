"""Hosts match their description."""

from collections.abc import Iterator, Mapping
from statistics import median_high, median_low

from hpcdeploy.agent.health.node_check import AnswerLost, for_want_of_an_answer
from hpcdeploy.agent.health.result import Result, failed, finding, folded, passed
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.clock import Clock
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.hosts import USABLE_MEMORY

_SKEW_WARNS = 2
_SKEW_FAILS = 60


@check(
    "host.reachable",
    "The host answers. It is reported whatever `--only` says",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
)
def reachable(survey: Survey) -> Iterator[Result]:
    results = {host.name: passed("Reachable.") for host in survey.hosts}
    remedy = "Check that the host is up and that ssh reaches it."
    for name, why in survey.unreachable.items():
        results[name] = failed(f"Not reachable: {why.rstrip('.')}.", remedy=remedy)
    results |= dict.fromkeys(survey.unrecorded, for_want_of_an_answer(AnswerLost()))
    return folded(results)


@check(
    "host.os",
    "System and architecture are the declared ones",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
)
def system(survey: Survey) -> Iterator[Result]:
    return folded(
        {host.name: judge_system(host, survey.machines[host.name]) for host in survey.hosts}
    )


def judge_system(host: Host, machine: Machine) -> Result:
    declared = host.group.system
    found = f"{machine.os_id} {machine.os_version} on {machine.arch}"
    expected = f"{declared.name if declared else 'any system'} on {host.group.arch}"
    if machine.arch == host.group.arch and (
        not declared or declared.is_release(machine.os_id, machine.os_version)
    ):
        return passed(f"Runs {found}.", measured=found, expected=expected)
    return failed(
        f"Runs {found}, not {expected}.",
        measured=found,
        expected=expected,
        remedy="Correct `os` or `arch`.",
    )


@check(
    "host.cpus",
    "There are at least the declared CPUs",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
)
def cpus(survey: Survey) -> Iterator[Result]:
    declared = {host.name: count for host in survey.hosts if (count := host.group.spec.cpu_count)}
    return folded(
        {name: judge_cpus(count, survey.machines[name].cpus) for name, count in declared.items()}
    )


def judge_cpus(declared: int, found: int) -> Result:
    message = f"{found} CPUs, {declared} declared."
    if found >= declared:
        return passed(message, measured=found, expected=declared, unit="CPUs")
    return failed(
        message,
        measured=found,
        expected=declared,
        unit="CPUs",
        remedy="Check that SMT is on, or correct `cpus`.",
    )


@check(
    "host.memory",
    "There is at least 95% of the declared memory",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def memory(survey: Survey) -> Iterator[Result]:
    declared = {host.name: size for host in survey.hosts if (size := host.group.spec.memory)}
    return folded(
        {name: judge_memory(size, survey.machines[name].memory) for name, size in declared.items()}
    )


def judge_memory(declared: int, found: int) -> Result:
    measured = round(found / 2**30, 1)
    expected = round(declared / 2**30, 1)
    message = f"{measured:g} GiB of memory, {expected:g} declared."
    if found >= declared * USABLE_MEMORY:
        return passed(message, measured=measured, expected=expected, unit="GiB")
    return failed(
        message,
        measured=measured,
        expected=expected,
        unit="GiB",
        remedy="Look for a failed DIMM, or correct `memory`.",
    )


@check(
    "host.users",
    "Every user has the declared uid",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def users(survey: Survey) -> Iterator[Result]:
    uids = {name: user.uid for name, user in sorted(survey.cluster.spec.users.items())}
    lookup = Run(f"getent passwd -- {' '.join(uids)} | cut -d: -f1,3", seconds=60)
    hosts = [host for host in survey.hosts if uids and not survey.cluster.is_retired(host)]
    answers = survey.recorded("host.users", {host.name: lookup for host in hosts})
    return survey.judge(answers, lambda _, output: judge_users(uids, output.out))


def judge_users(uids: Mapping[str, int], listing: str) -> Result:
    found = dict(line.split(":", 1) for line in listing.splitlines())
    faults = [
        f"{name} has uid {found[name]}, not {uid}" if name in found else f"{name} does not exist"
        for name, uid in uids.items()
        if found.get(name) != str(uid)
    ]
    if faults:
        return failed(f"{'; '.join(faults[:5])}.", remedy="Run `apply`, with `users` managed.")
    return passed("Every user has the declared uid.")


@check(
    "host.clock",
    "The clock is within 2 s of the other hosts'. More is a warning, and 60 s fails",
    needs=Needs.SIBLINGS,
    harm=Harm.BREAKS_JOBS,
)
def clock(survey: Survey) -> Iterator[Result]:
    def gather() -> dict[str, tuple[float, float]]:
        asked = survey.round({host.name: [Clock()] for host in survey.hosts})
        return {
            h: (own[Clock()] - own.received, own[Clock()] - own.sent)
            for h, own in asked.answers.items()
        }

    if len(survey.cluster.hosts) > 1:
        yield from judge_clocks(
            survey.evidence.keep("host.clock", dict[str, tuple[float, float]], gather)
        )


def judge_clocks(offsets: Mapping[str, tuple[float, float]]) -> Iterator[Result]:
    """Each host's offset from this machine lies between two bounds, so a slow connection is never
    taken for skew.
    """
    # This machine breaks a tie, and is all that there is to compare a single host with.
    voters = [*offsets.values(), *([(0.0, 0.0)] if len(offsets) < 3 else [])]
    earliest = median_low(low for low, _ in voters)
    latest = median_high(high for _, high in voters)
    if len(offsets) == 1:
        earliest = latest = 0
    results = {}
    for host, (low, high) in offsets.items():
        skew = round(max(low - latest, earliest - high, 0))
        message = (
            f"The clock is {skew} s or more {'ahead of' if low > latest else 'behind'} the others."
        )
        remedy = "Look at `chronyc tracking`. munge refuses credentials from 300 s of skew."
        results[host] = (
            finding(
                "fail" if skew >= _SKEW_FAILS else "warn",
                message,
                measured=skew,
                expected=0,
                unit="s",
                remedy=remedy,
            )
            if skew >= _SKEW_WARNS
            else passed("The clocks agree.")
        )
    return folded(results)
