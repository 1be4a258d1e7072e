"""What a burn-in showed: wrong results, GPUs that fade as they heat, and counters that grew."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from hpcdeploy.agent.health import port_counters, smi, xid
from hpcdeploy.agent.health.result import Result, folded, skipped, unanswered
from hpcdeploy.agent.health.smi import named
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.durations import clock
from hpcdeploy.checks.engine.burn import Burn, Burner
from hpcdeploy.checks.engine.launch import Launched, random_port
from hpcdeploy.checks.engine.pythons import NO_TORCH
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, text_of
from hpcdeploy.checks.engine.verdicts import grouped, short
from hpcdeploy.checks.suites import rdma
from hpcdeploy.checks.suites.gpu_state import STATE, states, unloadable
from hpcdeploy.checks.suites.rdma_writes import meeting_address, write_test
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host

_COUNTERS = {
    "gpus": smi.STATE,
    "xids": xid.recent(10**9),
    "ports": port_counters.COUNTERS,
    "ram": Run("grep -sH . /sys/devices/system/edac/mc/mc*/[cu]e_count || true"),
}
# Of its own first rate, and of its siblings' last.
_FADED = 0.9
_MANY_REPLAYS = 100
_MANY_CORRECTIONS = 100


@dataclass(frozen=True)
class Readings:
    """One kind of counter on one host."""

    before: Output | Unknown
    after: Output | Unknown


@dataclass(frozen=True)
class Outcome:
    hosts: list[Host]
    burn: Burn
    # By kind and host.
    counters: dict[str, dict[str, Readings]]


def _traffic(survey: Survey, hosts: Sequence[Host], seconds: int) -> dict[str, Run]:
    """Neighbours write to each other on all rails at once."""
    rails = {host.name: rdma.rails_of(survey, host) for host in hosts}
    unable = rdma.untestable(survey, rails)
    able = [host for host in hosts if rails[host.name] and host.name not in unable]
    first = random_port()
    questions = {}
    for alike in grouped(able, lambda host: len(rails[host.name])):
        for server, client in zip(alike[::2], alike[1::2], strict=False):
            for host, peer in ((server, None), (client, meeting_address(server, ""))):
                tests = (
                    f"({write_test(port, first + rail, peer, seconds)}) >/dev/null &\n"
                    for rail, port in enumerate(rails[host.name])
                )
                questions[host.name] = Run(f"{''.join(tests)}wait", seconds + 90)
    return questions


@lru_cache(1)
def _outcome(survey: Survey) -> Outcome:
    hosts = [host for host in survey.hosts if host.has("compute") or host.group.spec.gpus]

    def read(when: str) -> dict[str, dict[str, Output | Unknown]]:
        return {
            kind: survey.recorded(name, {host.name: question for host in hosts})
            if survey.evidence.can_give(name := f"burn {when} {kind}")
            else {host.name: Unknown("the run was killed") for host in hosts}
            for kind, question in _COUNTERS.items()
        }

    unfit = unloadable(survey)
    burner = Burner(survey, hosts, [host for host in states(survey) if host.name not in unfit])
    before = read("before")
    burn = burner.run(partial(_traffic, survey))
    after = read("after")
    counters = {
        kind: {host: Readings(before[kind][host], after[kind][host]) for host in before[kind]}
        for kind in _COUNTERS
    }
    return Outcome([host for host in hosts if burn.jobs_of(host.name)], burn, counters)


def _left_out(check_id: str, outcome: Outcome, hosts: Sequence[Host]) -> Iterator[Result]:
    why = "no round of the burn-in ended"
    missed = [host.name for host in hosts if host not in outcome.hosts]
    return skipped(check_id, {name: outcome.burn.taken.get(name, why) for name in missed})


@check("host.burn", facts=[STATE, rdma.PORTS], level="burn-in")
def host_burn(survey: Survey) -> Iterator[Result]:
    outcome = _outcome(survey)
    burn = outcome.burn
    each = burn.seconds / max(len(burn.rounds), 1)
    yield from folded(
        {
            host.name: judge_host(burn.jobs_of(host.name), outcome.counters["ram"][host.name], each)
            for host in outcome.hosts
        }
    )
    yield from _left_out("host.burn", outcome, [h for h in survey.hosts if h.has("compute")])


def judge_host(jobs: Sequence[Launched], ram: Readings, round_seconds: float) -> Result:
    records = [record for job in jobs for record in job.records() if "cpus" in record]
    if wrong := sorted({cpu for record in records for cpu in record["wrong"]}):
        message = f"CPU {', '.join(map(str, wrong))} read back other data than was written."
        return Result("host.burn", "fail", (), message, remedy="Have the CPU and its DIMMs tested.")

    def errors(kind: str) -> int:
        before, after = (
            sum(map(int, re.findall(rf"{kind}_count:(\d+)", text_of(reading))))
            for reading in (ram.before, ram.after)
        )
        return after - before

    if errors("ue") > 0 or errors("ce") > 0:
        message = f"The RAM had {errors('ue')} uncorrected and {errors('ce')} corrected errors."
        is_bad = errors("ue") > 0 or errors("ce") > _MANY_CORRECTIONS
        remedy = "`edac-util -v` names the DIMM."
        return Result("host.burn", "fail" if is_bad else "warn", (), message, remedy=remedy)
    if len(records) < len(jobs):
        return unanswered("host.burn", next(filter(None, map(Launched.failure, jobs)), "no result"))
    spent = clock(round(len(jobs) * round_seconds))
    return Result("host.burn", "pass", (), f"CPUs and RAM gave right results for {spent}.")


@check("gpu.burn", facts=[STATE, rdma.PORTS], level="burn-in")
def gpu_burn(survey: Survey) -> Iterator[Result]:
    outcome = _outcome(survey)
    unfit = unloadable(survey)
    results = {}
    for siblings in grouped(
        (h for h in outcome.hosts if h.group.spec.gpus), lambda h: h.group.spec.gpus
    ):
        jobs = {host.name: outcome.burn.jobs_of(host.name) for host in siblings}
        last = [r["last"] for own in jobs.values() for r in own[-1].records() if "last" in r]
        for name, own in jobs.items():
            if all(len(job.ranks) == 1 for job in own):
                why = unfit.get(name, NO_TORCH)
                results[name] = Result("gpu.burn", "skip", (), f"Not tested: {why}.")
            else:
                results[name] = judge_gpus(own, statistics.median_high(last or [0]))
    yield from folded(results)
    yield from _left_out("gpu.burn", outcome, list(states(survey)))


def judge_gpus(jobs: Sequence[Launched], usual: float) -> Result:
    """`usual` is what its siblings gave at the end."""
    by_gpu: dict[int, list[dict[str, Any]]] = {}
    for record in (record for job in jobs for record in job.records() if "index" in record):
        by_gpu.setdefault(record["index"], []).append(record)
    for key, what in (
        ("bad_words", "memory gave back other data"),
        ("bad_products", "results differ"),
    ):
        if bad := [index for index, own in by_gpu.items() if any(record[key] for record in own)]:
            return Result(
                "gpu.burn", "fail", (), f"{named(bad)}: {what}.", remedy="Replace the GPU."
            )
    if failure := next(filter(None, map(Launched.failure, jobs)), None):
        return unanswered("gpu.burn", failure)
    # All GPUs lose some speed as they warm up. One that ends with its siblings has not faded.
    for index, own in sorted(by_gpu.items(), key=lambda item: item[1][-1]["last"]):
        first, last, celsius = own[0]["first"], own[-1]["last"], own[-1]["celsius"]
        behind = last < _FADED * usual
        if last < _FADED * first and (behind or last < _FADED**2 * first):
            message = (
                f"GPU {index} slows from {short(first):g} to {short(last):g} TFLOPS as it heats "
                f"to {celsius} C. Its siblings end at {short(usual):g}."
            )
            remedy = "Check its heat sink, the fans and the air flow."
            return Result(
                "gpu.burn",
                "fail" if behind else "warn",
                (),
                message,
                short(last),
                short(usual),
                "TFLOPS",
                remedy,
            )
    return Result(
        "gpu.burn", "pass", (), "Every GPU filled its memory, computed right and held its speed."
    )


@check("gpu.counters", facts=[STATE, rdma.PORTS], level="burn-in")
def gpu_counters(survey: Survey) -> Iterator[Result]:
    outcome = _outcome(survey)
    counters = outcome.counters
    return folded(
        {
            host.name: judge_gpu_counters(counters["gpus"][host.name], counters["xids"][host.name])
            for host in outcome.hosts
            if host.group.spec.gpus
        }
    )


def judge_gpu_counters(gpus: Readings, log: Readings) -> Result:
    new = Counter(text_of(log.after).splitlines()) - Counter(text_of(log.before).splitlines())
    logged = replace(xid.xid(Output(0, "\n".join(new.elements()), "")), id="gpu.counters")
    if logged.status == "fail":
        return logged
    if isinstance(gpus.before, Unknown) or isinstance(gpus.after, Unknown):
        return unanswered(
            "gpu.counters", gpus.after if isinstance(gpus.after, Unknown) else gpus.before
        )
    before, after = smi.read_state(gpus.before), smi.read_state(gpus.after)
    if isinstance(before, str):
        return Result("gpu.counters", "skip", (), f"Not tested: {before}.")
    now = {} if isinstance(after, str) else {gpu.bus: gpu for gpu in after.gpus}
    faults = []
    for old in before.gpus:
        if not (gpu := now.get(old.bus)):
            faults.append(f"GPU {old.index} is gone")
            continue
        grown = (
            (gpu.uncorrected - old.uncorrected, 0, "uncorrectable memory errors"),
            (gpu.remapped - old.remapped, 0, "remapped rows"),
            (gpu.corrected - old.corrected, _MANY_CORRECTIONS, "corrected memory errors"),
            (gpu.replays - old.replays, _MANY_REPLAYS, "PCIe replays"),
        )
        faults += [f"GPU {old.index} had {n} {what}" for n, most, what in grown if n > most]
    if faults:
        message = f"{'; '.join(faults)} during the burn-in."
        return Result("gpu.counters", "fail", (), message, remedy="Have the GPU replaced.")
    if logged.status == "warn":
        return logged
    return Result("gpu.counters", "pass", (), "No ECC, PCIe or Xid count grew.")


@check("net.rdma.counters", facts=[STATE, rdma.PORTS], level="burn-in")
def rail_counters(survey: Survey) -> Iterator[Result]:
    outcome = _outcome(survey)
    results = {}
    for host in outcome.hosts:
        own = outcome.counters["ports"][host.name]
        before, after = (
            port_counters.read_counts(Output(0, text_of(one), ""))
            for one in (own.before, own.after)
        )
        hours = outcome.burn.seconds / 3600
        grown = port_counters.growth(before, after)
        results[host.name] = port_counters.judge(
            "net.rdma.counters", grown, hours, 0, "during the burn-in"
        )
    return folded(results)
