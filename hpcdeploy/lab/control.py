"""Starts, enters and ends a lab."""

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.components import all_components, desired_state
from hpcdeploy.lab import (
    cgroups,
    containers,
    dial,
    disk,
    hardware,
    machine,
    ports,
    repository,
    systems,
    vms,
)
from hpcdeploy.lab.image import image
from hpcdeploy.lab.wiring import PORT_FILTER, SWITCH, Wiring
from hpcdeploy.remote.ask import ask
from hpcdeploy.remote.route import route
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.lab import LABS, VM_MARK, in_containers, lab_folder

MAX_HOSTS = 250
# In the folder of a host that has no power.
_DEAD = "dead"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def up(cluster: Cluster, vm: bool, say: Callable[[str], None], only: Host | None = None) -> None:
    """Starts what is not running, or `only` that host.

    Hosts that run stay as they are, and stopped ones keep their disks. A dead one stays off.
    """
    if not 0 < len(cluster.hosts) <= MAX_HOSTS:
        message = f"A lab has 1 to {MAX_HOSTS} hosts, and the file has {len(cluster.hosts)}."
        raise BadInput(
            cluster.document.problem(
                ("nodes",), "limit", message, "Rehearse with a few of each group."
            )
        )
    wiring, lab = Wiring(cluster), lab_folder(cluster)
    machine.require_root()
    if vm and lab.exists() and in_containers(cluster):
        raise BadInput(
            Problem("lab", "This file's lab is up, with containers.", "Run `lab down` first.")
        )
    vm = vm or not in_containers(cluster)
    machine.require_programs(vm)
    kind = vms if vm else containers
    images = {
        name: image(group.system, vm, say) for name, group in cluster.groups.items() if group.system
    }
    effects.changing()
    with _exclusive(), _public_umask():
        lab.mkdir(exist_ok=True)
        if vm:
            (lab / VM_MARK).touch()
        # Environments and images install no package of the system's.
        components = [c for c in all_components() if c.section not in ("environments", "images")]
        repository.stock(
            cluster, desired_state(cluster, {}, cluster.hosts.values(), components), say
        )
        for host in cluster.hosts.values():
            if not vm and hardware.adapters(cluster, host):
                hardware.stock(images[host.group.name], say)
        with contextlib.suppress(FileExistsError):
            (lab / "cluster-file").symlink_to(cluster.document.path.resolve())
        switch = _start_switch(lab, wiring)
        _make_ports_strict(switch, say)
        disk.make_key(lab / "key")
        key, known, started = (lab / "key.pub").read_text(), [], []
        for name, host in cluster.hosts.items():
            folder = lab / "hosts" / name
            files = (
                vms.files(cluster, host, wiring, lab)
                if vm
                else systems.files(host, wiring, images[host.group.name])
            )
            known.append(f"{name} {disk.prepare(folder, host, wiring, key, files)}\n")
            if (only and only.name != name) or (folder / _DEAD).exists():
                continue
            if not (cgroups.processes if vm else cgroups.first_process)(lab.name, _member(name)):
                cgroups.destroy(lab.name, _member(name))
                if not vm and not (folder / "log").exists():
                    hardware.install(cluster, host, folder / "disk", images[host.group.name])
                script = kind.wire_script(host, wiring, folder, images[host.group.name])
                machine.run([*_enter(switch), "sh", "-e"], f"wire {name}", script)
                boot = kind.boot_script(cluster, host, wiring, lab, images[host.group.name])
                _spawn(lab, _member(name), [*_enter(switch), "sh", "-c", boot], folder / "log")
                started.append(name)
        _write_ssh_files(lab, cluster, wiring, known)
        if started:
            say(f"Starting {fold(started)}")
    _await_ssh(cluster, lab, started, 120 if vm else 2)


def down(file: Path, cluster: Cluster | None) -> bool:
    """Ends the file's lab, even if the file has been renamed or no longer loads.

    Says whether there was one.
    """
    machine.require_root()
    with _exclusive():
        labs = {
            link.parent for link in LABS.glob("*/cluster-file") if link.readlink() == file.resolve()
        }
        labs |= {lab_folder(cluster)} if cluster else set()
        found = any(lab.exists() or cgroups.trees(lab.name)[0].exists() for lab in labs)
        for lab in labs:
            cgroups.destroy(lab.name)
            if lab.exists():
                shutil.rmtree(lab)
    return found


def power_off(cluster: Cluster, host: Host) -> None:
    """With no shutdown. Its addresses stop answering too."""
    switch = _running_switch(cluster)
    with _exclusive():
        cgroups.destroy(lab_folder(cluster).name, _member(host.name))
        ports = (link.port for link in Wiring(cluster).links(host))
        script = "".join(f"ip link del dev {port} 2>/dev/null || true\n" for port in ports)
        machine.run([*_enter(switch), "sh", "-e"], f"unplug {host.name}", script)


def power_on(cluster: Cluster, host: Host) -> None:
    """Returns once it has booted. A dead host stays off."""
    _running_switch(cluster)
    up(cluster, not in_containers(cluster), lambda _: None, only=host)


def cut_power(cluster: Cluster, host: Host) -> None:
    power_off(cluster, host)
    (_folder(cluster, host) / _DEAD).touch()


def restore_power(cluster: Cluster, host: Host) -> None:
    _running_switch(cluster)
    if (mark := _folder(cluster, host) / _DEAD).exists():
        mark.unlink()
        power_on(cluster, host)


def freeze(cluster: Cluster, host: Host) -> None:
    _running_switch(cluster)
    cgroups.freeze(lab_folder(cluster).name, _member(host.name), True)


def thaw(cluster: Cluster, host: Host) -> None:
    _running_switch(cluster)
    cgroups.freeze(lab_folder(cluster).name, _member(host.name), False)


def reinstall(cluster: Cluster, host: Host) -> None:
    """It gets a new disk, and so a new SSH key, which the lab then trusts. Shared storage stays."""
    power_off(cluster, host)
    folder = _folder(cluster, host)
    script = f"! mountpoint -q {folder}/root || umount -l {folder}/root"
    machine.run([*_enter(_running_switch(cluster)), "sh", "-e"], f"wipe {host.name}", script)
    if folder.exists():
        shutil.rmtree(folder)
    power_on(cluster, host)


def _folder(cluster: Cluster, host: Host) -> Path:
    return lab_folder(cluster) / "hosts" / host.name


def _running_switch(cluster: Cluster) -> int:
    machine.require_root()
    if not (switch := cgroups.first_process(lab_folder(cluster).name, SWITCH)):
        remedy = f"Run `hpcdeploy lab up {cluster.document.path}`."
        raise Failure(Problem("lab", "This file's lab is not up.", remedy))
    return switch


def exec_command(
    cluster: Cluster, host: str, command: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of a process that runs `command` as root on a host."""
    if host != SWITCH and host not in cluster.hosts:
        raise BadInput(
            Problem(
                "unknown-reference",
                f"No host is named {host!r}.",
                suggest(host, [SWITCH, *cluster.hosts]),
            )
        )
    machine.require_root()
    for kind, is_so in (
        ("host-frozen", cgroups.is_frozen(lab_folder(cluster).name, _member(host))),
        ("host-dead", (lab_folder(cluster) / "hosts" / host / _DEAD).exists()),
    ):
        if is_so:
            remedy = f"Run `hpcdeploy lab fault {cluster.document.path} {kind} {host} --clear`."
            raise Failure(Problem("lab", f"{host} has the fault {kind}.", remedy))
    if (
        host != SWITCH
        and not in_containers(cluster)
        and (way := route(cluster, cluster.hosts[host]))
    ):
        return [*way.ssh_command(), shlex.join(command)], {"PATH": machine.search_path()}
    if not (
        pid := cgroups.first_process(
            lab_folder(cluster).name, SWITCH if host == SWITCH else _member(host)
        )
    ):
        raise Failure(
            Problem(
                "lab", f"{host} is not running.", f"Run `hpcdeploy lab up {cluster.document.path}`."
            )
        )
    environment = {
        "PATH": _PATH,
        "HOME": "/root",
        "USER": "root",
        "LOGNAME": "root",
        "LANG": "C.UTF-8",
    }
    environment |= {"TERM": os.environ.get("TERM", "dumb")}
    if host == SWITCH:
        return [*_enter(pid), *command], environment
    # In the host's cgroup, where its systemd expects callers, and as unable to set the machine's
    # clock as it is.
    procs = [
        tree / _member(host) / "payload/init.scope/cgroup.procs"
        for tree in cgroups.trees(lab_folder(cluster).name)
    ]
    join = "".join(f"echo $$ > {shlex.quote(str(path))}\n" for path in procs)
    confine = ["setpriv", "--bounding-set=-sys_time,-sys_module,-sys_rawio", "--"]
    return [
        "sh",
        "-c",
        f'{join}exec "$@"',
        "sh",
        "nsenter",
        f"--target={pid}",
        "--all",
        "--",
        *confine,
        *command,
    ], environment


def _member(host: str) -> str:
    # Prefixed, because a cgroup cannot have the name of a file in its parent, such as `tasks`.
    return f"host-{host}"


def _enter(switch: int) -> list[str]:
    return ["nsenter", f"--target={switch}", "--mount", "--net", "--pid", "--"]


@contextlib.contextmanager
def _exclusive() -> Iterator[None]:
    LABS.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (LABS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _public_umask() -> Iterator[None]:
    """What is written here becomes a host's own /etc."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def _spawn(lab: Path, member: str, command: list[str], log: Path) -> None:
    script = f"{cgroups.join_script(lab.name, member)}exec {shlex.join(command)}"
    with log.open("w") as output:
        detached, environment = (
            ["setsid", "--fork", "sh", "-ec", script],
            {"PATH": machine.search_path()},
        )
        subprocess.run(
            detached,
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def _start_switch(lab: Path, wiring: Wiring) -> int:
    if not (switch := cgroups.first_process(lab.name, SWITCH)):
        cgroups.destroy(lab.name)
        # A private /run holds the hosts' namespaces. With SIGCHLD ignored, the kernel reaps
        # orphans.
        idle = "mount -t tmpfs tmpfs /run; echo ready; exec env --ignore-signal=CHLD sleep infinity"
        _spawn(
            lab,
            SWITCH,
            ["unshare", "--pid", "--fork", "--mount-proc", "--net", "sh", "-ec", idle],
            lab / "log",
        )
        deadline = time.monotonic() + 10
        while not (said := (lab / "log").read_text().strip()) and time.monotonic() < deadline:
            time.sleep(0.02)
        if said != "ready" or not (switch := cgroups.first_process(lab.name, SWITCH)):
            remedy = "The lab needs a machine, or a privileged container, with writable cgroups."
            raise Failure(Problem("lab", f"Could not make the lab's namespaces: {said}.", remedy))
    lines = ["ip link set lo up"]
    for bridge in wiring.bridges.values():
        address = f"{bridge.own_address}/{bridge.subnet.prefixlen}{' nodad' if bridge.subnet.version == 6 else ''}"
        lines += [
            f"ip link show dev {bridge.name} >/dev/null 2>&1 || ip link add name "
            f"{bridge.name} type bridge",
            # This is the MTU of the switch's own traffic, so a bad port does not cut SSH. It limits
            # no forwarding.
            # Changing it, as against naming it at creation, stops it from following the ports.
            f"ip link set dev {bridge.name} mtu 1400; "
            f"ip link set dev {bridge.name} mtu {min(bridge.mtu, 1500)} up",
            f"ip address replace {address} dev {bridge.name}",
        ]
    machine.run([*_enter(switch), "sh", "-e"], "make the lab's bridges", "\n".join(lines))
    return switch


def _make_ports_strict(switch: int, say: Callable[[str], None]) -> None:
    pin = PORT_FILTER
    load = shlex.join([sys.executable, "-I", "-S", ports.__file__, str(pin)])
    script = f"[ -e {pin} ] || {{ mkdir -p {pin.parent}; mount -t bpf bpf {pin.parent}; {load}; }}"
    try:
        machine.run([*_enter(switch), "sh", "-e"], "load the ports' filter", script)
    except Failure:
        say(
            "This kernel cannot hold the switch's ports to their MTU, so they pass four bytes more."
        )


def _write_ssh_files(lab: Path, cluster: Cluster, wiring: Wiring, known_hosts: list[str]) -> None:
    shutil.copyfile(dial.__file__, lab / "dial.py")
    members = cgroups.trees(lab.name)[0] / SWITCH / "cgroup.procs"
    proxy = shlex.join(
        [os.path.realpath(sys.executable), "-I", "-S", str(lab / "dial.py"), str(members)]
    )
    lines = [
        f"Host {n}\n  HostName {wiring.ssh_address(h)}\n  HostKeyAlias {n}"
        for n, h in cluster.hosts.items()
    ]
    lines += [
        "Host *",
        "  User root",
        f"  ProxyCommand {proxy.replace('%', '%%')} %h %p",
        "  ProxyUseFdpass yes",
    ]
    lines += [
        f"  IdentityFile {lab}/key",
        "  IdentitiesOnly yes",
        f"  UserKnownHostsFile {lab}/known_hosts",
    ]
    lines += [
        "  StrictHostKeyChecking yes",
        "  KexAlgorithms curve25519-sha256",
        "  LogLevel ERROR",
    ]
    (lab / "ssh_config").write_text("\n".join(lines) + "\n")
    (lab / "known_hosts").write_text("".join(known_hosts))


def _await_ssh(cluster: Cluster, lab: Path, waiting: list[str], seconds_each: int) -> None:
    booted = Run("systemctl is-system-running --wait", seconds=60)
    deadline = time.monotonic() + 60 + seconds_each * len(waiting)
    while waiting := list(ask(cluster, {name: [booted] for name in waiting}).unreachable):
        dead = [name for name in waiting if not cgroups.processes(lab.name, _member(name))]
        if dead or time.monotonic() > deadline:
            first = (dead or waiting)[0]
            said = (lab / "hosts" / first / "log").read_text().strip()[-500:]
            raise Failure(
                Problem(
                    "lab",
                    f"{fold(dead or waiting)} did not start: {said}",
                    "Run `lab down`, then `lab up`.",
                )
            )
        time.sleep(0.3)
