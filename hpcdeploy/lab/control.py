"""Starts, enters and ends a lab."""

import contextlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.components import all_components, desired_state
from hpcdeploy.lab import (
    bmcs,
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
from hpcdeploy.lab.image import exclusive as exclusive_image
from hpcdeploy.lab.image import image
from hpcdeploy.lab.power import DEAD, SWITCH, Supply, enter, exclusive, member, spawn, turn_off
from hpcdeploy.lab.wiring import PORT_FILTER, Wiring, mac_of
from hpcdeploy.remote.ask import ask
from hpcdeploy.remote.route import route
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.lab import LABS, VM_MARK, in_containers, lab_folder

MAX_HOSTS = 250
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
    machine.require_programs(vm, any(host.bmc_address for host in cluster.hosts.values()))
    kind = vms if vm else containers
    images = {
        name: image(group.system, vm, say) for name, group in cluster.groups.items() if group.system
    }
    effects.changing()
    with exclusive(lab), _public_umask():
        lab.mkdir(exist_ok=True)
        if vm:
            (lab / VM_MARK).touch()
        if not only:
            _stock(cluster, images, say)
        with contextlib.suppress(FileExistsError):
            (lab / "cluster-file").symlink_to(cluster.document.path.resolve())
        switch = _start_switch(lab, wiring)
        _make_ports_strict(switch, say)
        disk.make_key(lab / "key")
        key, known, started = (lab / "key.pub").read_text(), [], []
        supplies = {}
        for name, host in cluster.hosts.items():
            folder = lab / "hosts" / name
            files = (
                vms.files(cluster, host, wiring, lab)
                if vm
                else systems.files(host, wiring, images[host.group.name])
            )
            known.append(f"{name} {disk.prepare(folder, host, wiring, key, files)}\n")
            supplies[name] = Supply(
                lab=str(lab),
                host=name,
                wire=kind.wire_script(host, wiring, folder, images[host.group.name]),
                boot=kind.boot_script(cluster, host, wiring, lab, images[host.group.name]),
                unplug=_unplug_script(wiring, host),
            )
            if (only and only.name != name) or (folder / DEAD).exists():
                continue
            if not (cgroups.processes if vm else cgroups.first_process)(lab.name, member(name)):
                cgroups.destroy(lab.name, member(name))
                if not vm and not (folder / "log").exists():
                    hardware.install(cluster, host, folder / "disk", images[host.group.name])
                supplies[name].turn_on(switch)
                started.append(name)
        _write_ssh_files(lab, cluster, wiring, known)
        if started:
            say(f"Starting {fold(started)}")
    _await_ssh(cluster, lab, started, 120 if vm else 2)
    controller = cluster.controller
    if controller and _runs(lab, controller):
        with exclusive(lab):
            bmcs.start(cluster, wiring, lab, switch, supplies, partial(run_on, cluster, controller))


def _stock(cluster: Cluster, images: Mapping[str, Path], say: Callable[[str], None]) -> None:
    """It waits for any other lab that fetches packages for the same system."""
    # Environments and images install no package of the system's.
    components = [c for c in all_components() if c.section not in ("environments", "images")]
    repository.stock(cluster, desired_state(cluster, {}, cluster.hosts.values(), components), say)
    for host in cluster.hosts.values():
        if in_containers(cluster) and host.group.system and hardware.adapters(cluster, host):
            with exclusive_image(host.group.system):
                hardware.stock(images[host.group.name], say)


def _runs(lab: Path, host: Host) -> bool:
    own = member(host.name)
    return bool(cgroups.processes(lab.name, own)) and not cgroups.is_frozen(lab.name, own)


def _unplug_script(wiring: Wiring, host: Host) -> str:
    ports = (link.port for link in wiring.links(host))
    return "".join(f"ip link del dev {port} 2>/dev/null || true\n" for port in ports)


def down(file: Path, cluster: Cluster | None) -> bool:
    """Ends the file's lab, even if the file has been renamed or no longer loads.

    Says whether there was one.
    """
    machine.require_root()
    labs = {lab_folder(cluster)} if cluster else set()
    for link in LABS.glob("*/cluster-file"):
        # Another lab may be going down meanwhile.
        with contextlib.suppress(FileNotFoundError):
            if link.readlink() == file.resolve():
                labs.add(link.parent)
    found = any(lab.exists() or cgroups.trees(lab.name)[0].exists() for lab in labs)
    for lab in labs:
        with exclusive(lab):
            cgroups.destroy(lab.name)
            if lab.exists():
                shutil.rmtree(lab)
    return found


def power_off(cluster: Cluster, host: Host) -> None:
    """With no shutdown. Its addresses stop answering too."""
    switch = _running_switch(cluster)
    lab = lab_folder(cluster)
    with exclusive(lab):
        turn_off(lab, host.name, switch, _unplug_script(Wiring(cluster), host))


def power_on(cluster: Cluster, host: Host) -> None:
    """Returns once it has booted. A dead host stays off."""
    _running_switch(cluster)
    up(cluster, not in_containers(cluster), lambda _: None, only=host)


def cut_power(cluster: Cluster, host: Host) -> None:
    power_off(cluster, host)
    (_folder(cluster, host) / DEAD).touch()


def restore_power(cluster: Cluster, host: Host) -> None:
    _running_switch(cluster)
    if (mark := _folder(cluster, host) / DEAD).exists():
        mark.unlink()
        power_on(cluster, host)


def freeze(cluster: Cluster, host: Host) -> None:
    _running_switch(cluster)
    cgroups.freeze(lab_folder(cluster).name, member(host.name), True)


def thaw(cluster: Cluster, host: Host) -> None:
    _running_switch(cluster)
    cgroups.freeze(lab_folder(cluster).name, member(host.name), False)


def reinstall(cluster: Cluster, host: Host) -> None:
    """It gets a new disk, and so a new SSH key, which the lab then trusts. Shared storage stays."""
    power_off(cluster, host)
    folder = _folder(cluster, host)
    script = f"! mountpoint -q {folder}/root || umount -l {folder}/root"
    machine.run([*enter(_running_switch(cluster)), "sh", "-e"], f"wipe {host.name}", script)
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


def run_on(cluster: Cluster, host: Host, script: str, given: str = "") -> str:
    """Gives what the script prints. `given` is its input."""
    arguments, environment = exec_command(cluster, host.name, ["sh", "-ec", script])
    variables = (f"{key}={value}" for key, value in environment.items())
    return machine.run(["env", "-i", *variables, *arguments], f"change {host.name}", given)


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
        ("host-frozen", cgroups.is_frozen(lab_folder(cluster).name, member(host))),
        ("host-dead", (lab_folder(cluster) / "hosts" / host / DEAD).exists()),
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
            lab_folder(cluster).name, SWITCH if host == SWITCH else member(host)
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
        return [*enter(pid), *command], environment
    # In the host's cgroup, where its systemd expects callers, and as unable to set the machine's
    # clock as it is.
    procs = [
        tree / member(host) / "payload/init.scope/cgroup.procs"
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


@contextlib.contextmanager
def _public_umask() -> Iterator[None]:
    """What is written here becomes a host's own /etc."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def _start_switch(lab: Path, wiring: Wiring) -> int:
    if not (switch := cgroups.first_process(lab.name, SWITCH)):
        cgroups.destroy(lab.name)
        # A private /run holds the hosts' namespaces. With SIGCHLD ignored, the kernel reaps
        # orphans.
        idle = "mount -t tmpfs tmpfs /run; echo ready; exec env --ignore-signal=CHLD sleep infinity"
        spawn(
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
            f"{bridge.name} address {mac_of(bridge.name)} type bridge",
            # This is the MTU of the switch's own traffic, so a bad port does not cut SSH. It limits
            # no forwarding.
            # Changing it, as against naming it at creation, stops it from following the ports.
            f"ip link set dev {bridge.name} mtu 1400; "
            f"ip link set dev {bridge.name} mtu {min(bridge.mtu, 1500)} up",
            f"ip address replace {address} dev {bridge.name}",
        ]
    machine.run([*enter(switch), "sh", "-e"], "make the lab's bridges", "\n".join(lines))
    return switch


def _make_ports_strict(switch: int, say: Callable[[str], None]) -> None:
    pin = PORT_FILTER
    load = shlex.join([sys.executable, "-I", "-S", ports.__file__, str(pin)])
    script = f"[ -e {pin} ] || {{ mkdir -p {pin.parent}; mount -t bpf bpf {pin.parent}; {load}; }}"
    try:
        machine.run([*enter(switch), "sh", "-e"], "load the ports' filter", script)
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
        dead = [name for name in waiting if not cgroups.processes(lab.name, member(name))]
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
