"""validate, and the checks that `apply` ends with."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import get_args

from hpcdeploy import checks
from hpcdeploy.agent import hostlist
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.checks.drain import drain
from hpcdeploy.checks.engine.survey import TIME_LIMIT
from hpcdeploy.checks.reports import Findings
from hpcdeploy.checks.reports.html import html
from hpcdeploy.checks.reports.junit import junit
from hpcdeploy.checks.reports.prometheus import prometheus
from hpcdeploy.checks.store import evidence
from hpcdeploy.checks.store.evidence import Evidence, Level, Record
from hpcdeploy.cli import tables
from hpcdeploy.cli.progress import Progress
from hpcdeploy.cli.selection import choices, duration, selected_hosts
from hpcdeploy.cli.source import Source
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
class Flags:
    only: Sequence[str] = ()
    level: str | None = None
    user: str | None = None
    time_limit: str | None = None
    strict: bool = False
    drain: bool = False
    from_evidence: Path | None = None
    # By the flag that names each.
    outputs: dict[str, Path | None] = field(default_factory=dict)


def validate(report: Report, source: Source, limit: str | None, flags: Flags) -> None:
    report.fields["checks"] = []
    cluster = source.load(report)
    if flags.user and not cluster.spec.become:
        raise BadInput(
            Problem("usage", "--as needs root, and the file has `become: false`.", "Leave it out.")
        )
    if flags.drain and cluster.scheduler == "none":
        raise BadInput(
            Problem(
                "usage", "--drain needs a scheduler, and the file declares none.", "Leave it out."
            )
        )
    # Before the run, which may take long.
    inputs = {path.resolve() for path in (source.file, flags.from_evidence) if path}
    for flag, path in flags.outputs.items():
        if path and (path.resolve() in inputs or not _can_write(path)):
            message = f"{path} cannot be written, or is read or written under another flag."
            raise BadInput(
                Problem(
                    "output", message, "Name a file of its own, in a folder that exists.", path=flag
                )
            )
        inputs |= {path.resolve()} if path else set()
    if not flags.from_evidence:
        run_and_report(report, cluster, selected_hosts(cluster, limit), flags)
        return
    live = {
        "--limit": limit,
        "--level": flags.level,
        "--as": flags.user,
        "--time-limit": flags.time_limit,
        "--drain": flags.drain,
    }
    if given := [flag for flag, value in live.items() if value]:
        raise BadInput(
            Problem(
                "usage",
                f"{given[0]} is for a run on the hosts.",
                "Leave it out with --from-evidence.",
            )
        )
    record = evidence.read(flags.from_evidence)
    if record.cluster != cluster.name:
        message = (
            f"It is of the cluster {record.cluster!r}, and the file describes {cluster.name!r}."
        )
        raise BadInput(
            Problem(
                "bad-evidence", message, "Give that cluster's file.", file=str(flags.from_evidence)
            )
        )
    record.only = _only(flags) or record.only
    hosts = [cluster.hosts[name] for name in record.hosts if name in cluster.hosts]
    _judge(report, cluster, hosts, Evidence(record, flags.from_evidence), flags)


def run_and_report(
    report: Report, cluster: Cluster, hosts: list[Host], flags: Flags | None = None
) -> None:
    flags = flags or Flags()
    _judge(report, cluster, hosts, _new_evidence(cluster, hosts, flags), flags)


def quick_results(cluster: Cluster, hosts: list[Host], progress: Progress) -> list[Result]:
    return checks.run_checks(
        cluster, hosts, _new_evidence(cluster, hosts, Flags()), progress.doing
    )[1]


def _new_evidence(cluster: Cluster, hosts: list[Host], flags: Flags) -> Evidence:
    level = choices("--level", [flags.level or "quick"], get_args(Level))[-1]
    names = [host.name for host in hosts]
    fields = {
        "cluster": cluster.name,
        "level": level,
        "only": _only(flags),
        "user": flags.user,
        "hosts": names,
    }
    return Evidence(Record.model_validate({"format": 1, **fields}))


def _only(flags: Flags) -> list[str]:
    return choices("--only", list(flags.only), (*checks.GROUPS, *checks.CHECKS))


def _seconds(text: str | None) -> float:
    seconds = duration("--time-limit", text, TIME_LIMIT)
    if not 0 < seconds <= _MAX_TIME_LIMIT:
        raise BadInput(
            Problem("usage", f"{text} is out of range.", "Give from 1s to 1h.", path="--time-limit")
        )
    return seconds


def _judge(
    report: Report, cluster: Cluster, hosts: list[Host], kept: Evidence, flags: Flags
) -> None:
    seconds = _seconds(flags.time_limit)
    with Progress() as progress:
        progress.say(
            f"{'Judging' if kept.saved_in else 'Checking'} "
            f"{hostlist.fold(host.name for host in hosts)}"
        )
        survey, results = checks.run_checks(cluster, hosts, kept, progress.doing, seconds)
    findings = Findings(kept.record, results, survey.charts, flags.strict)
    report.fields["checks"] = [asdict(result) for result in results]
    if not report.as_json:
        tables.print_checks(results)
    if any(map(findings.fails, results)):
        report.fail(1)
    if not kept.saved_in:
        measured.save(cluster, ((result.id, result.figures(), result.unit) for result in results))
        # A folder that cannot be written is no reason to fail the checks.
        with contextlib.suppress(OSError):
            _write(measured.cache_file(cluster, "evidence"), kept.record.model_dump_json())
    if flags.drain:
        report.fields["drained"], problems = drain(survey, results)
        report.add(problems)
        report.print(f"Drained {hostlist.fold(report.fields['drained']) or 'no node'}.")
    for flag, path in flags.outputs.items():
        if path:
            _write(path, _WRITERS[flag](findings))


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
