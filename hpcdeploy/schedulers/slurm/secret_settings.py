"""Settings that only slurmctld may know.

Every user has to read slurm.conf, and nodes fetch it. So slurmctld starts on a file of its own,
which includes slurm.conf and adds the secrets.
"""

from hpcdeploy.components.component import Site, ini, template
from hpcdeploy.schedulers.slurm.conf import FOLDER, setting
from hpcdeploy.state.resources import File, Resource, Secret

_PRIVATE = f"{FOLDER}/slurmctld-private.conf"
_DROP_IN = "/etc/systemd/system/slurmctld.service.d/hpcdeploy-secrets.conf"


def inputs(site: Site) -> tuple[Resource, ...]:
    """Of slurmctld."""
    cluster = site.cluster
    assert cluster.spec.scheduler and cluster.controller
    controller = cluster.controller.name
    secrets = {
        key: Secret(name=f"{FOLDER}/{key}.secret", controller=controller, source=file, mode=0o400)
        for key, file in sorted(cluster.spec.scheduler.secret_settings.items())
    }
    if not secrets:
        return ()
    # Nodes have only the file that is included, which slurmctld would log as an error.
    flags = ",".join(filter(None, [setting(cluster, "DebugFlags"), "NO_CONF_HASH"]))
    text = template("private-conf.sh", path=_PRIVATE, folder=FOLDER, secrets=secrets, flags=flags)
    script = File(name=f"{FOLDER}/write-private-conf", content=text.encode())
    unit = {
        "ExecStartPre": f"+/bin/sh -e {script.name}",
        "Environment": f"SLURM_CONF={_PRIVATE}",
        "ExecStopPost": f"+/bin/rm -f {_PRIVATE}",
    }
    return (*secrets.values(), script, File(name=_DROP_IN, content=ini({"Service": unit})))
