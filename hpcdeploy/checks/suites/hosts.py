"""Hosts match their description."""

from collections.abc import Iterator, Mapping
from statistics import median_high, median_low

from hpcdeploy.agent.health import disks
from hpcdeploy.agent.health.result import Result, folded
from hpcdeploy.agent.probe.clock import Clock
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.components.health import local_folders
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.hosts import USABLE_MEMORY

_SKEW_WARNS, _SKEW_FAILS = 2, 60


@check("host.os")
def system(survey: Survey) -> Iterator[Result]:
    return folded(
        {host.name: judge_system(host, survey.machines[host.name]) for host in survey.hosts}
    )


def judge_system(host: Host, machine: Machine) -> Result:
    declared, found = host.group.system, f"{machine.os_id} {machine.os_version} on {machine.arch}"
    expected = f"{declared.name if declared else 'any system'} on {host.group.arch}"
    if machine.arch == host.group.arch and (
        not declared or declared.is_release(machine.os_id, machine.os_version)
    ):
        return Result("host.os", "pass", (), f"Runs {found}.", found, expected)
    return Result(
        "host.os",
        "fail",
        (),
        f"Runs {found}, not {expected}.",
        found,
        expected,
        remedy="Correct `os` or `arch`.",
    )


@check("host.cpus")
def cpus(survey: Survey) -> Iterator[Result]:
    declared = {host.name: count for host in survey.hosts if (count := host.group.spec.cpu_count)}
    return folded(
        {name: judge_cpus(count, survey.machines[name].cpus) for name, count in declared.items()}
    )


def judge_cpus(declared: int, found: int) -> Result:
    message = f"{found} CPUs, {declared} declared."
    if found >= declared:
        return Result("host.cpus", "pass", (), message, found, declared, "CPUs")
    return Result(
        "host.cpus",
        "fail",
        (),
        message,
        found,
        declared,
        "CPUs",
        "Check that SMT is on, or correct `cpus`.",
    )


@check("host.memory")
def memory(survey: Survey) -> Iterator[Result]:
    declared = {host.name: size for host in survey.hosts if (size := host.group.spec.memory)}
    return folded(
        {name: judge_memory(size, survey.machines[name].memory) for name, size in declared.items()}
    )


def judge_memory(declared: int, found: int) -> Result:
    measured, expected = round(found / 2**30, 1), round(declared / 2**30, 1)
    message = f"{measured:g} GiB of memory, {expected:g} declared."
    if found >= declared * USABLE_MEMORY:
        return Result("host.memory", "pass", (), message, measured, expected, "GiB")
    return Result(
        "host.memory",
        "fail",
        (),
        message,
        measured,
        expected,
        "GiB",
        "Look for a failed DIMM, or correct `memory`.",
    )


@check("host.disk")
def disk(survey: Survey) -> Iterator[Result]:
    questions = {host.name: disks.space(local_folders(host)) for host in survey.hosts}
    if survey.evidence.can_give("host.disk"):
        answers = survey.recorded("host.disk", questions)
        yield from survey.judge("host.disk", answers, lambda _, output: disks.disk(output))


@check("host.users")
def users(survey: Survey) -> Iterator[Result]:
    uids = {name: user.uid for name, user in sorted(survey.cluster.spec.users.items())}
    lookup = Run(f"getent passwd -- {' '.join(uids)} | cut -d: -f1,3", seconds=60)
    hosts = [host for host in survey.hosts if uids and not survey.cluster.is_retired(host)]
    answers = survey.recorded("host.users", {host.name: lookup for host in hosts})
    return survey.judge("host.users", answers, lambda _, output: judge_users(uids, output.out))


def judge_users(uids: Mapping[str, int], listing: str) -> Result:
    found = dict(line.split(":", 1) for line in listing.splitlines())
    faults = [
        f"{name} has uid {found[name]}, not {uid}" if name in found else f"{name} does not exist"
        for name, uid in uids.items()
        if found.get(name) != str(uid)
    ]
    if faults:
        return Result(
            "host.users",
            "fail",
            (),
            f"{'; '.join(faults[:5])}.",
            remedy="Run `apply`, with `users` managed.",
        )
    return Result("host.users", "pass", (), "Every user has the declared uid.")


@check("host.clock")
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
    earliest, latest = median_low(low for low, _ in voters), median_high(high for _, high in voters)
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
            Result(
                "host.clock",
                "fail" if skew >= _SKEW_FAILS else "warn",
                (),
                message,
                skew,
                0,
                "s",
                remedy,
            )
            if skew >= _SKEW_WARNS
            else Result("host.clock", "pass", (), "The clocks agree.")
        )
    return folded(results)
