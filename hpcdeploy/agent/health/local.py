"""The checks that a node can make of itself, in a second or two."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from hpcdeploy.agent.health import site_checks
from hpcdeploy.agent.health.disks import disk, space
from hpcdeploy.agent.health.driver import FACTS, driver
from hpcdeploy.agent.health.gpus import Declared, count, ecc, nvlink, pcie, throttle
from hpcdeploy.agent.health.links import LINKS, link_mtu
from hpcdeploy.agent.health.mounts import mount_of, mounted
from hpcdeploy.agent.health.port_counters import COUNTERS, lately
from hpcdeploy.agent.health.ports import LISTING, rails_up
from hpcdeploy.agent.health.result import Result, unanswered
from hpcdeploy.agent.health.smi import LINKS as NVLINKS
from hpcdeploy.agent.health.smi import STATE, read_state
from hpcdeploy.agent.health.xid import recent, xid
from hpcdeploy.agent.probe.command import Output, Run


@dataclass(frozen=True)
class Expected:
    """What the cluster file says of a node."""

    gpus: Declared | None
    mounts: tuple[str, ...]
    # The name, the subnet and the MTU of each network.
    networks: tuple[tuple[str, str, int | None], ...]
    local_folders: tuple[str, ...]
    skip: tuple[str, ...]
    is_client: bool = False
    # The adapters, if they are named, and the link layer of each RDMA network.
    fabrics: tuple[tuple[tuple[str, ...], str], ...] = ()
    # The id and the command of each of the site's own checks.
    own: tuple[tuple[str, str], ...] = ()


def findings(expected: Expected, xid_seconds: int) -> list[Result]:
    """`xid_seconds` says how far back the kernel's log is read."""
    log = recent(xid_seconds)
    questions = [LINKS, space(expected.local_folders), *map(mount_of, expected.mounts)]
    if expected.gpus:
        questions += [STATE, NVLINKS, FACTS, log]
    if expected.fabrics:
        questions += [LISTING, COUNTERS]
    questions += [site_checks.command(line) for _, line in expected.own]
    # All at once, since Slurm ends a health check after 60 s.
    with ThreadPoolExecutor(len(questions)) as pool:
        answers = dict(zip(questions, pool.map(_answer, questions)))
    results = _judge(expected, answers, log)
    return [result for result in results if result and result.id not in expected.skip]


def _answer(question: Run) -> Output | Exception:
    try:
        return question.answer()
    except TimeoutError as error:
        return error


def _judge(
    expected: Expected, answers: dict[Run, Output | Exception], log: Run
) -> Iterator[Result | None]:
    def judged(
        check: str, question: Run, judge: Callable[[Output], Result | None]
    ) -> Result | None:
        answer = answers[question]
        return unanswered(check, answer) if isinstance(answer, Exception) else judge(answer)

    yield judged("host.disk", space(expected.local_folders), disk)
    for path in expected.mounts:
        yield mounted(path, answers[mount_of(path)], expected.is_client)
    for network in expected.networks:
        yield judged("net.mtu.link", LINKS, partial(link_mtu, *network))
    for check, line in expected.own:
        yield judged(check, site_checks.command(line), partial(site_checks.judge, check))
    gpus = expected.gpus.count if expected.gpus else 0
    for adapters, layer in expected.fabrics:
        yield judged("net.rdma", LISTING, partial(rails_up, adapters, layer, gpus))
    if expected.fabrics:
        yield judged("net.rdma.errors", COUNTERS, partial(lately, "/run/hpcdeploy-port-counters"))
    if declared := expected.gpus:
        answer = answers[STATE]
        state = (
            f"nvidia-smi gives {answer}" if isinstance(answer, Exception) else read_state(answer)
        )
        yield count(declared, state)
        yield judged("gpu.driver", FACTS, partial(driver, declared, state))
        yield judged("gpu.xid", log, xid)
        if not isinstance(state, str) and state.gpus:
            yield from (judge(declared, state.gpus) for judge in (ecc, throttle, pcie))
            yield judged("gpu.nvlink", NVLINKS, partial(nvlink, declared, state.gpus))
