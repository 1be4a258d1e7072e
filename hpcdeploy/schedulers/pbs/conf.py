"""OpenPBS's files and objects, from the cluster file alone."""

from hpcdeploy.agent.schedulers.pbs import PREFIX, QUEUES
from hpcdeploy.agent.schedulers.settings.engine import Objects
from hpcdeploy.base.durations import UNLIMITED, hours
from hpcdeploy.schedulers.gridengine.conf import overridden
from hpcdeploy.schedulers.slurm.conf import usable_mebibytes
from hpcdeploy.spec.cluster import Cluster, Host

HOME = "/var/spool/pbs"
# The scheduler heeds only the resources that sched_config lists.
RESOURCES = {"ngpus": {"type": "long", "flag": "hn"}, QUEUES: {"type": "string_array", "flag": "h"}}


def pbs_conf(cluster: Cluster, host: Host) -> list[str]:
    assert cluster.controller
    starts = {
        **dict.fromkeys(("SERVER", "SCHED", "COMM"), host.has("controller")),
        "MOM": host.has("compute"),
    }
    lines = [
        f"PBS_SERVER={cluster.controller.name}",
        *(f"PBS_START_{key}={int(on)}" for key, on in starts.items()),
    ]
    return [
        *lines,
        f"PBS_EXEC={PREFIX}",
        f"PBS_HOME={HOME}",
        "PBS_CORE_LIMIT=unlimited",
        "PBS_SCP=/usr/bin/scp",
    ]


def mom_config(cluster: Cluster, host: Host) -> list[str]:
    assert cluster.controller
    # Logs on shared storage are written in place, and not copied with scp.
    shared = sorted(
        store.path
        for store in cluster.spec.storage.values()
        if cluster.storage_of(host, store.path)
    )
    lines = [
        f"$clienthost {cluster.controller.name}",
        *(f"$usecp *:{path}/ {path}/" for path in shared),
    ]
    # The first start adds this line if it is missing.
    return [*lines, "$restrict_user_maxsysid 999"]


def _node(host: Host, queues: list[str]) -> dict[str, str]:
    spec = host.group.spec
    memory = spec.memory and f"{usable_mebibytes(spec.memory)}mb"
    has = {
        "ncpus": spec.cpu_count,
        "mem": memory,
        "ngpus": spec.gpu_count,
        QUEUES: ",".join(queues),
    }
    return overridden(
        {f"resources_available.{key}": str(value) for key, value in has.items() if value},
        spec.settings,
    )


def _queue(cluster: Cluster, name: str) -> dict[str, str]:
    partition = cluster.partitions[name]
    keys = {
        "queue_type": "Execution",
        f"default_chunk.{QUEUES}": name,
        "Priority": str(partition.priority or ""),
    }
    if partition.max_time and partition.max_time != UNLIMITED:
        keys["resources_max.walltime"] = hours(partition.max_time)
    return overridden(keys | {"enabled": "True", "started": "True"}, partition.settings)


def objects(cluster: Cluster) -> Objects:
    assert cluster.spec.scheduler
    queues: dict[Host, list[str]] = {host: [] for host in cluster.with_role("compute")}
    for name in cluster.partitions:
        for host in cluster.partition_hosts(name):
            queues[host].append(name)
    server = {
        "default_queue": cluster.default_partition or "",
        "scheduling": "True",
        # So that a job's exit code can be read after its end.
        "job_history_enable": "True",
        # A user's name means the same on every host of the cluster, and no other host is let in.
        "acl_hosts": ",".join(
            host.name for host in cluster.with_role("controller", "login", "compute")
        ),
        "acl_host_enable": "True",
        "flatuid": "True",
    }
    return {
        **{f"resource {name}": keys for name, keys in RESOURCES.items()},
        **{f"node {host.name}": _node(host, own) for host, own in queues.items()},
        **{f"queue {name}": _queue(cluster, name) for name in cluster.partitions},
        "server": overridden(server, cluster.spec.scheduler.settings),
    }
