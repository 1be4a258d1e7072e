"""The lab's BMCs: OpenIPMI's ipmi_sim for each host with `bmc`, in the switch's network."""

import json
import re
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from hpcdeploy.agent.power.bmc import Bmc
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.lab import cgroups, machine, power
from hpcdeploy.lab.wiring import Wiring, machine_uuid
from hpcdeploy.spec.bmcs import bmcs_of
from hpcdeploy.spec.cluster import Cluster

_CONFIGURATION = """\
name "bmc"
set_working_mc 0x20
startlan 1
  addr {bmc.address} {bmc.port}
  priv_limit admin
  allowed_auths_admin md5
  guid {guid}
endlan
chassis_control "{folder}/chassis"
user 2 true "{bmc.user}" "{password}" admin 10 md5
"""
# With one sensor, and its event: the log was cleared.
_DEVICE = """\
mc_setbmc 0x20
mc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02
sel_enable 0x20 1000 0x0a
main_sdr_add 0x20 0 0 0x51 0x03 15 0x20 0 0 0x07 1 0x10 0x6f 0 0 0 0 0xc3 0x4c 0x6f 0x67
sel_add 0x20 0x02 0 0 0 0 0x20 0 0x04 0x10 0 0x6f 0x02 0xff 0xff
mc_enable 0x20
"""
# It answers at once, as a BMC does. The lock keeps the two halves of a cycle in their order.
_CHASSIS = """\
#!/bin/sh
case "$*" in
"get power") grep -rqs . --include=cgroup.procs {cgroup} && echo power:1 || echo power:0; exit ;;
"set power 0") action=off ;;
"set power 1") action=on ;;
*) exit 1 ;;
esac
exec 9> {folder}/lock
flock 9
{python} -m hpcdeploy.lab.power {folder}/supply.json $action >> {folder}/log 2>&1 &
"""
# Runs a script on the controller, with this as its input, and gives what it prints.
OnController = Callable[[str, str], str]


def start(
    cluster: Cluster,
    wiring: Wiring,
    lab: Path,
    switch: int,
    supplies: Mapping[str, power.Supply],
    on_controller: OnController,
) -> None:
    """A BMC that runs as the file declares it is left as it is."""
    bmcs = bmcs_of(cluster)
    files = {bmc.password_file for bmc in bmcs.values()}
    passwords = {file: _password(file, on_controller) for file in files}
    wanted = {
        name: _CONFIGURATION.format(
            bmc=bmc,
            guid=machine_uuid(lab, name).bytes_le.hex(),
            folder=lab / "bmcs" / name,
            password=passwords[bmc.password_file],
        )
        for name, bmc in bmcs.items()
    }
    # All of them first, since two may have swapped their addresses.
    for folder in lab.glob("bmcs/*"):
        stored = folder / "lan.conf"
        is_current = stored.exists() and stored.read_text() == wanted.get(folder.name)
        if not (is_current and cgroups.processes(lab.name, _member(folder.name))):
            cgroups.destroy(lab.name, _member(folder.name))
            shutil.rmtree(folder)
    if not bmcs:
        return
    addresses = "".join(f"ip address replace {bmc.address} dev lo\n" for bmc in bmcs.values())
    machine.run([*power.enter(switch), "sh", "-e"], "give the BMCs their addresses", addresses)
    on_controller(_routes(cluster, wiring), "")
    new = [name for name in bmcs if not (lab / "bmcs" / name).exists()]
    for name in bmcs:
        folder = lab / "bmcs" / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "supply.json").write_text(json.dumps(supplies[name]._asdict()))
        if name in new:
            _start_one(lab, name, switch, wanted[name])
    _await_ports(lab, switch, {name: bmcs[name] for name in new})


def _routes(cluster: Cluster, wiring: Wiring) -> str:
    """The script that lets the controller reach the BMCs outside its own subnets."""
    assert cluster.controller
    first = wiring.links(cluster.controller)[0]
    return "".join(
        f"ip route replace {address} dev {first.interface}\n"
        for host in cluster.hosts.values()
        if (address := host.bmc_address) and address not in first.bridge.subnet
    )


def _member(host: str) -> str:
    return f"bmc-{host}"


def _password(file: str, on_controller: OnController) -> str:
    """The controller gets a random one, unless it has the file."""
    script = f'[ -s {file} ] || {{ mkdir -p "$(dirname {file})"; umask 077; cat > {file}; }}'
    text = on_controller(f"{script}\ncat {file}", f"{secrets.token_hex(8)}\n")
    password = text.removeprefix("\ufeff").splitlines()[0]
    if not re.fullmatch(r"[!#-~]{1,19}", password):
        message = "The lab's BMCs take a password of up to 19 letters, with no space or quote."
        raise Failure(Problem("lab", message, f"Change or delete {file} on the controller."))
    return password


def _start_one(lab: Path, name: str, switch: int, configuration: str) -> None:
    folder = lab / "bmcs" / name
    (folder / "lan.conf").write_text(configuration)
    (folder / "device").write_text(_DEVICE)
    cgroup = cgroups.trees(lab.name)[0] / power.member(name)
    chassis = _CHASSIS.format(folder=folder, cgroup=cgroup, python=shlex.quote(sys.executable))
    (folder / "chassis").write_text(chassis)
    (folder / "chassis").chmod(0o700)
    # Only the switch's network: to switch a host, it has to see this machine's processes.
    command = ["nsenter", f"--target={switch}", "--net", "--", "ipmi_sim", "-n", "-s", str(folder)]
    command += ["-c", f"{folder}/lan.conf", "-f", f"{folder}/device"]
    power.spawn(lab, _member(name), command, folder / "log")


def _await_ports(lab: Path, switch: int, bmcs: Mapping[str, Bmc]) -> None:
    deadline = time.monotonic() + 30
    while bmcs:
        listed = machine.run([*power.enter(switch), "ss", "-Hlun"], "list the BMCs' ports")
        open_ports = set(listed.replace("[", "").replace("]", "").split())
        bmcs = {n: bmc for n, bmc in bmcs.items() if f"{bmc.address}:{bmc.port}" not in open_ports}
        if bmcs and time.monotonic() > deadline:
            message = f"The BMC of {min(bmcs)} did not start."
            raise Failure(Problem("lab", message, f"See {lab}/bmcs/{min(bmcs)}/log."))
        time.sleep(0.2 if bmcs else 0)
