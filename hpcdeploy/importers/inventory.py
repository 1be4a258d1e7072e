"""A site from an Ansible inventory: its hosts, its groups as sets, and the way to reach each host."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcdeploy.agent.hostlist import brief
from hpcdeploy.agent.problems import BadInput
from hpcdeploy.importers import ansible_parser, reach
from hpcdeploy.importers.ansible_parser import Inventory
from hpcdeploy.importers.site import Node, Selection, Site, as_name, is_host, unused
from hpcdeploy.spec.document import Document
from hpcdeploy.spec.models.base import Role
from hpcdeploy.spec.text import Place, read_text

# As Ansible leaves them out of a folder.
_IGNORED = (
    ".cfg",
    ".md",
    ".orig",
    ".retry",
    ".rst",
    ".txt",
    ".bak",
    ".swp",
    ".rpm",
    ".pyc",
    ".pyo",
    "~",
)
# Each key of `ssh`: the variables that give it, of which the last one wins, and the form that it
# must have.
_SSH = {
    "host": (("ansible_host", "ansible_ssh_host"), r"[A-Za-z0-9:][\w.:-]*"),
    "user": (("ansible_user", "ansible_ssh_user"), r"\w[\w.@-]*"),
    "port": (("ansible_port", "ansible_ssh_port"), "[1-9][0-9]{0,4}"),
    "identity_file": (
        ("ansible_private_key_file", "ansible_ssh_private_key_file"),
        r"[\w ./~@+-]+",
    ),
    "jump": (
        ("ansible_ssh_args", "ansible_ssh_extra_args", "ansible_ssh_common_args"),
        r"[\w\[][\w.@:,\[\]-]*",
    ),
}
_ROLE_WORDS: dict[Role, str] = {
    "controller": "controllers?|control|masters?|heads?|headnodes?|slurmctld|slurmservers?",
    "login": "logins?|loginnodes?|submit|frontends?",
    "storage": "storage|fileservers?|nfsservers?|nfs servers?",
    "compute": "computes?|computenodes?|workers?|slurmd|slurmexechosts?|slurm nodes?",
}
# These say `compute` only of a host that has no other role.
_VAGUE_WORDS = "nodes?|gpus?|cpus?"
_NOT_THE_CLUSTER = "kube|etcd|ansible|db|ldap"


def from_inventory(path: Path) -> Site:
    files = [path]
    if path.is_dir():
        files = sorted(
            f
            for f in path.iterdir()
            if f.is_file() and f.name[0] != "." and not f.name.endswith(_IGNORED)
        )
    folder = path if path.is_dir() else path.parent
    comments = [
        f"Imported from {path.absolute().name}. `hpcdeploy validate` checks the hosts against it."
    ]
    comments.append(
        "Roles are guessed from the names of its groups. "
        "`init --discover` finds hardware and scheduler."
    )
    site = Site("cluster", comments)
    inventory = ansible_parser.parse(files, site)
    _add_hosts(site, inventory, folder)
    if not site.nodes:
        raise BadInput(
            Place(str(path), 1).problem(
                "invalid", "The inventory has no hosts.", "Give one that has."
            )
        )
    _add_sets(site, inventory, Place(str(path)))
    _guess_roles(site, inventory)
    reach.guess_networks(site)
    return site


def _add_hosts(site: Site, inventory: Inventory, folder: Path) -> None:
    of_groups = dict(_variable_files(site, folder / "group_vars", inventory.groups))
    of_hosts = dict(_variable_files(site, folder / "host_vars", inventory.hosts))
    left: dict[str, list[str]] = {}
    lower: set[str] = set()
    settled = []
    for name, host in inventory.hosts.items():
        if not is_host(name) or name.lower() in lower:
            why = (
                "it differs from another host only in case"
                if is_host(name)
                else "that cannot name a host"
            )
            site.drop(
                host.place,
                repr(name[:80]),
                why,
                "Give it a name of its own, and this one as ansible_host.",
            )
            continue
        lower.add(name.lower())
        tables = [inventory.groups[group].variables for group in host.groups]
        tables += [
            *(of_groups.get(group, {}) for group in host.groups),
            host.variables,
            of_hosts.get(name, {}),
        ]
        variables = {str(key): value for table in tables for key, value in table.items()}
        site.nodes[name] = _node(name, variables)
        become, connection = (
            str(variables.pop(f"ansible_{key}", "")).lower() for key in ("become", "connection")
        )
        settled.append((become, connection))
        for key in [
            *variables,
            *(["ansible_connection"] if connection not in ("", "ssh", "smart", "local") else []),
        ]:
            left.setdefault(key, []).append(name)
    if settled and all(become in ("false", "no", "0") for become, _ in settled):
        site.keys["become"] = False
    local = [
        name
        for name, (_, connection) in zip(site.nodes, settled, strict=True)
        if connection == "local"
    ]
    if len(site.nodes) == len(local) == 1:
        site.keys["connection"] = "local"
    elif local:
        left.setdefault("ansible_connection", []).extend(local)
    # Names only: any value may be a secret.
    for key in sorted(key for key in left if key.startswith("ansible_")):
        what, place = f"{key[:80]} of {brief(left[key])}", inventory.hosts[left[key][0]].place
        remedy = (
            "hpcdeploy logs in with a key and uses sudo without a password. "
            "Put what else ssh needs in ~/.ssh/config."
        )
        site.drop(place._replace(line=None), what, "`ssh` cannot say it", remedy)
    if others := sorted(key[:80] for key in left if not key.startswith("ansible_")):
        names = ", ".join(others[:30]) + (
            f" and {len(others) - 30} more" if len(others) > 30 else ""
        )
        place = inventory.hosts[next(iter(site.nodes))].place._replace(line=None)
        site.drop(
            place,
            f"What playbooks read ({names})",
            "it means nothing here",
            "Keep the inventory for them.",
        )


def _variable_files(
    site: Site, folder: Path, owners: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """NAME, NAME.yml or the files in NAME/, as Ansible finds them."""
    found: dict[str, dict[str, Any]] = {}
    endings = ("", *ansible_parser.YAML_ENDINGS)
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        name = entry.name if entry.name in owners or entry.suffix not in endings else entry.stem
        files = (
            sorted(f for f in entry.rglob("[!.]*") if f.suffix in endings)
            if entry.is_dir()
            else [entry]
        )
        for file in filter(os.path.isfile, files) if name in owners else ():
            if (text := read_text(file)).startswith("$ANSIBLE_VAULT"):
                site.drop(
                    Place(str(file)),
                    file.name,
                    "it is encrypted",
                    "If it says how to log in, add that to `ssh`.",
                )
            elif isinstance(data := Document(file, text, ansible_parser.TAGS).data, dict):
                found.setdefault(name, {}).update(data)
    yield from found.items()


def _node(name: str, variables: dict[str, Any]) -> Node:
    """Takes the variables that it can use out of the table."""
    node = Node(name)
    for key, (sources, form) in _SSH.items():
        for source in filter(variables.__contains__, sources):
            text = re.sub(r"\{\{\s*inventory_hostname\s*\}\}", name, str(variables[source]))
            # In a [GROUP:vars] section Ansible leaves a comment in the value.
            value, whole = _jump(text) if key == "jump" else (re.split(r"\s+[#;]", text)[0], True)
            if variables[source] is None or not re.fullmatch(form, value, re.ASCII):
                continue
            if (key == "port" and int(value) > 65535) or (
                value[0] == ":" and not reach.address_of(value)
            ):
                continue
            # Ansible looks for a key from the current folder, and a cluster file from its own.
            node.ssh[key] = (
                os.path.abspath(value) if key == "identity_file" and value[0] != "~" else value
            )
            if whole:
                del variables[source]
    node.target = str(node.ssh.pop("host", "")) or None
    return node


def _jump(arguments: str) -> tuple[str, bool]:
    """The jump host in arguments for ssh, and whether they say nothing else."""
    try:
        line = "\n".join(shlex.split(arguments))
    except ValueError:
        return "", False
    proxy = r"-o\n?ProxyCommand[= ]ssh(?: -q| -W \[?%h\]?:%p)* ([^\s-]\S*)(?: -q| -W \[?%h\]?:%p)*$"
    found = re.search(
        rf"^(?:-J\n?(\S+)$|-o\n?ProxyJump[= ](\S+)$|{proxy})", line, re.MULTILINE | re.IGNORECASE
    )
    return (next(filter(None, found.groups())), found[0] == line) if found else ("", False)


def _add_sets(site: Site, inventory: Inventory, place: Place) -> None:
    members = {name: group.hosts & site.nodes.keys() for name, group in inventory.groups.items()}
    names: dict[str, str] = {}
    taken: set[str] = set()
    for name, hosts in members.items():
        if name in ("all", "ungrouped") or hosts == {name}:
            continue
        if not hosts:
            site.drop(
                place,
                f"The group {name[:80]}",
                "it has no hosts",
                "Add it to `sets` when it has some.",
            )
            continue
        usable = as_name(name, "") == name and name not in site.nodes
        names[name] = name if usable else unused(as_name(name, "group"), site.nodes, members, taken)
        taken.add(names[name])
        if not usable:
            message = (
                f"The group {name[:80]} is the set {names[name]} here, "
                "since its name cannot select hosts."
            )
            site.warn(place, "renamed", message, "Rename it if you like.")
    for name, set_name in names.items():
        children = tuple(
            names[child] for child in inventory.groups[name].children if child in names
        )
        site.sets[set_name] = Selection(frozenset(members[name]), children)


def _guess_roles(site: Site, inventory: Inventory) -> None:
    """Each host's node group follows the smallest group that tells what it does."""
    vague: set[str] = set()
    for name, group in sorted(inventory.groups.items(), key=lambda item: len(item[1].hosts)):
        words = " ".join(re.findall("[a-z]+", re.sub("k[38]s", "kube", name.lower())))
        role = next(
            (
                role
                for role, pattern in _ROLE_WORDS.items()
                if re.search(rf"\b({pattern})\b", words)
            ),
            None,
        )
        if re.search(rf"\b({_NOT_THE_CLUSTER})\b", words) or not (
            role or re.search(rf"\b({_VAGUE_WORDS})\b", words)
        ):
            continue
        for node in map(site.nodes.__getitem__, group.hosts & site.nodes.keys()):
            node.family = node.family or (
                name if name in site.sets and (role or re.search("[cg]pu", words)) else None
            )
            if role:
                node.roles.add(role)
            else:
                vague.add(node.name)
    names_compute = vague or any("compute" in node.roles for node in site.nodes.values())
    for node in site.nodes.values():
        if not node.roles and (node.name in vague or not names_compute):
            node.roles.add("compute")
