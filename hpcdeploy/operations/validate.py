"""validate, and the checks that `apply` ends with."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from hpcdeploy.agent.healing.questions import Overview
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.verdict import Had
from hpcdeploy.base import hostlist
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.checks.engine import expected_failures
from hpcdeploy.checks.engine.registry import GROUPS, all_checks
from hpcdeploy.checks.engine.run import run_checks, selectable
from hpcdeploy.checks.engine.survey import TIME_LIMIT, Survey
from hpcdeploy.checks.engine.untested import untested
from hpcdeploy.checks.reports import Findings
from hpcdeploy.checks.reports.html import html
from hpcdeploy.checks.reports.junit import junit
from hpcdeploy.checks.reports.prometheus import prometheus
from hpcdeploy.checks.store import evidence, last_checks
from hpcdeploy.checks.store.evidence import Evidence, Level, StoredEvidence
from hpcdeploy.checks.suites.parts import failed_parts
from hpcdeploy.maintenance import away, pasts
from hpcdeploy.maintenance.culprits import culprits, drain_culprits
from hpcdeploy.maintenance.drains import Drains
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import choices, duration, selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state import measured

_MAX_TIME_LIMIT = 3600
_WRITERS: dict[str, Callable[[Findings], str]] = {
    "--junit": junit,
    "--html": html,
    "--prometheus": prometheus,
    "--save-evidence": lambda findings: findings.record.model_dump_json(),
}


@dataclass(frozen=True)
class CheckOptions:
    only: Sequence[str] = ()
    level: str | None = None
    user: str | None = None
    time_limit: str | None = None
    strict: bool = False
    python: str | None = None
    # How long a burn-in loads the hosts.
    burn_for: str | None = None


@dataclass(frozen=True)
class ValidateRequest:
    source: Source
    limit: str | None = None
    options: CheckOptions = field(default_factory=CheckOptions)
    drain: bool = False
    from_evidence: Path | None = None
    # By the flag that names each.
    outputs: dict[str, Path | None] = field(default_factory=dict)
    accept: bool = False


@dataclass
class ValidateResult(Outcome):
    checks: list[Result] = field(default_factory=list)
    # None unless draining was asked for.
    drained: list[str] | None = None
    # Nodes that are known to be out. Their failures are warnings, unless they are new.
    away: list[str] = field(default_factory=list)


def validate(request: ValidateRequest, listener: Listener) -> ValidateResult:
    result = ValidateResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        _refuse_bad_flags(cluster, request)
        if request.from_evidence:
            kept = _saved_evidence(cluster, request.from_evidence, request)
            hosts = [cluster.hosts[name] for name in kept.record.hosts if name in cluster.hosts]
            if gone := [name for name in kept.record.hosts if name not in cluster.hosts]:
                message = f"Not judged, since the file no longer has them: {hostlist.fold(gone)}."
                result.warn([Problem("not-judged", message, "Give that run's cluster file.")])
        else:
            hosts = selected_hosts(cluster, request.limit)
            kept = _new_evidence(cluster, hosts, request.options)
            expected = _expected_failures(cluster, away.read_overview(cluster), hosts)
            # Whoever names only such nodes, or burns them in, asks whether they are mended.
            has_others = any(h.name not in expected for h in hosts if h.has("compute"))
            if (has_others or not request.limit) and kept.record.level != "burn-in":
                kept.record.expected_failures = expected
            if request.accept:
                _accept(result, listener, cluster, hosts)
        survey, findings = _judge(result, listener, cluster, hosts, kept, request.options)
        result.checks = list(findings.results)
        warned = {name for one in result.checks if one.status == "warn" for name in one.hosts}
        result.away = [name for name in kept.record.expected_failures if name in warned]
        if request.drain:
            result.drained = _drain(result, survey)
        for flag, path in request.outputs.items():
            if path:
                _write(path, _WRITERS[flag](findings))
        result.add(untested(kept.record, findings.results))
        if survey.stopped:
            message = "The burn-in was stopped. The findings are of the rounds that ended."
            result.add([Problem("interrupted", message, "Run it again for the whole time.")])
            result.fail(130)
    return result


def _expected_failures(
    cluster: Cluster, overview: Overview, hosts: list[Host]
) -> dict[str, list[str]]:
    expected = expected_failures.by_host(overview, away.may_be_silent(cluster, overview))
    return {host.name: expected[host.name] for host in hosts if host.name in expected}


def _accept(result: Outcome, listener: Listener, cluster: Cluster, hosts: list[Host]) -> None:
    """Takes the hosts as they are now for what they should be."""
    if healed := {host.name for host in hosts}.intersection(cluster.healed_nodes):
        message = f"--accept leaves {hostlist.fold(healed)} to healing."
        result.warn([Problem("usage", message, "Accept such a node with `node resume --force`.")])
    only = [check.id for check in all_checks().values() if check.on_node]
    kept = _new_evidence(cluster, hosts, CheckOptions(only))
    survey, found = run_checks(cluster, hosts, kept, listener.doing, had=pasts.kept_here(cluster))
    pasts.keep(survey, found, accept=True)


def _drain(result: ValidateResult, survey: Survey) -> list[str]:
    """The reports are still written if this fails."""
    cluster = survey.cluster
    faults, warnings = culprits(result.checks, {h.name for h in cluster.with_role("compute")})
    result.add(warnings)
    try:
        if survey.submit_host:
            return drain_culprits(Drains(cluster, survey.submit_host.name), faults)
    except Failure as failure:
        result.add(failure.problems)
    return []


def check_hosts(
    result: Outcome,
    listener: Listener,
    cluster: Cluster,
    hosts: list[Host],
    options: CheckOptions | None = None,
    overview: Overview | None = None,
) -> list[Result]:
    """A check that fails also fails `result`, unless the `overview` leads one to expect that."""
    options = options or CheckOptions()
    kept = _new_evidence(cluster, hosts, options)
    if overview:
        kept.record.expected_failures = _expected_failures(cluster, overview, hosts)
    return list(_judge(result, listener, cluster, hosts, kept, options)[1].results)


def quick_results(
    cluster: Cluster,
    hosts: list[Host],
    listener: Listener,
    also: Sequence[str] = (),
    had: Mapping[str, Had] | None = None,
) -> list[Result]:
    """`also` names checks of a higher level."""
    only = [*GROUPS, *(check for check in also if check in all_checks())] if also else []
    kept = _new_evidence(cluster, hosts, CheckOptions(only))
    known = dict(had or {})
    for name, own in pasts.kept_here(cluster).items():
        known[name] = {**known.get(name, {}), **own}
    return run_checks(cluster, hosts, kept, listener.doing, had=known)[1]


def _refuse_bad_flags(cluster: Cluster, request: ValidateRequest) -> None:
    """Before the run, which may take long."""
    if request.options.user and not cluster.spec.become:
        message = "--as needs root, and the file has `become: false`."
        raise BadInput(Problem("usage", message, "Leave it out."))
    if request.drain and not cluster.queue:
        message = "--drain needs a scheduler, and the file declares none."
        raise BadInput(Problem("usage", message, "Leave it out."))
    taken = {path.resolve() for path in (request.source.file, request.from_evidence) if path}
    for flag, path in request.outputs.items():
        if not path:
            continue
        if path.resolve() in taken or not _can_write(path):
            message = f"{path} cannot be written, or is read or written under another flag."
            remedy = "Name a file of its own, in a folder that exists."
            raise BadInput(Problem("output", message, remedy, path=flag))
        taken.add(path.resolve())


def _saved_evidence(cluster: Cluster, file: Path, request: ValidateRequest) -> Evidence:
    live = {
        "--limit": request.limit,
        "--level": request.options.level,
        "--as": request.options.user,
        "--time-limit": request.options.time_limit,
        "--drain": request.drain,
        "--accept": request.accept,
        "--python": request.options.python,
        "--for": request.options.burn_for,
    }
    if given := [flag for flag, value in live.items() if value]:
        message = f"{given[0]} is for a run on the hosts."
        raise BadInput(Problem("usage", message, "Leave it out with --from-evidence."))
    record = evidence.read(file)
    if record.cluster != cluster.name:
        message = (
            f"It is of the cluster {record.cluster!r}, and the file describes {cluster.name!r}."
        )
        remedy = "Give that cluster's file."
        raise BadInput(Problem("bad-evidence", message, remedy, file=str(file)))
    record.only = _only(request.options) or record.only
    return Evidence(record, file)


def _new_evidence(cluster: Cluster, hosts: list[Host], options: CheckOptions) -> Evidence:
    level = choices("--level", [options.level or "quick"], get_args(Level))[-1]
    names = [host.name for host in hosts]
    fields = {
        "cluster": cluster.name,
        "level": level,
        "only": _only(options),
        "user": options.user,
        "hosts": names,
        "python": options.python,
        "burn_seconds": _burn_seconds(level, options.burn_for),
    }
    return Evidence(StoredEvidence.model_validate({"format": 1, **fields}))


def _burn_seconds(level: str, text: str | None) -> float:
    seconds = duration("--for", text, 3600)
    if text and level != "burn-in":
        raise BadInput(
            Problem("usage", "It is for a burn-in.", "Add --level burn-in.", path="--for")
        )
    if not 10 <= seconds <= 7 * 86400:
        raise BadInput(
            Problem("usage", f"{text} is out of range.", "Give from 10s to 7d.", path="--for")
        )
    return seconds


def _only(options: CheckOptions) -> list[str]:
    return choices("--only", list(options.only), tuple(selectable()))


def _seconds(text: str | None) -> float:
    seconds = duration("--time-limit", text, TIME_LIMIT)
    if not 0 < seconds <= _MAX_TIME_LIMIT:
        raise BadInput(
            Problem("usage", f"{text} is out of range.", "Give from 1s to 1h.", path="--time-limit")
        )
    return seconds


def _judge(
    result: Outcome,
    listener: Listener,
    cluster: Cluster,
    hosts: list[Host],
    kept: Evidence,
    options: CheckOptions,
) -> tuple[Survey, Findings]:
    seconds = _seconds(options.time_limit)
    names = hostlist.fold(host.name for host in hosts)
    listener.say(f"Judging {names}" if kept.saved_in else f"Checking {names}")

    def save() -> None:
        # A folder that cannot be written is no reason to fail the checks.
        with contextlib.suppress(OSError):
            if not kept.saved_in:
                _write(measured.cache_file(cluster, "evidence"), kept.record.model_dump_json())

    had, warnings = ({}, []) if kept.saved_in else pasts.recall(cluster, hosts)
    result.add(warnings)
    survey, found = run_checks(cluster, hosts, kept, listener.doing, seconds, save, had)
    parts = failed_parts(survey, found)
    judged = list(expected_failures.as_warnings(found, kept.record.expected_failures))
    findings = Findings(kept.record, judged, survey.charts, options.strict, parts)
    if any(map(findings.fails, judged)):
        result.fail(1)
    if not kept.saved_in:
        pasts.keep(survey, found)
        measured.save(cluster, ((check.id, check.figures(), check.unit) for check in found))
        last_checks.save(cluster, kept.record, judged)
    save()
    return survey, findings


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return path.is_char_device() or path.is_fifo()


def _can_write(path: Path) -> bool:
    return _is_stream(path) or (
        not path.is_dir() and path.parent.is_dir() and os.access(path.parent, os.W_OK)
    )


def _write(path: Path, text: str) -> None:
    """All at once, since a collector may read it at any moment."""
    if _is_stream(path):
        path.write_text(text, "utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, "utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
