"""A plan as Markdown, for a merge request. All text from the file or the hosts is set as code."""

import re

from hpcdeploy.base.hostlist import fold
from hpcdeploy.operations import plan_words
from hpcdeploy.operations.changes import Change, count
from hpcdeploy.operations.saved_plan import SavedPlan

_DIFF_LINES = 40


def markdown(plan: SavedPlan) -> str:
    hosts = {host for change in plan.changes for host in change.hosts}
    blocks = [f"## Plan for {_code(plan.cluster)}"]
    if plan.changes:
        blocks.append(f"{count(len(plan.changes), 'change')} on {_code(fold(hosts))}.")
    else:
        blocks.append(f"Nothing differs{' on the hosts that could be read' * bool(plan.unread)}.")
    if unread := set(plan.unread).difference(plan.away):
        blocks.append(f"**Not read, and so not in this plan:** {_code(fold(unread))}")
    if later := set(plan.unread).intersection(plan.away):
        blocks.append(f"Away, and left for later: {_code(fold(later))}")
    if plan.limit:
        blocks.append(f"It is limited to {_code(plan.limit)}.")
    if plan.adopt:
        blocks.append(f"**It replaces what was there first** in {_code(', '.join(plan.adopt))}.")
    deeds = plan_words.costs(plan.changes, plan.consequences)
    deeds += plan_words.overwrites_and_grants(plan.changes)
    if deeds:
        blocks.append("**To approve this plan is to agree that it:**")
        blocks.append("\n".join(f"- {_code(deed)}" for deed in deeds))
    for group in plan_words.overview(plan.changes):
        blocks.append(f"On {_code(group.hosts)}:")
        blocks.append("\n".join(f"- {topic}: {_code(work)}" for topic, work in group.work.items()))
    if plan.changes:
        blocks.append("<details><summary>Each change in full</summary>")
    # The costly ones come first, where a reader who tires still sees them.
    for change in sorted(plan.changes, key=lambda change: not change.needs_confirming):
        blocks += _described(change)
    if plan.changes:
        blocks.append("</details>")
    return "\n\n".join(blocks)


def _described(change: Change) -> list[str]:
    verb, thing = plan_words.phrase(change)
    title = f"**{verb.capitalize()}** {_code(thing)} on {_code(fold(change.hosts))}"
    if change.cost != "live":
        title += f" (**{change.cost}**)"
    lines = change.diff.splitlines()
    if not lines:
        return [title]
    if len(lines) > _DIFF_LINES:
        lines[_DIFF_LINES:] = [f"... and {len(lines) - _DIFF_LINES} more lines, in the saved plan"]
    fence = _backticks(change.diff, 3)
    return [title, "\n".join([f"{fence}diff", *lines, fence])]


def _backticks(text: str, least: int) -> str:
    """More than the text has in a row, so that it cannot end its own quoting."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    mark = _backticks(text, 1)
    space = " " if "`" in text else ""
    return f"{mark}{space}{' '.join(text.split())}{space}{mark}"
