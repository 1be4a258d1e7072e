"""`node_access: jobs`, through Slurm's PAM module."""

from collections.abc import Iterator

from hpcdeploy.agent.changes import pam
from hpcdeploy.components.component import NOTICE, Site, component, shared_by_hosts
from hpcdeploy.components.program import program
from hpcdeploy.schedulers.slurm.conf import FOLDER
from hpcdeploy.schedulers.slurm.packages import packages
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import File, Resource

_MAY_SUDO = f"{FOLDER}/may-sudo"


@component("scheduler", "controller")
def node_access(site: Site, host: Host) -> Iterator[Resource]:
    assert site.cluster.spec.scheduler
    is_only_a_node = host.has("compute") and not host.has("controller", "login")
    if site.cluster.spec.scheduler.node_access == "jobs" and is_only_a_node:
        yield from packages(site, host, "slurm-pam")
        yield from _rules(site, host.group.ssh.user)


@shared_by_hosts
def _rules(site: Site, login: str | None) -> tuple[Resource, ...]:
    admins = [name for name, user in sorted(site.cluster.spec.users.items()) if user.sudo]
    test = f'#!/bin/sh\n# {NOTICE}\nexec /usr/bin/sudo -n -l -U "$PAM_USER" /bin/sh\n'
    return (
        File(name=_MAY_SUDO, content=test.encode(), mode=0o755),
        program(
            pam.only_into_jobs,
            [*admins, *filter(None, [login])],
            f"{FOLDER}/admins",
            _MAY_SUDO,
            revert="pam",
            name="logins only into jobs",
            undo=f"sed -i '/^{pam.BEGIN}$/,/^{pam.END}$/d; s/^.*{pam.WAS}//' /etc/pam.d/sshd",
            remedy="Look at `journalctl -t sshd` there.",
        ),
    )
