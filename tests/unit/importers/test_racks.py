"""An import keeps each host in its rack."""

from types import SimpleNamespace

import pytest

from hpcdeploy.importers import found_topology
from hpcdeploy.importers.slurm import from_slurm
from hpcdeploy.spec.topology import domains
from tests.importing import said, written

BLOCKS = "BlockName=odd Nodes=gb[1,3]\nBlockName=even Nodes=gb[2,4]\n"
RACKS = {"rack1": ("gb1", "gb3"), "rack2": ("gb2", "gb4")}


def imported(folder, gres="gpu:gb200:4", topology=BLOCKS):
    conf = f"ClusterName=s\nSlurmctldHost=head\nGresTypes=gpu\nNodeName=gb[1-4] Gres={gres}\n"
    (folder / "slurm.conf").write_text(f"{conf}PartitionName=p Nodes=ALL\n")
    (folder / "topology.conf").write_text(topology)
    return from_slurm(folder)


@pytest.mark.parametrize("sockets", ["", "(S:0-1)", "(S:0,2)"])
def test_blocks_are_racks_and_sockets_hide_no_gpu(sockets, tmp_path):
    cluster = written(imported(tmp_path, f"gpu:gb200:4{sockets}"), tmp_path)
    assert cluster.hosts["gb1"].group.spec.gpu_count == 4
    assert domains(cluster) == RACKS


@pytest.mark.parametrize("gres", ["gpu:b200:8", "gpu:gb200:40"])
def test_other_blocks_are_no_racks(gres, tmp_path):
    assert "nvlink_domains" not in imported(tmp_path, gres).keys


@pytest.mark.parametrize("has_blocks", [True, False])
def test_discovery_does_not_lose_a_host_that_is_away(has_blocks, tmp_path, monkeypatch):
    site = imported(tmp_path, topology=BLOCKS if has_blocks else "")
    cliques = {"head": [], "gb1": ["a"], "gb2": ["b"], "gb3": ["a"]}
    found = {name: SimpleNamespace(cliques=own) for name, own in cliques.items()}
    monkeypatch.setattr(found_topology, "read_cliques", list)
    found_topology.add_domains(site, found)
    if has_blocks:
        assert (domains(written(site, tmp_path)), said(site, "odd-host")) == (RACKS, "")
    else:
        assert "gb4 did not answer, so it is in no NVLink domain" in said(site)
