"""The site's own checks: commands that must succeed."""

from __future__ import annotations

import shlex

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run


def command(line: str) -> Run:
    return Run(shlex.join(["exec", "sh", "-c", line]))


def judge(check: str, output: Output) -> Result:
    if output.code:
        remedy = "Its command is under `extras` in the cluster file."
        return Result(check, "fail", (), f"It fails: {output.gist()}.", remedy=remedy)
    return Result(check, "pass", (), "Its command succeeds.")
