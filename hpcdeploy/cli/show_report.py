"""What `report` prints for people."""

from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base.durations import spoken
from hpcdeploy.base.hostlist import brief
from hpcdeploy.operations.report import ReportResult
from hpcdeploy.operations.report_page import budget, figures

_MOST_ROWS = 10


def report(result: ReportResult) -> None:
    if not result.gpu_hours:
        return
    print(f"{result.since} to {result.until}")
    for label, text in figures(result).items():
        print(f"{label:16}{text}")
    if result.accounts:
        print(f"\nAccounts: {len(result.accounts)}")
    for account in result.accounts[:_MOST_ROWS]:
        spent = f"; {budget(account)}" if account.budget else ""
        print(f"  {account.name:13} {account.gpu_hours:,.1f} GPU hours{spent}")
    print(f"\nIncidents: {len(result.incidents)}")
    for incident in result.incidents[-_MOST_ROWS:]:
        seconds = incident["repair_seconds"]
        lasted = "still open" if seconds is None else spoken(seconds)
        jobs = f", hit {job_list(incident['jobs'])}" if incident["jobs"] else ""
        where = f"{incident['check']} on {brief(incident['hosts'])}"
        print(f"  {incident['from']}  {where}: {lasted}{jobs}")
    if max(len(result.accounts), len(result.incidents)) > _MOST_ROWS:
        print(f"At most {_MOST_ROWS} accounts and incidents are shown. --html and --json have all.")
