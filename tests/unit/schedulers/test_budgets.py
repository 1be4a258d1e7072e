"""An account's `gpu_hours`."""

from datetime import date

import pytest

from hpcdeploy.agent.schedulers.slurm_budgets import period_start, spent
from hpcdeploy.schedulers.slurm import accounts, conf


@pytest.mark.parametrize(
    ("period", "start"),
    [
        ("weekly", date(2030, 6, 9)),
        ("monthly", date(2030, 6, 1)),
        ("quarterly", date(2030, 4, 1)),
        ("yearly", date(2030, 1, 1)),
    ],
)
def test_a_period_begins_with_the_calendars(period, start):
    assert period_start(period, date(2030, 6, 12)) == period_start(period, start) == start


def test_an_account_spends_the_budgets_above_it_too():
    parents = {"root": "", "lab": "root", "vision": "lab", "speech": "lab", "other": "root"}
    hours = {"vision": 6, "speech": 4, "other": 99}
    assert spent({"lab": 10, "vision": 7, "speech": 4}, parents, hours) == {"lab", "speech"}


def test_a_budget_ends_no_decay_and_sets_no_limit_that_a_job_would_take_for_its_time(load):
    cluster = load("""
        os: debian-12
        nodes:
          head: {hosts: head, roles: [controller]}
          gpu: {hosts: g1, cpus: 4, memory: 8GiB, gpus: {model: l4, count: 2}}
        scheduler: {accounts: {vision: {gpu_hours: 1000}}}
    """)
    assert not {"PriorityDecayHalfLife", "PriorityUsageResetPeriod"} & conf.settings(cluster).keys()
    assert "Mins" not in str(accounts.objects(cluster))
