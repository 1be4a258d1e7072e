"""Makes an interface's address and MTU last, in the terms of whatever configures it on this host."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.changes.links import Device, Goal, Wanted, devices, goals, setting_lines
from hpcdeploy.agent.changes.steps import Step, call, is_active, output, text_of, writing

_NOTICE = "# Written by hpcdeploy from the cluster file. Edits here are undone.\n"
_OWN = "hpcdeploy-"
_UNIT, _SCRIPT = "hpcdeploy-links.service", "/usr/local/sbin/hpcdeploy-links"
_UNIT_TEXT = f"""{_NOTICE}[Unit]
Description=Set up the cluster's interfaces that no back end configures
Wants=network-online.target remote-fs-pre.target
After=network-online.target
Before=slurmd.service remote-fs-pre.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={_SCRIPT}
"""


class Setting(NamedTuple):
    key: str
    in_place: bool
    script: str
    # Gives it the value that it has now.
    back: str


class Owner(NamedTuple):
    """A back end, and its definition of a device.

    Where it has none, or only ours, that is empty.
    """

    back_end: str
    definition: str = ""


def _file(path: str, text: str, mode: int = 0o644) -> Setting:
    now = text_of(path)
    return Setting(path, now == text, writing(path, text, mode), writing(path, now, mode))


def _ini(sections: dict[str, dict[str, object]]) -> str:
    filled = {
        name: [f"{key}={value}\n" for key, value in keys.items() if value]
        for name, keys in sections.items()
    }
    return _NOTICE + "\n".join(
        f"[{name}]\n{''.join(lines)}" for name, lines in filled.items() if lines
    )


def owners(names: Sequence[str]) -> dict[str, Owner]:
    """The devices that a back end has configured."""
    found: dict[str, Owner] = {}
    for name in re.findall(r"(?m)^([^=\s]+)=", text_of("/run/network/ifstate") or ""):
        ours = os.path.exists(f"/etc/network/interfaces.d/{_ifupdown_name(name)}")
        found[name] = Owner("ifupdown", "" if ours else name)
    if glob.glob("/run/systemd/netif/links/*") and is_active("systemd-networkd"):
        for name in names:
            if file := re.search(
                r"Network File: (/\S+)", call("networkctl", "status", "-n0", "--full", name).stdout
            ):
                stem = os.path.basename(file[1]).removesuffix(".network")
                netplan = stem.startswith("10-netplan-")
                found[name] = (
                    Owner("netplan", stem[11:])
                    if netplan
                    else Owner("networkd", (stem if _OWN not in stem else ""))
                )
    if os.path.isdir("/run/NetworkManager") and is_active("NetworkManager"):
        for line in output(
            "nmcli", "-t", "-f", "DEVICE,STATE,CON-UUID,CONNECTION", "device"
        ).splitlines():
            name, state, uuid, profile = line.split(":", 3)
            # A profile that it made up for what it found is gone after a restart.
            if uuid and "externally" not in state:
                own = Owner("NetworkManager", ("" if profile.startswith(_OWN) else uuid))
                found[name] = (
                    Owner("netplan", profile[8:]) if profile.startswith("netplan-") else own
                )
    found.pop("lo", None)
    return found


def _owner(goal: Goal, known: dict[str, Owner]) -> Owner:
    if owner := known.get(goal.device.name):
        # A definition with a wildcard would pass the setting on to other devices.
        shared = owner.definition and list(known.values()).count(owner) > 1
        return Owner("unit") if shared else owner
    # A new definition would take its addresses from a device that someone else has set up.
    if not goal.address or goal.device.kind in ("bond", "vlan", "bridge"):
        return Owner("unit")
    used = {owner.back_end for owner in known.values()}
    return Owner(next((name for name in _BACK_ENDS if name in used), "unit"))


def _netplan(goal: Goal, definition: str) -> Iterator[Setting]:
    device = goal.device
    keys = {
        "mtu": goal.mtu,
        "addresses": goal.address and [goal.address],
        "infiniband-mode": goal.mode,
    }
    section = f"{device.kind}s" if device.kind in ("bond", "vlan", "bridge") else "ethernets"
    own = {definition or device.name: {key: value for key, value in keys.items() if value}}
    # Named to be read last, and merged over the site's. JSON is YAML too.
    text = json.dumps({"network": {"version": 2, section: own}}, indent=2)
    yield _file(f"/etc/netplan/zz-{_OWN}{device.name}.yaml", f"{_NOTICE}{text}\n", 0o600)


def _networkd(goal: Goal, definition: str) -> Iterator[Setting]:
    name = goal.device.name
    sections: dict[str, dict[str, object]] = {
        "Match": {"Name": not definition and name},
        "Link": {"MTUBytes": goal.mtu},
        "Network": {"Address": goal.address},
        "IPoIB": {"Mode": goal.mode},
    }
    # Only the first file that matches applies, so the site's gets a drop-in.
    path = f"{definition}.network.d/zz-hpcdeploy.conf" if definition else f"10-{_OWN}{name}.network"
    yield _file(f"/etc/systemd/network/{path}", _ini(sections))


def _network_manager(goal: Goal, uuid: str) -> Iterator[Setting]:
    device, family = goal.device, "ipv6" if ":" in (goal.address or "") else "ipv4"
    link = "infiniband" if device.infiniband else "ethernet"
    if not uuid:
        sections: dict[str, dict[str, object]] = {
            "connection": {"id": _OWN + device.name, "type": link, "interface-name": device.name},
            link: {
                "mtu": goal.mtu,
                "transport-mode": device.infiniband and (goal.mode or device.mode),
            },
            "ipv4": {"method": "disabled"},
            "ipv6": {"method": "link-local"},
        }
        # Over the profile that it makes up for a port, which would ask for DHCP.
        sections["connection"]["autoconnect-priority"] = 100
        sections[family] = {"method": "manual", "address1": goal.address}
        yield _file(
            f"/etc/NetworkManager/system-connections/{_OWN}{device.name}.nmconnection",
            _ini(sections),
            0o600,
        )
        return

    def now(key: str) -> str:
        return output("nmcli", "--escape", "no", "-g", key, "connection", "show", uuid).strip()

    def modify(*words: str) -> str:
        return shlex.join(["nmcli", "connection", "modify", uuid, *words])

    prefix = "infiniband" if device.infiniband else "802-3-ethernet"
    for key, value in ((f"{prefix}.transport-mode", goal.mode), (f"{prefix}.mtu", goal.mtu)):
        if value:
            old = now(key).replace("auto", "0") or "0"
            yield Setting(
                f"{uuid} {key}", old == str(value), modify(key, str(value)), modify(key, old)
            )
    if goal.address:
        addresses, method = f"{family}.addresses", f"{family}.method"
        listed, way = now(addresses), now(method)
        # A profile that waits for DHCP in vain is taken down, with its fixed addresses.
        manual, back = (
            modify(f"+{addresses}", goal.address, method, "manual"),
            modify(method, way, addresses, listed),
        )
        yield Setting(f"{uuid} {method}", way == "manual" or device.leased, manual, back)
        add, remove = (modify(sign + addresses, goal.address) for sign in "+-")
        yield Setting(
            f"{uuid} {goal.address}", goal.address in re.split("[, ]+", listed), add, remove
        )


def _ifupdown_name(device: str) -> str:
    """run-parts skips a name with a dot."""
    return _OWN + device.replace(".", "_")


def _ifupdown(goal: Goal, definition: str) -> Iterator[Setting]:
    name = goal.device.name
    if definition:
        # A hook, because the site's stanza is not ours to edit, and `dhcp` takes no `mtu`.
        lines = [f'[ "$IFACE" = {shlex.quote(name)} ] || exit 0', *_with_those_below(goal)]
        text = f"#!/bin/sh -e\n{_NOTICE}" + "".join(f"{line}\n" for line in lines)
        yield _file(f"/etc/network/if-up.d/zz-{_ifupdown_name(name)}", text, 0o755)
        return
    lines = [
        f"auto {name}",
        f"iface {name} inet{'6' if ':' in (goal.address or '') else ''} static",
    ]
    lines += [
        f"  address {goal.address}",
        *(f"  pre-up {line}" for line in setting_lines(goal._replace(address=None))),
    ]
    yield _file(
        f"/etc/network/interfaces.d/{_ifupdown_name(name)}", _NOTICE + "\n".join(lines) + "\n"
    )
    if not re.search(
        r"(?m)^\s*source\S*\s+\S*interfaces\.d", text_of(main := "/etc/network/interfaces") or ""
    ):
        raise OSError(
            f"{main} does not read interfaces.d. Add `source /etc/network/interfaces.d/*` to it"
        )


def _with_those_below(goal: Goal) -> list[str]:
    """A VLAN's parent may have no stanza, or a later one."""
    raised = [
        f'[ "$(cat /sys/class/net/{name}/mtu)" -ge {goal.mtu} ] || ip link set dev {name} '
        f"mtu {goal.mtu}"
        for name in map(
            shlex.quote, goal.device.below if goal.mtu and goal.device.kind == "vlan" else ()
        )
    ]
    return [*raised, *setting_lines(goal)]


def _unit(unowned: Sequence[Goal]) -> Iterator[Setting]:
    lines = ["#!/bin/sh -e", _NOTICE.strip()]
    for goal in unowned:
        there = shlex.quote(f"/sys/class/net/{goal.device.name}")
        lines += [f"for _ in $(seq 60); do [ -e {there} ] || sleep 1; done", *setting_lines(goal)]
    yield _file(_SCRIPT, "\n".join(lines) + "\n", 0o755)
    yield _file(f"/etc/systemd/system/{_UNIT}", _UNIT_TEXT)
    link = f"/etc/systemd/system/multi-user.target.wants/{_UNIT}"
    yield Setting(
        link,
        os.path.islink(link),
        f"mkdir -p {os.path.dirname(link)}; ln -sf ../{_UNIT} {link}",
        f"rm {link}",
    )


_BACK_ENDS: dict[str, Callable[[Goal, str], Iterator[Setting]]] = {
    "netplan": _netplan,
    "NetworkManager": _network_manager,
    "networkd": _networkd,
    "ifupdown": _ifupdown,
}


def _reload(device: Device, owner: Owner) -> str:
    """Otherwise the daemon would bring back the old values when the carrier next returns."""
    name = shlex.quote(device.name)
    networkd = "! systemctl is-active -q systemd-networkd || networkctl reload"
    activate = (
        f"nmcli connection up {shlex.quote(_OWN + device.name)}"
        if not owner.definition
        else "false"
    )
    manager = (
        "nmcli connection reload; "
        f"nmcli device reapply {name} || nmcli device connect {name} || true"
    )
    return {
        "netplan": (
            f"netplan generate\n{networkd}\nif systemctl is-active -q NetworkManager; "
            f"then {manager}; fi"
        ),
        "NetworkManager": f"nmcli connection reload; {activate} || {{ {manager}; }}",
        "networkd": networkd,
    }.get(owner.back_end, "true")


def at_boot(networks: Sequence[Wanted], folder: str) -> Iterator[Step]:
    """`folder` has a script for each setting that was made here, which takes it back."""
    present = devices()
    wanted, missing = goals(networks, os.environ["HPCDEPLOY_HOST"], present)
    yield from missing
    known = owners([name for name, device in present.items() if device.up and name != "lo"])
    chosen = [(goal, _owner(goal, known)) for goal in wanted]
    batches = [
        ([g], o, list(_BACK_ENDS[o.back_end](g, o.definition)))
        for g, o in chosen
        if o.back_end != "unit"
    ]
    if unowned := [goal for goal, owner in chosen if owner.back_end == "unit"]:
        batches.append((unowned, Owner("unit"), list(_unit(unowned))))

    def record(setting: Setting) -> str:
        return f"{folder}/{hashlib.sha256(setting.key.encode()).hexdigest()[:16]}.sh"

    kept = {record(setting) for _, _, settings in batches for setting in settings}
    stale = sorted(set(glob.glob(f"{folder}/*.sh")) - kept) if not missing else []
    reloads = []
    for own, owner, settings in batches:
        reload = _reload(own[0].device, owner)
        if changes := [setting for setting in settings if not setting.in_place]:
            lines = [writing(record(s), s.back) for s in changes if not os.path.exists(record(s))]
            script = "\n".join([*lines, *(setting.script for setting in changes)])
            back = "\n".join([*(setting.back for setting in reversed(changes)), reload])
            through = "a unit of its own" if owner.back_end == "unit" else owner.back_end
            yield Step(
                f"{', '.join(goal.device.name for goal in own)}: kept through {through}",
                script,
                back,
            )
        if (changes or stale) and reload != "true":
            # A daemon that reloads asks for its lease again, and is without the address meanwhile.
            reloads.append(Step("", reload, harms_jobs=own[0].device.leased))
    # After the new ones, since a profile of NetworkManager cannot lose its last address.
    yield from (
        Step("take back an earlier setting", f"sh {path} || true; rm {path}") for path in stale
    )
    yield from dict.fromkeys(reloads)
