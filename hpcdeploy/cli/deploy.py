"""plan and apply."""

from hpcdeploy.agent import hostlist
from hpcdeploy.agent.problems import BadInput
from hpcdeploy.agent.report import Report
from hpcdeploy.cli import changing, tables
from hpcdeploy.cli.changing import Flags, Run, extent, record
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.selection import choices, selected_hosts
from hpcdeploy.cli.source import Source
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import support
from hpcdeploy.deploy.changes import planned
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.envs import locks
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.models.base import SECTIONS
from hpcdeploy.state.parts import Part


def plan(
    report: Report, source: Source, limit: str | None, adopt: list[str], exit_code: bool
) -> None:
    report.fields |= {"changes": [], "consequences": [], "unreachable": []}
    cluster = source.load(report)
    selected, sections = selected_hosts(cluster, limit), choices("--adopt", adopt, SECTIONS)
    parts = _wanted(cluster, write_locks=False)
    state = Snapshot(cluster.document.text, parts)
    made = changing.look(report, cluster, parts, selected, sections, state)
    # What needs --adopt can still be shown.
    report.warn(problem for problem in made.refusals if problem.code == "adopt")
    changes = record(report, planned(made))
    if not report.as_json:
        tables.print_changes(changes)
    for consequence in made.consequences:
        report.print(f"The plan {consequence}.")
    for what, hosts in made.not_applicable.items():
        report.print(f"Not applicable on {hostlist.fold(hosts)}: {what}.")
    if refusals := [problem for problem in made.refusals if problem.code != "adopt"]:
        raise BadInput(*refusals)
    unknown = " on the hosts that could be read" if made.excluded else ""
    report.print(
        f"{extent(changes)} to make{unknown}." if changes else f"Nothing differs{unknown}."
    )
    if changes and exit_code:
        report.fail(3)


def apply(
    report: Report, source: Source, limit: str | None, adopt: list[str], flags: Flags
) -> None:
    report.fields |= changing.fields()
    cluster = source.load(report)
    selected, sections = selected_hosts(cluster, limit), choices("--adopt", adopt, SECTIONS)
    parts = _wanted(cluster, write_locks=True)
    with Run(report, cluster, "apply", flags) as run:
        run.make(cluster, parts, selected, Snapshot(cluster.document.text, parts), sections)
    run.validate(cluster, selected)


def _wanted(cluster: Cluster, write_locks: bool) -> list[Part]:
    if problems := [*support.unsupported(cluster), *support.unknown_systems(cluster)]:
        raise BadInput(*problems)
    with Progress() as progress:
        locked = locks.for_use(cluster, locks.deployed(cluster), progress.say, write_locks)
    return desired_state(cluster, locked, cluster.hosts.values())
