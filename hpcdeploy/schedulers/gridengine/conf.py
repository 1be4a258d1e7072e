"""Grid Engine's objects, from the cluster file alone."""

from collections.abc import Mapping

from hpcdeploy.agent.schedulers.gridengine import ENVIRONMENT, REASON
from hpcdeploy.agent.schedulers.settings.engine import Objects
from hpcdeploy.base.durations import UNLIMITED, hours
from hpcdeploy.spec.cluster import Cluster, Group

# `submit` uses the first. The others are for users' own scripts.
_RULES = {ENVIRONMENT: "1", "mpi": "$fill_up", "smp": "$pe_slots"}
# In `scheduler.settings`, it marks a key of sched_conf(5). The others are of sge_conf(5).
_SCHEDULER = "sched."
_GLOBAL = {
    # Otherwise the exit codes 99 and 100 would run a job again, or hold it.
    "qmaster_params": "FORBID_RESCHEDULE=true,FORBID_APPERROR=true",
    "execd_params": "ENABLE_ADDGRP_KILL=true,H_MEMORYLOCKED=INFINITY,S_MEMORYLOCKED=INFINITY",
    f"{_SCHEDULER}flush_submit_sec": "1",
    f"{_SCHEDULER}flush_finish_sec": "1",
    f"{_SCHEDULER}max_reservation": "32",
    f"{_SCHEDULER}default_duration": "8760:00:00",
    # A job that names no queue tries them in order, and the default one is first.
    f"{_SCHEDULER}queue_sort_method": "seqno",
}


def overridden(generated: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """An empty value takes the key out, which leaves it to the scheduler."""
    return {
        key: value for key, value in {**generated, **dict(sorted(own.items()))}.items() if value
    }


def _resource(name: str, kind: str, relation: str, consumable: str, default: str) -> dict[str, str]:
    row = {
        "shortcut": name,
        "type": kind,
        "relop": relation,
        "requestable": "YES",
        "consumable": consumable,
    }
    return row | {"default": default, "urgency": "0"}


def _host(group: Group) -> dict[str, str]:
    own = dict(group.spec.settings)
    amounts = {"ncpus": str(group.spec.cpu_count or 1), "gpu": str(group.spec.gpu_count or "")}
    amounts |= {
        name.strip(): value
        for name, _, value in (p.partition("=") for p in own.pop("complex_values", "").split(","))
    }
    return overridden({f"complex_values:{name}": amount for name, amount in amounts.items()}, own)


def _queue(cluster: Cluster, name: str) -> dict[str, str]:
    partition, hosts = cluster.partitions[name], cluster.partition_hosts(name)
    keys = {
        "hostlist": " ".join(host.name for host in hosts),
        "seq_no": "0" if name == cluster.default_partition else "1",
        "pe_list": " ".join(_RULES),
        # It is `ncpus` that keeps a host's queues together within its CPUs.
        "slots": str(max((host.group.spec.cpu_count or 1 for host in hosts), default=1)),
        "load_thresholds": "NONE",
        "shell": "/bin/bash",
        "shell_start_mode": "unix_behavior",
        "h_rt": "INFINITY"
        if not partition.max_time or partition.max_time == UNLIMITED
        else hours(partition.max_time),
    }
    return overridden(keys, partition.settings)


def objects(cluster: Cluster) -> Objects:
    assert cluster.spec.scheduler
    keys = overridden(_GLOBAL, cluster.spec.scheduler.settings)
    environment = {"slots": "9999999", "control_slaves": "TRUE", "job_is_first_task": "TRUE"}
    return {
        "configuration global": {
            key: value for key, value in keys.items() if not key.startswith(_SCHEDULER)
        },
        "scheduler global": {
            k.removeprefix(_SCHEDULER): v for k, v in keys.items() if k.startswith(_SCHEDULER)
        },
        "resource ncpus": _resource("ncpus", "INT", "<=", "YES", "1"),
        "resource gpu": _resource("gpu", "INT", "<=", "YES", "0"),
        f"resource {REASON}": _resource(REASON, "STRING", "==", "NO", "NONE"),
        **{
            f"submitter {host.name}": {}
            for host in cluster.with_role("controller", "login", "compute")
        },
        **{f"host {host.name}": _host(host.group) for host in cluster.with_role("compute")},
        **{
            f"environment {name}": environment | {"allocation_rule": rule}
            for name, rule in _RULES.items()
        },
        **{f"queue {name}": _queue(cluster, name) for name in cluster.partitions},
    }
