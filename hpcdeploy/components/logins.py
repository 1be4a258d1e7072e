"""Which hosts the users may log in to, and until when."""

from collections.abc import Iterator

from hpcdeploy.agent import logins
from hpcdeploy.agent.changes import pam
from hpcdeploy.components.component import NOTICE, Site, component, shared_by_hosts
from hpcdeploy.components.program import program, program_file
from hpcdeploy.components.timer import timer
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import File, Resource

_USERS = "/etc/security/hpcdeploy-users"
_MAY_SUDO = "/usr/local/sbin/hpcdeploy-may-sudo"
_EXPIRY = "hpcdeploy-expiry"


@component("users", "mounts", keys=("name",))
def admin_logins(site: Site, host: Host) -> tuple[Resource, ...]:
    """Users have no business on a host that only controls or serves."""
    cluster = site.cluster
    has_users = cluster.spec.users or cluster.spec.directory
    if not has_users or host.has("login", "compute") or cluster.is_retired(host):
        return ()
    # Where no host has the role `login`, users submit their jobs on the controller.
    if host.has("controller") and not cluster.with_role("login"):
        return ()
    return _only_admins(site, host.group.ssh.user)


@shared_by_hosts
def _only_admins(site: Site, login: str | None) -> tuple[Resource, ...]:
    cluster = site.cluster
    test = f'#!/bin/sh\n# {NOTICE}\nexec /usr/bin/sudo -n -l -U "$PAM_USER" /bin/sh\n'
    names = "".join(f"{name}\n" for name in sorted(cluster.spec.users))
    return (
        File(name=_USERS, content=names.encode()),
        File(name=_MAY_SUDO, content=test.encode(), mode=0o755),
        program(
            pam.only_admins,
            login,
            _MAY_SUDO,
            _USERS,
            bool(cluster.spec.directory),
            revert=None if cluster.connection == "local" else "pam",
            name="logins only for admins",
            undo=f"sed -i '/^{pam.BEGIN}{pam.ADMINS}$/,/^{pam.END}{pam.ADMINS}$/d' /etc/pam.d/sshd",
            remedy="Look at `journalctl -t sshd -t sshd-session` there.",
        ),
    )


@component("users", keys=("name",))
def expiry(site: Site, host: Host) -> Iterator[Resource]:
    """An account expires with no `apply`. Its open logins then end, and its jobs are held."""
    if not site.cluster.is_retired(host):
        yield from _expiry(site, host is site.cluster.controller, host.has("compute"))


@shared_by_hosts
def _expiry(site: Site, is_controller: bool, runs_jobs: bool) -> tuple[Resource, ...]:
    cluster = site.cluster
    users = sorted(cluster.spec.users.items())
    if not (days := {name: user.expiry_day for name, user in users if user.expires}):
        return ()
    holds = {name: cluster.queue.hold(name) for name in days if cluster.queue and is_controller}
    call = f"end_expired({days!r}, {holds!r}, {runs_jobs})"
    file = program_file(f"/usr/local/sbin/{_EXPIRY}", call, logins.__name__)
    what = "End the logins of expired accounts"
    return (file, *timer(site, _EXPIRY, 60, what=what, command=file.name))
