"""Rules for repositories, the directory, secrets and a site's extras."""

import os
from collections.abc import Iterator, Mapping

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.suggest import suggest
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import MANAGE, SELECTORS, Finding, Findings, rule, selects
from hpcdeploy.spec.typed_secrets import FOR_VARIABLES, MESSAGE, is_secret

MAX_FILE_BYTES = 16 * 2**20
_FOR_SETTINGS = (
    "Name JobCompPass under `scheduler.secret_settings`. "
    "Every user can read the scheduler's other settings."
)
_FOR_DIRECTORY = "Put it in a file on the controller, and name that as `password_file`."


@rule()
def named_files_exist(cluster: Cluster) -> Findings:
    spec = cluster.spec
    files: dict[KeyPath, str | None] = {
        ("directory", "ca_file"): spec.directory.ca_file if spec.directory else None
    }
    for name, repository in spec.packages.repositories.items() if spec.packages else ():
        files["packages", "repositories", name, "key"] = repository.key
    for name, extra in spec.extras.items():
        files |= {
            ("extras", name, "files", path): file.source for path, file in extra.files.items()
        }
        files |= {
            ("extras", name, "playbooks", index): path for index, path in enumerate(extra.playbooks)
        }
        for given in (
            given for given in extra.inputs if not os.path.exists(cluster.local_path(given))
        ):
            yield Finding(
                ("extras", name, "inputs"),
                "no-file",
                f"{given} does not exist.",
                "Paths are relative to this file.",
            )
    for path, file in files.items():
        if file and not cluster.has_file(file):
            yield Finding(
                path, "no-file", f"{file} is not a file.", "Paths are relative to this file."
            )
        elif file and cluster.local_path(file).stat().st_size > MAX_FILE_BYTES:
            yield Finding(
                path,
                "limit",
                f"{file} is over 16 MiB.",
                "Ship it in a package, or with a playbook.",
            )


@rule("packages", *SELECTORS)
def hosts_keep_a_repository(cluster: Cluster) -> Findings:
    given = cluster.spec.packages
    if (
        given
        and given.exclusive
        and all(selects(cluster, own.nodes) for own in given.repositories.values())
    ):
        served = {name for own in given.repositories.values() for name in cluster.names(own.nodes)}
        if bare := [
            host.name
            for host in cluster.hosts.values()
            if host.name not in served and host.manages("base")
        ]:
            message = f"{fold(bare)} would have no repository at all."
            yield Finding(
                ("packages", "exclusive"), "conflict", message, "Add a mirror of their system."
            )
    if (
        given
        and "nvidia" in given.repositories
        and cluster.spec.nvidia
        and cluster.spec.nvidia.repository
    ):
        message = "`nvidia.repository` makes one of this name."
        yield Finding(
            ("packages", "repositories", "nvidia"), "name-clash", message, "Remove or rename it."
        )


@rule("directory", "nodes.*.roles")
def the_directory_can_be_searched(cluster: Cluster) -> Findings:
    if not (directory := cluster.spec.directory):
        return
    if bool(directory.bind_dn) != bool(directory.password_file):
        message = "`bind_dn` and `password_file` go together."
        yield Finding(
            ("directory",), "missing", message, "Give both, or neither to search anonymously."
        )
    elif directory.password_file and not cluster.controller:
        message = "The password is copied from the controller, and there is none."
        yield Finding(
            ("directory", "password_file"), "missing", message, "Give a host the role `controller`."
        )
    if len({server.partition(":")[0] for server in directory.servers}) > 1:
        yield Finding(
            ("directory", "servers"),
            "conflict",
            "SSSD takes one way to TLS.",
            "Use ldaps:// or ldap://.",
        )


@rule("extras", *SELECTORS)
def a_file_has_one_source(cluster: Cluster) -> Findings:
    earlier: dict[str, list[str]] = {}
    for name, extra in cluster.spec.extras.items():
        for path in extra.files if selects(cluster, extra.nodes) else ():
            for other in earlier.setdefault(path, []):
                if both := cluster.names(extra.nodes) & cluster.names(
                    cluster.spec.extras[other].nodes
                ):
                    message = f"extras.{other} writes this file on {fold(both)} too."
                    yield Finding(
                        ("extras", name, "files", path),
                        "conflict",
                        message,
                        "Narrow `nodes` on one of them.",
                    )
            earlier[path].append(name)


@rule("monitoring", "networks", "nodes.*.addresses", *SELECTORS, *MANAGE)
def alerts_have_a_server_and_a_source(cluster: Cluster) -> Findings:
    if not (wanted := cluster.spec.monitoring):
        return
    path = ("monitoring", "server")
    if not wanted.server:
        if wanted.mail or wanted.webhook_file:
            yield Finding(("monitoring",), "missing", "Alerts need a `server`.", "Name a host.")
        return
    server = cluster.hosts.get(wanted.server)
    if not server:
        message = f"No host is named {wanted.server!r}."
        yield Finding(path, "unknown-reference", message, suggest(wanted.server, cluster.hosts))
    elif not server.manages("base") or not wanted.node_exporter:
        message = "It needs `node_exporter`, and a host whose `base` is managed."
        yield Finding(path, "conflict", message, "Allow both.")
    elif not wanted.scrapers and (
        mute := [h.name for h in cluster.hosts.values() if not h.addresses]
    ):
        message = (
            f"The exporters on {fold(mute)} would not answer it, as the file gives no address."
        )
        yield Finding(path, "missing", message, "Give them `addresses`, or list it in `scrapers`.")
    has_secret = wanted.webhook_file or (wanted.mail and wanted.mail.password_file)
    if has_secret and not cluster.controller:
        message = "The secret is copied from the controller, and there is none."
        yield Finding(("monitoring",), "missing", message, "Give a host the role `controller`.")


def _tables(cluster: Cluster) -> Iterator[tuple[KeyPath, Mapping[str, str], str]]:
    """Each table of names and values that reaches hosts as it is typed, with its remedy."""
    spec = cluster.spec
    yield ("variables",), spec.variables, FOR_VARIABLES
    for name, group in spec.nodes.items():
        yield ("nodes", name, "variables"), group.variables, FOR_VARIABLES
        yield ("nodes", name, "settings"), group.settings, _FOR_SETTINGS
    for name, environment in spec.environments.items():
        yield ("environments", name, "variables"), environment.variables, FOR_VARIABLES
    if spec.scheduler:
        yield ("scheduler", "settings"), spec.scheduler.settings, _FOR_SETTINGS
        for name, partition in spec.scheduler.partitions.items():
            yield ("scheduler", "partitions", name, "settings"), partition.settings, _FOR_SETTINGS
    if spec.directory:
        yield ("directory", "settings"), spec.directory.settings, _FOR_DIRECTORY


@rule()
def no_secret_is_typed(cluster: Cluster) -> Findings:
    for path, table, remedy in _tables(cluster):
        for name, value in table.items():
            if is_secret(name, value):
                yield Finding((*path, name), "secret", MESSAGE, remedy)


@rule("nodes", "users", "groups", "directory")
def secret_variables_have_a_source_and_readers(cluster: Cluster) -> Findings:
    spec = cluster.spec
    for name, secret in spec.secret_variables.items():
        here = ("secret_variables", name)
        if not cluster.controller:
            message = "The secret is copied from the controller, and there is none."
            yield Finding(here, "missing", message, "Give a host the role `controller`.")
        elif secret.group not in (*spec.groups, *spec.users) and not spec.directory:
            remedy = suggest(secret.group, [*spec.groups, *spec.users], "Declare it in `groups`.")
            message = f"No group is named {secret.group!r}."
            yield Finding((*here, "group"), "unknown-reference", message, remedy, "warning")


@rule("scheduler.kind")
def secret_settings_are_slurms(cluster: Cluster) -> Findings:
    scheduler = cluster.spec.scheduler
    if scheduler and scheduler.secret_settings and scheduler.kind != "slurm":
        message = "Only Slurm has such settings."
        yield Finding(("scheduler", "secret_settings"), "conflict", message, "Remove this.")
