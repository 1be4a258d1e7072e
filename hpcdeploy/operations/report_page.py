"""A report's figures in words, and as one page that needs no other file and runs no script."""

from pathlib import Path
from typing import TYPE_CHECKING

from hpcdeploy.base.durations import spoken
from hpcdeploy.base.hostlist import fold
from hpcdeploy.maintenance.delivery import Durations

if TYPE_CHECKING:
    from hpcdeploy.operations.report import AccountUse, ReportResult


def figures(result: "ReportResult") -> dict[str, str]:
    hours = result.gpu_hours
    assert hours
    return {
        "Availability": f"{result.availability:.2%}",
        "Goodput": "no GPU was used" if result.goodput is None else f"{result.goodput:.2%}",
        "Capacity": f"{hours.capacity:,.1f} GPU hours",
        "Used": f"{hours.used:,.1f}, of which {hours.wasted:,.1f} in runs that a fault ended",
        "Idle": f"{hours.idle:,.1f}, of which {hours.maintenance:,.1f} in maintenance",
        "Lost to faults": f"{hours.lost:,.1f}",
        "Waiting": _spoken(result.waiting),
        "Time to notice": _spoken(result.time_to_notice),
        "Time to repair": _spoken(result.time_to_repair),
    }


def budget(account: "AccountUse") -> str:
    """Empty if it has none."""
    if account.budget_used is None:
        return ""
    return f"{account.budget_used:.1%} of its {account.budget_period} {account.budget:,} spent"


def _spoken(found: Durations | None) -> str:
    if not found:
        return "none measured"
    return (
        f"median {spoken(found.median_seconds)}, longest {spoken(found.longest_seconds)} "
        f"({found.count:,} measured)"
    )


def page(name: str, result: "ReportResult") -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["fold"] = fold
    environment.filters["budget"] = budget
    template = environment.get_template("report.html.j2")
    return template.render(name=name, report=result, figures=figures(result))
