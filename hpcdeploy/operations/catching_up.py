"""`node resume` gives a node the changes that it has missed."""

from collections.abc import Collection
from functools import partial

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.deploy import history
from hpcdeploy.deploy.changes import Plan, consequences, planned
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.operations.changing import ApplyResult, ChangeOptions, ChangeRun
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan import wanted
from hpcdeploy.spec.cluster import Cluster


def catch_up(
    result: Outcome, listener: Listener, cluster: Cluster, names: Collection[str]
) -> set[str]:
    """Gives those that are still behind. It applies only what the other hosts already have."""
    applied = ApplyResult()
    with applied.catching():
        state = wanted(cluster, listener, write_locks=False)
        with ChangeRun(applied, listener, cluster, "node resume", ChangeOptions(wait="1s")) as run:
            if run.lock:
                _require_applied(cluster, state, names)
                run.require_reviewed = partial(_require_harmless, names)
                run.make(cluster, state.parts, cluster.select(list(names)), state)
    result.add(applied.problems)
    behind = set(names).difference(applied.caught_up)
    if silent := behind.intersection(applied.unread):
        message = f"{fold(silent)} has missed an apply, and cannot be read."
        result.add([Problem("behind", message, "Run `node resume` again when it is up.")])
    elif behind and applied.ok:
        result.add([_needs_apply(behind, "could not catch up")])
    elif behind:
        result.fail(1)
    return behind


def _require_applied(cluster: Cluster, state: Snapshot, names: Collection[str]) -> None:
    for entry in reversed(history.entries(cluster, [])):
        if entry.state not in (None, state.digest):
            break
        if entry.complete:
            return
    raise Failure(_needs_apply(names, "this file is not the one that the cluster has"))


def _require_harmless(names: Collection[str], plan: Plan) -> None:
    """What only these hosts would lose has not been agreed to."""
    changes = [change for _, change in planned(plan)]
    reboots = any(change.cost == "reboot" for change in changes)
    # What becomes of a removed user's jobs was agreed to for the whole cluster.
    agreed = {
        change.consequence
        for change in changes
        if (change.action, change.resource.kind) == ("remove", "user")
    }
    if deeds := [one for one in consequences(plan) if one not in agreed] + ["reboots it"] * reboots:
        raise Failure(_needs_apply(names, f"catching up {deeds[0]}"))


def _needs_apply(names: Collection[str], why: str) -> Problem:
    message = f"{fold(names)} has missed an apply, and {why}."
    return Problem("behind", message, "Run `apply`, and then `node resume` again.")
