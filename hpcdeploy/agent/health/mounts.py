"""A file system is mounted, and answers."""

from __future__ import annotations

import shlex

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.probe.command import Output, Run


def mount_of(path: str) -> Run:
    # stat makes an automounter mount it. Unlike `cd`, it works for a root that is squashed.
    folder = shlex.quote(path)
    return Run(
        f"stat -f {folder} >/dev/null; findmnt -n -o TARGET -T {folder} | tail -n 1\n"
        "[ ! -s /var/lib/nfs/etab ] || echo exports",
        15,
    )


def mounted(path: str, answer: Output | Exception, is_client: bool = False) -> Result:
    """`is_client` says that the host has no role in which it might be the server."""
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
    if answer.out.strip() == "/" and is_client:
        message = f"{path} is not mounted: it lies on the host's root file system."
        return Result("storage.mounted", "fail", (), message, remedy="Mount it.")
    if answer.out.partition("\n")[0] == "/":
        remedy = "Mount it, unless this host is the one that serves it."
        return Result(
            "storage.mounted",
            "warn",
            (),
            f"{path} lies on the host's root file system.",
            remedy=remedy,
        )
    return Result("storage.mounted", "pass", (), f"{path} is mounted.")
