"""What a burn-in showed: wrong results, GPUs that fade as they heat, and counters that grew."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.checks import port_counters, xid
from hpcdeploy.agent.health.result import (
    Result,
    failed,
    finding,
    folded,
    not_judged,
    passed,
    skipped,
    unanswered,
)
from hpcdeploy.agent.health.smi import labels, named
from hpcdeploy.agent.health.traits import Harm, Needs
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
    "xids": xid.LOG,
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


def _left_out(outcome: Outcome, hosts: Sequence[Host]) -> Iterator[Result]:
    why = "no round of the burn-in ended"
    missed = [host.name for host in hosts if host not in outcome.hosts]
    return skipped({name: outcome.burn.taken.get(name, why) for name in missed})


@check(
    "host.burn",
    "Every CPU reads back what it wrote, and the RAM counts no errors. Up to 100 corrected "
    "errors are a warning",
    needs=Needs.LOAD,
    harm=Harm.BREAKS_JOBS,
    facts=[STATE, rdma.PORTS],
    level="burn-in",
)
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
    yield from _left_out(outcome, [h for h in survey.hosts if h.has("compute")])


def judge_host(jobs: Sequence[Launched], ram: Readings, round_seconds: float) -> Result:
    records = [record for job in jobs for record in job.records() if "cpus" in record]
    if wrong := sorted({cpu for record in records for cpu in record["wrong"]}):
        message = f"CPU {', '.join(map(str, wrong))} read back other data than was written."
        return failed(message, remedy="Have the CPU and its DIMMs tested.")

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
        return finding("fail" if is_bad else "warn", message, remedy=remedy)
    if len(records) < len(jobs):
        return unanswered(next(filter(None, map(Launched.failure, jobs)), "no result"))
    spent = clock(round(len(jobs) * round_seconds))
    return passed(f"CPUs and RAM gave right results for {spent}.")


@check(
    "gpu.burn",
    "Every GPU fills and verifies its memory, and computes the same each time. None slows by over "
    "10% as it heats and ends behind its siblings, which only slows jobs",
    needs=Needs.LOAD,
    harm=Harm.BREAKS_JOBS,
    facts=[STATE, rdma.PORTS],
    level="burn-in",
)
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
                results[name] = not_judged(f"Not tested: {why}.")
            else:
                results[name] = judge_gpus(own, statistics.median_high(last or [0]))
    yield from folded(results)
    yield from _left_out(outcome, list(states(survey)))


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
            return failed(f"{named(bad)}: {what}.", remedy="Replace the GPU.", devices=labels(bad))
    if failure := next(filter(None, map(Launched.failure, jobs)), None):
        return unanswered(failure)
    # All GPUs lose some speed as they warm up. One that ends with its siblings has not faded.
    for index, own in sorted(by_gpu.items(), key=lambda item: item[1][-1]["last"]):
        first = own[0]["first"]
        last = own[-1]["last"]
        celsius = own[-1]["celsius"]
        behind = last < _FADED * usual
        if last < _FADED * first and (behind or last < _FADED**2 * first):
            message = (
                f"GPU {index} slows from {short(first):g} to {short(last):g} TFLOPS as it heats "
                f"to {celsius} C. Its siblings end at {short(usual):g}."
            )
            remedy = "Check its heat sink, the fans and the air flow."
            return finding(
                "fail" if behind else "warn",
                message,
                measured=short(last),
                expected=short(usual),
                unit="TFLOPS",
                remedy=remedy,
                harm=Harm.SLOWS_JOBS,
                devices=labels([index]),
            )
    return passed("Every GPU filled its memory, computed right and held its speed.")


@check(
    "gpu.counters",
    "The burn-in brought no hardware Xid, uncorrectable error or remapped row, and on each GPU at "
    "most 100 corrected errors and 100 PCIe replays",
    needs=Needs.LOAD,
    harm=Harm.BREAKS_JOBS,
    facts=[STATE, rdma.PORTS],
    level="burn-in",
)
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
    logged = xid.judge_events(xid.read_events("\n".join(new.elements())))
    if logged.status == "fail":
        return logged
    if isinstance(gpus.before, Unknown) or isinstance(gpus.after, Unknown):
        return unanswered(gpus.after if isinstance(gpus.after, Unknown) else gpus.before)
    before = smi.read_state(gpus.before)
    after = smi.read_state(gpus.after)
    if isinstance(before, str):
        return not_judged(f"Not tested: {before}.")
    now = {} if isinstance(after, str) else {gpu.bus: gpu for gpu in after.gpus}
    faults: list[tuple[int, str]] = []
    for old in before.gpus:
        if not (gpu := now.get(old.bus)):
            faults.append((old.index, "is gone"))
            continue
        grown = (
            (gpu.uncorrected - old.uncorrected, 0, "uncorrectable memory errors"),
            (gpu.remapped - old.remapped, 0, "remapped rows"),
            (gpu.corrected - old.corrected, _MANY_CORRECTIONS, "corrected memory errors"),
            (gpu.replays - old.replays, _MANY_REPLAYS, "PCIe replays"),
        )
        faults += [(old.index, f"had {n} {what}") for n, most, what in grown if n > most]
    if faults:
        message = (
            "; ".join(f"GPU {index} {what}" for index, what in faults) + " during the burn-in."
        )
        culprits = labels({index for index, _ in faults})
        return failed(message, remedy="Have the GPU replaced.", devices=culprits)
    if logged.status == "warn":
        return logged
    return passed("No ECC, PCIe or Xid count grew.")


@check(
    "net.rdma.counters",
    "During the burn-in no port went down, or counted over 120 errors an hour",
    needs=Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE, rdma.PORTS],
    level="burn-in",
)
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
        grown = port_counters.growth(after | before, after)
        results[host.name] = port_counters.judge(grown, hours, 0, "during the burn-in")
    return folded(results)
