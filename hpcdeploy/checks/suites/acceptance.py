"""The further checks of a burn-in: NVIDIA's own diagnosis, GPUDirect on each rail, and cabling."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from hpcdeploy.agent.health.result import (
    Result,
    failed,
    folded,
    not_judged,
    passed,
    skipped,
    warned,
)
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.checks.engine.idle import idle
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, has_gpus, text_of
from hpcdeploy.checks.engine.verdicts import grouped, hardware
from hpcdeploy.checks.suites import rdma
from hpcdeploy.checks.suites.rdma_writes import DMABUF, writes

_ABSENT = 127
# DCGM's third level takes half an hour on eight GPUs.
_LONG_RUN = 1800
_HAS_CUDA = Run(f'{DMABUF}ib_write_bw --help 2>&1 | grep -c -e "${{dmabuf:-use_cuda_bus_id}}"')
_STOPPED = "the burn-in was stopped"


@check(
    "gpu.dcgm",
    "`dcgmi diag` passes, where DCGM is installed. Only the tests that ran count",
    needs=Needs.LOAD,
    harm=Harm.BREAKS_JOBS,
    level="burn-in",
)
def dcgm(survey: Survey) -> Iterator[Result]:
    hosts = list(filter(has_gpus, survey.hosts))
    if not hosts or survey.stopped:
        yield from skipped({host.name: _STOPPED for host in hosts})
        return
    taken = survey.evidence.keep(
        "gpu.dcgm taken", dict[str, str], lambda: idle(survey, hosts).taken
    )
    level = 3 if survey.evidence.record.burn_seconds >= _LONG_RUN else 2
    script = f"command -v dcgmi >/dev/null || exit {_ABSENT}; dcgmi diag --run {level} --json"
    questions = {host.name: Run(script, 2 * _LONG_RUN) for host in hosts if host.name not in taken}
    answers = survey.recorded("gpu.dcgm", questions)
    yield from survey.judge(answers, lambda _, output: judge_dcgm(output))
    yield from skipped(taken)


def judge_dcgm(output: Output) -> Result:
    if output.code == _ABSENT:
        return not_judged("Not tested: DCGM is not installed.")
    try:
        document = json.loads(output.out[output.out.index("{") :])
        report = document.get("DCGM Diagnostic") or document["DCGM GPU Diagnostic"]
        tests = [test for category in report["test_categories"] for test in category["tests"]]
    except (ValueError, KeyError):
        said = re.search(r'"runtime_error"\s*:\s*"([^"]*)', output.out)
        why = said[1].rstrip(".") if said else output.gist()
        return not_judged(f"Not tested: `dcgmi diag` did not run: {why}.")
    faults: dict[str, list[str]] = {"fail": [], "warn": []}
    ran = []
    for test in tests:
        # DCGM 4 puts what is not of one GPU in the summary.
        results = [*test.get("results", ()), test.get("test_summary", {})]
        statuses = [own.get("status", "").lower() for own in results]
        if {"pass", "warn", "fail"}.intersection(statuses):
            ran.append(test)
        for status, listed in faults.items():
            own = [one for one, its in zip(results, statuses, strict=True) if its == status]
            listed += [_dcgm_fault(test["name"], status, one) for one in own[:1]]
    remedy = "Run `dcgmi diag` there."
    if faults["fail"]:
        return failed(f"{'; '.join(faults['fail'][:4])}.", remedy=remedy)
    if output.code:
        message = f"`dcgmi diag` ends with exit status {output.code}, and names no failed test."
        return failed(message, remedy=remedy, harm=Harm.UNSURE)
    if faults["warn"]:
        return warned(f"{'; '.join(faults['warn'][:4])}.", remedy=remedy)
    left_out = ", ".join(test["name"] for test in tests if test not in ran)
    if 2 * len(ran) <= len(tests):
        message = f"`dcgmi diag` ran {len(ran)} of its {len(tests)} tests, and skipped {left_out}."
        return not_judged(message, remedy="`dcgmi diag` says why, there.")
    skips = f" It skipped {left_out}." if left_out else ""
    return passed(f"`dcgmi diag` passes the {len(ran)} tests that it ran.{skips}")


def _dcgm_fault(test: str, status: str, result: Mapping[str, Any]) -> str:
    gpu = result.get("entity_id", result.get("gpu_id", result.get("gpu_ids")))
    warnings = result.get("warnings") or [{}]
    why = warnings if isinstance(warnings, str) else warnings[0].get("warning", "")
    where = "" if gpu is None else f" on GPU {gpu}"
    return f"{test} {status}s{where}: {why[:200]}".rstrip(":. ")


@check(
    "net.rdma.gpudirect",
    "Each rail gives 70% of its rate from GPU memory",
    needs=Needs.PEER | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[rdma.PORTS],
    level="burn-in",
    unit="GB/s",
)
def gpudirect(survey: Survey) -> Iterator[Result]:
    every = {host.name: rdma.rails_of(survey, host) for host in filter(has_gpus, survey.hosts)}
    if not (rails := {name: own for name, own in every.items() if own}) or survey.stopped:
        yield from skipped(dict.fromkeys(rails, _STOPPED))
        return
    answers = survey.recorded("net.rdma.gpudirect tool", dict.fromkeys(rails, _HAS_CUDA))
    unable = {
        name: "its perftest was built without CUDA, or without DMA-BUF"
        for name in rails
        if not text_of(answers[name])
    }
    yield from writes(survey, "the fabric", rails, unable | rdma.untestable(survey, rails), True)


def _neighbours(adapters: list[str]) -> Run:
    """Asks each rail's switch who it is. ibnetdiscover would see one plane of the fabric only."""
    return Run(
        f"for adapter in {shlex.join(adapters)}; do for what in nodeinfo nodedesc; do\n"
        '  smpquery -C "$adapter" -D $what 0,1 2>/dev/null | sed "s|^|$adapter |"\n'
        "done; done; lldpctl -f keyvalue 2>/dev/null || true",
        60,
    )


def read_neighbours(text: str) -> dict[str, str]:
    """The switch of each adapter or interface."""
    names = dict(re.findall(r"(?m)^(\S+) Node Description:\.*(.*)$", text))
    found = {
        adapter: f"{names.get(adapter, 'the switch').strip()} ({guid})"
        for adapter, guid in re.findall(r"(?m)^(\S+) Guid:\.*(\S+)", text)
    }
    for key in ("mac", "name"):
        found |= dict(re.findall(rf"(?m)^lldp\.(\S+)\.chassis\.{key}=(.*)$", text))
    return found


@check(
    "net.cabling",
    "Each rail is on the switch that its siblings' is on, by `smpquery` or LLDP",
    needs=Needs.SIBLINGS,
    harm=Harm.SLOWS_JOBS,
    facts=[rdma.PORTS],
    level="burn-in",
)
def cabling(survey: Survey) -> Iterator[Result]:
    rails = {host.name: rdma.rails_of(survey, host) for host in survey.hosts}
    questions = {
        name: _neighbours([port.adapter for port in own])
        for name, own in rails.items()
        if len(own) > 1
    }
    answers = survey.recorded("net.cabling", questions)
    hosts = [host for host in survey.hosts if host.name in answers]
    for siblings in grouped(hosts, hardware):
        yield from judge_cabling(
            {h.name: read_neighbours(text_of(answers[h.name])) for h in siblings}
        )


def judge_cabling(switches: Mapping[str, Mapping[str, str]]) -> Iterator[Result]:
    """A host is compared with those that share the switches of half of its rails or more."""
    patterns = Counter(tuple(sorted(own.items())) for own in switches.values())
    results = {}
    for host, own in switches.items():
        alike = [
            (count, dict(pattern))
            for pattern, count in patterns.items()
            if own and 2 * len(own.items() & set(pattern)) >= len(own)
        ]
        if sum(count for count, _ in alike) < 2:
            why = (
                "no sibling is on its switches"
                if own
                else "neither smpquery nor LLDP names a switch"
            )
            results[host] = not_judged(f"Not tested: {why}.")
            continue
        odd = []
        for rail, switch in own.items():
            votes: Counter[str] = Counter()
            for count, pattern in alike:
                votes[pattern.get(rail, switch)] += count
            other, most = max(
                ((s, n) for s, n in votes.items() if s != switch),
                key=lambda v: v[1],
                default=("", 0),
            )
            if most >= votes[switch]:
                odd.append(f"{rail} is on {switch}, and its siblings' on {other}")
        results[host] = passed("Each rail is on its siblings' switch.")
        if odd:
            results[host] = failed(f"{'; '.join(odd)}.", remedy="Move the cable.")
    return folded(results)
