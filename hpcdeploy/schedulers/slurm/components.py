"""Slurm. Compute hosts fetch their configuration from the controller, so a new node changes few
files.
"""

import hashlib
import json
import shlex
import stat
from collections.abc import Iterator
from dataclasses import replace

from hpcdeploy.agent.changes import folders
from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.components.component import (
    Site,
    component,
    shared_by_hosts,
    site_file,
    system_of,
    template,
)
from hpcdeploy.components.nvidia import driver_of
from hpcdeploy.components.program import program
from hpcdeploy.schedulers.slurm import accounting as slurm_accounting
from hpcdeploy.schedulers.slurm import accounts as slurm_accounts
from hpcdeploy.schedulers.slurm import changes as slurm_changes
from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.schedulers.slurm import live_partitions, packages, secret_settings
from hpcdeploy.schedulers.slurm.conf import FOLDER
from hpcdeploy.schedulers.slurm.hardware import uses_nvml
from hpcdeploy.schedulers.slurm.healing import healing
from hpcdeploy.schedulers.slurm.in_the_lab import lab_slurm
from hpcdeploy.schedulers.slurm.job_gate import job_gate
from hpcdeploy.schedulers.slurm.job_hooks import job_hooks
from hpcdeploy.schedulers.slurm.munge import munge
from hpcdeploy.schedulers.slurm.node_access import node_access
from hpcdeploy.schedulers.slurm.pyxis import pyxis
from hpcdeploy.schedulers.slurm.user_files import is_read_by_users
from hpcdeploy.spec.cluster import Group, Host
from hpcdeploy.spec.models.base import Role
from hpcdeploy.state.resources import HOST, Command, File, Folder, Package, Resource, Service, User

# Files by which a folder is known as that of slurmctld or slurmd.
_SIGNS = ("clustername", "node_state", "heartbeat", "cred_state", "conf-cache")
_CONFIG_REMEDY = (
    "Mend what the journal names; native keys come from `settings` in the cluster file. "
    "Then apply again."
)
_FILE_REMEDY = (
    "If Slurm names a key or a value, mend it under `settings` in the cluster file. "
    f"Otherwise check that {FOLDER} can be written."
)
_DAEMONS: dict[Role, str] = {"controller": "slurmctld", "compute": "slurmd"}
# Every Slurm command reads slurm.conf first, and stops at a mistake. This one needs no daemon.
_TESTS = {"slurm.conf": "env SLURM_CONF=%s scontrol show hostnames none"}


@component("scheduler", "controller")
def slurm(site: Site, host: Host) -> Iterator[Resource]:
    if not host.has("controller", "login", "compute"):
        return
    scheduler = site.cluster.spec.scheduler
    assert scheduler
    # Before the packages, which would choose an id that differs between systems.
    yield User(name="slurm", uid=scheduler.uid, gid=scheduler.gid or scheduler.uid)
    daemons = [daemon for role, daemon in _DAEMONS.items() if host.has(role)]
    yield from packages.packages(site, host, "slurm-client", *daemons)
    has_database = host is site.cluster.controller and slurm_accounts.own_database(site.cluster)
    yield packages.usable(site, host, ["slurmdbd", *daemons] if has_database else daemons)
    yield Folder(name=FOLDER)
    if host.has("compute") and not host.has("controller"):
        yield _no_local_conf(site, system_of(host).installer)
        yield from _shipped(site)
    else:
        yield from _configuration(site)
    if host is site.cluster.controller:
        yield from slurm_accounting.before_slurmctld(site, host)
        yield from _controller(site, primary=True)
        yield from slurm_accounting.after_slurmctld(site)
    elif host.has("controller"):
        yield from _controller(site, primary=False)
    if host.has("compute"):
        yield from _nvml_support(site, host.group)
        yield from _compute(site, host.group)


@shared_by_hosts
def _no_local_conf(site: Site, installer: str) -> Resource:
    """Slurm's commands would prefer a local slurm.conf to the one that slurmd fetches."""
    path, fetched = f"{FOLDER}/slurm.conf", "/run/slurm/conf/slurm.conf"
    if installer == "apt":
        return File(name=path, content=None, needs_adopt=True)
    # rpm would put a deleted file back at the next upgrade. It leaves a link alone.
    is_packaged = f"rpm -qf {path} >/dev/null && ! rpm -Vf {path} | grep -q ' {path}$'"
    return Command(
        name=f"link {path} to the controller's",
        guard=(
            f'[ "$(readlink {path})" != {fetched} ] || exit 0\n'
            f"[ ! -e {path} ] || {{ {is_packaged}; }} || printf '{GuardAnswer(replaces=True).printed()}'\n"
            f"echo 'link {path}'; exit 1"
        ),
        script=f"ln -sf --backup=numbered {fetched} {path}",
        undo=f"[ ! -L {path} ] || rm {path}",
        needs_adopt=True,
    )


@shared_by_hosts
def _shipped(site: Site) -> tuple[File, ...]:
    """The site's own files. They go to every host, since prologs and the like run there."""
    assert site.cluster.spec.scheduler
    files = []
    for name, given in sorted(site.cluster.spec.scheduler.files.items()):
        if name == "slurmdbd.conf" and slurm_accounts.own_database(site.cluster):
            # It may hold a password, and goes to the database's host alone.
            continue
        content, mode = site_file(site, given)
        if is_read_by_users(site.cluster.spec.scheduler, name):
            mode |= 0o055 if mode & stat.S_IXUSR else 0o044
        files.append(
            File(
                name=f"{FOLDER}/{name}",
                content=content,
                mode=mode,
                # slurmctld does not run as root.
                owner="root" if mode & stat.S_IROTH else "slurm",
                needs_adopt=True,
                private=True,
            )
        )
    return tuple(files)


def _own_folder(site: Site, key: str, owner: str, mode: int) -> Iterator[Resource]:
    """A daemon's folder. One that the site has named may hold something else."""
    assert site.cluster.spec.scheduler
    path = slurm_conf.setting(site.cluster, key)
    if key.lower() in map(str.lower, site.cluster.spec.scheduler.settings):
        remedy = f"Name a folder of its own in {key}."
        name = f"nothing else in {path}"
        yield program(folders.reserving, path, "Slurm", _SIGNS, name=name, remedy=remedy)
    yield Folder(name=path, owner=owner, mode=mode)


@shared_by_hosts
def _configuration(site: Site) -> tuple[File, ...]:
    """slurm.conf comes first."""
    generated = [
        File(
            name=f"{FOLDER}/{name}",
            content=text.encode(),
            needs_adopt=True,
            test=_TESTS.get(name),
            remedy=_FILE_REMEDY,
        )
        for name, text in slurm_conf.files(site.cluster, site.closing.values()).items()
    ]
    return tuple({file.name: file for file in (*generated, *_shipped(site))}.values())


def _drop_in(daemon: str, options: str | None = None) -> tuple[Folder, File]:
    folder = f"/etc/systemd/system/{daemon}.service.d"
    content = template("slurm.service", options=options).encode()
    return Folder(name=folder), File(name=f"{folder}/hpcdeploy.conf", content=content)


def _controller(site: Site, primary: bool) -> Iterator[Resource]:
    folder, drop_in = _drop_in("slurmctld")
    yield from _own_folder(site, "StateSaveLocation", "slurm", 0o700)
    secrets = secret_settings.inputs(site)
    yield from (folder, drop_in, *secrets)
    service = Service(
        name="slurmctld",
        stamp=site.stamp("slurmctld"),
        inputs=(drop_in.name, *(file.name for file in (*_configuration(site), *secrets))),
        # sinfo, because slurmctld answers a ping before it has read its nodes and its saved state.
        ready="timeout 3 sinfo --noheader",
        reload="scontrol reconfigure",
        remedy=_CONFIG_REMEDY,
    )
    if primary:
        service = live_partitions.watched(site, service)
        service = replace(service, before=service.before + slurm_accounting.joining(site))
    yield service


def _nvml_support(site: Site, group: Group) -> Iterator[Resource]:
    """Slurm sees MIG instances, and how busy a GPU is, only through NVML."""
    assert site.cluster.spec.scheduler
    choice = driver_of(site.cluster, group)
    if not uses_nvml(site.cluster, group) or not (choice or site.cluster.spec.scheduler.nvml):
        return
    if choice and choice.nvml_plugin:
        yield Package(name=choice.nvml_plugin, installer="apt")
        return
    found = (
        "ls /usr/lib*/slurm*/gpu_nvml.so /usr/lib/*/slurm*/gpu_nvml.so "
        "/usr/local/lib/slurm/gpu_nvml.so"
    )
    lacks = GuardAnswer(
        "its Slurm was built without NVML, which MIG and `scheduler.nvml` need", refused=True
    )
    check = f"! command -v slurmd >/dev/null || {found} 2>/dev/null | grep -q . || ! {lacks.echo()}"
    yield Command(
        name="NVML in Slurm", guard=check, script=check, remedy="Install a Slurm that has it."
    )


@shared_by_hosts
def _compute(site: Site, group: Group) -> tuple[Resource, ...]:
    cluster = site.cluster
    port = slurm_conf.setting(cluster, "SlurmctldPort").partition("-")[0] or "6817"
    servers = ",".join(
        f"{controller.name}:{port}" for controller in cluster.with_role("controller")
    )
    folder, drop_in = _drop_in("slurmd", f"--conf-server {servers}")
    resources: list[Resource] = [
        *_own_folder(site, "SlurmdSpoolDir", "root", 0o755),
        folder,
        drop_in,
    ]
    fetched = shlex.quote(f"{slurm_conf.setting(cluster, 'SlurmdSpoolDir')}/conf-cache/slurm.conf")
    current = f'[ "$(sha256sum < {fetched})" = "{_configuration(site)[0].sha256}  -" ]'
    service = Service(
        name="slurmd",
        stamp=site.stamp("slurmd"),
        inputs=(drop_in.name,),
        revision=_revision(site, group),
        current=current,
        # A reconfigure sends the file to every slurmd. One that missed it fetches it when it
        # starts.
        reload=(
            f"for try in $(seq 20); do {current} && break; sleep 0.5; done\n"
            f"{current} || systemctl restart slurmd"
        ),
        ready="timeout 3 scontrol show slurmd && "
        f'timeout 3 scontrol show node "{HOST}" | grep -q "SlurmdStartTime=[0-9]"',
        remedy=_CONFIG_REMEDY,
    )
    return (*resources, service)


@shared_by_hosts
def _conf(site: Site) -> slurm_changes.Conf:
    return slurm_changes.read((_configuration(site)[0].content or b"").decode(errors="replace"))


def _revision(site: Site, group: Group) -> str:
    """A digest of what slurmd has to be restarted for."""
    at_start = slurm_changes.read_only_at_start(
        _conf(site), slurm_conf.version(site.cluster, group), group.spec.hosts[0]
    )
    others = [file.sha256 for file in _configuration(site)[1:]]
    return hashlib.sha256(json.dumps([at_start, others]).encode()).hexdigest()[:16]


COMPONENTS = (lab_slurm, munge, job_gate, job_hooks, slurm, pyxis, healing, node_access)
