"""Faults that look like health, and healthy hosts that look faulty."""

import json
import shlex

import pytest

from hpcdeploy import catalog
from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.ports import Port
from hpcdeploy.agent.health.result import Result
from hpcdeploy.checks.engine.launch import Launched, Rank
from hpcdeploy.checks.engine.verdicts import Reading, judge_readings
from hpcdeploy.checks.readers.nccl import read_routes
from hpcdeploy.checks.suites import burn_in, floors, rdma, rdma_writes, transport
from hpcdeploy.checks.suites.acceptance import judge_cabling, judge_dcgm
from tests.standins import devinfo, printed, smi_xml
from tests.unit.checks.test_fabric_checks import link, log
from tests.unit.checks.test_host_checks import by_host, replayed, said

H100 = "nodes: {g: {hosts: g1, gpus: {model: h100-sxm, count: 8}}}"


def rails(**last):
    return "".join(devinfo(f"mlx5_{n}") for n in range(7)) + devinfo("mlx5_7", **last)


def test_rails_that_are_declared_one_by_one_add_up_and_so_do_negotiated_ones(load):
    networks = {
        f"r{n}": {"kind": "infiniband", "subnet": f"10.{n}.0.0/24", "speed": "400Gb/s"}
        for n in range(8)
    }
    addresses = json.dumps({f"r{n}": f"10.{n}.0.1" for n in range(8)})
    cluster = load(
        f"ssh: {{network: r0}}\nnetworks: {json.dumps(networks)}\n"
        + H100.replace("g1,", f"g1, addresses: {addresses},")
    )
    assert floors.across_hosts(cluster, cluster.hosts["g1"]) == 200
    bare = load(H100)
    assert floors.across_hosts(bare, bare.hosts["g1"], [50] * 8) == 200


def test_hosts_that_are_all_well_below_the_published_figure_are_a_warning(load):
    survey = replayed(load(H100), {"net.rdma": {"g1": said(rails())}})
    found = [Result("nccl.allreduce.cluster", "pass", ("g1",), "", rate) for rate in (250, 360)]
    assert [floors.against_published(survey, one).status for one in found] == ["warn", "pass"]


@pytest.mark.parametrize(
    "name",
    [
        "GB200",
        "GB300",
        "H200 NVL",
        "H800",
        "H20",
        "A40",
        "L40",
        "A30",
        "RTX A6000",
        "GeForce RTX 3090",
        "GeForce RTX 5090",
    ],
)
def test_todays_gpus_have_a_floor(name):
    assert catalog.gpu(f"NVIDIA {name}").bandwidth > 5e11


def test_an_unknown_gpu_is_judged_by_its_siblings_and_said_to_have_no_floor():
    def judged(*values):
        readings = [Reading(f"g{n}", "", value, None, "new") for n, value in enumerate(values)]
        return list(judge_readings("gpu.compute", "It", "TFLOPS", readings, 0.85, ""))

    assert "no floor" in judged(100, 100)[0].message
    assert by_host(judged(100, 100, 50))["g2"] == "warn"


def test_nccl_must_not_meet_over_a_link_local_address():
    links = [link("enx0", "169.254.3.1"), link("eth0", "10.0.0.1")]
    assert transport.judge_nccl_interface(None, links, set()).status == "fail"


def test_efa_is_not_given_to_perftest_and_a_fast_rail_gets_several_queue_pairs(load):
    survey = replayed(load(H100), {"net.rdma": {"g1": said("/usr/bin/ib_write_bw")}})
    assert (
        "EFA" in rdma.untestable(survey, {"g1": [Port("e", 1, "active", "unspecified", 100)]})["g1"]
    )
    assert "--qp=8" in rdma_writes.write_test(Port("m", 1, "active", "infiniband", 800), 1, None)


def test_a_control_character_in_a_name_hides_no_gpu():
    assert len(smi.read_state(printed(smi_xml(process="a\x01&b"))).gpus) == 8


def test_healthy_transports():
    nvlink = read_routes("NCCL INFO Channel 00/0 : 3[3] -> 4[0] via P2P/MNNVL\n")
    dma = log("NET/IB/0/GDRDMA", adapters="[0]mlx5_0_dma:1/IB")
    assert transport.judge_transport(nvlink, True, True, set(), True).status == "pass"
    assert transport.judge_transport(dma, True, True, {"mlx5_0"}, True).status == "pass"
    assert transport.judge_transport(log("NET/IB/0"), True, True, set(), False).status == "pass"


def test_a_crash_shows_nccls_own_cause():
    rank = Rank(
        "a",
        ["a:1:1 [0] ib.cc:9 NCCL WARN Call to ibv_reg_mr failed"],
        ["DistBackendError"],
        end="1",
    )
    assert "ibv_reg_mr failed" in Launched(("a",), [rank]).failure()


def test_a_load_gets_the_groups_variables(load):
    cluster = load(H100.replace("g1,", "g1, variables: {A: 'b c'},"))
    script = replayed(cluster, {}).as_user(cluster.hosts["g1"], "true", 1).script
    assert "export A='b c'" in shlex.split(script)[-1]


@pytest.mark.parametrize(
    ("changed", "status"),
    [
        ({}, "pass"),
        ({"last": 400}, "fail"),
        ({"bad_words": 1}, "fail"),
        ({"bad_products": 1}, "fail"),
    ],
)
def test_a_burn_in_finds_a_gpu_that_fades_or_computes_wrongly(changed, status):
    record = {
        "index": 0,
        "first": 700,
        "last": 660,
        "celsius": "80",
        "bad_words": 0,
        "bad_products": 0,
    }
    job = Launched(("a",), [Rank("a", [json.dumps(record | changed)], end="0")])
    assert burn_in.judge_gpus([job], 660).status == status


@pytest.mark.parametrize(
    ("after", "logged", "status"),
    [
        (smi_xml(), "", "pass"),
        (smi_xml(replays=900), "", "fail"),
        (smi_xml(7), "", "fail"),
        (smi_xml(), "Xid (PCI:0000:17:00): 79, x", "fail"),
    ],
)
def test_a_burn_in_compares_counters(after, logged, status):
    states = burn_in.Readings(printed(smi_xml()), printed(after))
    assert (
        burn_in.judge_gpu_counters(states, burn_in.Readings(printed(""), printed(logged))).status
        == status
    )


def test_swapped_cables_are_pinned_on_their_host():
    right = {f"mlx5_{n}": f"leaf{n}" for n in range(4)}
    swapped = right | {"mlx5_0": "leaf1", "mlx5_1": "leaf0"}
    found = by_host(judge_cabling({"a": right, "b": right, "c": swapped}))
    assert (found["a"], found["c"] in ("warn", "fail")) == ("pass", True)


@pytest.mark.parametrize(("verdict", "status"), [("Pass", "pass"), ("Fail", "fail")])
def test_dcgm(verdict, status):
    test = {"name": "memory", "results": [{"entity_id": 3, "status": verdict}]}
    report = {"DCGM Diagnostic": {"test_categories": [{"tests": [test]}]}}
    assert judge_dcgm(printed(json.dumps(report))).status == status
