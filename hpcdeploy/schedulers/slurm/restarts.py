"""The controller's part in starting a job again."""

import shlex
from collections.abc import Iterator

from hpcdeploy import catalog
from hpcdeploy.agent.watch import control, controller, dead_nodes
from hpcdeploy.components.component import Site, template
from hpcdeploy.components.program import program_file
from hpcdeploy.components.timer import timer
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.schedulers.slurm.conf import FOLDER
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import File, Resource


def restarts(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    if not conf.restarts_jobs(cluster):
        return
    program = program_file(f"{FOLDER}/restart-job", "main(sys.argv[1:])", controller.__name__)
    is_old = not host.group.system or (
        catalog.version(conf.version(cluster, host.group)) < control.REQUEUES_IN_GRACE
    )
    partitions = [name for name, own in cluster.partitions.items() if own.preempt == "requeue"]
    scripts = {
        "job-left": template(
            "job-left.sh",
            mark=control.RESTART,
            program=program.name,
            partitions=partitions if is_old else [],
        ),
        "controller-epilog": template(
            "job-hook.sh",
            first=[f"{FOLDER}/job-left || true"],
            own=conf.site_settings(cluster).get("epilogslurmctld"),
            last=[],
        ),
    }
    yield program
    for name, text in scripts.items():
        yield File(name=f"{FOLDER}/{name}", content=text.encode(), mode=0o755)
    yield from timer(
        site,
        "hpcdeploy-dead-nodes",
        dead_nodes.TICK_SECONDS,
        what="Set down the dead nodes of jobs that are to start again",
        condition="systemctl is-active --quiet slurmctld",
        command=f"{program.name} dead-nodes",
    )
    if partitions and not is_old:
        yield from timer(
            site,
            "hpcdeploy-end-grace",
            controller.LAST_CALL_SECONDS // 2,
            what="End the scripts of preempted jobs within their grace time",
            condition="systemctl is-active --quiet slurmctld",
            command=shlex.join([program.name, "end-grace", ",".join(partitions)]),
        )
