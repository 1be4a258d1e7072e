"""apply: makes the hosts match the file, then checks them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.operations import bundle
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


def apply(request: ApplyRequest, listener: Listener) -> ApplyResult:
    result = ApplyResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        hosts = selected_hosts(cluster, request.limit)
        adopt = choices("--adopt", request.adopt, SECTIONS)
        if request.bundle:
            bundle.take_in(request.bundle, listener)
        state = wanted(cluster, listener, write_locks=True)
        with ChangeRun(result, listener, cluster, "apply", request.options) as run:
            run.make(cluster, state.parts, hosts, state, adopt)
        run.validate(cluster, hosts)
    return result
