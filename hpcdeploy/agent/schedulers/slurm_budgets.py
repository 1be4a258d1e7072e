"""Closes the GPUs to an account that has spent its hours, until its next period begins.

Slurm's own budgets count the usage that fair share lets decay, and give a job without --time the
whole budget as its limit.
"""

from __future__ import annotations

import datetime
import time
from collections.abc import Collection, Mapping

from hpcdeploy.agent.schedulers.interface import call
from hpcdeploy.agent.schedulers.slurm_usage import ReadUsage

_CLOSED = "gres/gpu=0"
_MONTHS = {"monthly": 1, "quarterly": 3, "yearly": 12}


def period_start(period: str, today: datetime.date) -> datetime.date:
    """A week begins on Sunday, as it does in Slurm."""
    if period == "weekly":
        return today - datetime.timedelta(today.isoweekday() % 7)
    return today.replace(month=today.month - (today.month - 1) % _MONTHS[period], day=1)


def spent(
    budgets: Mapping[str, int], parents: Mapping[str, str], hours: Mapping[str, float]
) -> set[str]:
    """The hours of an account count for those above it too."""
    used = dict.fromkeys(budgets, 0.0)
    for account, own in hours.items():
        while account:
            if account in used:
                used[account] += own
            account = parents.get(account, "")
    return {account for account, budget in budgets.items() if used[account] >= budget}


def setting(cluster: str, accounts: Collection[str], closed: bool) -> list[str]:
    where = ["where", f"name={','.join(sorted(accounts))}", f"cluster={cluster}"]
    limit = f"GrpTRESRunMins={_CLOSED if closed else 'gres/gpu=-1'}"
    return ["sacctmgr", "--immediate", "modify", "account", *where, "set", limit]


def main(cluster: str, period: str, budgets: dict[str, int]) -> int:
    show = ["sacctmgr", "--noheader", "--parsable2", "show", "association", f"cluster={cluster}"]
    listed = call([*show, "format=User,Account,ParentName,GrpTRESRunMins"])
    rows = [line.split("|")[1:] for line in listed.splitlines() if line.startswith("|")]
    closed = {account for account, _, limits in rows if _CLOSED in limits.split(",")}
    since = time.mktime(period_start(period, datetime.date.today()).timetuple())
    hours = {usage.name: usage.gpu_hours for usage in ReadUsage(since, "account").answer()}
    due = spent(budgets, {account: parent for account, parent, _ in rows}, hours)
    if closing := due - closed:
        call(setting(cluster, closing, True))
    if opening := closed.intersection(budgets) - due:
        call(setting(cluster, opening, False))
    return 0
