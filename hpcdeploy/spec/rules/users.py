"""Rules for users."""

from hpcdeploy import catalog
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import Finding, Findings, rule
from hpcdeploy.spec.suggest import suggest


@rule("users.*.gid")
def ids_are_unique(cluster: Cluster) -> Findings:
    reserved = {65534: "nobody"} | ({catalog.SLURM_UID: "slurm"} if cluster.scheduler == "slurm" else {})
    uids, gids, homes = dict(reserved), dict(reserved), dict[str, str]()
    for name, user in cluster.spec.users.items():
        if name in ("root", "nobody", "slurm", "munge"):
            yield Finding(("users", name), "name-clash", f"{name} is a system account.", "Choose another name.")
        elif (other := uids.setdefault(user.uid, name)) != name:
            yield Finding(
                ("users", name, "uid"), "duplicate-uid", f"{other} has uid {user.uid} too.", "Choose another."
            )
        elif (other := gids.setdefault(user.gid or user.uid, name)) != name:
            message = f"The group of {other} has gid {user.gid or user.uid} too."
            yield Finding(("users", name, "gid"), "duplicate-gid", message, "Choose another; share through `groups`.")
        elif user.uid < 1000:
            message = f"Packages take uids below 1000, so {user.uid} may be in use on some hosts."
            yield Finding(("users", name, "uid"), "system-uid", message, "Choose 1000 or more.", "warning")
        if (other := homes.setdefault(user.home or f"/home/{name}", name)) != name:
            yield Finding(("users", name, "home"), "conflict", f"{other} has this home too.", "Choose another.")


@rule("scheduler.accounts")
def accounts_are_declared(cluster: Cluster) -> Findings:
    accounts = cluster.spec.scheduler.accounts if cluster.spec.scheduler else {}
    for name, user in cluster.spec.users.items():
        if user.account and user.account not in accounts:
            remedy = suggest(user.account, accounts, "Declare it under `scheduler.accounts`.")
            message = f"No account is named {user.account!r}."
            yield Finding(("users", name, "account"), "unknown-reference", message, remedy)
