"""The admin's words for components and resources. Their ids are for records and `--json`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from hpcdeploy.base.hostlist import fold
from hpcdeploy.state import grants
from hpcdeploy.state.resources import ResourceId

_TOPICS = {
    "System": "needrestart repositories sysctls time limits lmod variables secret_variables selinux",
    "Network": "rdma links interfaces tuning names firewall old_openings",
    "Storage": "disks nfs mounts old_exports",
    "Users": "groups users directory new_homes expiry",
    "Logins": "admin_logins node_access ssh_jobs",
    "NVIDIA": "nvidia imex",
    "Slurm": "slurm munge lab_slurm pyxis job_gate job_hooks",
    "PBS": "pbs",
    "Grid Engine": "gridengine",
    "Environments": "environments local_copies",
    "Job commands": "jobs image_jobs",
    "Monitoring": "monitoring prometheus",
}
_TOPIC_OF = {component: topic for topic, own in _TOPICS.items() for component in own.split()}
_ENDS_IN_A_NAME = re.compile(
    "the (package|folder|user|group|service|environment|image|mount)|.* (of|for|lines in)"
)


class Phrase(NamedTuple):
    verb: str
    thing: str


# By a pattern for the command's name. Any other command is "set up", under its own name.
_COMMANDS = {
    "links( at boot)?": Phrase("set", "addresses and MTU"),
    "interfaces of NCCL and UCX": Phrase("set", "the interfaces of NCCL and UCX"),
    "hostname|name off loopback|names in cloud-init's template": Phrase("set", "the host name"),
    "(network )?sysctls": Phrase("set", "kernel settings"),
    "rdma modules": Phrase("load", "the RDMA modules"),
    "firewall": Phrase("open", "the cluster's ports in the firewall"),
    "no other openings in the firewall": Phrase("close", "ports that are no longer needed"),
    "Lmod as the `module` command": Phrase("set up", "the `module` command"),
    "make (/.*)": Phrase("create", r"\1"),
    "mount (/.*)": Phrase("set up", r"the mount \1"),
    "scratch in (.*)": Phrase("set up", r"scratch space in \1"),
    "exports": Phrase("set up", "the NFS exports"),
    "look after (/.*)": Phrase("take over", r"the files in \1"),
    "record .*|forget .*|mark the host as up to date": Phrase("update", "hpcdeploy's own records"),
    "keep the edited (.*)": Phrase("keep", r"a copy of \1"),
    "no other exports": Phrase("withdraw", "NFS exports that are no longer needed"),
    "login to (.*)": Phrase("set up", r"the iSCSI login to \1"),
    "home of (.*)": Phrase("create", r"the home of \1"),
    "key for the jobs of (.*)": Phrase("create", r"the SSH key between jobs of \1"),
    "a first login asks for a home": Phrase("set up", "a home at each first login"),
    "sshd reads the declared keys": Phrase("set up", "logins with the file's SSH keys"),
    "logins only for admins": Phrase("set up", "the rule that only admins log in"),
    "logins only into jobs|note the jobs that run already|Slurm's PAM module"
    "|SELinux lets sshd reach jobs": Phrase(
        "set up", "the rule that users log in only to their jobs"
    ),
    "end the logins of (.*)": Phrase("end", r"the logins of \1"),
    "expire (.*)": Phrase("set", r"the expiry date of \1"),
    "NVIDIA driver": Phrase("install", "the NVIDIA driver"),
    "reboot for the NVIDIA driver": Phrase("load", "the NVIDIA driver"),
    "key of NVIDIA's repository": Phrase("install", "the key of NVIDIA's repository"),
    "munge key": Phrase("set up", "the munge key"),
    "the site's own Slurm": Phrase("check", "the installed Slurm"),
    "link (.*) to the controller's": Phrase("set up", r"the link \1"),
    "accounts": Phrase("update", "accounts and their limits"),
    "budget of (.*)": Phrase("set", r"the budget of \1"),
    "database server|(restored )?accounting database": Phrase("set up", "the accounting database"),
    "convert the accounting database": Phrase("convert", "the accounting database"),
    "answer the questions of Grid Engine's packages": Phrase("prepare", "Grid Engine's packages"),
    "upgrade Slurm": Phrase("upgrade", "Slurm"),
    "check and resume": Phrase("resume", "what an earlier run left drained"),
    "retire": Phrase("take back", "all access, as the file no longer has the host"),
    "(install|publish) py-spy for .*": Phrase("install", "py-spy"),
    "(?:install|publish) (.*)": Phrase("install", r"the environment \1"),
    "place image (.*)": Phrase("install", r"the image \1"),
    "load the AppArmor profile of Apptainer": Phrase("load", "Apptainer's AppArmor profile"),
    "no other Prometheus": Phrase("check", "that no other Prometheus runs"),
    "reload (.*)": Phrase("reload", r"\1"),
    "(playbook .*)": Phrase("run", r"\1"),
}

# Components that only write files, whose names would say less than this.
WHOLE = {
    "limits": Phrase("set", "resource limits"),
    "variables": Phrase("set", "the shells' variables"),
    "job_gate": Phrase("add", "the prolog and epilog"),
    "job_hooks": Phrase("add", "the prolog and epilog"),
    "jobs": Phrase("install", "the users' `hpcdeploy` command"),
    "healing": Phrase("set up", "the periodic checks that drain and resume nodes"),
    "ssh_jobs": Phrase("set up", "SSH between the hosts of a job"),
}


def topic(component: str) -> str:
    return _TOPIC_OF.get(component) or component.replace("_", " ").capitalize()


def of_command(name: str) -> Phrase:
    for pattern, phrase in _COMMANDS.items():
        if found := re.fullmatch(pattern, name):
            return Phrase(phrase.verb, found.expand(phrase.thing))
    return Phrase("set up", name)


def thing(resource_id: str) -> str:
    """As "the user ada", for `user:ada`."""
    resource = ResourceId(resource_id)
    name = resource.name
    user = grants.holder(resource)
    match resource.kind:
        case "file" if user:
            return (
                f"the SSH keys of {user}" if name == grants.keys_file(user) else f"sudo for {user}"
            )
        case "file" | "secret":
            return name
        case "block":
            return f"hpcdeploy's lines in {name}"
        case "membership":
            return f"{user} from the group {grants.Membership.of(resource).group}"
        case "expiry":
            return f"the expiry date of {name}"
        case "command" if name.startswith("remove ") and ":" in name:
            return thing(name.removeprefix("remove "))
        case "command":
            return of_command(name).thing
        case "package" | "folder" | "user" | "group" | "service":
            return f"the {resource.kind} {name}"
    return resource_id


def things(resource_ids: Iterable[str], most: int | None = None) -> str:
    """Those that differ only in their last word share the rest: "the users ada and lin"."""
    return joined([thing(resource_id) for resource_id in resource_ids], most)


def by_hosts(verb: str, changed: Iterable[tuple[str, str]]) -> list[str]:
    """For pairs of a resource's id and a host: "removes the user ada on node[1-2]"."""
    hosts_of: dict[str, set[str]] = {}
    for resource_id, host in changed:
        hosts_of.setdefault(resource_id, set()).add(host)
    alike: dict[frozenset[str], list[str]] = {}
    for resource_id, hosts in hosts_of.items():
        alike.setdefault(frozenset(hosts), []).append(resource_id)
    return [f"{verb} {things(own)} on {fold(hosts)}" for hosts, own in alike.items()]


def joined(phrases: Iterable[str], most: int | None = None) -> str:
    alike: dict[str, dict[str, None]] = {}
    for phrase in phrases:
        start, _, last = phrase.rpartition(" ")
        if _ENDS_IN_A_NAME.fullmatch(start):
            alike.setdefault(start, {})[last] = None
        else:
            alike.setdefault(phrase, {})
    said = []
    for start, names in alike.items():
        if len(names) > 1:
            start = re.sub(r"^(the (?:\w+$|home|SSH key\b))", r"\1s", start)
        said.append(f"{start} {listing(list(names), most)}".strip())
    return listing(said, most)


def listing(items: list[str], most: int | None = None) -> str:
    if most and len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
