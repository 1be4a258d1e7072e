"""Hosts match their description."""

from collections.abc import Iterator

from hpcdeploy.checks.result import Result, folded
from hpcdeploy.checks.survey import Survey, unanswered
from hpcdeploy.probe.command import Output, Run
from hpcdeploy.probe.system import Machine, ReadAccount
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.schedulers.slurm_conf import USABLE_MEMORY
from hpcdeploy.spec.cluster import Host


def reachable(survey: Survey) -> Iterator[Result]:
    remedy = "Check that the host is up and that ssh reaches it."
    results = {host.name: Result("host.reachable", "pass", (), "Reachable.") for host in survey.hosts}
    for name, why in survey.unreachable.items():
        results[name] = Result("host.reachable", "fail", (), f"Not reachable: {why.rstrip('.')}.", remedy=remedy)
    return folded(results)


def system(survey: Survey) -> Iterator[Result]:
    return folded({host.name: judge_system(host, survey.machines[host.name]) for host in survey.hosts})


def judge_system(host: Host, machine: Machine) -> Result:
    declared, found = host.group.system, f"{machine.os_id} {machine.os_version} on {machine.arch}"
    expected = f"{declared.name if declared else 'any system'} on {host.group.arch}"
    if machine.arch == host.group.arch and (not declared or declared.is_release(machine.os_id, machine.os_version)):
        return Result("host.os", "pass", (), f"Runs {found}.", found, expected)
    return Result(
        "host.os", "fail", (), f"Runs {found}, not {expected}.", found, expected, remedy="Correct `os` or `arch`."
    )


def cpus(survey: Survey) -> Iterator[Result]:
    declared = {host.name: count for host in survey.hosts if (count := host.group.spec.cpu_count)}
    return folded({name: judge_cpus(count, survey.machines[name].cpus) for name, count in declared.items()})


def judge_cpus(declared: int, found: int) -> Result:
    message = f"{found} CPUs, {declared} declared."
    if found >= declared:
        return Result("host.cpus", "pass", (), message, found, declared, "CPUs")
    return Result("host.cpus", "fail", (), message, found, declared, "CPUs", "Check that SMT is on, or correct `cpus`.")


def memory(survey: Survey) -> Iterator[Result]:
    declared = {host.name: size for host in survey.hosts if (size := host.group.spec.memory)}
    return folded({name: judge_memory(size, survey.machines[name].memory) for name, size in declared.items()})


def judge_memory(declared: int, found: int) -> Result:
    measured, expected = round(found / 2**30, 1), round(declared / 2**30, 1)
    message = f"{measured:g} GiB of memory, {expected:g} declared."
    if found >= declared * USABLE_MEMORY:
        return Result("host.memory", "pass", (), message, measured, expected, "GiB")
    return Result(
        "host.memory", "fail", (), message, measured, expected, "GiB", "Look for a failed DIMM, or correct `memory`."
    )


def users(survey: Survey) -> Iterator[Result]:
    wanted = [ReadAccount(name, u.uid, u.gid or u.uid) for name, u in sorted(survey.cluster.spec.users.items())]
    results = {}
    for host, answers in survey.ask_many({host.name: wanted for host in survey.hosts if wanted}).items():
        faults = []
        for user, state in zip(wanted, answers, strict=True):
            if isinstance(state, Unknown):
                faults.append(f"{user.name} cannot be looked up ({state})")
            elif not state.account:
                faults.append(f"{user.name} does not exist")
            elif state.account.uid != user.uid:
                faults.append(f"{user.name} has uid {state.account.uid}, not {user.uid}")
        results[host] = (
            Result("host.users", "fail", (), f"{'; '.join(faults[:5])}.", remedy="Run `apply`, with `users` managed.")
            if faults
            else Result("host.users", "pass", (), "Every user has the declared uid.")
        )
    return folded(results)


def mounts(survey: Survey) -> Iterator[Result]:
    for _, store in sorted(survey.cluster.spec.storage.items()):
        # `cd` first, which makes an automounter mount it.
        question = Run(f"cd {store.path}; stat -f . >/dev/null; findmnt -n -o TARGET -T . | tail -n 1")
        hosts = [host for host in survey.among(survey.cluster.select(store.nodes)) if host.name != store.server]
        answers = survey.ask({host.name: question for host in hosts})
        yield from folded({host: judge_mount(store.path, answer) for host, answer in answers.items()})


def judge_mount(path: str, answer: Output | Unknown) -> Result:
    if isinstance(answer, Unknown):
        return unanswered("storage.mounted", Unknown(f"{path}: {answer}"))
    if answer.code:
        return Result("storage.mounted", "fail", (), f"{path} is missing or cannot be entered.", remedy="Mount it.")
    if answer.out.strip() == "/":
        remedy = "Mount it, unless this host is the one that serves it."
        return Result("storage.mounted", "warn", (), f"{path} lies on the host's root file system.", remedy=remedy)
    return Result("storage.mounted", "pass", (), f"{path} is mounted.")
