"""Every node check's cases, each given to `validate` and to the node's own health check."""

import os
import sys
from typing import NamedTuple

import pytest

from hpcdeploy.agent.health import local, node_check
from hpcdeploy.agent.health.checks import xid
from hpcdeploy.agent.health.verdict import remembered
from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.components.health import expected_of
from hpcdeploy.remote.packer import pack
from tests.standins import (
    devinfo,
    driver_facts,
    nvlink_errors,
    nvlinks,
    printed,
    smi_xml,
    write_programs,
)
from tests.support import run
from tests.unit.checks.runners import HUNG, examined, ip_address, validated, words


def gpus(declared="h100-sxm, count: 8", more=""):
    return f"nodes: {{g: {{hosts: g1, gpus: {{model: {declared}}}}}}}\n{more}"


def network(keys, count=0):
    own = f", gpus: {{model: b200, count: {count}}}" if count else ""
    return (
        f"networks: {{f: {{subnet: 10.0.0.0/24, {keys}}}}}\n"
        f"nodes: {{g: {{hosts: g1, addresses: {{f: 10.0.0.1}}{own}}}}}"
    )


def site(check):
    return f"nodes: {{g: {{hosts: g1}}}}\nextras: {{x: {{checks: {{own: {check}}}}}}}"


class Case(NamedTuple):
    check: str
    file: str
    answers: dict
    # How its findings start. Empty if it has nothing to say.
    expected: str
    # The answers of an earlier run.
    before: dict | None = None


def on_state(check, expected, file=None, count=8, **changed):
    return Case(check, file or gpus(), {"gpu.state": smi_xml(count, **changed)}, expected)


def on_links(declared, links, expected, before=None, **every):
    def answers(text):
        return {"gpu.state": smi_xml(int(declared.split()[-1]), every), "gpu.nvlink": text}

    return Case("gpu.nvlink", gpus(declared), answers(links), expected, before and answers(before))


def on_driver(expected, facts=None, **changed):
    answers = {"gpu.driver": driver_facts(**facts or {}), "gpu.state": smi_xml(**changed)}
    return Case("gpu.driver", gpus(more="nvidia: {driver: 580}"), answers, expected)


def log(*lines, newest=100):
    stamped = (line if line[0] == "[" else f"[ {n}.1] NVRM: {line}" for n, line in enumerate(lines))
    return {"gpu.xid": "".join(f"{line}\n" for line in stamped) + f"newest {newest}\n"}


def on_log(expected, *lines):
    return Case("gpu.xid", gpus(), log(*lines), expected)


def error(code, text="x"):
    return f"Xid (PCI:0000:07:00): {code}, {text}"


def on_ports(keys, listing, expected, count=0, before=None):
    earlier = before and {"net.rdma": before}
    return Case("net.rdma", network(keys, count), {"net.rdma": listing}, expected, earlier)


def ports(numbers, **keys):
    return "".join(devinfo(f"mlx5_{number}", **keys) for number in numbers)


def counters(hours, errors=0, flaps=0):
    folder = "/sys/class/infiniband/mlx5_0/ports/1/counters"
    text = f"uptime {int(hours * 3600)}\n{folder}/symbol_error:{errors}\n"
    return {"net.rdma.errors": f"{text}{folder}/link_downed:{flaps}\n"}


def on_past(expected, before, **every):
    now, then = ({"gpu.state": smi_xml(every=own)} for own in (every, before))
    return Case("gpu.alike", gpus(), now, expected, then)


def on_link_errors(expected, text):
    return Case("gpu.nvlink.errors", gpus(), {"gpu.nvlink.errors": text}, expected)


def adapters(*widths):
    link = "/sys/class/infiniband/mlx5_{}/device/current_link_width:{}\n"
    listed = "".join(link.format(*pair) for pair in enumerate(widths))
    return {"net.rdma": listed + ports(range(len(widths)))}


def on_plugin(text, code, expected):
    return Case("site.own", NAGIOS, {"site.own": printed(text, code)}, expected)


PLAIN = "nodes: {g: {hosts: g1}}"
STORE = "nodes: {g: {hosts: 'g[1-2]'}}\nstorage: {s: {kind: external, path: /home}}"
NAGIOS = site("{run: check_it, nagios: true, remedy: Call the desk.}")
BREAKS, SLOWS, UNSURE = "fail (breaks-jobs): ", "fail (slows-jobs): ", "fail (unsure): "
NAMED = "kind: infiniband, adapters: 'mlx5_[0-1]', speed: 400Gb/s"
IB, ROCE = "kind: infiniband", "kind: roce, mtu: 9000"
ON_ROCE = {"layer": "Ethernet", "gid": "10.0.0.1"}
TO_NVSWITCH = ports(range(8, 12), speed=25)
MARKED = "".join(f"to-nvswitch /sys/class/infiniband/mlx5_{n}/device/vpd\n" for n in range(8, 12))
ASKS_FOR_RESET = error(154, "changed from 0x0 (None) to 0x1 (GPU Reset Required)")
LIMIT = "<current_power_limit>700.00 W</current_power_limit>"
CEILING = f"<gpu_ceiling_power_limit>{LIMIT}</gpu_ceiling_power_limit>"
RACK = gpus("gb200, count: 4", "nvlink_domains: {rack: g1}")
IMEX_READY = "service active\nhas channels\nNode #0   - g1   - READY\n"
CASES = [
    Case("gpu.imex", RACK, {"gpu.imex": IMEX_READY}, "pass"),
    Case("gpu.imex", RACK, {"gpu.imex": "service failed\n"}, "fail"),
    Case("host.disk", PLAIN, {}, "pass"),
    Case("host.disk", PLAIN, {"host.disk": "9 9000 4096 5 9 /tmp\n"}, f"{BREAKS}The file system"),
    Case("host.disk", PLAIN, {"host.disk": "900 9000 4096 0 9 /tmp\n"}, BREAKS),
    Case("host.disk", PLAIN, {"host.disk": "9999999 9999999999 4096 0 0 /\n"}, "pass"),
    Case("host.disk", PLAIN, {"host.disk": HUNG}, UNSURE),
    Case("host.disk", PLAIN, {"host.disk": "nonsense\n"}, "skip: Not judged: the check broke"),
    Case("storage.mounted", STORE, {"storage.mounted s": "/home\n"}, "pass"),
    Case("storage.mounted", STORE, {"storage.mounted s": "/\n"}, f"{BREAKS}/home is not mounted"),
    Case("storage.mounted", STORE, {"storage.mounted s": "/\nexports\n"}, "warn"),
    Case("storage.mounted", STORE, {"storage.mounted s": printed("", 2)}, BREAKS),
    Case("storage.mounted", STORE, {"storage.mounted s": HUNG}, f"{BREAKS}/home hangs"),
    Case("net.mtu.link", network("mtu: 9000"), {}, "pass"),
    Case("net.mtu.link", network("mtu: 9000"), {"net.links": ip_address(mtu=1500)}, SLOWS),
    Case("net.mtu.link", network("mtu: 9000"), {"net.links": ip_address(up=False)}, BREAKS),
    Case("net.mtu.link", network("mtu: 9000"), {"net.links": ip_address("10.9.0.1")}, BREAKS),
    Case("net.mtu.link", network("mtu: 9000"), {"net.links": printed("", 127)}, "skip"),
    on_ports(NAMED, ports([0, 1]) + ports([10], state="DOWN"), "pass: f: 2 active at 400 Gb/s"),
    on_ports(NAMED, ports([0]), f"{BREAKS}f: there is no adapter mlx5_1"),
    on_ports(NAMED, ports([0]) + ports([1], state="DOWN"), f"{BREAKS}f: mlx5_1 is down"),
    on_ports(NAMED, ports([0]) + ports([1], speed=50), f"{SLOWS}f: mlx5_1 runs at 200 Gb/s, not"),
    on_ports(NAMED, ports([0, 1], speed=50), f"{SLOWS}f: mlx5_0, mlx5_1 runs at 200"),
    on_ports(NAMED, ports([0]) + ports([1], mtu=1024), f"{SLOWS}f: mlx5_1 has active_mtu 1024"),
    on_ports(NAMED, ports([0]) + ports([1], **ON_ROCE), f"{BREAKS}f: mlx5_1 is in ethernet mode"),
    on_ports(NAMED, printed("", 127), "skip"),
    on_ports(f"{IB}, speed: 400Gb/s", ports([0]) + ports([1], speed=25), "pass: f: 1 active"),
    on_ports(IB, "No IB devices found", f"{BREAKS}f: no RDMA port is active"),
    on_ports(ROCE, ports([0], **ON_ROCE) + ports([1], mtu=1024, layer="Ethernet"), "pass"),
    on_ports(ROCE, ports([0], mtu=1024, **ON_ROCE), f"{SLOWS}f: mlx5_0 has active_mtu 1024"),
    on_ports(ROCE, ports([0], layer="Ethernet"), f"{BREAKS}f: mlx5_0 has no RoCE v2 GID"),
    on_ports("kind: roce, mtu: 4191", ports([0], mtu=2048, **ON_ROCE), "warn: f: active_mtu is"),
    on_ports("kind: roce, mtu: 4192", ports([0], **ON_ROCE), "pass"),
    # The NVSwitches' own ports, with the mark in their VPD and without.
    on_ports(IB, ports(range(8)) + TO_NVSWITCH, "pass: f: 8 active at 400", 8),
    on_ports(IB, MARKED + TO_NVSWITCH, f"{BREAKS}f: no RDMA port", 8),
    on_ports(IB, MARKED + ports(range(8), speed=25) + TO_NVSWITCH, "pass: f: 8 active at 100", 8),
    on_ports(IB, ports(range(8), state="INIT") + TO_NVSWITCH, f"{BREAKS}f: mlx5_0, mlx5_1", 8),
    on_ports(IB, ports(range(8), state="DOWN", speed=2) + TO_NVSWITCH, f"{BREAKS}f: mlx5_0,", 8),
    on_ports(IB, ports(range(4)) + ports(range(4, 8), state="INIT"), f"{BREAKS}f: mlx5_4", 8),
    # Half of the ports may never have been cabled. The host's past tells.
    on_ports(IB, ports(range(4)) + ports(range(4, 8), state="DOWN"), "pass", 8),
    on_ports(
        IB,
        ports(range(4)) + ports(range(4, 8), state="DOWN"),
        f"{BREAKS}f: 4 rails are active, and the host had 8. It has lost mlx5_4, mlx5_5",
        8,
        before=ports(range(8)),
    ),
    on_ports(IB, ports(range(9)), f"{BREAKS}f: 9 rails", 8, before=ports(range(10))),
    on_ports(IB, ports(range(8), speed=50), f"{SLOWS}f: mlx5_0", 8, before=ports(range(8))),
    on_ports(IB, ports(range(1, 9)), "pass", 8, before=ports(range(8))),
    # The file declares no fabric.
    Case("net.rdma", gpus(), {"net.rdma": ports(range(8))}, "pass"),
    Case("net.rdma", gpus(), {"net.rdma": ports(range(7)) + ports([7], state="DOWN")}, UNSURE),
    Case("net.rdma", gpus(), {"net.rdma": ports(range(7)) + ports([7], speed=50)}, SLOWS),
    Case("net.rdma", gpus(), {"net.rdma": ports([0], layer="Ethernet", speed=6, mtu=1024)}, ""),
    Case("net.rdma", gpus(), {}, f"{BREAKS}the fabric: 0 rails", {"net.rdma": ports(range(8))}),
    Case("net.rdma.errors", PLAIN, {}, ""),
    Case("net.rdma.errors", PLAIN, counters(10, errors=900, flaps=2), "pass"),
    Case("net.rdma.errors", PLAIN, counters(1, errors=900), f"{SLOWS}mlx5_0 has 900 errors"),
    Case("net.rdma.errors", PLAIN, counters(1, flaps=3), f"{SLOWS}mlx5_0 lost its link 3"),
    Case("net.rdma.errors", PLAIN, counters(51, errors=900), SLOWS, counters(50)),
    Case("net.rdma.errors", PLAIN, counters(51, errors=990), "pass", counters(50, errors=900)),
    Case("net.rdma.errors", PLAIN, counters(1, errors=990), SLOWS, counters(50, errors=900)),
    Case("site.own", site("'true'"), {"site.own": ""}, "pass"),
    Case("site.own", site("'false'"), {"site.own": printed("none left", 1)}, f"{BREAKS}It fails"),
    Case("site.own", site("typo"), {"site.own": printed("not found", 127)}, UNSURE),
    Case("site.own", site("slow"), {"site.own": HUNG}, UNSURE),
    on_plugin("OK - 40 free | free=40;5;1\n", 0, "pass: OK - 40 free."),
    on_plugin("WARNING - 4 free\nmore\n", 1, "warn: WARNING - 4 free."),
    on_plugin("CRITICAL - none free\n", 2, f"{BREAKS}CRITICAL - none free."),
    on_plugin("UNKNOWN - no server\n", 3, "skip: UNKNOWN - no server."),
    on_plugin("Segmentation fault\n", 139, UNSURE),
    on_state("gpu.count", "pass"),
    on_state("gpu.count", f"{BREAKS}7 GPUs", count=7),
    on_state("gpu.count", "warn", count=9),
    on_state("gpu.count", f"{BREAKS}7 GPUs, 8 declared. GPU 7 at 0000:07:00.0", ecc="GPU is lost"),
    Case(
        "gpu.count",
        gpus(),
        {"gpu.state": smi_xml(7)},
        f"{BREAKS}7 GPUs, 8 declared. The GPU at 0000:07:00.0",
        before={},
    ),
    Case("gpu.count", gpus(), {"gpu.state": smi_xml()[:-40]}, f"{UNSURE}No GPU is visible"),
    Case("gpu.count", gpus(), {"gpu.state": smi_xml().replace("gpus>8", "gpus>9")}, BREAKS),
    Case("gpu.count", gpus(), {"gpu.state": printed("", 127)}, BREAKS),
    Case("gpu.count", gpus(), {"gpu.state": HUNG}, BREAKS),
    Case("gpu.ecc", gpus(), {"gpu.state": HUNG}, "skip"),
    on_state("gpu.ecc", "pass"),
    on_state(
        "gpu.ecc",
        f"{BREAKS}GPU 7: 2 unc",
        errors="<sram_uncorrectable_parity>2</sram_uncorrectable_parity>",
    ),
    on_state(
        "gpu.ecc",
        f"{BREAKS}GPU 7: 3 unc",
        errors="<double_bit><cbu>3</cbu><total>3</total></double_bit>",
    ),
    on_state(
        "gpu.ecc",
        "pass: No uncorrectable",
        errors="<dram_correctable>5</dram_correctable><dram_uncorrectable>0</dram_uncorrectable>",
    ),
    on_state("gpu.ecc", "skip: GPU 7: nvidia-smi gives no ECC", errors="<renamed>9</renamed>"),
    on_state("gpu.ecc", f"{BREAKS}GPU 7: bad memory is still in use", pending="Yes"),
    on_state("gpu.ecc", f"{BREAKS}GPU 7: bad memory that cannot", failure="Yes"),
    on_state("gpu.ecc", "skip: GPU 7: ECC is off", ecc="Disabled"),
    on_state("gpu.ecc", "", every={"ecc": "N/A"}),
    on_state("gpu.throttle", "pass"),
    on_state("gpu.throttle", "pass", reason="sw_power_cap"),
    on_state("gpu.throttle", "warn: GPU 7: slowed by heat", reason="sw_thermal_slowdown"),
    on_state("gpu.throttle", "warn", reason="hw_slowdown"),
    on_state("gpu.throttle", f"{SLOWS}GPU 7: slowed by the", reason="hw_power_brake_slowdown"),
    # What shows only under a job gets the id of the check that loads the GPUs.
    on_state("gpu.throttle.load", SLOWS, reason="hw_thermal_slowdown", busy=100),
    on_state("gpu.throttle", "", reason="hw_thermal_slowdown", busy=100),
    on_state("gpu.pcie.load", f"{SLOWS}GPU 7: under load the link", generation=3, busy=100),
    on_state("gpu.pcie.load", "", generation=5, busy=100),
    on_state("gpu.pcie.load", "", generation=1, busy=60, power="P8"),
    on_state("gpu.pcie", "pass", generation=1),
    on_state("gpu.pcie", f"{SLOWS}GPU 7: the link is x8", lanes=8),
    on_state("gpu.pcie", f"{SLOWS}GPU 7: the link is x8", gpus("unknown, count: 8"), lanes=8),
    on_state("gpu.pcie", "skip", lanes="N/A"),
    on_state("gpu.pcie", "pass", replays=900),
    on_state("gpu.pcie", "warn", replays=5000),
    on_state("gpu.pcie", SLOWS, replays=60000),
    on_state("gpu.pcie", "pass", gpus("t4"), 1, lanes=8),
    on_state("gpu.pcie", SLOWS, gpus("t4"), 1, lanes=4),
    on_state("gpu.pcie", "pass", gpus("unknown"), 1, lanes=8, name="Tesla T4"),
    on_state("gpu.pcie", "pass", gpus("gh200-96gb"), 1, lanes=1),
    on_state("gpu.pcie", "pass", gpus("gb10"), 1, lanes=1, name="NVIDIA GB10"),
    on_state("gpu.pcie", "pass", gpus("unknown"), 1, lanes=1, name="NVIDIA GB300 NVL"),
    on_state("gpu.pcie", "warn", gpus("Quadro P2000"), 1, lanes=8, name="Quadro P2000"),
    on_state("gpu.pcie", "pass", gpus("l40s"), 1, lanes=8, virtual="Pass-Through"),
    on_state("gpu.alike", "pass: The GPUs are alike but for their power limits", watts=500),
    on_state("gpu.power", "pass"),
    on_state("gpu.power", "pass", every={"watts": 500}),
    on_state("gpu.power", f"{SLOWS}GPU 7: limited to 500 W", watts=500),
    Case(
        "gpu.power",
        gpus(),
        {"gpu.state": smi_xml().replace(LIMIT, CEILING).replace("700", "500", 1)},
        f"{SLOWS}GPU 0: limited to 500 W",
    ),
    Case("gpu.power", gpus(), {"gpu.state": smi_xml().replace("current_power", "new")}, "skip"),
    on_links("h100-sxm, count: 8", nvlinks(*[18] * 8), "pass"),
    on_links("h100-sxm, count: 8", nvlinks(*[18] * 7, 17), f"{BREAKS}GPU 7: 17 of 18"),
    on_links("h100-sxm, count: 8", nvlinks(*[0] * 8), BREAKS),
    on_links("h100-sxm, count: 8", nvlinks(*[18] * 8)[:-400], f"{BREAKS}GPU 7"),
    on_links("h100-sxm, count: 8", nvlinks(*[18] * 8).replace("26.5", "13.2", 1), f"{SLOWS}GPU 0"),
    on_links("h100-sxm, count: 8", printed("", 6), "skip"),
    on_links("h100-sxm, count: 4", nvlinks(18, 18, 18, 0), f"{BREAKS}GPU 3: 0 of 18"),
    on_links("h100-sxm, count: 4", nvlinks(0, 0, 0, 0), BREAKS),
    on_links("h100-sxm, count: 1", nvlinks(0), ""),
    on_links("unknown, count: 8", nvlinks(*[18] * 7, 0), f"{BREAKS}GPU 7: 0 of 18"),
    on_links("gb200, count: 4", nvlinks(0, 0, 0, 0), BREAKS),
    on_links("unknown, count: 4", nvlinks(*[17] * 4), BREAKS, name="NVIDIA GB200"),
    on_links("h100-nvl, count: 2", nvlinks(12, 12), "pass"),
    on_links("h100-nvl, count: 2", nvlinks(0, 0), ""),
    on_links("h100-nvl, count: 2", nvlinks(0, 0), BREAKS, before=nvlinks(12, 12)),
    on_links("h100-nvl, count: 4", nvlinks(12, 12, 0, 0), "pass"),
    on_links("h100-nvl, count: 4", nvlinks(12, 12, 8, 8), "warn: GPUs 2, 3: 8 of 12"),
    on_state("gpu.nvlink", f"{BREAKS}GPU 7: the NVLink fabric", health="Unhealthy"),
    on_link_errors("pass", nvlink_errors(*[3] * 7, 900)),
    on_link_errors(f"{SLOWS}GPU 7: 50000 NVLink errors", nvlink_errors(*[3] * 7, 50_000)),
    on_link_errors(f"{SLOWS}GPUs 0, 1", nvlink_errors(*[2_000_000] * 8)),
    on_link_errors("pass", f"{nvlink_errors(0)}\t Link 0: FEC Errors - 0: {10**12}\n"),
    on_link_errors("skip", "GPU 0: x\n\t Link 0: Renamed: 7\n"),
    on_state("gpu.alike", "pass"),
    on_state("gpu.alike", "pass", busy=100, generation=5, power="P2", celsius=80, replays=9),
    on_state("gpu.alike", f"{SLOWS}GPU 7: the highest PCIe generation is 3, and", top_generation=3),
    on_state("gpu.alike", f"{BREAKS}GPU 7: ECC is Disabled", ecc="Disabled"),
    on_state("gpu.alike", f"{BREAKS}GPU 7: MIG is Enabled", mig="Enabled"),
    on_state("gpu.alike", "pass", gpus("h100-sxm, count: 8, mig: [1g.10gb]"), mig="Enabled"),
    on_state("gpu.alike", f"{BREAKS}GPU 7: the memory is 65000 MiB", mib=65000),
    on_state("gpu.alike", "pass", mib=81920),
    on_state("gpu.alike", f"{BREAKS}GPU 7: the compute mode", compute_mode="Prohibited"),
    on_state("gpu.alike", "pass", compute_mode="Exclusive_Process", busy=100),
    on_state("gpu.alike", "warn: GPU 7: the VBIOS is 96.00.30", vbios="96.00.30"),
    on_state("gpu.alike", "warn: GPU 7: 80 C when idle", celsius=80),
    on_state("gpu.alike", "warn", errors="<dram_correctable>5000</dram_correctable>"),
    on_state("gpu.alike", "warn: GPU 1: the highest PCIe", count=2, top_generation=3),
    # A field that a new driver adds, one that names each GPU, and one that it renames.
    on_state(
        "gpu.alike", "warn: GPU 7: new is 2", every={"more": "<new>1</new>"}, more="<new>2</new>"
    ),
    Case("gpu.alike", gpus(), {"gpu.state": smi_xml().replace("serial>", "new_id>")}, "pass"),
    Case(
        "gpu.alike",
        gpus(),
        {"gpu.state": smi_xml().replace("max_link_gen>", "top_gen>")},
        "skip: Not judged: nvidia-smi no longer gives the highest PCIe generation",
    ),
    on_past("pass", {}),
    on_past(f"{SLOWS}The GPUs: the highest PCIe generation is 4, and was 5", {}, top_generation=4),
    on_past("warn", {"top_generation": 4}),
    on_past(f"{UNSURE}The GPUs: ECC is Disabled", {}, ecc="Disabled"),
    on_past("warn: The GPUs: the VBIOS is 97", {}, vbios="97"),
    Case("net.rdma.alike", gpus(), adapters(16, 16, 16, 16), "pass"),
    Case("net.rdma.alike", gpus(), adapters(16, 16, 16, 8), f"{SLOWS}mlx5_3: the PCIe width is 8"),
    Case("net.rdma.alike", gpus(), adapters(8, 8), f"{SLOWS}The adapters", adapters(16, 16)),
    on_driver("pass"),
    on_driver(f"{BREAKS}Driver 580.65.06 is loaded, and the installed lib", {"library": "580.8"}),
    on_driver(f"{BREAKS}Driver 580.65.06 is loaded, and the installed mod", {"module": "590.4"}),
    on_driver(
        f"{UNSURE}The driver is 5800.1, not 580",
        dict.fromkeys(("loaded", "module", "library", "manager"), "5800.1"),
    ),
    on_driver(f"{BREAKS}Fabric Manager is 580.65.01", {"manager": "580.65.01"}),
    on_driver(f"{BREAKS}The host has NVSwitches", {"service": "failed"}),
    on_driver("pass", {"service": "inactive", "manager": ""}),
    on_driver("pass", {"service": "inactive", "switches": 0}),
    on_driver(f"{BREAKS}GPU 7: not on the NVSwitch", fabric="In Progress", fabric_status="N/A"),
    on_driver(f"{BREAKS}GPU 7: lost", fabric="GPU is lost"),
    on_driver(f"{BREAKS}CUDA does not start: error 802", {"cuda": 802}),
    on_driver(f"{BREAKS}GPU 7: the driver asks for a reset", recovery="Reset"),
    on_driver("warn: Unattended upgrades", {"unheld": "libnvidia-compute-580"}),
    Case(
        "gpu.driver",
        gpus(),
        {"gpu.state": printed("mismatch", 18), "gpu.driver": driver_facts(library="590.1")},
        f"{BREAKS}Driver 580.65.06 is loaded, and the installed library is 590.1",
    ),
    Case("gpu.xid", gpus(), {"gpu.xid": printed("Operation not permitted", 1)}, "skip"),
    *(on_log("pass", error(code)) for code in (13, 43)),
    *(on_log("warn", error(code)) for code in (94, 999)),
    *(on_log(BREAKS, error(code)) for code in (46, 79, 109, 110, 136, 155, 156, 158)),
    *(on_log(BREAKS, error(code)) for code in (167, 169, 173, 175)),
    *(on_log(BREAKS, error(code, "SAW Fatal XC0")) for code in (144, 150)),
    on_log("warn", error(145, "RLW Nonfatal XC0")),
    on_log("pass", error(154, "changed from 0x1 (GPU Reset Required) to 0x0 (None)")),
    on_log(BREAKS, "SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 LTSSM Fault Up"),
    on_log("warn", "SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress"),
    # A reset cures what calls for one, once there is a sign of it.
    on_log("pass", error(48), "[ 9.0] GPUs were reset"),
    on_log(BREAKS, "[ 0.0] GPUs were reset", error(48)),
    on_log(BREAKS, error(79), "[ 9.0] GPUs were reset"),
    on_log("pass", error(48), ASKS_FOR_RESET),
    on_log(BREAKS, ASKS_FOR_RESET, error(48)),
    Case(
        "gpu.xid",
        gpus(),
        log(error(48), ASKS_FOR_RESET) | {"gpu.state": smi_xml(recovery="Reset")},
        BREAKS,
    ),
    # Time cures nothing, but for a host that is seen for the first time.
    Case("gpu.xid", gpus(), log(error(79), newest=10**6), "pass"),
    Case("gpu.xid", gpus(), log(error(79), newest=10**6), "pass", log(error(79), newest=10**6)),
    Case("gpu.xid", gpus(), log(error(79), newest=10**6), BREAKS, before={}),
    Case("gpu.xid", gpus(), log(error(79), newest=10**6), BREAKS, before=log(error(79))),
]
NODE_CHECKS = [check.id for check in node_check.node_checks()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.check)
def test_both_runners_reach_the_same_verdict(load, case):
    cluster = load(case.file)
    had = {} if case.before is None else remembered({}, examined(cluster, case.before).verdicts)

    on_node = examined(cluster, case.answers, had)
    survey, results = validated(cluster, {"g1": case.answers}, NODE_CHECKS, {"g1": had})

    said = words(on_node.results, case.check)
    assert said.startswith(case.expected) if case.expected else not said
    assert survey.verdicts(results, "g1").get(case.check) == on_node.verdicts.get(case.check)


@pytest.mark.parametrize("check", NODE_CHECKS)
def test_every_node_check_has_a_case_that_passes_and_one_that_fails(check):
    own = [case for case in CASES if case.check == check.replace("site.checks", "site.own")]
    assert {"pass", "fail"} <= {case.expected[:4] for case in own}


def test_a_node_can_clear_only_what_needs_no_more_than_the_node():
    on_node = {check.id for check in all_checks().values() if check.traits.on_node}
    assert on_node == set(NODE_CHECKS)
    assert not on_node & {"net.rdma.writes", "gpu.pcie.load", "gpu.throttle.load"}


def test_a_change_of_the_file_starts_a_hosts_past_afresh(load):
    had = remembered({}, examined(load(network(IB, 8)), {"net.rdma": ports(range(8))}).verdicts)
    fewer = load(network(f"{IB}, adapters: 'mlx5_[0-3]'", 8))
    assert examined(fewer, {"net.rdma": ports(range(4))}, had).verdicts["net.rdma"].state == "pass"


def test_an_xid_that_an_admin_accepted_stays_quiet_and_the_next_one_does_not(load):
    cluster = load(gpus())
    had = remembered({}, examined(cluster, log(error(79))).verdicts, accept=True)
    assert examined(cluster, log(error(79)), had).verdicts["gpu.xid"].state == "pass"
    assert examined(cluster, log(error(79), error(79)), had).verdicts["gpu.xid"].state == "fail"


@pytest.mark.parametrize("stamp", [7, 900_000_000])
def test_an_xid_is_seen_however_far_the_logs_clock_is_from_the_hosts(load, tmp_path, stamp):
    lines = f"[{stamp}.5] NVRM: {error(48)}\n[{stamp + 9}.0] private\n  its second line"
    programs = write_programs(tmp_path / "bin", dmesg=f"echo '{lines}'")
    said = run("sh", "-ec", xid.LOG.script, env={"PATH": f"{programs}:/usr/bin:/bin"}).stdout
    assert "private" not in said
    assert said.endswith(f"newest {stamp + 9}.0\n")
    assert examined(load(gpus()), {"gpu.xid": said}).verdicts["gpu.xid"].state == "fail"


@pytest.mark.parametrize(
    ("text", "measured", "unit"),
    [
        ("OK | free=40;5;1;0;50 used=10", 40, None),
        ("OK|'round trip'=0.25s;;", 0.25, "s"),
        ("OK\nlong text | load=-1.5e2%", -150, "%"),
        ("OK | free=U", None, None),
        ("OK a=1", None, None),
    ],
)
def test_a_nagios_plugin_measures_and_has_the_sites_remedy(load, text, measured, unit):
    results = examined(load(NAGIOS), {"site.own": printed(text, 1)}).results
    (result,) = [result for result in results if result.id == "site.own"]
    assert (result.measured, result.unit, result.remedy) == (measured, unit, "Call the desk.")


def test_what_the_file_turns_off_or_no_longer_calls_for_is_waived(load):
    cluster = load(gpus(more="checks: {gpu.ecc: {skip: known}}"))
    expected = expected_of(cluster, cluster.hosts["g1"])
    checks = ("gpu.ecc", "storage.mounted", "site.gone", "gpu.xid", "gpu.compute")
    assert [local.is_waived(expected, check) for check in checks] == [True] * 3 + [False] * 2
    assert "gpu.ecc" not in examined(cluster, {"gpu.state": smi_xml(pending="Yes")}).verdicts


def test_the_program_for_a_node_has_every_node_check(load, tmp_path):
    cluster = load(gpus())
    programs = write_programs(tmp_path / "bin", nvidia_smi="exit 15", dmesg="true")
    call = f"print(*examine({expected_of(cluster, cluster.hosts['g1'])!r}).verdicts)"
    (tmp_path / "check").write_text(pack(local.__name__, *local.modules()) + call)
    environment = {"PATH": f"{programs}:{os.environ['PATH']}"}
    said = run(sys.executable, "-IS", tmp_path / "check", env=environment).stdout
    assert {"host.disk", "gpu.count", "gpu.xid", "gpu.nvlink"} <= set(said.split())
