"""A rack that is not whole, and cabling that no longer matches the file."""

import pytest

from hpcdeploy.agent.health import local
from hpcdeploy.agent.health.checks import imex
from hpcdeploy.agent.health.expected import Expected, ExpectedImex
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.checks.readers import fabric
from hpcdeploy.checks.suites import topology
from hpcdeploy.spec.topology import Branch
from tests.fabrics import Fabric, units

A, B = ["n1", "n2", "n3"], ["n4", "n5", "n6"]
TREE = [
    Branch("a", "Nodes", tuple(A)),
    Branch("b", "Nodes", tuple(B)),
    Branch("top", "Switches", ("a", "b")),
]
RUNS = "service active\nhas channels\n"


def table(*states, here=0):
    rows = (
        f"Node #{n}   {f'* 10.0.0.{n} *' if n == here else f'- 10.0.0.{n}'}   - {state}  - Version: 580"
        for n, state in enumerate(states)
    )
    return "Nodes:\n" + "\n".join(rows) + "\n"


def found(results):
    return [(one.status, *one.hosts) for one in results if one.status != "pass"]


@pytest.mark.parametrize(
    ("text", "state"),
    [
        (RUNS + table("READY", "UNAVAILABLE"), "pass"),
        (RUNS + table("UNAVAILABLE", "READY", here=None), "pass"),
        (RUNS + table("WAITING_FOR_QUORUM", "READY"), "fail"),
        ("service active\n" + table("READY", "READY"), "fail"),
        ("service inactive\nhas channels\n", "fail"),
        (RUNS + "Failed to connect", "unjudged"),
    ],
)
def test_a_host_is_judged_by_its_own_imex_and_not_by_its_peers(text, state):
    expected = Expected(imex=ExpectedImex(needs_channel=True))
    assert (
        local.judge(expected, {"gpu.imex": Output(0, text, "")}).verdicts["gpu.imex"].state == state
    )


@pytest.mark.parametrize(
    ("cliques", "wrong"),
    [
        (["xx", "xx", "xx"], []),
        (["xx", "xy", "xx"], [("fail", "n2")]),
        (["xx", "xx", [None, None]], [("fail", "n3")]),
        (["xx", "yy", "zz"], [("fail", *A)]),
        ([[None], [None], [None]], [("fail", *A)]),
        (["tt", "tt", "tt"], [("fail", *A)]),
        (["xx", "xx", ""], [("skip", "n3")]),
    ],
)
def test_the_gpus_of_a_domain_are_in_one_clique_of_their_own(cliques, wrong):
    by_host = dict(zip(A, map(list, cliques), strict=True))
    assert found(topology.judge_cliques("rack", by_host, {"t": "other"})) == wrong


@pytest.mark.parametrize(
    ("views", "wrong"),
    [
        ([("READY", "READY")] * 2, []),
        ([("READY", "UNAVAILABLE"), ()], [("skip", "n2"), ("warn", "n1")]),
        ([("READY", "VERSION_MISMATCH"), ("READY", "READY")], [("fail", "n2")]),
        ([("READY",), ("READY", "READY")], [("fail", "n1")]),
    ],
)
def test_imex_connects_every_host_of_a_domain(views, wrong):
    peers = {host: imex.read_peers(table(*own)) for host, own in zip(A, views, strict=False)}
    assert found(topology.judge_peers("rack", {"10.0.0.0": "n1", "10.0.0.1": "n2"}, peers)) == wrong


def crossed():
    cables = [cable for cable in units(A, B, rails=4) if cable[1] != "n2 mlx5_3"]
    return [*cables, ("leaf-n4-3", "n2 mlx5_3")]


@pytest.mark.parametrize(
    ("cables", "wrong"),
    [
        (units(A, B), []),
        (units(["n1", "n2"], ["n3", *B]), [("warn", "n3")]),
        (crossed(), [("warn", "n2")]),
        (units(A + B), [("warn", *B)]),
        (units(A) + units(B, spine="other"), [("warn", *A, *B)]),
    ],
    ids=["as declared", "a host moved", "one cable crossed", "one leaf", "two fabrics"],
)
def test_the_hosts_whose_cabling_differs_from_the_file_are_named(cables, wrong):
    simulated = Fabric(cables)
    listings = {host: simulated.ibstat(host) for host in A + B}
    cabling = fabric.cabling(listings, fabric.scan(listings, simulated.ask))
    assert found(topology.judge_cabling(TREE, cabling)) == wrong
