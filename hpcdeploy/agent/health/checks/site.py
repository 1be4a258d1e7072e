"""The site's own checks: plain commands, and Nagios plugins."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from hpcdeploy.agent.health.expected import Expected, SiteCommand
from hpcdeploy.agent.health.node_check import Subject, for_want_of_an_answer, node_check
from hpcdeploy.agent.health.result import Result, Status, failed, finding, passed
from hpcdeploy.agent.health.traits import SITE_CHECKS, Harm
from hpcdeploy.agent.probe.command import Output, Run

_NAGIOS: dict[int, Status] = {0: "pass", 1: "warn", 2: "fail", 3: "skip"}
# The shell's, for a command that it cannot find or start.
_NOT_STARTED = (126, 127)
# label=value[unit][;warning[;critical...]]
_FIGURE = re.compile(
    r"(?:'[^=]+'|[^\s=]+)=(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)([^\s;\d.,]*)(?![^\s;])"
)


def _commands(expected: Expected) -> dict[str, Run]:
    return {
        command.check: Run(shlex.join(["exec", "sh", "-c", command.run]))
        for command in expected.site_commands
    }


@node_check(
    SITE_CHECKS,
    "Each of [the site's own checks](#your-own-checks) passes. A finding has the id `site.NAME`",
    asks=_commands,
    harm=Harm.BREAKS_JOBS,
)
def site(node: Subject) -> Iterator[Result]:
    for command in node.expected.site_commands:
        try:
            result = judge(command, node.output(command.check))
        except Exception as error:
            result = for_want_of_an_answer(error)
        yield replace(result, id=command.check)


def judge(command: SiteCommand, output: Output) -> Result:
    in_the_file = "Its command is under `extras` in the cluster file."
    remedy = command.remedy or in_the_file
    if output.code in _NOT_STARTED or (command.nagios and output.code not in _NAGIOS):
        return failed(f"It fails: {output.gist()}.", remedy=in_the_file, harm=Harm.UNSURE)
    if not command.nagios:
        if output.code:
            return failed(f"It fails: {output.gist()}.", remedy=remedy)
        return passed("Its command succeeds.")
    text = output.out.strip().partition("\n")[0].partition("|")[0].strip()
    figure = _FIGURE.search(output.out.partition("|")[2])
    return finding(
        _NAGIOS[output.code],
        f"{text[:300].rstrip('.') or output.gist()}.",
        measured=float(figure[1]) if figure else None,
        unit=(figure[2] or None) if figure else None,
        remedy=remedy if output.code else None,
    )
