"""rollback: applies an earlier state from the history."""

import shlex
from dataclasses import dataclass, field, replace

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.deploy.rollback import earlier
from hpcdeploy.operations.changing import ApplyResult, ChangeOptions, ChangeRun
from hpcdeploy.operations.history import describe, read_entries
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.spec import loader


@dataclass(frozen=True)
class RollbackRequest:
    source: Source
    to: int | None = None
    options: ChangeOptions = field(default_factory=ChangeOptions)


@dataclass
class RollbackResult(ApplyResult):
    restores: int | None = None
    not_undone: list[str] = field(default_factory=list)


def rollback(request: RollbackRequest, listener: Listener) -> RollbackResult:
    result = RollbackResult()
    source = request.source
    with result.catching():
        cluster = source.load(result, listener)
        selected_hosts(cluster, None)
        with ChangeRun(result, listener, cluster, "rollback", request.options) as run:
            then = earlier(cluster, read_entries(result, cluster), request.to)
            result.restores = then.entry.id
            result.not_undone = then.not_undone
            listener.say(f"Going back to this entry of the history:\n{describe(then.entry)}")
            for note in then.not_undone:
                listener.say(f"Not undone: {note}.")
            if problem := _no_longer_loads(source, then.stored.file):
                result.add([problem])
                run.options = replace(run.options, validate=False)
            hosts = list(then.cluster.hosts.values())
            run.make(then.cluster, then.parts, hosts, then.stored, restores=then.entry.id)
        if then.stored.file != cluster.document.text:
            message = f"{source.file} is as it was, so the next `apply` undoes this."
            show = f"hpcdeploy history {shlex.quote(str(source.file))} --show {then.entry.id}"
            remedy = f"Edit it to match, or start from `{show}`."
            result.add([Problem("file-ahead", message, remedy, "warning")])
        run.validate(then.cluster, hosts)
    return result


def _no_longer_loads(source: Source, text: str) -> Problem | None:
    try:
        loader.load(source.file, source.lab, text)
    except BadInput as error:
        message = (
            "The checks are left out, because that cluster file no longer loads: "
            f"{error.problems[0].message}"
        )
        return Problem("no-checks", message, "Run `validate` afterwards.", "warning")
    return None
