"""Each shared file system is mounted, and answers."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from hpcdeploy.agent.health.expected import Expected, ExpectedMount
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, passed, warned
from hpcdeploy.agent.health.traits import Harm
from hpcdeploy.agent.probe.command import Output, Run


def question_about(mount: ExpectedMount) -> str:
    return f"storage.mounted {mount.name}"


def _mount_of(path: str) -> Run:
    # stat makes an automounter mount it. Unlike `cd`, it works for a root that is squashed.
    folder = shlex.quote(path)
    return Run(
        f"stat -f {folder} >/dev/null; findmnt -n -o TARGET -T {folder} | tail -n 1\n"
        "[ ! -s /var/lib/nfs/etab ] || echo exports",
        seconds=15,
    )


def _mounts(expected: Expected) -> dict[str, Run]:
    return {question_about(mount): _mount_of(mount.path) for mount in expected.mounts}


@node_check(
    "storage.mounted",
    "Each shared path is mounted, and can be entered within 15 s",
    asks=_mounts,
    harm=Harm.BREAKS_JOBS,
)
def mounts(node: Subject) -> Iterator[Result]:
    for mount in node.expected.mounts:
        answer = node.answer(question_about(mount))
        if isinstance(answer, Exception):
            node.unfit = f"{mount.path} hangs"
        yield mounted(mount.path, answer, node.expected.is_client)


def mounted(path: str, answer: Output | Exception, is_client: bool = False) -> Result:
    if isinstance(answer, Exception):
        return failed(f"{path} hangs: {answer}.", remedy="Check its server and the way there.")
    if answer.code:
        return failed(f"{path} is missing or cannot be entered.", remedy="Mount it.")
    if answer.out.strip() == "/" and is_client:
        message = f"{path} is not mounted: it lies on the host's root file system."
        return failed(message, remedy="Mount it.")
    if answer.out.partition("\n")[0] == "/":
        remedy = "Mount it, unless this host is the one that serves it."
        return warned(f"{path} lies on the host's root file system.", remedy=remedy)
    return passed(f"{path} is mounted.")
