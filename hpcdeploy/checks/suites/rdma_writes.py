"""Each RDMA rail carries its rate, by perftest."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from hpcdeploy.agent.health.ports import Port
from hpcdeploy.agent.health.result import Result, skipped
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.checks.engine.idle import idle
from hpcdeploy.checks.engine.launch import random_port
from hpcdeploy.checks.engine.search import Measurement, Pair, Pool, Pools, search
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.checks.engine.verdicts import (
    Wording,
    grouped,
    judge_pairs,
    matrix,
    rate_fault,
    rate_floor,
)
from hpcdeploy.checks.readers.perftest import read_write_bandwidth
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host

# The share of its port's rate that a rail must carry.
_SHARE = 0.7
_RAIL_SECONDS = 20
# Without a peer memory module, perftest reaches GPU memory only through DMA-BUF.
DMABUF = "grep -qsE '^(nvidia_peermem|nv_peer_mem) ' /proc/modules || dmabuf=--use_cuda_dmabuf\n"
# The one whose path on the PCI bus shares the most with the adapter's.
_NEAREST_GPU = """\
gpu=$(readlink -f /sys/bus/pci/drivers/nvidia/*:* |
  awk -v nic="$(readlink -f /sys/class/infiniband/ADAPTER/device)" '{
    for (n = 1; n < length($0) && substr($0, 1, n) == substr(nic, 1, n); n++);
    if (n > most) {most = n; nearest = $0}
  } END {sub(".*/", "", nearest); print nearest}')
"""


def writes(
    survey: Survey,
    fabric: str,
    own: Mapping[str, list[Port]],
    untestable: Mapping[str, str],
    from_gpus: bool = False,
) -> Iterator[Result]:
    """`own` has the rails of each host whose ports are sound."""
    check_id = "net.rdma.gpudirect" if from_gpus else "net.rdma.writes"
    kept_as = f"{check_id.removesuffix('.writes')} {fabric}"

    def lowest(team: Sequence[str]) -> float:
        slowest = min((port.gbits or 0 for host in team for port in own.get(host, ())), default=0)
        return survey.minimum(check_id) or slowest / 8 * _SHARE

    def gather() -> Pools:
        hosts = [survey.cluster.hosts[name] for name in own]
        taken = idle(survey, hosts).taken
        taken |= untestable
        free = (host for host in hosts if host.name not in taken)
        teams = [
            [host.name for host in alike]
            for alike in grouped(free, lambda h: tuple(p.gbits for p in own[h.name]))
        ]
        taken |= {
            team[0]: "no other idle host has the same adapters" for team in teams if len(team) == 1
        }
        measure = partial(_measure, survey, fabric, own, from_gpus)
        return Pools(
            [
                Pool(t, search(t, measure, rate_floor(lowest(t)), relative=True))
                for t in teams
                if len(t) > 1
            ],
            taken,
        )

    found = survey.evidence.keep(kept_as, Pools, gather)
    what = f"RDMA writes{' between GPUs' if from_gpus else ''} on {fabric}"
    for pool in found.pools:
        floor = rate_floor(lowest(pool.hosts))(pool.trials)

        def fault(trial: Measurement, floor: float = floor) -> str:
            return rate_fault(f"{what}, rail {_slowest(trial)}", floor)(trial)

        remedy = (
            "Check that rail's cable and switch port, "
            "and on RoCE its GID and the switches' flow control."
        )
        survey.charts.append(matrix(what, "GB/s", pool.hosts, pool.trials, floor))
        words = Wording(
            unit="GB/s",
            figure=f"{what}: {{:g}} GB/s or more on each rail".format,
            fault=fault,
            remedy=remedy,
            devices=lambda trial: [_slowest(trial)],
        )
        yield from judge_pairs(pool.hosts, pool.trials, floor, words)
    yield from skipped(found.taken)


def _slowest(trial: Measurement) -> str:
    return min(trial.detail, key=trial.detail.__getitem__)


def meeting_address(host: Host, fabric: str) -> str:
    """The two ends meet over TCP, which this perftest does on IPv4 alone."""
    addresses = (host.addresses.get(fabric), host.ssh_address)
    return next((str(one) for one in addresses if one and one.version == 4), host.name)


def _measure(
    survey: Survey, fabric: str, own: Mapping[str, list[Port]], from_gpus: bool, pairs: list[Pair]
) -> Iterator[Measurement]:
    first_port = random_port()
    questions = {}
    for server, client in pairs:
        address = meeting_address(survey.cluster.hosts[server], fabric)
        for name, peer in ((server, None), (client, address)):
            lines = [
                write_test(port, first_port + rail, peer, from_gpus=from_gpus)
                for rail, port in enumerate(own[name])
            ]
            questions[name] = Run("\n".join(lines), len(lines) * 3 * _RAIL_SECONDS)
    answers = survey.ask(questions)
    for pair in pairs:
        yield read_writes(pair, own[pair[1]], answers[pair[1]])


def read_writes(pair: Pair, rails: Sequence[Port], answer: Output | Unknown) -> Measurement:
    """From what the client printed.

    An adapter with two ports in the fabric counts by the slower one.
    """
    said = text_of(answer).split("=====\n")[1:] or [""] * len(rails)
    rates: dict[str, float] = {}
    note = ""
    for port, text in zip(rails, said, strict=False):
        rate = max((rate for _, rate in read_write_bandwidth(text)), default=0)
        rates[port.adapter] = min(rate, rates.get(port.adapter, rate))
        if not rate and not note:
            note = _complaint(text) if text else reason(answer)
    return Measurement(pair, min(rates.values()), note, rates)


def write_test(
    port: Port, tcp_port: int, peer: str | None, seconds: int = 4, from_gpus: bool = False
) -> str:
    command = [
        "ib_write_bw",
        f"--ib-dev={port.adapter}",
        f"--ib-port={port.number}",
        f"--port={tcp_port}",
    ]
    # One queue pair carries some 200 Gb/s.
    pairs = max(2, int(port.gbits or 0) // 100)
    limit = seconds + _RAIL_SECONDS
    command += [
        "--size=65536",
        f"--qp={pairs}",
        f"--duration={seconds}",
        "--report_gbits",
        "--CPU-freq",
    ]
    # An IPv4 GID where there is one, as NCCL chooses.
    command += [
        f"--gid-index={index}" for index, _ in sorted(port.gids, key=lambda gid: ":" in gid[1])[:1]
    ]
    # From the far socket an adapter does not reach its rate.
    near = (
        f"cpus=$(cat /sys/class/infiniband/{shlex.quote(port.adapter)}/device/local_cpulist "
        "2>/dev/null) || cpus=\n"
    )
    start = f"${{cpus:+taskset -c $cpus}} {shlex.join(command)}"
    if from_gpus:
        near += DMABUF + _NEAREST_GPU.replace("ADAPTER", shlex.quote(port.adapter))
        start += " --use_cuda_bus_id=$gpu $dmabuf"
    if not peer:
        return f"{near}timeout {limit + _RAIL_SECONDS} {start} >/dev/null 2>&1 || true"
    return (
        f"{near}echo =====; for try in $(seq {2 * _RAIL_SECONDS}); do\n"
        f"  said=$(timeout {limit} {start} {peer} 2>&1) && break\n"
        """  [ $? != 124 ] || said="error: no result in time"\n"""
        """  case $said in *"Couldn't connect"*) sleep 0.5 ;; *) break ;; esac\n"""
        'done; echo "$said"'
    )


def _complaint(text: str) -> str:
    lines = (
        line.strip()
        for line in text.splitlines()
        if re.search("(?i)error|fail|unable|couldn't|not found", line)
    )
    return next(lines, "no write completed").rstrip(".")
