"""The judges of GPU state, each shown the faults that it exists for."""

import pytest

from hpcdeploy.agent.health import gpus, smi
from hpcdeploy.agent.health.driver import driver
from hpcdeploy.agent.health.xid import recent, xid
from hpcdeploy.checks.suites import pci
from hpcdeploy.checks.suites.gpus import judge_model
from hpcdeploy.components.health import declared_gpus
from tests.standins import driver_facts, nvlinks, printed, smi_xml, write_programs
from tests.support import run


@pytest.fixture
def declare(load):
    def declare(gpus="h100-sxm, count: 8", extra=""):
        cluster = load(f"nodes: {{g: {{hosts: g1, gpus: {{model: {gpus}}}}}}}\n{extra}")
        return declared_gpus(cluster, cluster.groups["g"])

    return declare


def state(*args, **kwargs):
    return smi.read_state(printed(smi_xml(*args, **kwargs)))


def said(result):
    return f"{result.status}: {result.message}" if result else "nothing"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (printed(smi_xml(8)), "pass"),
        (printed(smi_xml(7)), "fail: 7 GPUs"),
        (printed(smi_xml(9)), "warn"),
        (
            printed(smi_xml(8).replace("gpus>8", "gpus>9")),
            "fail: No GPU is visible, 8 declared: the output",
        ),
        (printed("", 127), "not installed"),
        (printed("Unable to determine the device handle", 15), "fallen off the bus"),
    ],
)
def test_count(declare, output, expected):
    assert expected in said(gpus.count(declare(), smi.read_state(output)))


def test_output_that_is_cut_anywhere_is_never_healthy():
    whole = smi_xml(2).strip()
    assert all(isinstance(smi.read_state(printed(whole[:end])), str) for end in range(len(whole)))


@pytest.mark.parametrize(
    ("name", "status"), [("NVIDIA A10", "pass"), ("A10", "pass"), ("NVIDIA A100-PCIE-40GB", "fail")]
)
def test_a_model_is_not_matched_by_its_start(load, name, status):
    group = load("nodes: {g: {hosts: g1, gpus: {model: a10}}}").spec.nodes["g"]
    assert judge_model(group, state(1, name=name).gpus).status == status


def test_a_model_that_an_import_could_not_tell_is_named_and_not_judged(load):
    result = judge_model(
        load("nodes: {g: {hosts: g1, gpus: {model: unknown}}}").spec.nodes["g"], state(1).gpus
    )
    assert (result.status, result.measured) == ("skip", "h100-sxm")


@pytest.mark.parametrize(
    ("judge", "changed", "expected"),
    [
        (gpus.ecc, {}, "pass"),
        (
            gpus.ecc,
            {"errors": "<sram_uncorrectable_parity>2</sram_uncorrectable_parity>"},
            "fail: GPU 7: 2 unc",
        ),
        (
            gpus.ecc,
            {"errors": "<double_bit><cbu>3</cbu><total>3</total></double_bit>"},
            "fail: GPU 7: 3 unc",
        ),
        (gpus.ecc, {"errors": "<dram_correctable>5</dram_correctable>"}, "pass: No uncorrectable"),
        (gpus.ecc, {"pending": "Yes"}, "fail: GPU 7: bad memory is still in use"),
        (gpus.ecc, {"failure": "Yes"}, "fail: GPU 7: bad memory that cannot"),
        (gpus.ecc, {"ecc": "Disabled"}, "skip: GPU 7: ECC is off"),
        (gpus.ecc, {"every": {"ecc": "N/A"}}, "nothing"),
        (gpus.throttle, {}, "pass"),
        (gpus.throttle, {"reason": "sw_power_cap"}, "pass"),
        (gpus.throttle, {"reason": "sw_thermal_slowdown"}, "warn: GPU 7: slowed by heat"),
        (
            gpus.throttle,
            {"reason": "hw_power_brake_slowdown"},
            "fail: GPU 7: slowed by the power brake",
        ),
        (gpus.throttle, {"reason": "hw_slowdown"}, "warn"),
        (gpus.pcie, {"generation": 1}, "pass"),
        (gpus.pcie, {"generation": 1, "busy": 60, "power": "P8"}, "pass"),
        (gpus.pcie, {"generation": 5, "busy": 100}, "pass"),
        (
            gpus.pcie,
            {"generation": 2, "busy": 100},
            "fail: GPU 7: under load the link runs at gen 2, of 5",
        ),
        (gpus.pcie, {"lanes": 8}, "fail: GPU 7: the link is x8"),
        (gpus.pcie, {"lanes": "N/A"}, "skip"),
    ],
)
def test_state(declare, judge, changed, expected):
    assert said(judge(declare(), state(**changed).gpus)).startswith(expected)


@pytest.mark.parametrize(
    ("model", "lanes", "status"),
    [
        ("t4", 8, "pass"),
        ("a10g", 8, "pass"),
        ("t4", 4, "fail"),
        ("gh200-96gb", 1, "pass"),
        ("Quadro P2000", 8, "warn"),
    ],
)
def test_links_that_are_narrow_by_design(declare, model, lanes, status):
    assert gpus.pcie(declare(model), state(1, lanes=lanes).gpus).status == status


@pytest.mark.parametrize(
    ("declared", "links", "expected"),
    [
        ("h100-sxm, count: 8", nvlinks(*[18] * 8), "pass"),
        ("h100-sxm, count: 8", nvlinks(*[18] * 7, 17), "fail: GPU 7: 17 of 18"),
        ("h100-sxm, count: 8", nvlinks(*[0] * 8), "fail"),
        ("h100-sxm, count: 8", nvlinks(*[18] * 8)[:-400], "fail: GPU 7"),
        (
            "h100-sxm, count: 8",
            nvlinks(*[18] * 8).replace("26.562", "13.281", 1),
            "fail: GPU 0: an NVLink runs below",
        ),
        ("h100-nvl, count: 2", nvlinks(12, 12), "pass"),
        ("h100-nvl, count: 4", nvlinks(12, 12, 0, 0), "pass"),
        ("h100-nvl, count: 4", nvlinks(12, 12, 8, 8), "warn: GPUs 2, 3: 8 of 12"),
        ("h100-sxm, count: 1", nvlinks(0), "nothing"),
    ],
)
def test_nvlinks(declare, declared, links, expected):
    own = declare(declared)
    assert said(gpus.nvlink(own, state(own.count).gpus, printed(links))).startswith(expected)


@pytest.mark.parametrize(
    ("facts", "changed", "expected"),
    [
        ({}, {}, "pass"),
        (
            {"library": "580.82.07"},
            {},
            "fail: Driver 580.65.06 is loaded, and the installed library is 580.82.07",
        ),
        ({"module": "590.44.01"}, {}, "fail: Driver 580.65.06 is loaded, and the installed module"),
        (
            dict.fromkeys(("loaded", "module", "library"), "5800.1"),
            {},
            "fail: The driver is 5800.1, not 580",
        ),
        ({"manager": "580.65.01"}, {}, "fail: Fabric Manager is 580.65.01"),
        ({"service": "failed"}, {}, "fail: The host has NVSwitches"),
        ({"service": "inactive", "switches": 0, "manager": ""}, {}, "pass"),
        (
            {},
            {"fabric": "In Progress", "fabric_status": "N/A"},
            "fail: GPU 7: not on the NVSwitch fabric",
        ),
        ({"cuda": 802}, {}, "fail: CUDA does not start: error 802"),
        ({}, {"recovery": "Reset"}, "fail: GPU 7: the driver asks for a reset"),
        ({"unheld": "libnvidia-compute-580"}, {}, "warn: Unattended upgrades"),
    ],
)
def test_driver(declare, facts, changed, expected):
    result = driver(
        declare(extra="nvidia: {driver: 580}"), state(**changed), printed(driver_facts(**facts))
    )
    assert said(result).startswith(expected)


def test_a_library_that_was_upgraded_under_the_module_is_named_though_nvidia_smi_fails(declare):
    broken = smi.read_state(
        printed("Failed to initialize NVML: Driver/library version mismatch", 18)
    )
    assert (
        "installed library is 590.1"
        in driver(declare(), broken, printed(driver_facts(library="590.1"))).message
    )


@pytest.mark.parametrize(
    ("code", "status"), [(13, "pass"), (43, "pass"), (94, "warn"), (999, "warn"), (79, "fail")]
)
def test_xids(code, status):
    assert (
        xid(printed(f"[ 5.1] NVRM: Xid (PCI:0000:3b:00): {code}, pid=1, name=python\n")).status
        == status
    )


def test_only_recent_xids_count_and_an_unreadable_log_is_no_pass(tmp_path):
    lines = 'echo "[    0.1] NVRM: Xid (PCI:0000:01:00): 79, old"; '
    lines += 'echo "[$(cut -d" " -f1 /proc/uptime)] NVRM: Xid (PCI:0000:02:00): 48, new"'

    def judged(dmesg):
        environment = {"PATH": f"{write_programs(tmp_path / 'bin', dmesg=dmesg)}:/usr/bin:/bin"}
        done = run("sh", "-ec", recent(5).script, env=environment, code=None)
        return xid(printed(done.stdout, done.returncode))

    assert judged(lines).message == "Xid 48 on 0000:02:00 (a double-bit memory error, 1x)."
    assert judged("echo 'Operation not permitted'; exit 1").status == "skip"


BRIDGES = """\
16:00.0 PCI bridge: A switch
\tBus: primary=16, secondary=17, subordinate=19, sec-latency=0
\t\tACSCtl:\tSrcValid{0} TransBlk- ReqRedir{0} CmpltRedir- UpstreamFwd- EgressCtrl- DirectTrans-
19:00.0 3D controller: NVIDIA Corporation Device 2330
82:00.0 PCI bridge: Above no GPU
\tBus: primary=82, secondary=83, subordinate=83, sec-latency=0
\t\tACSCtl:\tSrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl- DirectTrans-
83:00.0 Bridge: NVIDIA Corporation Device 22a3
"""


def test_acs_matters_only_above_a_gpu():
    assert pci.judge_acs(printed(BRIDGES.format("-"))).status == "pass"
    assert "(16:00.0)" in pci.judge_acs(printed(BRIDGES.format("+"))).message
    assert pci.judge_acs(printed("\tCapabilities: <access denied>\n")).status == "skip"


@pytest.mark.parametrize(
    ("modes", "status"), [("off\noff", "pass"), ("identity", "pass"), ("DMA-FQ\nDMA-FQ", "warn")]
)
def test_iommu(modes, status):
    assert pci.judge_iommu(printed(modes)).status == status
