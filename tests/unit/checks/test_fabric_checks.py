"""The judges of networks, RDMA and NCCL's routes, each shown the faults that it exists for."""

import json

import pytest

from hpcdeploy.agent.health.links import Link
from hpcdeploy.agent.health.ports import Port
from hpcdeploy.checks.engine.launch import Launched, Rank
from hpcdeploy.checks.engine.search import Measurement
from hpcdeploy.checks.readers.nccl import read_routes
from hpcdeploy.checks.suites import (
    bandwidth,
    collectives,
    floors,
    network,
    rdma_writes,
    transport,
)
from tests.standins import printed
from tests.unit.checks.test_host_checks import by_host, replayed, said


def test_of_two_hosts_only_the_one_that_is_set_too_low_is_blamed():
    results = network.judge_path(
        "x", 9000, ["a", "b"], [Measurement(("a", "b"), 1500)], {"a": 9000, "b": 1500}
    )
    assert {result.status: result.hosts for result in results} == {"fail": ("b",), "skip": ("a",)}


def test_latency_is_a_finding_only_far_above_the_others():
    def statuses(*times):
        return {
            r.status: r.hosts
            for r in network.judge_latency("x", dict(zip("abc", times, strict=True)))
        }

    assert statuses(0.02, 0.03, 0.9) == statuses(4, 5, 20) == {"pass": ("a", "b", "c")}
    assert statuses(0.02, 0.03, 5) == {"pass": ("a", "b"), "warn": ("c",)}


def test_a_link_below_the_declared_speed_fails_and_below_its_siblings_warns():
    cases = [(25000, True), (10000, True), (10000, False)]
    assert [bandwidth.judge_speed("x", s, 25000, declared).status for s, declared in cases] == [
        "pass",
        "fail",
        "warn",
    ]


@pytest.mark.parametrize(
    ("first", "value", "note"),
    [("65536 1000 0.00 32.00 0.06", 4, ""), ("Failed to modify QP", 0, "Failed to modify QP")],
)
def test_an_adapters_second_port_does_not_hide_a_bad_first_one(first, value, note):
    rails = [Port("mlx4_0", number, "active", "infiniband", 56) for number in (1, 2)]
    text = "".join(
        f"=====\nBW average[Gb/sec]\n{row}\n" for row in (first, "65536 1000 0.00 48.00 0.09")
    )
    trial = rdma_writes.read_writes(("a", "b"), rails, printed(text))
    assert trial == Measurement(("a", "b"), value, note, {"mlx4_0": value})


def link(name, address):
    return Link(name, 1500, True, (address,))


LINKS = [
    link("lo", "127.0.0.1"),
    link("docker0", "172.17.0.1"),
    link("eth0", "10.0.0.1"),
    link("eth01", "10.1.0.1"),
]
REPEATED = {"127.0.0.1", "172.17.0.1"}


@pytest.mark.parametrize(
    ("setting", "chosen", "status"),
    [
        (None, "eth0 eth01", "pass"),
        ("^docker0", "lo eth0 eth01", "fail"),
        ("^lo", "docker0 eth0 eth01", "fail"),
        ("^=lo,docker0", "eth0 eth01", "pass"),
        ("=eth0", "eth0", "pass"),
        ("ib", "", "fail"),
    ],
)
def test_nccls_filter_is_applied_to_the_real_interfaces(setting, chosen, status):
    assert [found.name for found in transport.nccl_choice(setting, LINKS)] == chosen.split()
    assert transport.judge_nccl_interface(setting, LINKS, REPEATED).status == status


@pytest.mark.parametrize(
    "first", [link("virbr0", "192.168.122.1"), Link("eth9", 1500, False, ("10.9.0.1",))]
)
def test_only_an_old_nccl_takes_libvirts_bridge_or_a_link_with_no_carrier(first):
    links = [first, link("eth0", "10.0.0.1")]
    old, new, unknown = (
        transport.judge_nccl_interface(None, links, set(), is_old) for is_old in (True, False, None)
    )
    assert (old.status, new.status, unknown.status) == ("fail", "pass", "pass")
    assert f"Before 2.28.3 it takes {first.name}" in unknown.message


@pytest.mark.parametrize(
    ("variables", "status"),
    [
        ({}, "warn"),
        ({"exclude": "docker0"}, "warn"),
        ({"exclude": "lo,docker0"}, "pass"),
        ({"include": "10.0.0.0/24"}, "pass"),
        ({"include": "ib0"}, "fail"),
    ],
)
def test_open_mpi_must_not_dial_dockers_bridge(variables, status):
    named = {f"OMPI_MCA_btl_tcp_if_{kind}": value for kind, value in variables.items()}
    assert transport.judge_mpi_interface(named, LINKS, REPEATED).status == status


@pytest.mark.parametrize(("other", "mpi"), [("python", "pass"), ("openmpi", "warn")])
def test_each_environments_own_variables_choose_the_interface(load, tmp_path, other, mpi):
    (tmp_path / "environment.yml").write_text(
        "dependencies: [pytorch, openmpi]\n"
        "variables: {NCCL_SOCKET_IFNAME: eth0, OMPI_MCA_btl_tcp_if_include: eth0}"
    )
    cluster = load(
        """
        nodes: {g: {hosts: 'g[1-2]', gpus: {model: h100-sxm, count: 8}}}
        environments: {other: {packages: OTHER}, torch: {file: environment.yml}}
        """.replace("OTHER", other)
    )

    def listing(own):
        addresses = {"virbr0": "192.168.122.1", "eth0": own}
        rows = [
            {"ifname": n, "mtu": 1500, "flags": ["UP", "LOWER_UP"], "addr_info": [{"local": a}]}
            for n, a in addresses.items()
        ]
        return said(json.dumps(rows))

    links = {"g1": listing("10.0.0.1"), "g2": listing("10.0.0.2")}
    survey = replayed(cluster, {"net.links": links, "nccl.conf": dict.fromkeys(links, said(""))})
    assert by_host(transport.nccl_interface(survey)) == {"g1": "pass", "g2": "pass"}
    assert by_host(transport.mpi_interface(survey)) == {"g1": mpi, "g2": mpi}


def log(via, bootstrap="eth0", adapters="[0]mlx5_0:1/IB"):
    return read_routes(
        f"NCCL INFO Bootstrap: Using {bootstrap}:10.0.0.1<0>\n"
        f"NCCL INFO NET/IB : Using {adapters} [RO]; OOB eth0:10.0.0.1<0>\n"
        f"NCCL INFO Using network IB\nNCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via {via}\n"
    )


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        (log("NET/IB/0/GDRDMA"), "pass: NCCL uses IB with GPUDirect."),
        (log("NET/IB/0"), "fail: NCCL uses IB without GPUDirect"),
        (log("NET/Socket/0"), "fail: NCCL falls back to sockets"),
        (log("NET/IB/0/GDRDMA", bootstrap="lo"), "fail: NCCL uses lo"),
        (
            log("NET/IB/0/GDRDMA", adapters="[0]mlx5_0:1/IB [1]mlx5_10:1/RoCE"),
            "warn: NCCL also takes mlx5_10",
        ),
        (log("P2P/IPC"), "skip"),
    ],
)
def test_transport(routes, expected):
    result = transport.judge_transport(routes, True, True, {"mlx5_0"}, True)
    assert f"{result.status}: {result.message}".startswith(expected)


def test_sockets_are_right_for_a_host_without_rdma():
    assert (
        transport.judge_transport(log("NET/Socket/0"), False, False, set(), True).status == "pass"
    )


def test_bus_bandwidth_follows_nccl_tests_definition():
    def trial(**changed):
        record = {"world": 8, "bytes": 8589934592, "seconds": 0.063896, "wrong": 0} | changed
        return collectives.read_allreduce(
            Launched(("a",), [Rank("a", [str(record).replace("'", '"')], end="0")]), 8
        )

    assert trial().value == pytest.approx(235.26, abs=0.01)
    assert (trial(wrong=1).value, trial(wrong=1).note) == (0, "the sums are wrong")
    assert trial(world=1).note == "the ranks do not form one world of 8"


@pytest.mark.parametrize(
    ("model", "speed", "healthy", "broken"),
    [("h100-sxm", 400, 321, 50), ("a100-sxm-80gb", 200, 187, 10)],
)
def test_the_floor_across_hosts_lies_between_published_healthy_and_broken_figures(
    load, model, speed, healthy, broken
):
    cluster = load(
        f"networks: {{f: {{kind: infiniband, subnet: 10.0.0.0/24, adapters: 'mlx5_[0-7]', speed: "
        f"{speed}Gb/s}}}}\n"
        f"nodes: {{g: {{hosts: g1, addresses: {{f: 10.0.0.1}}, gpus: {{model: {model}, "
        f"count: 8}}}}}}"
    )
    assert broken < floors.across_hosts(cluster, cluster.hosts["g1"]) < healthy
