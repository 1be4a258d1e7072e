"""Rewrites the tables of checks.md from the checks' declarations."""

import re
from pathlib import Path

from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.checks.engine.registry import GROUPS, LEVELS, Check, all_checks

PAGE = Path(__file__).with_name("checks.md")
_TABLES = re.compile(r"(?s)(<!-- `make docs` writes .*? -->\n).*(<!-- end -->)")
_HARMS = {Harm.BREAKS_JOBS: "breaks jobs", Harm.SLOWS_JOBS: "slows jobs", Harm.UNSURE: "unsure"}
_CURES = {Cure.PERSON: "", Cure.REBOOT: "; reboot", Cure.CLEANUP: "; cleanup"}


def _row(check: Check) -> str:
    traits = check.traits
    failure = _HARMS[traits.harm] + _CURES[traits.cure]
    return f"| `{check.id}` | {check.passes_when} | {failure} |\n"


def tables() -> str:
    checks = sorted(all_checks().values(), key=lambda one: (GROUPS.index(one.group), one.id))
    by_title = {"Level `quick`, and run by each node itself": [c for c in checks if c.on_node]}
    for level in LEVELS:
        by_title[f"Level `{level}`"] = [c for c in checks if c.level == level and not c.on_node]
    return "".join(
        f"\n### {title}\n\n| Id | Passes when | Failure |\n|---|---|---|\n"
        + "".join(map(_row, own))
        for title, own in by_title.items()
    )


def page() -> str:
    return _TABLES.sub(lambda found: f"{found[1]}{tables()}\n{found[2]}", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
