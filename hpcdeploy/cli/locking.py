"""lock."""

from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.source import Source
from hpcdeploy.envs import locks


def lock(report: Report, source: Source, update: bool, check: bool) -> None:
    report.fields["locks"] = []
    if update and check:
        raise BadInput(
            Problem("usage", "--update writes locks, and --check does not.", "Give one of them.")
        )
    cluster = source.load(report)
    for name in locks.names(cluster):
        outcome = locks.inspect(cluster, name)
        if not check:
            with Progress() as progress:
                outcome = locks.refresh(cluster, outcome, progress.say, update)
        report.fields["locks"].append(
            {"name": name, "file": str(outcome.path), "status": outcome.status}
        )
        if outcome.status in ("missing", "stale"):
            report.add([locks.out_of_date(cluster, outcome)])
        else:
            report.print(
                "\n".join(
                    [f"{name}: {outcome.status}", *(f"  {line}" for line in locks.moves(outcome))]
                )
            )
