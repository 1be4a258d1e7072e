"""The script of a sweep: an array with one task for each trial that is still to run."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hpcdeploy.agent.jobs.request import Placed, usage
from hpcdeploy.agent.jobs.script import Script, quoted
from hpcdeploy.agent.jobs.site import JobSite
from hpcdeploy.agent.jobs.study import Search
from hpcdeploy.agent.schedulers.interface import Runner


def with_values(search: Search) -> list[str]:
    """The command for bash, with a variable in place of each {NAME}. Other braces are the user's
    own.
    """
    names = [parameter.name for parameter in search.parameters]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise usage(f"--param {twice} is given twice.", "Keep one.")
    if unused := next(
        (name for name in names if not any(f"{{{name}}}" in word for word in search.command)), None
    ):
        raise usage(
            f"The command does not use the parameter {unused}.",
            f"Put {{{unused}}} where its value belongs.",
        )
    place = re.compile(rf"\{{({'|'.join([*names, 'trial'])})\}}")

    def word_of(parts: list[str]) -> str:
        variables = {"trial": '"$TRIAL"'}
        written = (
            variables.get(p, f'"$TRIAL_{p}"') if n % 2 else p and quoted(p)
            for n, p in enumerate(parts)
        )
        return "".join(written) or "''"

    return [word_of(place.split(word)) for word in search.command]


def script(
    site: JobSite, runner: Runner, placed: Placed, search: Search, trials: Sequence[int]
) -> str:
    assert placed.shape.array
    writer, folder = Script(site, runner, placed), placed.shape.array.folder
    *before, start = writer.launch(
        "TRIAL", *(f"TRIAL_{parameter.name}" for parameter in search.parameters)
    )
    # Apptainer binds the current folder by itself.
    binds = ",".join([f"{site.prefix}/bin", *([folder] if folder.startswith("/") else [])])
    python = [*writer.inside("--bind", binds), "python", site.program]
    ending = [
        f"trials=({' '.join(map(str, trials))})",
        f"export TRIAL=${{trials[{runner.task} - 1]}}",
        f'optuna() ({writer.activation()}; {" ".join(python)} trial "$1" {folder} "$TRIAL")',
        "values=$(optuna ask)",
        'eval "$values"',
        f'if [ ! -s "{folder}/$TRIAL.exit" ]; then',
        *(f"  {line}" for line in before),
        "  code=0",
        f'  {start} > "{folder}/$TRIAL.log" 2>&1 || code=$?',
        "  # A trial that was killed, or lost a host, has not finished. "
        "A kill may reach its ranks before this script.",
        '  case $code in 0) ;; 129 | 130 | 137 | 143 | 255) exit "$code" ;; *) sleep 2 ;; esac',
        f'  echo "$code" > "{folder}/$TRIAL.exit"',
        "fi",
        "optuna tell",
    ]
    return writer.around(with_values(search), ending)
