"""A plan that is saved for review, and whether it is still the plan."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold, natural
from hpcdeploy.base.problems import BadInput, Problem, newer_format
from hpcdeploy.deploy.changes import Plan, consequences, planned
from hpcdeploy.deploy.hiding import hider
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.operations.changes import Change, folded
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.text import Place, read_text
from hpcdeploy.spec.typed_secrets import holds_secret
from hpcdeploy.state import words
from hpcdeploy.state.lock_hosts import admin

FORMAT = 1
_MAX_BYTES = 256 * 2**20
_PLAN_AGAIN = "Save a new plan with `plan -o`, and review that."


class _Versioned(BaseModel, defer_build=True):
    format: int


class SavedPlan(_Versioned):
    """`apply` runs nothing that is in here. It plans again, and compares."""

    cluster: str
    connection: str
    time: str
    by: str
    limit: str | None
    adopt: list[str]
    # Digests: of the cluster file, of all that the hosts are to have, and of each host's files
    # that will be overwritten. They cover what a diff does not show.
    file: str
    state: str
    overwritten: dict[str, str]
    changes: list[Change]
    consequences: list[str]
    unread: list[str]
    away: list[str]


def of(
    cluster: Cluster, state: Snapshot, made: Plan, limit: str | None, adopt: Sequence[str]
) -> SavedPlan:
    overwritten: dict[str, list[tuple[str, str]]] = {}
    for item in made.pending:
        overwritten.setdefault(item.part.host, []).extend(item.overwrites.items())
    hide = hider(cluster)
    return SavedPlan(
        format=FORMAT,
        cluster=cluster.name,
        connection=cluster.connection,
        time=timestamp(),
        by=admin(),
        limit=limit,
        adopt=list(adopt),
        file=_digest(state.file.splitlines()),
        state=state.digest,
        overwritten={host: _digest(sorted(own)) for host, own in overwritten.items() if own},
        changes=[
            replace(change, diff=_without_secrets(hide(change.diff)))
            for change in folded(planned(made))
        ],
        consequences=consequences(made),
        unread=sorted(made.excluded, key=natural),
        away=sorted(made.away, key=natural),
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _without_secrets(diff: str) -> str:
    """A diff also has what someone typed into a file on the host."""
    return "\n".join(
        f"{line[0]}(a line that may hold a secret)" if holds_secret(line) else line
        for line in diff.splitlines()
    )


def require_replaceable(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        try:
            read(path)
        except BadInput:
            problem = Place(str(path)).problem(
                "exists", "This is no saved plan, so it is not replaced.", "Give -o another name."
            )
            raise BadInput(problem) from None


def write(plan: SavedPlan, path: Path) -> None:
    effects.changing()
    path.write_text(f"{plan.model_dump_json(indent=1)}\n", encoding="utf-8")


def read(path: Path) -> SavedPlan:
    text = read_text(path, limit=_MAX_BYTES)
    try:
        if (found := _Versioned.model_validate_json(text).format) > FORMAT:
            raise BadInput(*newer_format("This plan", found, str(path)).problems)
        return SavedPlan.model_validate_json(text)
    except ValidationError:
        message = "This is no saved plan, or it is damaged."
        raise BadInput(Place(str(path)).problem("bad-plan", message, _PLAN_AGAIN)) from None


def require_same_file(saved: SavedPlan, cluster: Cluster, state: Snapshot) -> None:
    if (saved.cluster, saved.connection) != (cluster.name, cluster.connection):
        raise _stale(
            f"The plan is for {saved.cluster} (connection: {saved.connection}), "
            f"not for {cluster.name} (connection: {cluster.connection})"
        )
    if saved.file != _digest(state.file.splitlines()):
        raise _stale("The cluster file has changed since the plan was saved")
    if saved.state != state.digest:
        raise _stale(
            "A lock, a file that the cluster file names, or hpcdeploy itself has changed "
            "since the plan was saved"
        )


def require_same_changes(saved: SavedPlan, cluster: Cluster, state: Snapshot, made: Plan) -> None:
    now = of(cluster, state, made, saved.limit, saved.adopt)
    # A node that has left since is left for later, like one that had left before.
    gone = made.away & made.excluded
    if differing := {pair for pair in _by_host(saved) ^ _by_host(now) if pair[0] not in gone}:
        hosts = fold({host for host, _ in differing})
        resources = words.things(sorted({change.resource for _, change in differing}), 5)
        raise _stale(f"What {hosts} needs is no longer what the plan says: {resources}")
    if unseen := [deed for deed in now.consequences if deed not in saved.consequences]:
        raise _stale(f"The plan did not say that it {' and '.join(unseen)}")
    if unread := set(now.unread) - set(saved.unread) - gone:
        raise _stale(f"{fold(unread)} could be read when the plan was saved, and now cannot")
    if {host for host, _ in saved.overwritten.items() ^ now.overwritten.items()} - gone:
        raise _stale("A file that the plan overwrites has been edited on its host since")


def _by_host(plan: SavedPlan) -> set[tuple[str, Change]]:
    """Jobs come and go, and are waited for, so other jobs do not make it another plan."""
    drains: set[tuple[str, Change]] = set()
    changes: set[tuple[str, Change]] = set()
    for change in plan.changes:
        bare = replace(change, hosts=(), drains=(), jobs=())
        changes.update((host, bare) for host in change.hosts)
        drains.update((host, replace(bare, drains=(host,))) for host in change.drains)
    return changes | drains


def _stale(why: str) -> BadInput:
    return BadInput(Problem("stale-plan", f"{why}.", _PLAN_AGAIN))
