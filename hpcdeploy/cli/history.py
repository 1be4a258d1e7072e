"""history and rollback."""

import shlex
from dataclasses import replace

from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.cli import changing
from hpcdeploy.cli.changing import Flags, Run
from hpcdeploy.cli.selection import selected_hosts
from hpcdeploy.cli.source import Source
from hpcdeploy.deploy import history as stored
from hpcdeploy.deploy.history import Entry
from hpcdeploy.deploy.rollback import earlier, target
from hpcdeploy.spec import loader
from hpcdeploy.spec.cluster import Cluster

_CHANGES_SHOWN = 3


def history(report: Report, source: Source, show: int | None) -> None:
    report.fields |= {"entries": [], "file": None}
    cluster = source.load(report)
    entries = _entries(report, cluster)
    report.fields["entries"] = [entry.model_dump(exclude={"format"}) for entry in entries]
    if show is None:
        report.print("\n".join(map(_line, entries)) or "No run has changed this cluster yet.")
    else:
        report.fields["file"] = stored.state_of(cluster, target(entries, show)).file
        report.print(report.fields["file"].removesuffix("\n"))


def _entries(report: Report, cluster: Cluster) -> list[Entry]:
    selected_hosts(cluster, None)
    problems: list[Problem] = []
    entries = stored.entries(cluster, problems)
    report.add(problems)
    return entries


def _line(entry: Entry) -> str:
    command = f"{entry.command}{f' to {entry.restores}' * bool(entry.restores)}{f' of {entry.limit}' * bool(entry.limit)}"
    more = len(entry.changes) - _CHANGES_SHOWN
    changes = (
        ", ".join(entry.changes[:_CHANGES_SHOWN]) + f" and {more} more" * (more > 0) or "no change"
    )
    return f"{entry.id:4}  {entry.time}  {entry.status:10}  {entry.by}  {command}: {changes}"


def rollback(report: Report, source: Source, to: int | None, flags: Flags) -> None:
    report.fields |= changing.fields() | {"restores": None, "not_undone": []}
    cluster = source.load(report)
    selected_hosts(cluster, None)
    with Run(report, cluster, "rollback", flags) as run:
        then = earlier(cluster, _entries(report, cluster), to)
        report.fields |= {"restores": then.entry.id, "not_undone": then.not_undone}
        report.print(f"Going back to\n{_line(then.entry)}")
        for note in then.not_undone:
            report.print(f"Not undone: {note}.")
        try:
            loader.load(source.file, source.lab, then.stored.file)
        except BadInput as error:
            message = (
                "The checks are left out, because that cluster file no longer loads: "
                f"{error.problems[0].message}"
            )
            report.add([Problem("no-checks", message, "Run `validate` afterwards.", "warning")])
            run.flags = replace(flags, validate=False)
        hosts = list(then.cluster.hosts.values())
        run.make(then.cluster, then.parts, hosts, then.stored, restores=then.entry.id)
    if then.stored.file != cluster.document.text:
        message = f"{source.file} is as it was, so the next `apply` undoes this."
        remedy = (
            f"Mend it, or start from `hpcdeploy history {shlex.quote(str(source.file))} --show "
            f"{then.entry.id}`."
        )
        report.add([Problem("file-ahead", message, remedy, "warning")])
    run.validate(then.cluster, hosts)
