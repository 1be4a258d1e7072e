"""apply: makes the hosts match the file, then checks them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.operations import bundle, saved_plan
from hpcdeploy.operations.changing import ApplyResult, ChangeOptions, ChangeRun
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan import wanted
from hpcdeploy.operations.selection import choices, selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.models.base import SECTIONS


@dataclass(frozen=True)
class ApplyRequest:
    source: Source
    limit: str | None = None
    adopt: Sequence[str] = ()
    options: ChangeOptions = field(default_factory=ChangeOptions)
    bundle: Path | None = None
    plan: Path | None = None


def apply(request: ApplyRequest, listener: Listener) -> ApplyResult:
    result = ApplyResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        if request.plan and (request.limit is not None or request.adopt):
            message = "A saved plan has its own --limit and --adopt."
            raise BadInput(Problem("usage", message, "Give them to `plan -o`.", path="--plan"))
        saved = saved_plan.read(request.plan) if request.plan else None
        hosts = selected_hosts(cluster, saved.limit if saved else request.limit)
        adopt = choices("--adopt", saved.adopt if saved else request.adopt, SECTIONS)
        if request.bundle:
            bundle.take_in(request.bundle, listener)
        state = wanted(cluster, listener, write_locks=True)
        if saved:
            saved_plan.require_same_file(saved, cluster, state)
        with ChangeRun(result, listener, cluster, "apply", request.options) as run:
            if saved:
                run.require_reviewed = partial(
                    saved_plan.require_same_changes, saved, cluster, state
                )
            run.make(cluster, state.parts, hosts, state, adopt)
        run.validate(cluster, hosts)
    return result
