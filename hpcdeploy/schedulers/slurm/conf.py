"""Slurm's configuration files, from the cluster file alone."""

import re
from collections.abc import Iterable, Mapping

from hpcdeploy import catalog
from hpcdeploy.agent.healing import rules
from hpcdeploy.agent.schedulers.interface import AFTER_GRACE, GRACE
from hpcdeploy.base import hostlist
from hpcdeploy.base.durations import clock
from hpcdeploy.schedulers.slurm import accounts as slurm_accounts
from hpcdeploy.schedulers.slurm import hardware as slurm_hardware
from hpcdeploy.schedulers.slurm import topology, weights
from hpcdeploy.schedulers.slurm.controllers import shared_state
from hpcdeploy.schedulers.slurm.hardware import compute_groups
from hpcdeploy.spec.cluster import Cluster, Group, Host
from hpcdeploy.spec.lab import in_containers, later_slurm
from hpcdeploy.spec.models.hosts import USABLE_MEMORY, Cpus

FOLDER = "/etc/slurm"
HEALTH_CHECK = rules.HEALTH_CHECK
JOB_GATE = f"{FOLDER}/job-gate"
# Each host has its own, with a file for each plugin that it loads.
PLUGINS = f"{FOLDER}/plugstack.conf.d"
LOAD_PLUGINS = f"include {PLUGINS}/*.conf"
# Their values are lists, which Slurm pairs with the line's nodes one by one.
PER_NODE_KEYS = ("nodeaddr", "nodehostname", "bcastaddr", "port")
# With the release that has each. No script starts until all its nodes have passed their checks, and
# a job that one of them refuses waits, even if it asked never to be run twice.
_PROLOG_FLAGS = {"DeferBatch": (22, 5), "ForceRequeueOnFail": (23, 2)}
_HEADER = "# Written by hpcdeploy from the cluster file. Edits here are undone.\n"


def settings(cluster: Cluster) -> dict[str, str]:
    """The keys of slurm.conf that are not nodes or partitions."""
    assert cluster.spec.scheduler and cluster.controller
    groups = compute_groups(cluster)
    by_memory = bool(groups) and all(group.spec.memory for group in groups)
    cgroups, address = uses_cgroups(cluster), cluster.controller.ssh_address
    controllers = cluster.with_role("controller")
    generated = {
        "ClusterName": cluster.name.lower(),
        "SlurmctldHost": _controller(cluster.controller),
        "SlurmUser": "slurm",
        "SlurmctldParameters": "enable_configless",
        "StateSaveLocation": state_folder(cluster),
        "SlurmdSpoolDir": "/var/spool/slurmd",
        "SlurmctldPidFile": "/run/slurmctld.pid",
        "SlurmdPidFile": "/run/slurmd.pid",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory" if by_memory else "CR_Core",
        "ProctrackType": "proctrack/cgroup" if cgroups else "proctrack/linuxproc",
        "TaskPlugin": "task/cgroup,task/affinity" if cgroups else "task/none",
        "MpiDefault": "pmix" if has_pmix(cluster) else "none",
        "ReturnToService": "2",
        # A partition that an admin has closed stays so.
        "ReconfigFlags": "KeepPartState",
        # Otherwise jobs get the login shell's small limit, and RDMA cannot register memory.
        "PropagateResourceLimitsExcept": "MEMLOCK",
    }
    own = site_settings(cluster)
    for daemon in ("slurmctld", "slurmd"):
        # Under systemd, 22.05 drops most of what it would write to standard error, even why it
        # stops.
        level = "error" if own.get(f"{daemon}logfile") else own.get(f"{daemon}debug") or "info"
        generated[f"{daemon.capitalize()}SyslogDebug"] = level
    if any(group.spec.gpus for group in groups):
        generated["GresTypes"] = "gpu"
    generated |= topology.settings(cluster)
    if has_task_prolog(cluster):
        generated["TaskProlog"] = f"{FOLDER}/task-variables"
    if cluster.health_interval and not has_own_health_check(cluster):
        generated["HealthCheckProgram"] = HEALTH_CHECK
        generated["HealthCheckInterval"] = str(cluster.health_interval)
        generated["HealthCheckNodeState"] = "ANY"
    if cluster.health_interval:
        # A node that crashed stays out until it has passed the check.
        generated["ReturnToService"] = "1"
        # A job that frees terabytes takes longer to end than Slurm's 60 s, and would drain its node.
        generated["UnkillableStepTimeout"] = "300"
    if len(controllers) > 1:
        # How long a backup waits before it takes over.
        generated["SlurmctldTimeout"] = "30"
    if any(partition.preempt for partition in cluster.partitions.values()):
        generated |= {"PreemptType": "preempt/partition_prio", "PreemptMode": "REQUEUE"}
        releases = [version(cluster, group) for group in cluster.groups.values() if group.system]
        if releases and min(map(catalog.version, releases)) >= (24, 5):
            # Slurm counts a job that ends in its grace time as failed, and holds it the fifth time.
            generated["MaxBatchRequeue"] = "100"
    generated |= slurm_accounts.settings(cluster, cgroups)
    if address and address.version == 6:
        generated["CommunicationParameters"] = "EnableIPv6"
    if cluster.connection == "lab":
        # Lab hosts stand in for hardware that this machine does not have.
        generated["SlurmdParameters"] = "config_overrides"
    return _overridden(_overridden(generated, cluster.spec.scheduler.settings), _hooks(cluster))


def site_settings(cluster: Cluster) -> dict[str, str]:
    """By their keys in lower case."""
    assert cluster.spec.scheduler
    return {key.lower(): value for key, value in cluster.spec.scheduler.settings.items()}


def has_own_health_check(cluster: Cluster) -> bool:
    """Whether the site sets how Slurm runs one. A timer then runs ours."""
    return any(key.startswith("healthcheck") for key in site_settings(cluster))


def has_task_prolog(cluster: Cluster) -> bool:
    return any(group.managed_scratch or group.spec.variables for group in compute_groups(cluster))


def _hooks(cluster: Cluster) -> dict[str, str]:
    """These keys take in what the site has set: our prolog and epilog call the site's."""
    assert cluster.spec.scheduler
    own = site_settings(cluster)
    checked = cluster.health_interval
    keys = {}
    if checked or any(group.managed_scratch for group in compute_groups(cluster)):
        keys = {"Prolog": f"{FOLDER}/job-prolog", "Epilog": f"{FOLDER}/job-epilog"}
        # On every node of a job when it starts, and not only at its first step there.
        keys["PrologFlags"] = _with_flag(own.get("prologflags"), "Alloc")
    if cluster.spec.scheduler.node_access == "jobs":
        # Gives each job a step on every node, which logins are put into.
        keys["PrologFlags"] = _with_flag(keys.get("PrologFlags", own.get("prologflags")), "Contain")
    if "users" in cluster.spec.model_fields_set:
        keys["PrologSlurmctld"] = JOB_GATE
    if checked:
        releases = [version(cluster, group) for group in cluster.groups.values() if group.system]
        oldest = min(map(catalog.version, releases), default=(0,))
        for flag, since in _PROLOG_FLAGS.items():
            if oldest >= since:
                keys["PrologFlags"] = _with_flag(keys["PrologFlags"], flag)
        # Otherwise a job that was requeued from a bad node is held.
        flags = own.get("schedulerparameters")
        keys["SchedulerParameters"] = _with_flag(flags, "nohold_on_prolog_fail")
    if restarts_jobs(cluster):
        keys["EpilogSlurmctld"] = f"{FOLDER}/controller-epilog"
    if any(partition.preempt for partition in cluster.partitions.values()):
        # A job that asked for a signal before its time limit gets it on preemption too.
        flags = own.get("slurmctldparameters", "enable_configless")
        keys["SlurmctldParameters"] = _with_flag(flags, "preempt_send_user_signal")
    return keys


def restarts_jobs(cluster: Cluster) -> bool:
    """Whether the controller helps a job that asks to start again."""
    assert cluster.spec.scheduler
    preempts = any(partition.preempt for partition in cluster.partitions.values())
    return preempts or bool(cluster.health_interval)


def _with_flag(flags: str | None, flag: str) -> str:
    given = flags.split(",") if flags else []
    return ",".join(given if flag.lower() in map(str.lower, given) else [*given, flag])


def state_folder(cluster: Cluster) -> str:
    assert cluster.spec.scheduler
    own = site_settings(cluster)
    shared = shared_state(cluster) if len(cluster.with_role("controller")) > 1 else None
    return own.get("statesavelocation") or shared or "/var/spool/slurmctld"


def _controller(host: Host) -> str:
    return f"{host.name.partition('.')[0]}({host.ssh_address or host.name})"


def setting(cluster: Cluster, key: str) -> str:
    return next(
        (value for name, value in settings(cluster).items() if name.lower() == key.lower()), ""
    )


def version(cluster: Cluster, group: Group) -> str:
    """Of the Slurm that a managed group gets."""
    assert cluster.spec.scheduler and group.system
    return cluster.spec.scheduler.version or group.system.slurm


def release(cluster: Cluster, group: Group) -> str:
    """The first two numbers of that."""
    return ".".join(f"{number:02}" for number in catalog.version(version(cluster, group))[:2])


def has_pyxis(cluster: Cluster) -> bool:
    """With `--lab`, hosts do not reach the repository that has it."""
    is_rehearsal = cluster.connection != cluster.spec.connection
    return bool(cluster.spec.scheduler and cluster.spec.scheduler.containers and not is_rehearsal)


def has_pmix(cluster: Cluster) -> bool:
    """A Slurm that is not the system's is taken to have it. `plan` checks that."""
    assert cluster.spec.scheduler
    systems = [group.system for group in cluster.groups.values() if group.system]
    if any((later := later_slurm(cluster, system)) and not later.pmix for system in systems):
        return False
    return bool(cluster.spec.scheduler.version) or all(system.pmix for system in systems)


def uses_cgroups(cluster: Cluster) -> bool:
    assert cluster.spec.scheduler
    if cluster.spec.scheduler.cgroups is not None:
        return cluster.spec.scheduler.cgroups
    return not in_containers(cluster) and not without_cgroups(cluster)


def without_cgroups(cluster: Cluster) -> list[Group]:
    """Every supported system boots with cgroup v2, for which Slurm has had a plugin since 22.05."""
    groups = [group for group in compute_groups(cluster) if group.system]
    return [group for group in groups if catalog.version(version(cluster, group)) < (22, 5)]


def files(cluster: Cluster, closing: Iterable[str] = ()) -> dict[str, str]:
    """The generated files, by name. `closing` has the lines of partitions that still have jobs."""
    groups = compute_groups(cluster)
    lines = [f"{key}={_escaped(value)}" for key, value in settings(cluster).items()]
    # After the first one's line, because their order is that in which they take over.
    lines[2:2] = [
        f"SlurmctldHost={_controller(host)}" for host in cluster.with_role("controller")[1:]
    ]
    lines += ["", *(line for group in groups for line in _node_lines(group)), ""]
    lines += [_partition_line(cluster, name) for name in cluster.partitions]
    made = {"slurm.conf": [*lines, *closing]}
    if gres := [
        (group, keys) for group in groups for keys in slurm_hardware.devices(cluster, group)
    ]:
        made["gres.conf"] = [
            _line({"NodeName": _hostlist(group.spec.hosts), **keys}, {}) for group, keys in gres
        ]
    if isinstance(blocks := topology.blocks(cluster), topology.Blocks):
        made["topology.conf"] = [
            *(f"BlockName={name} Nodes={_hostlist(own)}" for name, own in blocks.hosts.items()),
            f"BlockSizes={blocks.size}",
        ]
    elif switches := topology.tree(cluster):
        made["topology.conf"] = [
            f"SwitchName={name} {key}={_hostlist(below)}" for name, key, below in switches
        ]
    if uses_cgroups(cluster):
        # Without a declared amount a job is granted no memory, and would be held to that.
        by_memory = "memory" in setting(cluster, "SelectTypeParameters").lower()
        made["cgroup.conf"] = [
            "ConstrainCores=yes",
            "ConstrainDevices=yes",
            *(["ConstrainRAMSpace=yes"] if by_memory else []),
        ]
    texts = {name: _HEADER + "\n".join(lines) + "\n" for name, lines in made.items()}
    if has_pyxis(cluster):
        # With no header it is the file that Debian ships, which then need not be adopted.
        texts["plugstack.conf"] = f"{LOAD_PLUGINS}\n"
    return texts


def usable_mebibytes(memory: int) -> int:
    return max(int(memory / 2**20 * USABLE_MEMORY), 1)


def _real_memory(group: Group) -> int:
    own = next(
        (value for key, value in group.spec.settings.items() if key.lower() == "realmemory"), ""
    )
    return (
        int(own) if re.fullmatch("[0-9]{1,18}", own) else usable_mebibytes(group.spec.memory or 0)
    )


def cpus_for_jobs(group: Group) -> int | None:
    """Less those that native keys keep for the system."""
    own, cpus = {key.lower(): value for key, value in group.spec.settings.items()}, group.spec.cpus
    try:
        kept = int(own.get("corespeccount") or 0) * (cpus.threads if isinstance(cpus, Cpus) else 1)
        kept += hostlist.count(f"n[{own['cpuspeclist']}]") if own.get("cpuspeclist") else 0
        return max(int(own.get("cpus") or group.spec.cpu_count or 0) - kept, 0) or None
    except ValueError:
        return None


def _node_lines(group: Group) -> list[str]:
    """One, or one for each weight."""
    hosts, own = group.spec.hosts, group.spec.settings
    weight_key = next((key for key in own if key.lower() == "weight"), "")
    each = weights.expand(own[weight_key]) if own.get(weight_key) else []
    if len(each) < 2:
        return [_node_line(group, hosts, own)]
    lists = {key: _per_node(key, own[key]) for key in own if key.lower() in PER_NODE_KEYS}
    with_weight: dict[str, list[int]] = {}
    for index, weight in enumerate(each):
        with_weight.setdefault(weight, []).append(index)
    lines = []
    for weight, indexes in with_weight.items():
        shares = {
            key: ",".join(words[index] for index in indexes)
            for key, words in lists.items()
            if len(words) == len(hosts)
        }
        names = tuple(hosts[index] for index in indexes)
        lines.append(_node_line(group, names, own | shares | {weight_key: weight}))
    return lines


def _per_node(key: str, text: str) -> list[str]:
    """The words of a value that Slurm pairs with nodes. Empty if it is no such list."""
    try:
        return hostlist.expand_words(as_range(key, text))
    except ValueError:
        return []


def as_range(key: str, text: str) -> str:
    """A range of ports may go without its brackets."""
    return f"[{text}]" if key.lower() == "port" and not text.startswith("[") else text


def _node_line(group: Group, hosts: tuple[str, ...], own: Mapping[str, str]) -> str:
    spec = group.spec
    in_order = any(key.lower() in PER_NODE_KEYS for key in own)
    keys = {"NodeName": ",".join(hostlist.ranges(hosts)) if in_order else _hostlist(hosts)}
    if spec.cpu_count:
        keys["CPUs"] = str(spec.cpu_count)
    if isinstance(cpus := spec.cpus, Cpus):
        keys |= {
            "Sockets": str(cpus.sockets),
            "CoresPerSocket": str(cpus.cores),
            "ThreadsPerCore": str(cpus.threads),
        }
    if spec.memory:
        keys["RealMemory"] = str(_real_memory(group))
    if spec.gpus:
        keys["Gres"] = slurm_hardware.gres(group)
    return _line(keys, own)


def _partition_line(cluster: Cluster, name: str) -> str:
    assert cluster.spec.scheduler
    partition, hosts = cluster.partitions[name], cluster.partition_hosts(name)
    keys = {"PartitionName": name, "Nodes": _hostlist(tuple(host.name for host in hosts))}
    if name == cluster.default_partition:
        keys["Default"] = "YES"
    if partition.max_time:
        keys["MaxTime"] = clock(partition.max_time)
    if any(other.priority for other in cluster.partitions.values()):
        keys["PriorityTier"] = str(partition.priority)
    if any(other.preempt for other in cluster.partitions.values()):
        keys["PreemptMode"] = (partition.preempt or "off").upper()
    if partition.preempt:
        keys["GraceTime"] = str(GRACE + AFTER_GRACE)
    groups = {host.group for host in hosts}
    keys |= slurm_accounts.billing(cluster, groups)
    chosen = any(
        key.lower().startswith("defmemper")
        for key in (*partition.settings, *cluster.spec.scheduler.settings)
    )
    if groups and not chosen and all(group.spec.memory for group in compute_groups(cluster)):
        # Otherwise a job that names no memory takes a whole node's.
        keys["DefMemPerCPU"] = str(
            min(max(_real_memory(g) // (g.spec.cpu_count or 1), 1) for g in groups)
        )
    if (share := _cpus_per_gpu(groups)) and "defcpupergpu" not in site_settings(cluster):
        # Otherwise `--gpus=8` gets one core. Its memory then follows from its CPUs.
        keys["DefCpuPerGPU"] = str(share)
    return _line(keys, partition.settings)


def _cpus_per_gpu(groups: Iterable[Group]) -> int:
    """In whole cores, on the hosts that have the fewest."""
    shares = []
    for group in (group for group in groups if group.spec.gpus):
        gpus = sum(entry.count * (len(entry.mig) or 1) for entry in group.spec.gpus)
        threads = group.spec.cpus.threads if isinstance(group.spec.cpus, Cpus) else 1
        shares.append((cpus_for_jobs(group) or 0) // gpus // threads * threads)
    return min(shares, default=0)


def _hostlist(names: tuple[str, ...]) -> str:
    """Ranges of the last number alone, and only at the end of a name: every Slurm version reads
    those.
    """
    plain = [name for name in names if not name[-1].isdigit()]
    stems: dict[str, list[str]] = {}
    for name in names:
        if name[-1].isdigit():
            stem = name.rstrip("0123456789")
            stems.setdefault(stem, []).append(f"n{name[len(stem) :]}")
    folded = [stem + hostlist.fold(numbers)[1:] for stem, numbers in stems.items()]
    return ",".join(sorted([*plain, *folded]))


def _overridden(generated: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """An empty value takes the key out, which leaves it to Slurm."""
    taken = {key.lower() for key in own}
    kept = {key: value for key, value in generated.items() if key.lower() not in taken}
    return kept | {key: value for key, value in sorted(own.items()) if value}


def _line(generated: Mapping[str, str], own: Mapping[str, str]) -> str:
    return " ".join(
        f"{key}={_escaped(value)}" for key, value in _overridden(generated, own).items()
    )


def _escaped(value: str) -> str:
    value = value.replace("#", "\\#")
    return f'"{value}"' if re.search(r"\s", value) else value
