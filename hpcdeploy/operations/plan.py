"""plan: what differs between the file and the hosts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import absent, departures, history, packages, releases, support, undoing
from hpcdeploy.deploy.changes import Plan, consequences, planned
from hpcdeploy.deploy.plan import make_plan
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.envs import locks
from hpcdeploy.maintenance import away
from hpcdeploy.operations import saved_plan
from hpcdeploy.operations.changes import Change, count, folded
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan_markdown import markdown
from hpcdeploy.operations.selection import choices, selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models.base import SECTIONS
from hpcdeploy.state.parts import Part


@dataclass(frozen=True)
class PlanRequest:
    source: Source
    limit: str | None = None
    adopt: Sequence[str] = ()
    exit_code: bool = False
    output: Path | None = None
    markdown: bool = False


@dataclass
class PlanResult(Outcome):
    changes: list[Change] = field(default_factory=list)
    consequences: list[str] = field(default_factory=list)
    # How the file differs from that of the last run.
    edits: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)
    # Those hosts, and the ones whose state cannot be read.
    unread: list[str] = field(default_factory=list)
    # Nodes that are known to be out, and cannot be read or still have their fault.
    away: list[str] = field(default_factory=list)
    # The hosts that cannot have a resource, by the resource and the reason.
    not_applicable: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class ReviewResult(PlanResult):
    saved: Path | None = None
    markdown: str | None = None


def plan(request: PlanRequest, listener: Listener) -> ReviewResult:
    result = ReviewResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        hosts = selected_hosts(cluster, request.limit)
        adopt = choices("--adopt", request.adopt, SECTIONS)
        if request.output:
            saved_plan.require_replaceable(request.output)
        state = wanted(cluster, listener, write_locks=False)
        made = look(result, listener, cluster, state.parts, hosts, adopt, state)
        result.changes = folded(planned(made))
        result.add(_behind(made))
        if request.output and made.refusals:
            raise BadInput(*made.refusals)
        # What needs --adopt can still be shown.
        result.warn(problem for problem in made.refusals if problem.code == "adopt")
        if refusals := [problem for problem in made.refusals if problem.code != "adopt"]:
            raise BadInput(*refusals)
        if request.output or request.markdown:
            for_review = saved_plan.of(cluster, state, made, request.limit, adopt)
            result.changes = for_review.changes
            if request.markdown:
                result.markdown = markdown(for_review)
            if request.output:
                saved_plan.write(for_review, request.output)
                result.saved = request.output
        if result.changes and request.exit_code:
            result.fail(3)
    return result


def _behind(made: Plan) -> Iterator[Problem]:
    yield from away.access_stays(
        away.keeping_access(made.overview.records) & made.away & made.excluded
    )
    records = made.overview.records
    if back := [name for name in records.keys() & made.read if records[name].must_catch_up]:
        message = f"{fold(back)} has missed an apply, and takes no job until it has caught up."
        yield Problem("behind", message, "Run `apply`.", "warning")


def wanted(cluster: Cluster, listener: Listener, write_locks: bool) -> Snapshot:
    if problems := [*support.unsupported(cluster), *support.unknown_systems(cluster)]:
        raise BadInput(*problems)
    locked = locks.for_use(cluster, locks.deployed(cluster), listener.say, write_locks)
    parts = partial(desired_state, cluster, locked, cluster.hosts.values(), None)
    return Snapshot(cluster.document.text, parts(), parts)


def look(
    result: PlanResult,
    listener: Listener,
    cluster: Cluster,
    parts: Sequence[Part],
    hosts: Sequence[Host],
    adopt: Collection[str] = (),
    state: Snapshot | None = None,
) -> Plan:
    """`state` is that of today's file, if the parts come from there."""
    listener.doing(f"Reading {count(len(hosts), 'host')}")
    is_whole = bool(state and cluster.spec.become) and len(hosts) == len(cluster.hosts)
    about_history = history.questions(cluster) if is_whole else {}
    made = make_plan(cluster, parts, hosts, adopt, lambda host: about_history.get(host, ()))
    if (closing := made.closing) and state and state.keeping:
        made = make_plan(cluster, state.keeping(closing), hosts, adopt)
        remedy = "The first `apply` after its jobs have ended removes it."
        for name in closing:
            message = (
                f"The partition {name} is not in the file but still has jobs, so it stays, closed."
            )
            made = made.noting(Problem("closing", message, remedy, "warning"))
    if all(problem.code == "adopt" for problem in made.refusals):
        if cluster.connection == "lab" and (made.pending or made.releases.upgrade):
            from hpcdeploy.lab.repository import stock

            stock(cluster, (item.part for item in made.pending), listener.say)
        made = packages.rehearse(cluster, made, adopt)
        made = releases.rehearse(cluster, made)
        if made.pending or (is_whole and made.read):
            runs = history.past_runs(cluster, made.looked)
            made = undoing.review(cluster, made, state, runs)
            made = absent.review(cluster, made, {host.name for host in hosts}, state, runs)
            if is_whole and runs:
                made = departures.review(cluster, made, runs)
    result.consequences = consequences(made)
    result.edits = list(made.summary)
    result.unreachable = list(made.unreachable)
    result.unread = sorted(made.excluded & {host.name for host in hosts}, key=natural)
    result.away = sorted(made.away, key=natural)
    result.not_applicable = dict(made.not_applicable)
    result.add(made.problems)
    return made
