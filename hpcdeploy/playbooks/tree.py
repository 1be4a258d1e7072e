"""Lays roles, inventory and plays out as a folder that plain `ansible-playbook site.yml` runs."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from hpcdeploy.playbooks.emit import Literal, to_yaml
from hpcdeploy.playbooks.role import Role
from hpcdeploy.remote.route import ALIVE_COUNT, ALIVE_SECONDS, SSH_OPTIONS, route
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models.base import Role as NodeRole
from hpcdeploy.state import ownership
from hpcdeploy.state.parts import STAGES, Part, Resources, state_folder, write_once
from hpcdeploy.state.resources import Command, Download, ImageFile, Payload, Program

_CONFIG = f"""\
[defaults]
inventory = inventory.yml
forks = 32
gathering = explicit
host_key_checking = True
interpreter_python = auto_silent
retry_files_enabled = False
timeout = 30

[ssh_connection]
pipelining = True
# Without Ansible's usual -C: packages are compressed already, and compressing them again is several times slower.
ssh_args = -oControlMaster=auto -oControlPersist=60s {" ".join(f"-o{option}" for option in SSH_OPTIONS)}
"""
_CACHE = "{{ (lookup('env', 'XDG_CACHE_HOME') or lookup('env', 'HOME') ~ '/.cache') }}/hpcdeploy"


@dataclass(frozen=True)
class Tree:
    files: dict[str, bytes]
    roles: dict[str, Role]

    def write(self, folder: Path) -> None:
        private = {
            f"roles/{name}/{path}"
            for name, role in self.roles.items()
            for path in role.files.private
        }
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in private:
                (folder / name).touch(0o600)
            (folder / name).write_bytes(content)


def whole_tree(cluster: Cluster, parts: Sequence[Part]) -> Tree:
    """Everything that the cluster file asks for, with a first play that gets the packages and
    images.
    """
    with_claim: dict[Any, Resources] = {}
    claimed = []
    for part in parts:
        if (key := (part.component, part.resources)) not in with_claim:
            claim = ownership.claim(part.component, part.resources, state_folder(cluster))
            with_claim[key] = Resources((claim, *part.resources) if claim else part.resources)
        claimed.append(replace(part, resources=with_claim[key]))
    ordered = [
        part
        for part in write_once(sorted(claimed, key=lambda p: STAGES.index(p.stage)))
        if part.resources
    ]
    first_plays = [
        *_download_play([d for d in downloads(ordered) if not d.is_built]),
        *_image_play(image_files(ordered)),
    ]
    # Not in the cache, where `apply` would take them for its own, reproducible builds.
    return tree(cluster, ordered, first_plays, images="{{ playbook_dir }}/../images", alone=True)


def _payloads(parts: Iterable[Part]) -> Iterable[Payload]:
    distinct = dict.fromkeys(part.resources for part in parts)
    return [r.payload for own in distinct for r in own if isinstance(r, Command) and r.payload]


def downloads(parts: Iterable[Part]) -> list[Download]:
    return list(
        dict.fromkeys(download for payload in _payloads(parts) for download in payload.downloads)
    )


def image_files(parts: Iterable[Part]) -> list[ImageFile]:
    return list(dict.fromkeys(image for payload in _payloads(parts) for image in payload.images))


def tree(
    cluster: Cluster,
    parts: Iterable[Part],
    first_plays: Sequence[dict[str, Any]] = (),
    images: str = f"{_CACHE}/images",
    alone: bool = False,
) -> Tree:
    """One role, group and play for each set of hosts with equal resources, in the order of `parts`."""
    alike: dict[Any, list[Part]] = {}
    for part in parts:
        alike.setdefault((part.stage, part.component, part.resources), []).append(part)
    variants = Counter(component for _, component, _ in alike)
    roles: dict[str, Role] = {}
    shared_files: dict[str, str] = {}
    groups, plays = {}, list(first_plays)
    for (stage, component, resources), members in alike.items():
        name = (
            component if variants[component] == 1 else f"{component}_{_identifier(members[0].host)}"
        )
        name += f"_{len(roles)}" if name in roles else ""
        roles[name] = Role(name, resources, shared_files, alone)
        # Prefixed, because a host hides a group of the same name.
        groups[f"hpcdeploy_{name}"] = {"hosts": dict.fromkeys(part.host for part in members)}
        play = {
            "name": f"Stage {stage}, {name}",
            "hosts": f"hpcdeploy_{name}",
            "become": cluster.spec.become,
        }
        if any(isinstance(r, Program) and r.confirm for r in resources):
            # A host has to be confirmed before its change undoes itself, so it cannot wait for one
            # that is cut off.
            play["strategy"] = "ansible.builtin.host_pinned" if alone else "kept_host_pinned"
        plays.append(play | {"roles": [name]})

    site = {}
    if any(extra.playbooks for extra in cluster.spec.extras.values()):
        site["hpcdeploy_site"] = Literal(str(cluster.folder))
        groups |= {
            name: {"hosts": dict.fromkeys(hosts)} for name, hosts in _site_groups(cluster).items()
        }
    inventory = {
        "vars": {
            **site,
            "hpcdeploy_packages": f"{_CACHE}/packages",
            "hpcdeploy_images": images,
            "mitogen_ssh_compression": False,
            # Mitogen's own go before `ssh_args`, and would wait five minutes for a dead host.
            "mitogen_ssh_keepalive_interval": ALIVE_SECONDS,
            "mitogen_ssh_keepalive_count": ALIVE_COUNT,
        },
        "hosts": {name: _connection(cluster, host) for name, host in cluster.hosts.items()},
        "children": groups,
    }
    nothing = {"name": "Nothing to configure", "hosts": "localhost", "tasks": []}
    files = {"ansible.cfg": _CONFIG.encode(), "site.yml": to_yaml(plays or [nothing])}
    files["inventory.yml"] = to_yaml({"all": inventory}).replace(b": null\n", b":\n")
    files |= {
        f"roles/{name}/{path}": content
        for name, role in roles.items()
        for path, content in role.files.contents.items()
    }
    files |= {f"files/{name}": source.encode() for name, source in shared_files.items()}
    return Tree(files, roles)


def _site_groups(cluster: Cluster) -> dict[str, list[str]]:
    """For the site's playbooks: each node group and set by its name, and each role as `role_NAME`."""
    named = {name: cluster.select([name]) for name in (*cluster.groups, *sorted(cluster.spec.sets))}
    named |= {f"role_{role}": cluster.with_role(role) for role in get_args(NodeRole)}
    kept = {
        re.sub(r"\W", "_", name): hosts
        for name, hosts in named.items()
        if name not in (*cluster.hosts, "all")
    }
    return {name: [host.name for host in hosts] for name, hosts in kept.items()}


def _identifier(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower())


def _connection(cluster: Cluster, host: Host) -> dict[str, Any]:
    if not (way := route(cluster, host)):
        return {
            "ansible_connection": "local",
            "ansible_python_interpreter": "{{ ansible_playbook_python }}",
        }
    variables = {
        "ansible_host": way.address,
        "ansible_user": way.user,
        "ansible_port": way.port,
        "ansible_ssh_private_key_file": way.identity_file and Literal(way.identity_file),
        "ansible_ssh_common_args": shlex.join(way.arguments),
        "ansible_python_interpreter": "/usr/bin/python3",
    }
    return {name: value for name, value in variables.items() if value}


def _download_play(needed: list[Download]) -> list[dict[str, Any]]:
    if not needed:
        return []
    folder = {"path": "{{ hpcdeploy_packages }}", "state": "directory", "mode": "0755"}
    fetch = {
        "url": "{{ item.url }}",
        "dest": "{{ hpcdeploy_packages }}/{{ item.file }}",
        "mode": "0644",
    }
    tasks = [
        {"name": "Create the download cache", "ansible.builtin.file": folder},
        {
            "name": "Download the locked packages",
            "ansible.builtin.get_url": {**fetch, "checksum": "sha256:{{ item.sha256 }}"},
            "loop": [{"url": d.url, "file": d.cache_name, "sha256": d.sha256} for d in needed],
            "loop_control": {"label": "{{ item.file }}"},
        },
    ]
    return [
        {
            "name": "Download on this machine",
            "hosts": "localhost",
            "connection": "local",
            "tasks": tasks,
        }
    ]


def _image_play(needed: list[ImageFile]) -> list[dict[str, Any]]:
    if not needed:
        return []
    folder = {"path": "{{ hpcdeploy_images }}", "state": "directory", "mode": "0755"}
    tasks = [{"name": "Create the folder for images", "ansible.builtin.file": folder}]
    for image in needed:
        file = f"{{{{ hpcdeploy_images }}}}/{image.cache_name}"
        command = {
            "argv": ["/bin/sh", "-ec", Literal(image.script), "sh", file],
            "expand_argument_vars": False,
        }
        command |= {"chdir": "{{ playbook_dir }}/..", "creates": file}
        tasks.append({"name": f"Make the image {image.name}", "ansible.builtin.command": command})
    return [
        {
            "name": "Make images on this machine",
            "hosts": "localhost",
            "connection": "local",
            "tasks": tasks,
        }
    ]
