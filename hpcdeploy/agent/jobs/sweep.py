"""The script of a sweep: an array with one task for each trial that is still to run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy.agent.jobs.entering import activation, inside
from hpcdeploy.agent.jobs.quoting import quoted
from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.script import Script
from hpcdeploy.agent.jobs.site import JobSite, usage
from hpcdeploy.agent.jobs.study import PRUNED, Search
from hpcdeploy.agent.schedulers.interface import Runner


def with_values(search: Search) -> list[str]:
    """The command for bash, with a variable in place of each {NAME}. Other braces are the user's
    own.
    """
    names = [parameter.name for parameter in search.space]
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
        "TRIAL", *(f"TRIAL_{parameter.name}" for parameter in search.space)
    )
    # Apptainer binds the current folder by itself.
    binds = ",".join([f"{site.prefix}/bin", *([folder] if folder.startswith("/") else [])])
    own = placed.software.is_own and placed.python
    python = [*inside(site, placed, "--bind", binds), quoted(own.program) if own else "python"]
    python.append(site.program)
    start = writer.in_snapshot(start)
    log = f'"{folder}/$TRIAL.log"'
    running = [f"{start} > {log} 2>&1 || code=$?"]
    if search.prune:
        running = [
            f": > {log}",
            f"{start} >> {log} 2>&1 &",
            "ranks=$!",
            'if optuna --ranks "$ranks" follow; then',
            '  kill "$ranks" || true; wait "$ranks" || true',
            f"  code={PRUNED}",
            "else",
            '  wait "$ranks" || code=$?',
            "fi",
        ]
    ending = [
        f"trials=({' '.join(map(str, trials))})",
        f"export TRIAL=${{trials[{runner.task} - 1]}}",
        f'optuna() ({activation(site, placed)}; {" ".join(python)} trial "$@" {folder} "$TRIAL")',
        "values=$(optuna ask)",
        'eval "$values"',
        f'if [ ! -s "{folder}/$TRIAL.exit" ]; then',
        *(f"  {line}" for line in before),
        "  # When it is cancelled, the trial has time to end and to move its results.",
        "  trap 'wait; exit 143' TERM",
        "  code=0",
        *(f"  {line}" for line in running),
        "  # A trial that was killed, or lost a host, has not finished. "
        "A kill may reach its ranks before this script.",
        f'  case $code in 0 | {PRUNED}) ;; 129 | 130 | 137 | 143 | 255) exit "$code" ;; *) sleep 2 ;; esac',
        f'  echo "$code" > "{folder}/$TRIAL.exit"',
        "fi",
        "optuna tell",
    ]
    return writer.around(with_values(replace(search, command=writer.command)), ending)
