"""A file system is mounted, and answers."""

from __future__ import annotations

import shlex

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run


def mount_of(path: str) -> Run:
    # `cd` first, which makes an automounter mount it.
    return Run(
        f"cd {shlex.quote(path)}; stat -f . >/dev/null; findmnt -n -o TARGET -T . | tail -n 1",
        seconds=15,
    )


def mounted(path: str, answer: Output | Exception) -> Result:
    if isinstance(answer, Exception):
        return Result(
            "storage.mounted",
            "fail",
            (),
            f"{path} hangs: {answer}.",
            remedy="Check its server and the way there.",
        )
    if answer.code:
        return Result(
            "storage.mounted",
            "fail",
            (),
            f"{path} is missing or cannot be entered.",
            remedy="Mount it.",
        )
    if answer.out.strip() == "/":
        remedy = "Mount it, unless this host is the one that serves it."
        return Result(
            "storage.mounted",
            "warn",
            (),
            f"{path} lies on the host's root file system.",
            remedy=remedy,
        )
    return Result("storage.mounted", "pass", (), f"{path} is mounted.")
