"""Rules for users."""

from hpcdeploy import catalog
from hpcdeploy.agent.suggest import suggest
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import Finding, Findings, rule


def _system_ids(cluster: Cluster) -> dict[int, str]:
    return {65534: "nobody"} | (
        {catalog.SLURM_UID: "slurm"} if cluster.scheduler == "slurm" else {}
    )


@rule()
def names_uids_and_homes_are_unique(cluster: Cluster) -> Findings:
    uids, homes = _system_ids(cluster), dict[str, str]()
    for name, user in cluster.spec.users.items():
        path = ("users", name, "uid")
        if name in ("root", "nobody", "slurm", "munge"):
            yield Finding(
                ("users", name),
                "name-clash",
                f"{name} is a system account.",
                "Choose another name.",
            )
        elif (other := uids.setdefault(user.uid, name)) != name:
            yield Finding(
                path, "duplicate-uid", f"{other} has uid {user.uid} too.", "Choose another."
            )
        elif user.uid < 1000:
            message = f"Packages take uids below 1000, so {user.uid} may be in use on some hosts."
            yield Finding(path, "system-uid", message, "Choose 1000 or more.", "warning")
        if (other := homes.setdefault(user.home_of(name), name)) != name:
            yield Finding(
                ("users", name, "home"),
                "conflict",
                f"{other} has this home too.",
                "Choose another.",
            )


@rule("users.*.gid")
def gids_are_unique(cluster: Cluster) -> Findings:
    users, gids = cluster.spec.users, _system_ids(cluster)
    for name, user in users.items():
        other = gids.setdefault(user.gid or user.uid, name)
        # Without a `gid` on either side it is the clash of uids again.
        if other != name and (user.gid or (other in users and users[other].gid)):
            message = f"The group of {other} has gid {user.gid or user.uid} too."
            yield Finding(
                ("users", name, "gid"),
                "duplicate-gid",
                message,
                "Choose another; share through `groups`.",
            )


@rule("scheduler.accounts")
def accounts_are_declared(cluster: Cluster) -> Findings:
    accounts = cluster.spec.scheduler.accounts if cluster.spec.scheduler else {}
    for name, user in cluster.spec.users.items():
        if user.account and user.account not in accounts:
            remedy = suggest(user.account, accounts, "Declare it under `scheduler.accounts`.")
            message = f"No account is named {user.account!r}."
            yield Finding(("users", name, "account"), "unknown-reference", message, remedy)
