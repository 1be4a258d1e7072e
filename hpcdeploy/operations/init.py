"""init: writes a cluster file, from what a site has or for this machine."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.importers import writer
from hpcdeploy.importers.added_keys import added_keys
from hpcdeploy.importers.folding import folded
from hpcdeploy.importers.site import Site
from hpcdeploy.operations.lint import Summary, summarise
from hpcdeploy.operations.listener import Listener
from hpcdeploy.spec import loader
from hpcdeploy.spec.models import json_schema


@dataclass(frozen=True)
class InitRequest:
    output: Path
    from_slurm: Path | None = None
    from_inventory: Path | None = None
    discover: str | None = None
    # Picks one of an inventory's clusters.
    limit: str | None = None
    # Whether the hosts to discover are those of the lab in the output's folder.
    lab: bool = False

    @property
    def sources(self) -> int:
        return sum(one is not None for one in (self.from_slurm, self.from_inventory, self.discover))


@dataclass
class InitResult(Outcome):
    file: Path | None = None
    files: list[Path] = field(default_factory=list)
    summary: Summary | None = None
    # What the file says and its source did not.
    guesses: list[str] = field(default_factory=list)


def init(request: InitRequest, listener: Listener) -> InitResult:
    result = InitResult()
    with result.catching():
        output = request.output
        _refuse_bad_flags(request)
        site = _site(request, listener)
        files = _files(output, site, result)
        if not os.path.lexists(schema := output.parent / writer.SCHEMA_FILE) and schema != output:
            files[schema] = json.dumps(json_schema(), indent=2) + "\n"
        undo = _write(files)
        try:
            cluster, warnings = loader.load(output)
        except BadInput:
            undo()
            raise
        if site and site.slurm_source:
            result.add(list(added_keys(site.slurm_source, cluster)))
        result.add(folded(warnings, {}))
        listener.warn(result.problems)
        result.file = output
        result.files = sorted(files, key=lambda path: path != output)
        result.summary = summarise(cluster)
    return result


def _refuse_bad_flags(request: InitRequest) -> None:
    if request.sources > 1:
        message = "--from-slurm, --from-inventory and --discover each write a whole file."
        raise BadInput(Problem("usage", message, "Give one of them."))
    if request.limit is not None and request.from_inventory is None:
        message = "--limit picks one of an inventory's clusters."
        raise BadInput(Problem("usage", message, "Use it with --from-inventory."))
    if request.lab and request.discover is None:
        message = "--lab says where the hosts to discover are."
        raise BadInput(Problem("usage", message, "Use it with --discover."))
    if os.path.lexists(request.output):
        raise _refusal(request.output, "File exists")


def _files(output: Path, site: Site | None, result: InitResult) -> dict[Path, str]:
    if not site:
        from hpcdeploy.importers.this_machine import describe_this_machine

        return {output: describe_this_machine()}
    writer.add_safe_defaults(site)
    folder = f"{output.stem}-slurm"
    files = {output.parent / folder / name: text for name, text in site.files.items()}
    files[output] = writer.cluster_file(site, folder)
    result.add(folded(site.problems, site.subjects))
    result.guesses = site.guesses
    return files


def _site(request: InitRequest, listener: Listener) -> Site | None:
    if request.from_slurm is not None:
        from hpcdeploy.importers.slurm import from_slurm

        return from_slurm(request.from_slurm)
    if request.from_inventory is not None:
        from hpcdeploy.importers.inventory import from_inventory

        return from_inventory(request.from_inventory, request.limit)
    if request.discover is not None:
        from hpcdeploy.importers.discover import discover

        return discover(request.discover, listener.doing, request.output if request.lab else None)
    return None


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
