"""init."""

import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path

from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.importers import writer
from hpcdeploy.importers.site import NOT_CARRIED, Site
from hpcdeploy.operations.lint import summarise
from hpcdeploy.spec import loader
from hpcdeploy.spec.models import json_schema

_MOST_ALIKE = 10


def init(
    report: Report, output: Path, slurm: Path | None, inventory: Path | None, hosts: str | None
) -> None:
    report.fields |= {"file": None, "summary": None}
    if sum(source is not None for source in (slurm, inventory, hosts)) > 1:
        message = "--from-slurm, --from-inventory and --discover each write a whole file."
        raise BadInput(Problem("usage", message, "Give one of them."))
    if os.path.lexists(output):
        raise _refusal(output, "File exists")
    files: dict[Path, str] = {}
    if site := _site(slurm, inventory, hosts):
        folder = f"{output.stem}-slurm"
        files = {output.parent / folder / name: text for name, text in site.files.items()}
        files[output] = writer.cluster_file(site, folder)
        report.add(_abridged(site.problems))
    else:
        from hpcdeploy.importers.this_machine import describe_this_machine

        files[output] = describe_this_machine()
    if not os.path.lexists(schema := output.parent / writer.SCHEMA_FILE) and schema != output:
        files[schema] = json.dumps(json_schema(), indent=2) + "\n"
    undo = _write(files)
    try:
        cluster, warnings = loader.load(output)
    except BadInput:
        undo()
        raise
    report.add(_abridged(warnings))
    report.print_problems()
    report.fields["file"] = str(output)
    report.print(f"Wrote {', '.join(map(str, sorted(files, key=lambda path: path != output)))}.")
    report.fields["summary"] = vars(summarise(cluster))
    report.print(str(summarise(cluster)))
    report.print(f"Next: hpcdeploy {'validate' if site else 'apply'} {shlex.quote(str(output))}")


def _site(slurm: Path | None, inventory: Path | None, hosts: str | None) -> Site | None:
    if slurm is not None:
        from hpcdeploy.importers.slurm import from_slurm

        return from_slurm(slurm)
    if inventory is not None:
        from hpcdeploy.importers.inventory import from_inventory

        return from_inventory(inventory)
    if hosts is not None:
        from hpcdeploy.importers.discover import discover
        from hpcdeploy.operations.listener import Listener

        with Listener() as progress:
            return discover(hosts, progress.doing)
    return None


def _abridged(problems: list[Problem]) -> list[Problem]:
    """A slip that stands on each of a thousand lines is told a few times.

    All that is left behind is told.
    """
    alike: dict[tuple[str, str], list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        apart = problem.code == NOT_CARRIED or problem.file is None
        alike.setdefault((problem.message if apart else problem.code, problem.remedy), []).append(
            problem
        )
    for same in alike.values():
        if more := len(same[_MOST_ALIKE:]):
            last = same[_MOST_ALIKE - 1]
            same[_MOST_ALIKE - 1 :] = [
                last._replace(message=f"{last.message} There are {more:,} more like it.")
            ]
    return [problem for same in alike.values() for problem in same]


def _write(files: dict[Path, str]) -> Callable[[], None]:
    """Writes all or none. A file that is there already with the same text counts as written."""
    made: list[Path] = []

    def undo() -> None:
        for path in reversed(made):
            path.rmdir() if path.is_dir() else path.unlink()

    for path, text in files.items():
        try:
            if path.is_file() and path.read_bytes() == text.encode():
                continue
            if not path.parent.exists():
                path.parent.mkdir()
                made.append(path.parent)
            with path.open("xb") as stream:
                made.append(path)
                stream.write(text.encode())
        except OSError as error:
            undo()
            raise _refusal(path, error.strerror) from None
    return undo


def _refusal(path: Path, why: str | None) -> BadInput:
    return BadInput(Problem("output", f"{why}.", "Name another file with -o.", file=str(path)))
