"""Faults that look like health, and healthy hosts that look faulty."""

import json
import shlex

import pytest

from hpcdeploy import catalog
from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.ports import Port
from hpcdeploy.agent.health.result import Result
from hpcdeploy.checks.engine.launch import Launched, Rank
from hpcdeploy.checks.engine.verdicts import FAR_BEHIND, Reading, judge_readings
from hpcdeploy.checks.readers.nccl import read_routes
from hpcdeploy.checks.suites import burn_in, floors, rdma, rdma_writes, transport
from hpcdeploy.checks.suites.acceptance import judge_cabling, judge_dcgm
from tests.standins import devinfo, printed, smi_xml, write_programs
from tests.support import run
from tests.unit.checks.runners import validated, words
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


def diagnosis(*tests, code=0):
    listed = [{"name": f"t{number}", **test} for number, test in enumerate(tests)]
    return printed(json.dumps({"DCGM Diagnostic": {"test_categories": [{"tests": listed}]}}), code)


PASS, FAIL, SKIP = ({"results": [{"entity_id": 3, "status": s}]} for s in ("Pass", "Fail", "Skip"))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (diagnosis(PASS), "pass"),
        (diagnosis(PASS, FAIL, code=226), "fail: t1 fails on GPU 3"),
        (diagnosis(PASS, PASS, SKIP), "pass: `dcgmi diag` passes the 2 tests that it ran. It skip"),
        (diagnosis(PASS, SKIP, SKIP, SKIP), "skip: `dcgmi diag` ran 1 of its 4 tests"),
        (diagnosis(PASS, {}), "skip"),
        (diagnosis(PASS | {"test_summary": {"status": "Fail"}}), "fail: t0 fails."),
        (diagnosis(PASS, code=226), "fail: `dcgmi diag` ends with exit status 226"),
    ],
)
def test_only_what_dcgm_ran_counts(output, expected):
    result = judge_dcgm(output)
    assert f"{result.status}: {result.message}".startswith(expected)


@pytest.mark.parametrize(
    ("modules", "is_passed"), [("nvidia_peermem 1 0", False), ("nvidia 1", True)]
)
def test_perftest_gets_dma_buf_where_there_is_no_peer_memory(tmp_path, modules, is_passed):
    (tmp_path / "modules").write_text(f"{modules}\n")
    programs = write_programs(tmp_path / "bin", ib_write_bw='echo "$@"', readlink="echo /a/b")
    port = Port("mlx5_0", 1, "active", "infiniband", 400)
    script = rdma_writes.write_test(port, 1, "peer", from_gpus=True)
    script = script.replace("/proc/modules", str(tmp_path / "modules"))
    said = run("sh", "-ec", script, env={"PATH": f"{programs}:/usr/bin:/bin"}).stdout
    assert ("--use_cuda_bus_id" in said, "--use_cuda_dmabuf" in said) == (True, is_passed)


@pytest.mark.parametrize(
    ("model", "count", "broken", "healthy"),
    [
        ("h100-sxm", 4, 200, 360),
        ("b200", 4, 400, 673),
        ("b200", 8, 500, 741),
        ("gb200", 4, 400, 673),
    ],
)
def test_the_floor_within_a_host_comes_from_published_figures(load, model, count, broken, healthy):
    host = load(f"nodes: {{g: {{hosts: g1, gpus: {{model: {model}, count: {count}}}}}}}").hosts[
        "g1"
    ]
    assert broken < floors.within_host(host) < healthy
    assert healthy > 0.95 * floors.published_within_host(host)


@pytest.mark.parametrize(
    ("gpu", "figures", "check", "status"),
    [
        ({}, {"compute": 650}, "gpu.compute", "pass"),
        ({}, {"compute": 600}, "gpu.compute", "warn"),
        ({}, {"compute": 500}, "gpu.compute", "fail"),
        ({"virtual": "Pass-Through"}, {"transfer": 14}, "gpu.transfer", "pass"),
        ({}, {"transfer": 14}, "gpu.transfer", "fail"),
        ({"name": "NVIDIA GH200 480GB", "lanes": 1}, {"transfer": 380}, "gpu.transfer", "pass"),
        ({"name": "NVIDIA GH200 480GB", "lanes": 1}, {"transfer": 20}, "gpu.transfer", "fail"),
    ],
)
def test_a_gpu_is_held_to_what_its_name_promises(load, gpu, figures, check, status):
    record = json.dumps({"index": 0, "multiplies": True, **figures})
    job = {"hosts": ["g1"], "ranks": [{"host": "g1", "out": [record], "end": "0"}]}
    cluster = load("nodes: {g: {hosts: g1, gpus: {model: unknown}}}")
    pieces = {"gpu.load": {"jobs": [job], "taken": {}}}
    _, results = validated(
        cluster, {"g1": {"gpu.state": smi_xml(1, **gpu)}}, [check], pieces=pieces
    )
    assert words(results, check).startswith(status)


def test_a_gpu_far_behind_its_siblings_fails_though_it_has_no_floor():
    readings = [Reading("g1", f"GPU {n}", rate, None, "") for n, rate in enumerate([100, 100, 65])]
    (result,) = judge_readings("gpu.compute", "It", "TFLOPS", readings, 0.85, "", FAR_BEHIND)
    assert (result.status, result.devices) == ("fail", ("GPU 2",))
