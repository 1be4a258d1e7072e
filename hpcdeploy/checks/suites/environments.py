"""Each environment loads, imports and computes on each of its hosts, for an ordinary user."""

import shlex
from collections.abc import Iterator
from functools import partial

from hpcdeploy.agent.health.result import Result, failed, passed, skipped, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.install_environment import FILES, MARKER
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.checks.engine.idle import idle
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, has_gpus, reason
from hpcdeploy.components import environments
from hpcdeploy.envs import smoke
from hpcdeploy.envs.request import request
from hpcdeploy.spec.cluster import Host

_UNLISTED = "unlisted"


@check(
    "env.smoke",
    "The environment loads and computes on each host, on its GPU if it is for CUDA",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def smoke_tests(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    for name in sorted(cluster.spec.environments):
        hosts = survey.among(cluster.environment_hosts(name))
        taken = taken_hosts(survey)
        programs = smoke.programs(cluster, name)
        for_cuda = bool(request(cluster, name).targets[0].cuda_families)
        questions = {}
        for host in (host for host in hosts if host.name not in taken):
            device = "cuda" if for_cuda and host.group.spec.gpus else "cpu"
            # With only the import test, an environment need not have a Python.
            lines = (
                ['[ -e "$CONDA_PREFIX/bin/python" ] || { echo "loads, and has no Python"; exit; }']
                if len(programs) == 1
                else []
            )
            lines += [
                f'"$CONDA_PREFIX/bin/python" -c {shlex.quote(program)} {device}'
                for program in programs
            ]
            questions[host.name] = survey.as_user(host, "\n".join(lines), 300, name)
        yield from survey.judge(
            survey.recorded(f"env.smoke {name}", questions), partial(judge_smoke, name)
        )
        yield from skipped({host.name: taken[host.name] for host in hosts if host.name in taken})


@check(
    "env.unchanged",
    "The environment has the packages and the files that it was installed with. A file that was "
    "written later is a warning",
    needs=Needs.CLUSTER,
    harm=Harm.UNSURE,
)
def unchanged(survey: Survey) -> Iterator[Result]:
    """On one host of each that share the prefix, since it looks at every file."""
    cluster = survey.cluster
    for name in sorted(cluster.spec.environments):
        if not survey.evidence.can_give(key := f"env.unchanged {name}"):
            continue
        hosts = survey.among(cluster.environment_hosts(name))
        one_each = {
            cluster.storage_of(host, cluster.prefix) or host.name: host for host in reversed(hosts)
        }
        folder = f"{cluster.prefix}/envs/{name}/current"
        edited = (
            f"find -H {folder} -name __pycache__ -prune -o -type f -newer {folder}/{MARKER} -print"
        )
        script = (
            f"[ -e {folder} ] || exit 3\n(\n{environments.unchanged(name, folder)})\n"
            f"{edited} | head -n 3\n"
            f"[ -e {folder}/{FILES} ] || echo {_UNLISTED} >&2"
        )
        questions = {host.name: Run(script, 120) for host in one_each.values()}
        yield from survey.judge(survey.recorded(key, questions), partial(judge_unchanged, name))


def judge_unchanged(name: str, _: Host, output: Output) -> Result | None:
    if output.code == 3:
        return None
    if output.code:
        message = f"{name} has {output.out.partition(chr(10))[0] or output.gist()}."
        return failed(message, remedy="Run `apply`.")
    if files := output.out.splitlines():
        message = f"{name} has files that were written after it was installed: {', '.join(files)}."
        remedy = "Delete that version's folder, and run `apply`."
        return warned(message, remedy=remedy)
    if _UNLISTED in output.err.split():
        unseen = "An earlier release installed it, so a deleted file would not show."
        return passed(f"{name} has its packages. {unseen}")
    return passed(f"{name} is as it was installed.")


def taken_hosts(survey: Survey) -> dict[str, str]:
    """The hosts that software is not to be tried on, with the reason."""
    return survey.evidence.keep(
        "env.taken", dict[str, str], lambda: idle(survey, survey.hosts).taken
    )


def reinstalling(host: Host, folder: str) -> str:
    driver = "If gpu.driver fails too, start there. " if has_gpus(host) else ""
    return f"{driver}Run `apply`. If that changes nothing, delete {folder} under the prefix first."


def judge_smoke(name: str, host: Host, output: Output) -> Result:
    if not output.code and output.out.strip():
        return passed(f"{name}: {output.out.strip().splitlines()[-1]}.")
    remedy = reinstalling(host, f"envs/{name}")
    return failed(f"{name} does not work: {reason(output)}.", remedy=remedy)
