"""`init --discover` finds switches and NVLink domains."""

from dataclasses import replace

import pytest

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.importers.discover import site_of
from hpcdeploy.spec import topology
from tests.fabrics import Fabric, units
from tests.importing import rendered, said, written
from tests.unit.importers.test_discover import H100, Folder, host

HOSTS = [f"gpu{number}" for number in range(1, 13)]
A, B, C = HOSTS[:4], HOSTS[4:8], HOSTS[8:]
CONF = "ClusterName=s\nSlurmctldHost=gpu1\nNodeName=gpu[1-12]\nPartitionName=a Nodes=ALL\n"
GB200 = "NVIDIA GB200, 580.65.06\n" * 4


@pytest.fixture
def discover(tmp_path):
    def discover(fabric, gpus=H100 * 8, cliques=lambda name: "", files=()):
        found = {
            name: replace(
                host(number, gpus, daemons=["slurmctld"]),
                ports=fabric.ibstat(name),
                cliques=cliques(name),
            )
            for number, name in enumerate(HOSTS, 1)
        }
        folder = Folder({"/etc/slurm/slurm.conf": CONF, **dict(files)})
        site = site_of(HOSTS, None, found, lambda *_: folder, fabric.ask)
        return site, written(site, tmp_path)

    return discover


def switches(cluster):
    lines = rendered(cluster)["topology.conf"].splitlines()
    return sorted(line.removeprefix("SwitchName=") for line in lines if not line.startswith("#"))


def test_the_rails_of_the_same_hosts_are_one_switch_and_each_level_is_kept(discover):
    pods = units(A, B, spine="one") + units(C, spine="two")
    fabric = Fabric([*pods, ("one", "core"), ("two", "core")])
    assert switches(discover(fabric)[1]) == [
        "fabric1 Switches=leaf3,spine1",
        "leaf1 Nodes=gpu[1-4]",
        "leaf2 Nodes=gpu[5-8]",
        "leaf3 Nodes=gpu[9-12]",
        "spine1 Switches=leaf[1-2]",
    ]
    assert fabric.scans == 1


def test_each_fabric_has_a_root_of_its_own_though_storage_joins_them(discover):
    storage = [("storage", f"{name} mlx5_9") for name in HOSTS]
    found = switches(discover(Fabric(units(A, B) + units(C, spine="other") + storage))[1])
    assert [line for line in found if "Switches" in line] == [
        "fabric1 Switches=leaf[1-2]",
        "fabric2 Switches=leaf3",
    ]


def test_one_crossed_cable_is_pointed_out_and_joins_no_leaves(discover):
    cables = [cable for cable in units(A, B, C, rails=4) if cable[1] != "gpu2 mlx5_3"]
    site, cluster = discover(Fabric([*cables, ("leaf-gpu5-3", "gpu2 mlx5_3")]))
    assert "gpu2 has a rail on other leaf switches" in said(site, "odd-host")
    assert "leaf1 Nodes=gpu[1-4]" in switches(cluster)


def test_a_fabric_that_cannot_be_read_is_said_to_be_so(discover):
    fabric = Fabric(units(A, B, C))
    fabric.ask = lambda *_: Output(1, "", "sudo: a password is required")
    site, cluster = discover(fabric)
    assert "a password is required" in said(site, "not-carried")
    assert not cluster.spec.switches


def test_the_sites_own_topology_stays(discover):
    own = {"/etc/slurm/topology.conf": "SwitchName=s Nodes=gpu[1-12]\n"}
    assert switches(discover(Fabric(units(A, B, C)), files=own)[1]) == ["s Nodes=gpu[1-12]"]


def in_clique(cluster, clique):
    fabric = f"<cliqueId>{clique}</cliqueId><clusterUuid>{cluster}</clusterUuid>"
    return f'<gpu id="0">{fabric}\n' * 4


def test_hosts_with_the_same_cluster_and_clique_are_a_domain(discover):
    def cliques(name):
        if name == "gpu12":
            return in_clique("N/A", "N/A")
        return in_clique("aa-1" if name in A + B else "bb-2", 1 if name in B else 0)

    site, cluster = discover(Fabric([]), GB200, cliques)
    assert list(map(list, topology.domains(cluster).values())) == [A, B, C[:-1]]
    assert "gpu12 shares an NVLink domain with no other host" in said(site, "odd-host")


def test_grace_blackwell_hosts_outside_racks_are_not_taken_for_one(discover):
    _, cluster = discover(Fabric([]), GB200, lambda name: in_clique("00000000-0000", 0))
    assert topology.domains(cluster) == {}
