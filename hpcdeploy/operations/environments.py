"""env list, env show and env prune: the versions of environments that the hosts have."""

import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.environments import EnvironmentsInUse, Installed, ListEnvironments
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import natural
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.deploy import history
from hpcdeploy.deploy.lock import locked
from hpcdeploy.maintenance.drains import Drains, scheduler_host
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.remote.ask import Unknown, ask, unreachable_problems
from hpcdeploy.spec import squash
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state.resources import Command

_STATES_KEPT = 3
# A job that waits has the variables of the version that was loaded when it was submitted.
_QUEUE_DAYS = 30


@dataclass(frozen=True)
class EnvRequest:
    source: Source
    name: str | None = None
    yes: bool = False


@dataclass
class EnvVersion:
    name: str
    version: str
    installed: str
    current: bool
    # As `module load` takes it.
    module: str
    python: str
    hosts: list[str]
    packages: dict[str, str]
    # After `env prune`: why it stays. None if it was removed.
    kept: str | None = None


@dataclass
class EnvResult(Outcome):
    environments: list[EnvVersion] = field(default_factory=list)


def list_versions(request: EnvRequest, listener: Listener) -> EnvResult:
    """With a name, only its versions, and their packages."""
    result = EnvResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        found = _versions(cluster, result, request.name or "")
        result.environments = [own for own in found if request.name in (None, own.name)]
        if (
            request.name
            and not result.environments
            and request.name not in cluster.spec.environments
        ):
            message = f"No environment is named {request.name!r}."
            raise BadInput(
                Problem(
                    "unknown-reference", message, suggest(request.name, cluster.spec.environments)
                )
            )
    return result


def prune(request: EnvRequest, listener: Listener) -> EnvResult:
    result = EnvResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        problems: list[Problem] = []
        with locked(cluster, "env prune", history.pattern(cluster), problems) as lock:
            result.add(problems)
            if not lock:
                return result
            result.environments = _versions(cluster, result)
            reasons = dict(_needs(cluster, result.environments))
            for own in result.environments:
                own.kept = reasons.get(f"{own.name}/{own.version}")
            if unused := [own for own in result.environments if not own.kept]:
                if not request.yes:
                    listener.confirm(f"This deletes {', '.join(own.module for own in unused)}")
                _remove(cluster, unused)
    return result


def _writers(cluster: Cluster) -> list[Host]:
    """One host for each copy of the prefix."""
    exports = squash.exports(cluster)
    found: dict[str, Host] = {}
    for host in cluster.with_role("controller", "login", "compute"):
        if host.manages("environments"):
            storage = cluster.storage_of(host, cluster.prefix)
            export = exports.get(storage or "")
            found.setdefault(
                storage or host.name, (export and export.writer(host, "environments")) or host
            )
    return list(found.values())


def _versions(cluster: Cluster, result: Outcome, detailed: str = "") -> list[EnvVersion]:
    question = ListEnvironments(cluster.prefix, detailed)
    asked = ask(cluster, {host.name: [question] for host in _writers(cluster)})
    result.add(unreachable_problems(cluster, asked.unreachable))
    found: dict[tuple[str, str], EnvVersion] = {}
    for host in sorted(asked.answers, key=natural):
        try:
            listed = asked.answers[host][question]
        except Unknown as error:
            raise Failure(
                Problem("unknown-state", f"{host}: {error}.", "Look for a hung mount.")
            ) from None
        for own in listed:
            version = found.setdefault((own.name, own.version), _described(cluster, own))
            version.hosts.append(host)
            version.current |= own.current
    return sorted(found.values(), key=lambda own: (own.name, own.installed))


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _described(cluster: Cluster, own: Installed) -> EnvVersion:
    python = f"{cluster.prefix}/envs/{own.name}/{own.version}/bin/python"
    module = f"{own.name}-{own.version}"
    return EnvVersion(
        own.name, own.version, _stamp(own.time), own.current, module, python, [], own.packages
    )


def _needs(cluster: Cluster, versions: list[EnvVersion]) -> Iterator[tuple[str, str]]:
    """Each NAME/VERSION that has to stay, and why. The strongest reason comes last."""
    host = scheduler_host(cluster)
    if host and any(not job.nodes for job in Drains(cluster, host).jobs()):
        recent = _stamp(time.time() - _QUEUE_DAYS * 86400)
        for own, successor in pairwise(versions):
            if own.name == successor.name and successor.installed > recent:
                yield f"{own.name}/{own.version}", "a waiting job may use it"
    states = {entry.state: entry for entry in history.entries(cluster, []) if entry.complete}
    for entry in sorted(states.values(), key=lambda entry: entry.id)[-_STATES_KEPT:]:
        for part in history.state_of(cluster, entry).parts:
            for resource in part.resources:
                if isinstance(resource, Command) and resource.payload:
                    name, staging = resource.payload.folder.split("/")[-2:]
                    yield f"{name}/{staging[1:]}", f"`rollback --to {entry.id}` needs it"
    question = EnvironmentsInUse(cluster.prefix)
    asked = ask(cluster, {name: [question] for name in cluster.hosts})
    for name in cluster.hosts:
        try:
            yield from ((used, f"a process on {name} uses it") for used in asked.of(name)[question])
        except Unknown as error:
            message = f"What runs on {name} cannot be told, so nothing is deleted: {error}."
            raise Failure(
                Problem("unreachable", message, "Run it again once that answers.")
            ) from None
    for name, environment in cluster.spec.environments.items():
        yield from ((f"{name}/{version}", "`keep` names it") for version in environment.keep)
    yield from (
        (f"{own.name}/{own.version}", "its module loads it") for own in versions if own.current
    )


def _remove(cluster: Cluster, versions: list[EnvVersion]) -> None:
    scripts: dict[str, list[str]] = {}
    for own in versions:
        folder = f"envs/{own.name}/{own.version}"
        # The marker first, so that what a killed run leaves does not count as installed.
        paths = [
            f"{folder}/etc/hpcdeploy/installed",
            f"modulefiles/{own.module}.lua",
            f"activate/{own.module}",
            folder,
        ]
        for host in own.hosts:
            scripts.setdefault(host, []).append(
                shlex.join(["rm", "-rf", *(f"{cluster.prefix}/{p}" for p in paths)])
            )
    runs = {host: Run("\n".join(lines), 3600) for host, lines in scripts.items()}
    effects.changing()
    asked = ask(cluster, {host: [run] for host, run in runs.items()})
    for host, run in runs.items():
        try:
            if (done := asked.of(host)[run]).code:
                raise Unknown(done.gist())
        except Unknown as error:
            raise Failure(
                Problem("prune", f"{host}: {error}.", "Mend that, and run it again.")
            ) from None
