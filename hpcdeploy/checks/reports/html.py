"""One page that needs no other file and runs no script.

Jinja escapes every value, so text from hosts stays text.
"""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from hpcdeploy.agent.health.result import Result
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.charts import Curves, Matrix
from hpcdeploy.checks.engine.verdicts import short
from hpcdeploy.checks.reports import STATUSES, Findings

_WIDTH = 440
_HEIGHT = 240
# With more lines than this, those between the slowest and the fastest are left out.
_LINES = 8


@dataclass(frozen=True)
class _Plot:
    title: str
    lines: list[tuple[str, list[tuple[float, float]], float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, float]]
    floor: float | None
    left_out: int


def _plot(curves: Curves) -> _Plot:
    ranked = sorted(curves.lines.items(), key=lambda item: item[1][-1][1], reverse=True)
    shown = ranked if len(ranked) <= _LINES else [*ranked[:2], *ranked[2 - _LINES :]]
    sizes = sorted({size for _, points in shown for size, _ in points})
    highest = max(curves.floor, *(rate for _, points in shown for _, rate in points))
    power = 10.0 ** math.floor(math.log10(highest / 4))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * 4 >= highest)
    top = math.ceil(highest / step)

    def x(size: int) -> float:
        return round(_WIDTH * math.log(size / sizes[0]) / (math.log(sizes[-1] / sizes[0]) or 1), 1)

    def y(rate: float) -> float:
        return round(_HEIGHT * (1 - rate / (top * step)), 1)

    return _Plot(
        curves.title,
        [
            (label, [(x(size), y(rate)) for size, rate in points], short(points[-1][1]))
            for label, points in shown
        ],
        [(x(size), _size(size)) for size in sizes],
        [(y(tick * step), short(tick * step)) for tick in range(top + 1)],
        y(curves.floor) if curves.floor else None,
        len(ranked) - len(shown),
    )


def _size(size: int) -> str:
    power = min(size.bit_length() - 1, 30) // 10
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def html(findings: Findings) -> str:
    record = findings.record
    by_host: dict[str, list[Result]] = {host: [] for host in record.hosts}
    for result in findings.worst_first():
        for host in result.hosts:
            by_host.setdefault(host, []).append(result)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["fold"] = fold
    return environment.get_template("report.html.j2").render(
        record=record,
        date=f"{datetime.fromtimestamp(record.time, UTC):%Y-%m-%d %H:%M} UTC",
        statuses=STATUSES[::-1],
        counts=Counter(result.status for result in findings.results),
        results=findings.worst_first(),
        by_host=by_host,
        parts=findings.parts,
        matrices=[chart for chart in findings.charts if isinstance(chart, Matrix) and chart.cells],
        plots=[_plot(chart) for chart in findings.charts if isinstance(chart, Curves)],
        width=_WIDTH,
        height=_HEIGHT,
    )
