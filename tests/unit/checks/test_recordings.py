"""The readers against real output.

The expected values are those that the recordings' own notes give.
"""

import re
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from hpcdeploy.agent.health import ports, smi
from hpcdeploy.agent.health.checks import xid
from hpcdeploy.checks.readers import nccl, perftest
from hpcdeploy.checks.readers.pci import read_devices
from hpcdeploy.checks.suites import pci, transport
from tests.standins import nvlinks, printed
from tests.support import SAMPLES, run
from tests.unit.checks.runners import HUNG, examined, validated, words

pytestmark = pytest.mark.skipif(
    not SAMPLES.exists(), reason="the recordings are not part of the project"
)


def recorded(name):
    return (SAMPLES / "recorded" / name).read_text(errors="replace")


@pytest.fixture
def examine(load):
    """The findings of a host whose file does not say what its GPUs are."""

    def examine(output, count, more=None):
        cluster = load(f"nodes: {{g: {{hosts: g1, gpus: {{model: unknown, count: {count}}}}}}}")
        answers = {"gpu.state": output, "gpu.driver": "cuda 0", "gpu.nvlink": ""}
        return examined(cluster, answers | (more or {})).results

    return examine


def alarms(results):
    return {result.id: result.status for result in results if result.status in ("warn", "fail")}


def through_the_probe(name):
    """What is left of a recording after the script that runs nvidia-smi has trimmed it."""
    script = smi.STATE.script.replace(
        "nvidia-smi -q -x", f"cat {SAMPLES}/recorded/nvidia-smi-xml/{name}.xml"
    )
    return printed(run("sh", "-ec", script).stdout)


@pytest.mark.parametrize(
    ("name", "version", "model", "mib", "link", "celsius", "ecc"),
    [
        ("2xrtx-a5000_590", "590.44.01", "NVIDIA RTX A5000", 24564, (1, 4, 16), [13, 15], False),
        ("quadro-p2000_525", "525.125.06", "Quadro P2000", 5120, (1, 3, 8), [34], None),
        ("quadro-p400_418", "418.43", "Quadro P400", 1998, (1, 3, 16), [33], None),
        (
            "rtx-pro-6000-blackwell_590",
            "590.44.01",
            "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
            97887,
            (1, 4, 16),
            [24],
            False,
        ),
        ("rtx3060_570", "570.124.04", "NVIDIA GeForce RTX 3060", 12288, (1, 4, 16), [42], None),
        ("rtx3080-windows_536", "536.40", "NVIDIA GeForce RTX 3080", 10240, (4, 4, 16), [31], None),
        ("rtx3080_595", "595.58.03", "NVIDIA GeForce RTX 3080", 10240, (4, 4, 16), [27], None),
        ("rtx3090_525", "525.147.05", "NVIDIA GeForce RTX 3090", 24576, (1, 4, 16), [37], None),
        ("t4_515", "515.105.01", "Tesla T4", 15360, (3, 3, 8), [40], True),
    ],
)
def test_healthy_gpus_are_read_and_raise_no_alarm(
    examine, name, version, model, mib, link, celsius, ecc
):
    state = smi.read_state(through_the_probe(name))
    assert (state.driver, [gpu.celsius for gpu in state.gpus]) == (version, celsius)
    assert {
        (g.name, g.mib, (g.generation, g.top_generation, g.lanes), g.ecc) for g in state.gpus
    } == {(model, mib, link, ecc)}
    results = examine(through_the_probe(name), len(celsius))
    # That card was recorded in a slot of half its width.
    assert alarms(results) == ({"gpu.pcie": "warn"} if "p2000" in name else {})
    assert words(results, "gpu.ecc")[:4] == {True: "pass", False: "skip", None: ""}[ecc]
    assert not any(result.incomplete for result in results)


def test_a_listing_with_fewer_gpus_than_it_announces_is_not_healthy():
    output = through_the_probe("a100-sxm4-80gb-mig_535")
    assert "1 of 4 GPUs" in smi.read_state(output)
    gpu = smi.read_gpu(0, ElementTree.fromstring(output.out).find("gpu"))
    assert (gpu.name, gpu.mib, gpu.generation, gpu.lanes, gpu.ecc, gpu.celsius, gpu.mig) == (
        "NVIDIA A100-SXM4-80GB",
        81920,
        4,
        16,
        True,
        27,
        4,
    )


# Faults have been published only as plain `nvidia-smi -q`. These are the XML's names for its
# labels.
TAGS = {
    "PCIe Generation/Max": "max_link_gen",
    "PCIe Generation/Current": "current_link_gen",
    "Link Width/Max": "max_link_width",
    "Link Width/Current": "current_link_width",
    "MIG Mode/Current": "current_mig",
    "ECC Mode/Current": "current_ecc",
    "Remapped Rows/Uncorrectable Error": "remapped_row_unc",
    "Remapped Rows/Pending": "remapped_row_pending",
    "Remapped Rows/Remapping Failure Occurred": "remapped_row_failure",
    "Temperature/GPU Current Temp": "gpu_temp",
}


def as_xml(plain):
    root = ElementTree.Element("nvidia_smi_log")
    parents = [(-1, "", root)]
    for indent, label, value in re.findall(r"(?m)^( *)(\S.*?)(?: +: (.*))?$", plain):
        parents = [parent for parent in parents if parent[0] < len(indent)]
        tag = re.sub(r"\W+", "_", label.lower())
        if reasons := next(
            (parent for parent in parents if parent[1] == "Clocks Event Reasons"), None
        ):
            ElementTree.SubElement(reasons[2], f"clocks_event_reason_{tag}").text = value
            continue
        tag = "gpu" if label.startswith("GPU 0000") else TAGS.get(f"{parents[-1][1]}/{label}", tag)
        element = ElementTree.SubElement(parents[-1][2], tag, id=label[4:])
        element.text = value
        parents.append((len(indent), label, element))
    return printed(ElementTree.tostring(root, "unicode"))


def plain(name):
    return as_xml(recorded(f"nvidia-smi-q/{name}_535.txt"))


def section(bundle, command):
    return re.search(
        rf"(?ms)^# \$ nvidia-smi {command}\s*\n#+\n(.*?)^####",
        recorded(f"nvidia-smi-bundle/{bundle}.txt"),
    )[1]


def test_recorded_faults(examine):
    whole = {"gpu.nvlink": nvlinks(*[18] * 8)}
    braked = examine(plain("8xh100-power-brake"), 8, whole)
    assert alarms(braked) == {"gpu.throttle": "fail"}
    assert "GPUs 0, 1, 2, 3, 4, 5, 6, 7: slowed by the power brake." in words(
        braked, "gpu.throttle"
    )

    hot = plain("8xh100-thermal")
    (culprit,) = [gpu for gpu in smi.read_state(hot).gpus if "sw_thermal_slowdown" in gpu.slowed_by]
    assert (culprit.bus, culprit.celsius) == ("0000:75:00.0", 39)
    assert f": GPU {culprit.index}: " in words(examine(hot, 8, whole), "gpu.throttle")

    assert "(4 rows)" in words(examine(plain("a10-remap-pending"), 1), "gpu.ecc")

    odd = examine(plain("8xrtx4090-unknown-error"), 8)
    assert alarms(odd) == {"gpu.driver": "warn"}
    assert "Unknown Error for addressing_mode" in words(odd, "gpu.driver")
    assert "1 of 8 GPUs" in smi.read_state(plain("h100-truncated"))


@pytest.mark.parametrize(
    ("bundle", "mib", "mig", "links"),
    [
        ("h100_590", 81559, None, "pass"),
        ("h200_590", 143771, None, "pass"),
        ("h200-mig_590", 143771, 5, None),
        ("l40s_595", 46068, None, None),
    ],
)
def test_healthy_data_centre_gpus_raise_no_alarm(examine, bundle, mib, mig, links):
    output = as_xml(section(bundle, "-q"))
    (gpu,) = smi.read_state(output).gpus
    assert (gpu.mib, gpu.mig is None) == (mib, mig is None)
    results = examine(output, 1, {"gpu.nvlink": section(bundle, "nvlink -s")})
    assert alarms(results) == {}
    assert words(results, "gpu.nvlink")[:4] == (links or "")


@pytest.mark.parametrize(
    ("state", "errors", "expected"),
    [
        ("healthy", False, {}),
        ("healthy", True, {"gpu.nvlink.errors": "fail"}),
        ("lost", False, {"gpu.count": "fail", "gpu.driver": "fail"}),
        ("maxgen3", False, {"gpu.alike": "fail"}),
        ("idle_80C", False, {"gpu.alike": "warn"}),
        ("leftover", False, {"gpu.leftovers": "warn"}),
    ],
)
def test_the_odd_gpu_of_eight_is_named_in_the_real_nvidia_smis_output(
    load, state, errors, expected
):
    answers = {
        "gpu.state": recorded(f"h100-on-mock-nvml/{state}.xml"),
        "gpu.driver": "cuda 0",
        **(
            {"gpu.nvlink.errors": recorded("h100-on-mock-nvml/nvlink_errors.txt")} if errors else {}
        ),
    }
    cluster = load("nodes: {g: {hosts: g1, gpus: {model: unknown, count: 8}}}")
    _, results = validated(cluster, {"g1": answers}, ["gpu"])
    assert alarms(results) == expected
    assert all("GPU 3" in words(results, check) for check in expected)
    assert not any(result.incomplete for result in results)


def test_nvlinks():
    def links(name):
        return smi.read_links(printed(recorded(f"nvidia-smi-nvlink/{name}.txt")))

    assert links("8xa100") == {index: [25] * 12 for index in range(8)}
    assert links("h100_590") == {0: [26.562] * 18}
    v100 = links("7xv100-inactive")
    down = [
        (gpu, link)
        for gpu, speeds in v100.items()
        for link, speed in enumerate(speeds)
        if not speed
    ]
    assert down == [(3, 3), (3, 5), (4, 1), (5, 0), (5, 4), (6, 1)]
    assert sum(speeds.count(25.781) for speeds in v100.values()) == 36


def xids(log):
    return Counter((event.bus, event.code) for event in xid.read_events(log))


def test_xids():
    assert xids(recorded("kernel-xid/xid-119.log")) == {("0000:9b:00", 119): 5}
    log = recorded("kernel-xid/xid-48-63-94.log")
    assert xids(log) == {
        ("0000:19:00", 48): 1,
        ("0000:19:00", 63): 1,
        ("0000:19:00", 94): 9,
    }
    assert xid.judge_events(xid.read_events(log)).status == "fail"


def test_acs_on_the_switch_that_manages_the_nvswitches_is_no_alarm():
    text = recorded("lspci/lspci-vvv.txt")
    devices = read_devices(text)
    assert (
        len(devices),
        sum(d.is_gpu for d in devices),
        sum("SrcValid" in d.acs for d in devices),
    ) == (517, 8, 6)
    assert [d.address for d in devices if "ReqRedir" in d.acs] == [f"82:0{n}.0" for n in range(4)]
    assert pci.judge_acs(printed(text)).status == "pass"
    assert (
        pci.judge_acs(printed(text.replace("ACSCtl:\tSrcValid-", "ACSCtl:\tSrcValid+"))).status
        == "warn"
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a100-all-active", {("active", "infiniband", 200): 8, ("active", "ethernet", 200): 1}),
        ("h100-all-active", {("active", "ethernet", 400): 8, ("active", "ethernet", 100): 4}),
        (
            "h100-polling",
            {
                ("active", "ethernet", 400): 6,
                ("active", "ethernet", 100): 4,
                ("down", "ethernet", 40): 2,
            },
        ),
        (
            "h100-some-down",
            {
                ("active", "infiniband", 400): 8,
                ("active", "ethernet", 100): 1,
                ("down", "ethernet", 40): 3,
            },
        ),
    ],
)
def test_ibstat(name, expected):
    found = ports.read_ports(recorded(f"infiniband/ibstat-{name}.txt"))
    assert Counter((port.state, port.layer, port.gbits) for port in found) == expected


def test_ibv_devinfo():
    found = ports.read_ports(recorded("infiniband/ibv_devinfo-v.txt"))
    assert [replace(port, model="", fields=()) for port in found] == [
        ports.Port("mlx5_0", 1, "active", "infiniband", 200, 4096),
        ports.Port("mlx5_1", 1, "active", "ethernet", 100, 1024, ((3, "192.0.2.1"),)),
        ports.Port("mlx5_2", 1, "active", "ethernet", 100, 1024, ((3, "10.60.32.11"),)),
    ]


def test_ib_write_bw_in_both_its_units():
    rows = dict(perftest.read_write_bandwidth(recorded("ib_write_bw/ib-all-sizes.log")))
    assert (len(rows), rows[8388608] * 1e9 / 2**20) == (23, pytest.approx(23240.68))
    rows = perftest.read_write_bandwidth(recorded("ib_write_bw/roce-mtu1024-gbits.log"))
    assert Counter((size, round(rate * 8, 2)) for size, rate in rows) == {
        (65536, 92.57): 4,
        (65536, 92.56): 1,
    }


@pytest.mark.parametrize(
    ("name", "rows", "figures"),
    [
        ("nccl-tests/mid-allreduce-16rank-ipoib", 16, [(3.15, 1.38997)]),
        ("nccl-tests/mid-allreduce-16rank-rdma", 16, [(187.22, 56.3994)]),
        (
            "nccl-tests/new-10node-80gpu",
            10,
            [
                (320.54, 265.631),
                (324.29, 218.677),
                (323.4, 216.683),
                (50.38, 47.1472),
                (15.22, 15.1671),
            ],
        ),
        (
            "nccl-tests/new-1node-8gpu",
            10,
            [
                (481.3, 437.99),
                (361.8, 328.463),
                (364.54, 330.771),
                (347.88, 312.59),
                (367.02, 279.967),
            ],
        ),
        ("nccl-tests/new-2node-2gpu", 5, [(46.32, 43.6076), (43.57, 42.9182)]),
        ("nccl-tests/old-allgather-8xa100", 34, [(223.39, 58.2651)]),
        ("nccl-tests/old-allreduce-32rank", 13, [(191.05, 113.289)]),
        ("nccl-tests/old-allreduce-8xa100", 34, [(235.26, 68.4048)]),
        ("nccl-debug/efa-2node-with-allreduce-table", 30, [(43.81, 11.2432)]),
    ],
)
def test_nccl_tests_tables(name, rows, figures):
    tables = [table for table in nccl.read_tables(recorded(f"{name}.log")) if table.rows]
    assert sorted((table.rows[-1].bus, table.average) for table in tables) == sorted(figures)
    assert {len(table.rows) for table in tables} == {rows}
    assert not any(row.wrong for table in tables for row in table.rows)


@pytest.mark.parametrize(
    ("name", "failed"),
    [("after-header", [["cnode2-016"]]), ("at-init", [["cnode2-002"] * 3, ["cnode2-002"] * 8])],
)
def test_nccl_tests_that_failed(name, failed):
    tables = nccl.read_tables(recorded(f"nccl-tests/new-fail-{name}.log"))
    assert [(table.rows, table.average, table.failed) for table in tables] == [
        ([], None, hosts) for hosts in failed
    ]


@pytest.mark.parametrize(
    ("name", "channels", "bootstrap", "status"),
    [
        ("efa-2node-with-allreduce-table", {("AWS Libfabric", True): 64}, {"eth0"}, "pass"),
        ("ib-1node", {}, {"ib0", "ib1"}, "skip"),
        ("ib-4node-32gpu", {("IB", False): 40}, {"ib0"}, "fail"),
    ],
)
def test_nccl_logs(name, channels, bootstrap, status):
    routes = nccl.read_routes(recorded(f"nccl-debug/{name}.log"))
    assert (Counter(routes.channels), routes.bootstrap) == (channels, bootstrap)
    assert routes.adapters == ({f"hfi1_{n}" for n in range(4)} if name.startswith("ib") else set())
    assert transport.judge_transport(routes, True, True, set(), True).status == status


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("a100-all-active", "pass"),
        ("h100-all-active", "pass"),
        ("h100-some-down", "pass"),
        ("h100-polling", "fail"),
    ],
)
def test_of_the_recorded_hosts_only_the_one_with_two_dead_rails_fails(examine, name, status):
    results = examine(HUNG, 8, {"net.rdma": recorded(f"infiniband/ibstat-{name}.txt")})
    assert words(results, "net.rdma").startswith(status)
