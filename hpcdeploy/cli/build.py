"""lock and render."""

import shutil
from pathlib import Path

from hpcdeploy.cli.describe import load
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.report import Report
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import support
from hpcdeploy.envs import locks
from hpcdeploy.problems import BadInput, Problem
from hpcdeploy.render.tree import Tree, whole_tree

_MARK = ".hpcdeploy-rendered"


def lock(report: Report, file: Path, lab: bool, update: bool, check: bool) -> None:
    report.fields["locks"] = []
    if update and check:
        raise BadInput(Problem("usage", "--update writes locks, and --check does not.", "Give one of them."))
    cluster = load(report, file, lab)
    for name in locks.names(cluster):
        outcome = locks.inspect(cluster, name)
        if not check:
            with Progress() as progress:
                outcome = locks.refresh(cluster, outcome, progress.say, update)
        report.fields["locks"].append({"name": name, "file": str(outcome.path), "status": outcome.status})
        if outcome.status in ("missing", "stale"):
            report.add([locks.out_of_date(cluster, outcome)])
        else:
            report.print("\n".join([f"{name}: {outcome.status}", *(f"  {line}" for line in locks.moves(outcome))]))


def render(report: Report, file: Path, lab: bool, output: Path) -> None:
    cluster = load(report, file, lab)
    if problems := support.unknown_systems(cluster):
        raise BadInput(*problems)
    folder = output / "ansible"
    if folder.exists() and not (folder / _MARK).exists():
        message = "It exists, and hpcdeploy did not write it."
        raise BadInput(Problem("output", message, "Name another folder with -o.", file=str(folder)))
    remedy = "The tree leaves it out, and `apply` refuses the file."
    report.warn(problem._replace(remedy=remedy) for problem in support.unsupported(cluster))
    with Progress() as progress:
        locked = locks.for_use(cluster, cluster.spec.environments, progress.say)
    files = whole_tree(cluster, desired_state(cluster, locked, cluster.hosts.values())).files
    # Afresh, so that no role of an earlier rendering stays behind.
    shutil.rmtree(folder, ignore_errors=True)
    Tree({_MARK: b"`hpcdeploy render` replaces this folder whole.\n", **files}, {}).write(folder)
    for name in locked:
        source = locks.lock_path(cluster, name)
        (output / "locks").mkdir(exist_ok=True)
        shutil.copyfile(source, output / "locks" / source.name)
    report.fields["folder"] = str(output)
    report.print(f"Wrote {output}. To run it: cd {folder} && ansible-playbook site.yml")
