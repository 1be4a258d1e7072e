"""Slurm starts no job of a user who has expired or was removed.

Slurm itself asks for neither, and a running job can requeue itself or submit the next one.
"""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, template
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import File, Folder, Resource


@component("scheduler")
def job_gate(site: Site, host: Host) -> Iterator[Resource]:
    """It is in place before slurm.conf names it, and stays when slurm.conf no longer does."""
    if not host.has("controller"):
        return
    cluster = site.cluster
    days = {name: user.expiry_day for name, user in cluster.spec.users.items() if user.expires}
    records = f"{state_folder(cluster)}/owned/users-*.json"
    gate = template("job-gate.sh", days=days, records=records)
    own = conf.site_settings(cluster).get("prologslurmctld")
    text = template("job-hook.sh", first=[gate], own=own, last=[])
    yield Folder(name=conf.FOLDER)
    yield File(name=conf.JOB_GATE, content=text.encode(), mode=0o755)
