"""A host that is deleted from the file is retired from what the history knows of it.

It loses its users and the scheduler, with the munge key. If that cannot be done, the key changes.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from pydantic import ValidationError

from hpcdeploy.agent.probe.system import ReadFiles
from hpcdeploy.base import hostlist
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.components import all_components, desired_state
from hpcdeploy.deploy import history, identity
from hpcdeploy.deploy.changes import RETIRE, Plan, ResourceChange, planned
from hpcdeploy.deploy.history import Entry, PastRun
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.deploy.rollback import as_reached_today
from hpcdeploy.remote.ask import Answers, Unknown, ask, run_on
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state.parts import Part
from hpcdeploy.state.progress import Progress

# Besides the scheduler's.
_GIVE_ACCESS = ("users", "directory", "admin_logins", "expiry")
_BOOT = ReadFiles("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Retirement:
    changes: list[tuple[str, ResourceChange]]
    problems: list[Problem]


@dataclass(frozen=True)
class _Departure:
    """Hosts that the same file was the last to have."""

    cluster: Cluster
    # For those that can be retired.
    plan: Plan | None
    # Those that cannot: they are out of reach, or another machine answers.
    lost: list[str]


def review(cluster: Cluster, plan: Plan, runs: Sequence[PastRun]) -> Plan:
    """For a plan of the whole cluster."""
    if not _sections(cluster):
        return plan
    departures = list(_departures(cluster, runs))
    reached = [host for own in departures for host in _due(own)]
    lost = [host for own in departures for host in own.lost]
    plan = replace(plan, departed=tuple(sorted([*reached, *lost], key=natural)), lost=tuple(lost))
    if reached:
        plan = plan.asking(f"takes users and the scheduler from {fold(reached)}")
    if lost:
        cause = f"{fold(lost)} is gone from the file and cannot be retired"
        if setup_of(cluster).shared_key(cluster):
            return plan.asking(f"changes the munge key, as {cause}")
        return plan.asking(f"leaves users' accounts in place, as {cause}")
    return plan


def retire(
    cluster: Cluster, plan: Plan, progress: Progress, before_each: Callable[[], None]
) -> Retirement:
    """Comes after the rollout, which has waited for the hosts' jobs."""
    from hpcdeploy.deploy.stages import Stages

    departed = plan.departed or ()
    done: set[str] = set()
    problems: list[Problem] = []
    departures = list(_departures(cluster, history.past_runs(cluster)))
    for departure in departures:
        if departure.plan:
            changes = planned(departure.plan)
            busy = {host for host, change in changes if change.drains or change.jobs}
            pending = tuple(item for item in departure.plan.pending if item.part.host not in busy)
            own = replace(departure.plan, pending=pending)
            stages = Stages(departure.cluster, own, progress, before_each)
            stages.run(lambda _: True)
            problems += stages.problems()
            done |= own.read - busy - stages.unfinished(own.read)
    lost = {host for departure in departures for host in departure.lost}
    # The admin has agreed to a new key only for those that the plan found lost.
    if agreed := lost.intersection(plan.lost):
        failures = _change_the_key(cluster, progress, before_each)
        problems += failures or [_still_has_accounts(agreed)]
        done |= set() if failures else agreed
    if left := set(departed) - done:
        message = f"{fold(left)} is gone from the file, and is not retired yet."
        problems.append(Problem("blocked", message, "Apply again, once it has left the scheduler."))
    statuses = [(host, replace(RETIRE, status="done")) for host in departed if host in done]
    statuses += [(host, replace(RETIRE, status="blocked")) for host in sorted(left)]
    return Retirement(statuses, problems)


def _still_has_accounts(hosts: Collection[str]) -> Problem:
    message = f"{fold(hosts)} may still have users' accounts and keys."
    remedy = "Reinstall it, or put it back in the file with `roles: []` and apply."
    return Problem("not-retired", message, remedy, "warning")


def _change_the_key(
    cluster: Cluster, progress: Progress, before_each: Callable[[], None]
) -> list[Problem]:
    from hpcdeploy.deploy.stages import Stages

    if not (key := setup_of(cluster).shared_key(cluster)) or not cluster.controller:
        return []
    installing, new_key = key
    members = cluster.with_role("controller", "login", "compute")
    if not all(host.manages("scheduler") for host in members):
        message = "The munge key cannot be changed, as `scheduler` is not managed on all hosts."
        return [Problem("key", message, "Manage it on all of them, and apply again.")]
    try:
        run_on(cluster, cluster.controller.name, new_key)
    except Unknown as error:
        message = f"{cluster.controller.name} made no new key: {error}."
        raise Failure(Problem("key", message, "Mend that, and apply again.")) from None
    # All in one stage, so that the hosts change keys within a second or two of each other.
    wanted = desired_state(cluster, {}, members, [installing])
    plan = make_plan(cluster, [replace(part, stage="controller") for part in wanted], members, ())
    stages = Stages(cluster, plan, progress, before_each)
    stages.run(lambda _: True)
    # A node that was missed gets the key from the next `apply`.
    return stages.problems()


def _sections(cluster: Cluster) -> frozenset[str]:
    """A file that leaves a section alone does so on the hosts that it lacks, too."""
    given = {"users", "scheduler"} if cluster.spec.scheduler else {"users"}
    return frozenset(s for group in cluster.groups.values() for s in group.manage if s in given)


def _due(departure: _Departure) -> set[str]:
    return {item.part.host for item in departure.plan.pending} if departure.plan else set()


def _departures(cluster: Cluster, runs: Sequence[PastRun]) -> Iterator[_Departure]:
    settled = max((index for index, run in enumerate(runs) if run.entry.all_retired), default=0)
    seen = set(cluster.hosts)
    texts = {cluster.document.text}
    for run in reversed(runs[settled:]):
        if not run.gist or run.gist.file in texts:
            continue
        texts.add(run.gist.file)
        if not (then := _cluster_of(cluster, run.gist.file)):
            continue
        gone = [name for name in then.hosts if name not in seen]
        seen.update(gone)
        changed = _ever_changed(gone, [past.entry for past in runs])
        if hosts := [name for name in changed if _may_have_access(cluster, then, name, run.entry)]:
            yield _look(cluster, then, hosts)


def _cluster_of(today: Cluster, text: str) -> Cluster | None:
    with contextlib.suppress(BadInput, ValidationError):
        return as_reached_today(text, today)
    return None


def _ever_changed(hosts: list[str], entries: Sequence[Entry]) -> list[str]:
    """A host whose name was mistyped got nothing."""
    if not hosts or any(entry.changes and entry.hosts is None for entry in entries):
        return hosts
    lists = {entry.hosts for entry in entries if entry.hosts}
    changed = {name for listed in lists for name in hostlist.expand(listed)}
    return [name for name in hosts if name in changed]


def _may_have_access(today: Cluster, then: Cluster, name: str, last: Entry) -> bool:
    host = then.hosts[name]
    if then.is_retired(host) and last.status == "done" and last.all_retired:
        return False
    return bool(_sections(today) & host.group.manage)


def _look(today: Cluster, then: Cluster, hosts: list[str]) -> _Departure:
    asked = ask(then, {name: [_BOOT, *identity.questions(then)] for name in hosts})
    # A machine that the file has under a new name must keep all that it has.
    addresses = {address for host in today.hosts.values() for address in host.addresses.values()}
    managed = [name for name, host in today.hosts.items() if host.group.manage]
    boots = set(map(_boot, ask(today, {name: [_BOOT] for name in managed}).answers.values()))
    ours: list[str] = []
    lost: list[str] = []
    for name in hosts:
        answers = asked.answers.get(name)
        if answers and _boot(answers) and _boot(answers) in boots:
            continue
        has_moved = not addresses.isdisjoint(then.hosts[name].addresses.values())
        (ours if answers and not has_moved and _is_member(then, answers) else lost).append(name)
    if not ours:
        return _Departure(then, None, lost)
    # The last installed is the first to go.
    parts = [
        Part(name, component.name, component.section, "base", ())
        for component in reversed(list(all_components()))
        if component.scheduler or component.name in _GIVE_ACCESS
        for name in ours
        if component.section in _sections(today) & then.hosts[name].group.manage
    ]
    plan = make_plan(then, parts, then.select(ours), ())
    if plan.refusals:
        return _Departure(then, None, [*lost, *ours])
    return _Departure(then, plan, [*lost, *(name for name in ours if name not in plan.read)])


def _boot(answers: Answers) -> str:
    with contextlib.suppress(Unknown):
        return "".join(answers[_BOOT].values())
    return ""


def _is_member(cluster: Cluster, answers: Answers) -> bool:
    with contextlib.suppress(Unknown):
        return bool(identity.own_records(cluster, answers))
    return False
