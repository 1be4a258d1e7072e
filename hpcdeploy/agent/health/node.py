"""The scheduler's health check.

It drains its own node when a check fails, and never resumes one.
"""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from hpcdeploy.agent.health.driver import FACTS, driver
from hpcdeploy.agent.health.gpus import Declared, count, ecc, nvlink, pcie, throttle
from hpcdeploy.agent.health.links import LINKS, link_mtu
from hpcdeploy.agent.health.mounts import mount_of, mounted
from hpcdeploy.agent.health.result import Result, unanswered
from hpcdeploy.agent.health.smi import LINKS as NVLINKS
from hpcdeploy.agent.health.smi import STATE, read_state
from hpcdeploy.agent.health.xid import recent, xid
from hpcdeploy.agent.probe.command import Output, Run

REASON_START = "hpcdeploy: "


@dataclass(frozen=True)
class Duties:
    gpus: Declared | None
    mounts: tuple[str, ...]
    # The name, the subnet and the MTU of each network.
    networks: tuple[tuple[str, str, int | None], ...]
    skip: tuple[str, ...]
    # How far back the kernel's log is read. An old Xid must not drain a node again after it was
    # mended.
    xid_seconds: int
    # Slurm also runs it as slurmd starts, when mounts and the NVSwitch fabric may still be coming
    # up.
    grace_after_boot: int = 300


def drain_reason(result: Result) -> str:
    """One line without double quotes, which scontrol would take for its own."""
    return f"{REASON_START}{result.id}: {' '.join(result.message.split())}".replace('"', "'")[:240]


def findings(duties: Duties) -> list[Result]:
    questions = [LINKS, *map(mount_of, duties.mounts)]
    questions += [STATE, NVLINKS, FACTS, recent(duties.xid_seconds)] if duties.gpus else []
    # All at once, since Slurm ends a health check after 60 s.
    with ThreadPoolExecutor(len(questions)) as pool:
        answers = dict(zip(questions, pool.map(_answer, questions)))
    return [result for result in _judge(duties, answers) if result and result.id not in duties.skip]


def _answer(question: Run) -> Output | Exception:
    try:
        return question.answer()
    except TimeoutError as error:
        return error


def _judge(duties: Duties, answers: dict[Run, Output | Exception]) -> Iterator[Result | None]:
    def judged(
        check: str, question: Run, judge: Callable[[Output], Result | None]
    ) -> Result | None:
        answer = answers[question]
        return unanswered(check, answer) if isinstance(answer, Exception) else judge(answer)

    for path in duties.mounts:
        yield mounted(path, answers[mount_of(path)])
    for network in duties.networks:
        yield judged("net.mtu.link", LINKS, partial(link_mtu, *network))
    if declared := duties.gpus:
        answer = answers[STATE]
        state = (
            f"nvidia-smi gives {answer}" if isinstance(answer, Exception) else read_state(answer)
        )
        yield count(declared, state)
        yield judged("gpu.driver", FACTS, partial(driver, declared, state))
        yield judged("gpu.xid", recent(duties.xid_seconds), xid)
        if not isinstance(state, str) and state.gpus:
            yield from (judge(declared, state.gpus) for judge in (ecc, throttle, pcie))
            yield judged("gpu.nvlink", NVLINKS, partial(nvlink, declared, state.gpus))


def main(duties: Duties) -> int:
    """Run by hand, without Slurm's variables, it only prints, and exits 1 on a failure."""
    results = findings(duties)
    for result in results:
        print(result.status.upper(), result.id, result.message)
    failed = next((result for result in results if result.status == "fail"), None)
    if not (node := os.environ.get("SLURMD_NODENAME")):
        return int(failed is not None)
    if failed and time.clock_gettime(time.CLOCK_BOOTTIME) >= duties.grace_after_boot:
        shown = Run(f"sinfo --all --noheader --nodes {node} --format %T", seconds=5).answer()
        # Somebody else's reason stays.
        if "drain" not in shown.out:
            update = [
                "scontrol",
                "update",
                f"NodeName={node}",
                "State=DRAIN",
                f"Reason={drain_reason(failed)}",
            ]
            subprocess.run(update, timeout=10, check=True)
    return 0
