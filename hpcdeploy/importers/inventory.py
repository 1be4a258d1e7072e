"""A site from an Ansible inventory: its hosts, its groups as sets, and the way to reach each host."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from hpcdeploy.base.hostlist import brief
from hpcdeploy.base.problems import BadInput
from hpcdeploy.importers import ansible_parser, inventory_hardware, inventory_roles, reach
from hpcdeploy.importers.ansible_parser import Inventory
from hpcdeploy.importers.gpu_kinds import is_foreign, say_foreign
from hpcdeploy.importers.site import Node, Selection, Site, as_name, is_host, unused
from hpcdeploy.spec.document import Document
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
_LOCALHOST = ("localhost", "localhost.localdomain", "127.0.0.1", "::1")


def from_inventory(path: Path, limit: str | None = None) -> Site:
    """`limit` picks one of several clusters: groups, or words of their names, with commas."""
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
        "Roles and hardware are guessed from its groups and variables. "
        "`init --discover` asks the hosts."
    )
    site = Site("cluster", comments)
    inventory = ansible_parser.parse(files, site)
    place = Place(str(path))
    empty = [name for name, group in inventory.groups.items() if not group.hosts]
    picked = [word.strip() for word in limit.split(",")] if limit is not None else []
    if picked:
        inventory = _only(inventory, inventory_roles.picked_hosts(inventory, picked))
        site.name = as_name(picked[0], site.name)
    else:
        site.guesses.append("The name `cluster`, since an inventory has none.")
    inventory = _without_localhost(site, inventory)
    variables = _add_hosts(site, inventory, folder)
    if not site.nodes:
        message = "The inventory has no hosts."
        raise BadInput(place._replace(line=1).problem("invalid", message, "Give one that has."))
    for name in empty:
        if name not in ("all", "ungrouped") and not picked:
            remedy = "Add it to `sets` when it has some."
            site.drop(place, f"The group {name[:80]}", "it has no hosts", remedy, name[:80])
    _add_sets(site, inventory, place)
    with_gpus = {name for name, own in variables.items() if inventory_hardware.has_gpus(own.narrow)}
    inventory_roles.guess(site, inventory, place, picked, with_gpus)
    _add_hardware(site, variables)
    _add_the_rest(site, inventory, {name: own.every for name, own in variables.items()})
    reach.guess_networks(site)
    return site


class _Variables(NamedTuple):
    """A host's. Those that have been used are taken out of `every`."""

    every: dict[str, Any]
    # Without those of the group `all`.
    narrow: dict[str, Any]


def _only(inventory: Inventory, hosts: Set[str]) -> Inventory:
    return Inventory(
        {name: g._replace(hosts=g.hosts & hosts) for name, g in inventory.groups.items()},
        {name: host for name, host in inventory.hosts.items() if name in hosts},
    )


def _without_localhost(site: Site, inventory: Inventory) -> Inventory:
    """Playbooks list it for what they do on the admin's machine. Alone, it is the cluster."""
    local = [name for name in inventory.hosts if name.lower() in _LOCALHOST]
    if len(local) == len(inventory.hosts):
        return inventory
    for name in local:
        why, remedy = "it is wherever Ansible runs", "If that is a host, add it by its own name."
        site.drop(inventory.hosts[name].place, name, why, remedy)
    return _only(inventory, inventory.hosts.keys() - local)


def _add_hosts(site: Site, inventory: Inventory, folder: Path) -> dict[str, _Variables]:
    of_groups = dict(_variable_files(site, folder / "group_vars", inventory.groups))
    of_hosts = dict(_variable_files(site, folder / "host_vars", inventory.hosts))

    def merged(name: str, groups: Sequence[str]) -> dict[str, Any]:
        tables = [inventory.groups[group].variables for group in groups]
        tables += [of_groups.get(group, {}) for group in groups]
        tables += [inventory.hosts[name].variables, of_hosts.get(name, {})]
        return {str(key): value for table in tables for key, value in table.items()}

    variables = {}
    lower: set[str] = set()
    for name, host in inventory.hosts.items():
        remedy = "Give it a name of its own, and this one as ansible_host."
        if not is_host(name):
            site.drop(host.place, repr(name[:80]), "that cannot name a host", remedy)
        elif name.lower() in lower:
            why = "it differs from another host only in case"
            site.drop(host.place, repr(name[:80]), why, remedy)
        else:
            lower.add(name.lower())
            narrow = merged(name, [group for group in host.groups if group != "all"])
            variables[name] = _Variables(merged(name, host.groups), narrow)
            site.nodes[name] = _node(name, variables[name].every)
    return variables


def _add_hardware(site: Site, variables: dict[str, _Variables]) -> None:
    """What `all` says of hardware is meant for the compute hosts."""
    readings: dict[str, list[str]] = {}
    foreign = []
    for name, (every, narrow) in variables.items():
        node = site.nodes[name]
        used = inventory_hardware.read(node, every if "compute" in node.roles else narrow)
        if any(is_foreign(gpus.type or "") for gpus in node.gpus):
            node.gpus = tuple(gpus for gpus in node.gpus if not is_foreign(gpus.type or ""))
            foreign.append(name)
        for key in used:
            del every[key]
        if used:
            readings.setdefault(", ".join(used.values()), []).append(name)
    say_foreign(site, foreign)
    for reading, hosts in readings.items():
        site.guesses.append(f"{brief(hosts)}: hardware from {reading}.")


def _add_the_rest(site: Site, inventory: Inventory, variables: dict[str, dict[str, Any]]) -> None:
    """`become` and `connection`, and the names of the variables that nothing has read."""
    left: dict[str, list[str]] = {}
    becomes = set()
    for name, own in variables.items():
        becomes.add(str(own.pop("ansible_become", "")).lower())
        connection = str(own.get("ansible_connection", "")).lower()
        if connection == "local" and len(variables) == 1:
            site.keys["connection"] = "local"
        if connection in ("", "ssh", "smart") or "connection" in site.keys:
            own.pop("ansible_connection", None)
        for key in own:
            left.setdefault(key, []).append(name)
    if becomes <= {"false", "no", "0"}:
        site.keys["become"] = False
    # Names only: any value may be a secret.
    for key in sorted(key for key in left if key.startswith("ansible_")):
        what, place = f"{key[:80]} of {brief(left[key])}", inventory.hosts[left[key][0]].place
        remedy = (
            "hpcdeploy logs in with a key and uses sudo without a password. "
            "Put what else ssh needs in ~/.ssh/config."
        )
        site.drop(place._replace(line=None), what, "`ssh` cannot say it", remedy)
    if others := sorted(key[:80] for key in left if not key.startswith("ansible_")):
        if len(others) > 30:
            others[30:] = [f"and {len(others) - 30} more"]
        place = inventory.hosts[next(iter(site.nodes))].place._replace(line=None)
        what = f"What playbooks read ({', '.join(others)})"
        site.drop(place, what, "it means nothing here", "Keep the inventory for them.")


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
        if name in ("all", "ungrouped") or hosts <= {name}:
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
