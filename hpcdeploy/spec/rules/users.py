"""Rules for users."""

import re

from hpcdeploy.base.problems import BadInput
from hpcdeploy.base.suggest import suggest
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.key_files import keys_of
from hpcdeploy.spec.rules.rule import Finding, Findings, rule
from hpcdeploy.spec.scheduler_folders import accounts_of

_SYSTEM_ACCOUNTS = ("root", "nobody", "slurm", "munge")
_SYSTEM_FOLDER = re.compile(
    r"/(home|mnt|opt|root|srv|tmp|var(/\w+)?)|/(s?bin|boot|dev|etc|lib\w*|proc|run|sys|usr)(/.*)?"
)


def _system_ids(cluster: Cluster) -> dict[int, str]:
    return {65534: "nobody"} | accounts_of(cluster)


@rule()
def names_uids_and_homes_are_unique(cluster: Cluster) -> Findings:
    uids, homes = _system_ids(cluster), dict[str, str]()
    for name, user in cluster.spec.users.items():
        path = ("users", name, "uid")
        if name in _SYSTEM_ACCOUNTS:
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


@rule("users", "groups.*.gid")
def groups_are_told_apart(cluster: Cluster) -> Findings:
    users = cluster.spec.users
    gids = _system_ids(cluster) | {user.gid or user.uid: name for name, user in users.items()}
    for name, group in cluster.spec.groups.items():
        if name in (*users, *_SYSTEM_ACCOUNTS):
            message = f"The account {name} has a group of this name."
            yield Finding(("groups", name), "name-clash", message, "Choose another name.")
        elif group.gid and (other := gids.setdefault(group.gid, name)) != name:
            message = f"The group {other} has gid {group.gid} too."
            yield Finding(("groups", name, "gid"), "duplicate-gid", message, "Choose another.")
        elif group.folder and not group.gid:
            message = "Its files need the same gid on every host."
            yield Finding(("groups", name, "folder"), "conflict", message, "Set `gid`.")


@rule("storage", "users.*.home", "software")
def project_folders_are_their_groups_alone(cluster: Cluster) -> Findings:
    spec = cluster.spec
    needed = {user.home_of(name): f"the home of {name}" for name, user in spec.users.items()}
    needed[cluster.prefix] = "the software's prefix"
    for name, group in spec.groups.items():
        if not group.folder:
            continue
        here = ("groups", name, "folder")
        inside = [
            what for path, what in needed.items() if f"{path}/".startswith(f"{group.folder}/")
        ]
        shared = any(f"{group.folder}/".startswith(f"{s.path}/") for s in spec.storage.values())
        if inside or _SYSTEM_FOLDER.fullmatch(group.folder):
            message = f"This would close {inside[0] if inside else group.folder} to everyone else."
            yield Finding(here, "conflict", message, f"Give it its own, as /projects/{name}.")
        elif not shared and len(cluster.hosts) > 1:
            message = "It is on no shared storage, so each host would have one of its own."
            yield Finding(here, "not-shared", message, "Put it under a `storage` path.", "warning")
        needed[group.folder] = f"the folder of {name}"


@rule()
def key_files_hold_keys(cluster: Cluster) -> Findings:
    for name in cluster.spec.users:
        try:
            keys_of(cluster, name)
        except BadInput as refused:
            yield from refused.problems


@rule()
def the_ssh_user_does_not_expire(cluster: Cluster) -> Findings:
    logins = {group.ssh.user for group in cluster.groups.values()}
    for name, user in cluster.spec.users.items():
        if user.expires and name in logins:
            message = f"hpcdeploy logs in as {name}, and would be locked out."
            yield Finding(("users", name, "expires"), "conflict", message, "Remove this.")


@rule("scheduler")
def limits_have_accounts(cluster: Cluster) -> Findings:
    scheduler = cluster.spec.scheduler
    if scheduler and (scheduler.accounts or scheduler.qos):
        return
    for name, user in cluster.spec.users.items():
        for key in user.limits:
            message = "Only Slurm's accounts can hold a user's share or limit."
            remedy = "Declare one, as `accounts: {users: {}}` under `scheduler`."
            yield Finding(("users", name, key), "conflict", message, remedy)


@rule("scheduler.accounts")
def accounts_are_declared(cluster: Cluster) -> Findings:
    accounts = cluster.spec.scheduler.accounts if cluster.spec.scheduler else {}
    for name, user in cluster.spec.users.items():
        if user.account and user.account not in accounts:
            remedy = suggest(user.account, accounts, "Declare it under `scheduler.accounts`.")
            message = f"No account is named {user.account!r}."
            yield Finding(("users", name, "account"), "unknown-reference", message, remedy)
