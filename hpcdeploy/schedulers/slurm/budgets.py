"""The accounts' `gpu_hours`. A timer on the controller compares them with the database."""

import shlex
from collections.abc import Iterator

from hpcdeploy.agent.schedulers import slurm_budgets
from hpcdeploy.components.component import Site
from hpcdeploy.components.program import program_file
from hpcdeploy.components.timer import timer
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Command, Resource

_SECONDS = 300


def budgets(site: Site) -> Iterator[Resource]:
    scheduler, cluster = site.cluster.spec.scheduler, site.cluster.name.lower()
    assert scheduler
    hours = {
        name.lower(): account.gpu_hours
        for name, account in sorted(scheduler.accounts.items())
        if account.gpu_hours
    }
    if not hours:
        return
    call = f"main({cluster!r}, {scheduler.budget_period!r}, {hours!r})"
    program = program_file("/usr/local/sbin/hpcdeploy-budgets", call, slurm_budgets.__name__)
    yield program
    for account, budget in hours.items():
        note = f"{state_folder(site.cluster)}/budget-of-{account}"
        said = shlex.quote(f"{budget} GPU hours, {scheduler.budget_period}")
        opening = shlex.join(slurm_budgets.setting(cluster, [account], closed=False))
        # So that a new budget holds at once, and one that is deleted leaves its account open.
        yield Command(
            name=f"budget of {account}",
            guard=f'[ "$(cat {note} 2>/dev/null)" = {said} ] || ! echo {said}',
            script=f"{program.name}\necho {said} > {note}",
            undo=f'said=$({opening} 2>&1) || echo "$said" | grep -q Nothing\nrm -f {note}',
            remedy="Look at `journalctl -u slurmdbd`.",
        )
    what = "Close the GPUs to accounts that have spent their budget"
    yield from timer(site, "hpcdeploy-budgets", _SECONDS, what=what, command=program.name)
