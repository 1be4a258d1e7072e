"""Slurm's accounting: its keys in slurm.conf, slurmdbd.conf, and what sacctmgr is to hold."""

from hpcdeploy.agent.schedulers.settings.engine import Objects
from hpcdeploy.base.durations import UNLIMITED, clock
from hpcdeploy.spec.cluster import Cluster, Group
from hpcdeploy.spec.models.scheduler import Account, Scheduler
from hpcdeploy.spec.models.users import User

DATABASE = "slurm_acct_db"
DUMP = f"mariadb-dump --single-transaction --routines --add-drop-database --databases {DATABASE}"
# For the users who are in no other.
COMMON_ACCOUNT = "users"


def _scheduler(cluster: Cluster) -> Scheduler:
    assert cluster.spec.scheduler
    return cluster.spec.scheduler


def enforced(cluster: Cluster) -> bool:
    return cluster.scheduler == "slurm" and bool(
        _scheduler(cluster).accounts or _scheduler(cluster).qos
    )


def enabled(cluster: Cluster) -> bool:
    return enforced(cluster) or bool(_scheduler(cluster).accounting)


def own_database(cluster: Cluster) -> bool:
    """As against the site's, which `settings` names."""
    return enabled(cluster) and "accountingstoragehost" not in map(
        str.lower, _scheduler(cluster).settings
    )


def settings(cluster: Cluster, cgroups: bool) -> dict[str, str]:
    assert cluster.controller
    if not enabled(cluster):
        return {}
    keys = {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageHost": str(cluster.controller.ssh_address or cluster.controller.name),
        "JobAcctGatherType": f"jobacct_gather/{'cgroup' if cgroups else 'linux'}",
    }
    if any(host.group.spec.gpus for host in cluster.with_role("compute")):
        keys["AccountingStorageTRES"] = "gres/gpu"
    if enforced(cluster):
        keys |= {
            "AccountingStorageEnforce": "associations,limits,qos",
            "PriorityType": "priority/multifactor",
        }
        # A job is charged for the largest part of a host that it takes, and not for the sum of the
        # parts.
        keys |= {
            "PriorityFlags": "MAX_TRES",
            "PriorityWeightAge": "1000",
            "PriorityWeightFairshare": "100000",
        }
        if _scheduler(cluster).qos:
            # One step of a QoS's priority then outweighs the other two.
            keys |= {"PriorityFlags": "MAX_TRES,NO_NORMAL_QOS", "PriorityWeightQOS": "200000"}
    return keys


def billing(cluster: Cluster, groups: set[Group]) -> dict[str, str]:
    """For a partition. A GPU costs what its part of the host's CPUs does."""
    shares = [max((g.spec.cpu_count or 1) // g.spec.gpu_count, 1) for g in groups if g.spec.gpus]
    return (
        {"TRESBillingWeights": f"CPU=1,GRES/gpu={max(shares)}"}
        if shares and enforced(cluster)
        else {}
    )


def daemon_settings(cluster: Cluster) -> dict[str, str]:
    """slurmdbd.conf. It has no password: MariaDB knows the user at the other end of its socket."""
    own = {key.lower(): value for key, value in _scheduler(cluster).settings.items()}
    ipv6 = (
        cluster.controller
        and cluster.controller.ssh_address
        and cluster.controller.ssh_address.version == 6
    )
    return {
        "DbdHost": "localhost",
        "DbdPort": own.get("accountingstorageport") or "6819",
        "SlurmUser": "slurm",
        "PidFile": "/run/slurmdbd.pid",
        "DebugLevelSyslog": "info",
        "StorageType": "accounting_storage/mysql",
        "StorageHost": "localhost",
        "StorageLoc": DATABASE,
        "StorageUser": "slurm",
        **({"CommunicationParameters": "EnableIPv6"} if ipv6 else {}),
    }


def members(cluster: Cluster) -> dict[str, list[str]]:
    """The users of each account. Slurm keeps all these names in lower case."""
    users, accounts = cluster.spec.users, _scheduler(cluster).accounts
    found = {name.lower(): set(account.users) for name, account in sorted(accounts.items())}
    listed = {name for own in found.values() for name in own}
    for name, user in users.items():
        if user.account or name not in listed:
            found.setdefault((user.account or COMMON_ACCOUNT).lower(), set()).add(name)
    if not users:
        # The one whom the checks run jobs as.
        login = cluster.controller and cluster.controller.group.ssh.user
        found.setdefault(COMMON_ACCOUNT, set()).update(
            {login if login and login != "root" else "nobody"} - listed
        )
    return {account: sorted(map(str.lower, names)) for account, names in found.items()}


def _limits(**given: int | None) -> dict[str, str]:
    def text(key: str, value: int) -> str:
        # Slurm counts it in whole minutes.
        return clock(value + -value % 60) if key == "MaxWall" else str(value)

    spelled = {
        key.replace("_cpu", ":cpu").replace("_gpu", ":gres/gpu"): value
        for key, value in given.items()
    }
    return {
        key: text(key, value)
        for key, value in spelled.items()
        if value is not None and value != UNLIMITED
    }


def _account(account: Account) -> dict[str, str]:
    qos = [name.lower() for name in account.qos] or ["normal"]
    own = {"ParentName": (account.parent or "root").lower(), "Fairshare": str(account.share)}
    limits = _limits(
        GrpJobs=account.max_jobs,
        MaxWall=account.max_time,
        GrpTRES_cpu=account.max_cpus,
        GrpTRES_gpu=account.max_gpus,
    )
    return own | {"QOS": ",".join(qos), "DefaultQOS": qos[0]} | limits


def _member(user: User) -> dict[str, str]:
    return _limits(
        Fairshare=user.share,
        GrpJobs=user.max_jobs,
        MaxWall=user.max_time,
        GrpTRES_cpu=user.max_cpus,
        GrpTRES_gpu=user.max_gpus,
    )


def objects(cluster: Cluster) -> Objects:
    scheduler, by_account = _scheduler(cluster), members(cluster)
    # With this flag a job that is over a limit by itself is refused, and does not wait for ever.
    found: Objects = {f"cluster {cluster.name.lower()}": {}, "qos normal": {"Flags": "DenyOnLimit"}}
    for name, qos in sorted(scheduler.qos.items()):
        found[f"qos {name.lower()}"] = {
            "Priority": str(qos.priority),
            "Flags": "DenyOnLimit",
        } | _limits(
            MaxJobsPerUser=qos.max_jobs,
            MaxSubmitJobsPerUser=qos.max_queued,
            MaxWall=qos.max_time,
            MaxTRESPerUser_cpu=qos.max_cpus,
            MaxTRESPerUser_gpu=qos.max_gpus,
        )
    declared = {name.lower(): account for name, account in scheduler.accounts.items()}

    def depth(name: str) -> int:
        return (
            1 + depth(parent.lower())
            if name in declared and (parent := declared[name].parent)
            else 0
        )

    for name in sorted(by_account, key=depth):
        found[f"account {name}"] = _account(declared.get(name) or Account.model_construct())
    own = {name.lower(): _member(user) for name, user in cluster.spec.users.items()}
    found |= {
        f"member {user} {account}": own.get(user, {})
        for account, users in by_account.items()
        for user in users
    }
    defaults = {user: account for account, users in reversed(by_account.items()) for user in users}
    defaults |= {
        name.lower(): user.account.lower()
        for name, user in cluster.spec.users.items()
        if user.account
    }
    return found | {
        f"user {user}": {"DefaultAccount": account} for user, account in sorted(defaults.items())
    }
