"""Users from the site's LDAP directory, through SSSD."""

from collections.abc import Iterator
from dataclasses import replace

from hpcdeploy.components.component import (
    Site,
    component,
    ini,
    packages,
    shared_by_hosts,
    system_of,
    template,
)
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, File, Folder, Resource, Secret, Service

_CONF, _CA, _PASSWORD = (
    "/etc/sssd/sssd.conf",
    "/etc/sssd/hpcdeploy-ca.pem",
    "/etc/sssd/hpcdeploy-password",
)
_SNIPPET = "/etc/sssd/conf.d/hpcdeploy-password.conf"
_DOMAIN = "directory"
# Debian's own profile makes homes that all may read. EL's are private.
_PRIVATE_HOMES = File(
    name="/usr/share/pam-configs/hpcdeploy-homes",
    content=(
        b"Name: Make a private home at the first login\nDefault: no\nPriority: 1\n"
        b"Session-Type: Additional\nSession-Interactive-Only: yes\n"
        b"Session:\n\toptional\tpam_mkhomedir.so umask=0077\n"
    ),
)


@component("users", "mounts", keys=("name",))
def directory(site: Site, host: Host) -> Iterator[Resource]:
    if not site.cluster.spec.directory or site.cluster.is_retired(host):
        return
    yield from packages(host, "sssd")
    yield from _sssd(site, system_of(host).installer)


@shared_by_hosts
def _sssd(site: Site, installer: str) -> tuple[Resource, ...]:
    cluster, wanted = site.cluster, site.cluster.spec.directory
    assert wanted
    domain = {
        **dict.fromkeys(("id_provider", "auth_provider"), "ldap"),
        "ldap_uri": ", ".join(wanted.servers),
        "ldap_search_base": wanted.base,
        "ldap_schema": wanted.layout,
        "ldap_id_use_start_tls": str(
            any(server.startswith("ldap://") for server in wanted.servers)
        ).lower(),
        "ldap_tls_reqcert": "demand",
        "ldap_tls_cacert": _CA if wanted.ca_file else None,
        "ldap_default_bind_dn": wanted.bind_dn,
        "access_provider": "simple" if wanted.allow_groups else "permit",
        "simple_allow_groups": ", ".join(wanted.allow_groups) or None,
        "cache_credentials": "true",
        "fallback_homedir": f"{wanted.homes}/%u",
        "default_shell": "/bin/bash",
        **dict(sorted(wanted.settings.items())),
    }
    # Debian starts the responders through sockets, which fail if they are named here too.
    main = {"domains": _DOMAIN, "services": "nss, pam" if installer == "dnf" else None}
    content = ini({"sssd": main, f"domain/{_DOMAIN}": domain}, " = ")
    files: list[Resource] = [
        File(name=_CONF, content=content, mode=0o600, needs_adopt=True, private=True)
    ]
    if wanted.ca_file:
        files.append(File(name=_CA, content=cluster.local_path(wanted.ca_file).read_bytes()))
    folders = []
    if wanted.password_file and cluster.controller:
        remedy = (
            f"Put the password of `bind_dn` in {wanted.password_file} on {cluster.controller.name}."
        )
        controller, source = cluster.controller.name, wanted.password_file
        files.append(
            Secret(name=_PASSWORD, mode=0o600, controller=controller, source=source, remedy=remedy)
        )
        script = template(
            "sssd-password.sh", domain=_DOMAIN, password=_PASSWORD, snippet=_SNIPPET
        ).encode()
        folders.append(Folder(name="/etc/systemd/system/sssd.service.d"))
        files.append(File(name="/etc/sssd/hpcdeploy-password.sh", content=script))
        drop_in = ini({"Service": {"ExecStartPre": f"+/bin/sh -e {files[-1].name}"}})
        files.append(File(name=f"{folders[0].name}/hpcdeploy.conf", content=drop_in))
    logins = Command(
        name="logins through SSSD",
        guard=template("sssd-logins.sh", installer=installer, write=False),
        script=template("sssd-logins.sh", installer=installer, write=True),
        undo=f"rm -f {_SNIPPET}",
        needs_new_login=True,
        remedy="Add SSSD to the host's own PAM and nsswitch files, if they were edited by hand.",
    )
    inputs = tuple(file.name for file in files)
    # From 2.10 on, SSSD's unit changes the group and the mode of all in /etc/sssd at each start.
    files = [
        replace(file, daemon_group="sssd") if isinstance(file, File | Secret) else file
        for file in files
    ]
    service = Service(name="sssd", stamp=site.stamp("sssd"), inputs=inputs)
    return (*folders, *files, service, *([_PRIVATE_HOMES] if installer == "apt" else []), logins)
