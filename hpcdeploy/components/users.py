"""Groups and accounts with the same ids everywhere, their folders, their keys and their sudo."""

import posixpath
from collections.abc import Iterator

from hpcdeploy.agent.changes.sshd import further_keys
from hpcdeploy.components.component import (
    NOTICE,
    Site,
    component,
    folder_if_missing,
    named_packages,
    shared_by_hosts,
)
from hpcdeploy.components.program import program
from hpcdeploy.spec.cluster import Host, Mounts
from hpcdeploy.spec.key_files import keys_of
from hpcdeploy.state.grants import KEYS_FOLDER, keys_file, sudo_file
from hpcdeploy.state.parts import Resources
from hpcdeploy.state.resources import File, Folder, Home, Resource, User, UserGroup


@component("users", "mounts", keys=("groups",))
def groups(site: Site, host: Host) -> Iterator[Resource]:
    declared = sorted(site.cluster.spec.groups.items())
    yield from (UserGroup(name=name, gid=group.gid) for name, group in declared)
    for name, group in declared:
        if group.folder:
            yield from _project_folder(site, host, name, group.folder)


@component("users", "mounts", keys=("name",))
def users(site: Site, host: Host) -> Resources:
    """A file with no `users` gives access to nobody."""
    if site.cluster.is_retired(host):
        return Resources()
    sudo = named_packages(host, ["sudo"]) if host.group.system and _sudoers(site) else []
    return _users(site, tuple(sudo), site.cluster.mounts_of(host))


@shared_by_hosts
def _users(site: Site, sudo: tuple[Resource, ...], mounts: Mounts) -> Resources:
    homes = (
        _home(site, name, mounts.storage_of(user.home_of(name)))
        for name, user in sorted(site.cluster.spec.users.items())
    )
    return Resources.of((*_joined(site), *_accounts(site), *sudo, *_sudoers(site), *homes))


@shared_by_hosts
def _joined(site: Site) -> tuple[UserGroup, ...]:
    """The users' own groups that other users join, who may be made first."""
    declared = site.cluster.spec.users
    joined = {group for name, user in declared.items() for group in user.groups if group != name}
    return tuple(
        UserGroup(name=name, gid=declared[name].gid or declared[name].uid)
        for name in sorted(joined & declared.keys())
    )


@shared_by_hosts
def _accounts(site: Site) -> tuple[Resource, ...]:
    declared = sorted(site.cluster.spec.users.items())
    resources: list[Resource] = [Folder(name=KEYS_FOLDER)] if declared else []
    for name, user in declared:
        resources.append(
            User(
                name=name,
                uid=user.uid,
                gid=user.gid or user.uid,
                home=user.home_of(name),
                shell=user.shell,
                groups=tuple(group for group in user.groups if group != name),
                full_name=user.full_name,
                expiry_day=user.expiry_day,
            )
        )
        # Outside the home, where nothing that the user does can keep a key from being revoked.
        keys = "".join(f"{key}\n" for key in keys_of(site.cluster, name))
        resources.append(File(name=keys_file(name), content=keys.encode()))
    if any(user.ssh_keys for _, user in declared):
        resources.append(
            program(
                further_keys,
                keys_file("%u"),
                site.stamp("sshd"),
                name="sshd reads the declared keys",
                isolated=True,
                remedy="Mend what `sshd -t` says of the host's own settings, and apply again.",
            )
        )
    return tuple(resources)


@shared_by_hosts
def _sudoers(site: Site) -> tuple[File, ...]:
    return tuple(
        File(
            name=sudo_file(name),
            # In quotes, or a name in capitals would be an alias.
            content=f'# {NOTICE}\n"{name}" ALL=(ALL:ALL) NOPASSWD: ALL\n'.encode(),
            mode=0o440,
            test="/usr/sbin/visudo -cf %s",
        )
        for name, user in sorted(site.cluster.spec.users.items())
        if user.sudo
    )


@shared_by_hosts
def _home(site: Site, name: str, storage: str | None) -> Home:
    """Apart from the account, because hosts that share a home would race to make it."""
    user = site.cluster.spec.users[name]
    home = user.home_of(name)
    return Home(
        name=f"home of {name}",
        home=home,
        uid=user.uid,
        gid=user.gid or user.uid,
        storage=storage,
        remedy=f"Check that root may create {home}.",
    )


def _project_folder(site: Site, host: Host, group: str, path: str) -> Iterator[Resource]:
    cluster = site.cluster
    storage = cluster.storage_of(host, path)
    if not storage and any(
        f"{path}/".startswith(f"{s.path}/") for s in cluster.spec.storage.values()
    ):
        # It lies on storage that this host does not mount.
        return
    # Ansible would give missing parents the group and the mode too.
    parent = posixpath.dirname(path)
    yield folder_if_missing(parent, cluster.storage_of(host, parent))
    yield Folder(
        name=path,
        group=group,
        gid=cluster.spec.groups[group].gid,
        mode=0o2770,
        storage=storage,
        needs_adopt=True,
    )
