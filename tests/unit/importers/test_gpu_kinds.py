"""MIG instances and other makers' GPUs are not imported as NVIDIA's GPUs."""

from dataclasses import replace

import pytest

from hpcdeploy.importers import gpu_kinds
from hpcdeploy.importers.discover import site_of
from hpcdeploy.importers.inventory import from_inventory
from hpcdeploy.importers.slurm import from_slurm
from tests.importing import rendered, said, written
from tests.support import ROOT
from tests.unit.importers.test_discover import H100, Folder, host

CONF = "ClusterName=s\nSlurmctldHost=gpu1\nGresTypes=gpu\nNodeName=gpu1 CPUs=8 Gres={}\n"


def gpus(cluster):
    (group,) = (group for group in cluster.groups.values() if "compute" in group.spec.roles)
    return [(entry.model, entry.count, entry.mig) for entry in group.spec.gpus]


def test_fourteen_instances_are_two_gpus(tmp_path):
    cluster = written(from_slurm(ROOT / "tests/faults/slurm/mig"), tmp_path)
    assert gpus(cluster) == [("unknown", 2, ("1g.10gb",) * 7)]
    assert "Gres=gpu:1g.10gb:14" in rendered(cluster)["slurm.conf"]


@pytest.mark.parametrize(
    ("counts", "layouts"),
    [
        ({"3g.40gb": 8, "4g.40gb": 8}, [(8, 2)]),
        ({"a100_1g.10gb": 16}, [(4, 4)]),
        # Four of these fill its memory.
        ({"nvidia_h100_80gb_hbm3_1g.20gb": 12}, [(3, 4)]),
        ({"7g.80gb": 1, "2g.20gb": 3}, [(1, 1), (1, 3)]),
        ({"a100": 4}, []),
    ],
)
def test_instances_go_on_the_fewest_gpus(counts, layouts):
    assert [(one.number, len(one.mig)) for one in gpu_kinds.split_gpus(counts)] == layouts


def test_whole_gpus_beside_instances_keep_slurms_line(tmp_path):
    (tmp_path / "slurm.conf").write_text(CONF.format("gpu:a100:3,gpu:a100_3g.20gb:2"))
    cluster = written(from_slurm(tmp_path), tmp_path)
    assert [count for _, count, _ in gpus(cluster)] == [3, 1]
    assert "Gres=gpu:a100:3,gpu:a100_3g.20gb:2" in rendered(cluster)["slurm.conf"]


def test_discovery_takes_the_instances_from_the_host(tmp_path):
    listing = "GPU 0: H100\n  MIG 3g.40gb  Device 0:\nGPU 1: H100\n  MIG 3g.40gb  Device 0:\n"
    found = {"gpu1": replace(host(1, H100 * 2, daemons=["slurmctld"]), instances=listing)}
    conf = CONF.format("gpu:3g.40gb:2")
    site = site_of(["gpu1"], None, found, lambda _, path: Folder({path: conf}), None)
    cluster = written(site, tmp_path)
    assert gpus(cluster) == [("h100-sxm", 2, ("3g.40gb",))]
    assert "Gres=gpu:3g.40gb:2" in rendered(cluster)["slurm.conf"]


@pytest.mark.parametrize(
    ("gres", "gres_conf"),
    [
        ("gpu:8", (ROOT / "tests/faults/slurm/amd-gpus/gres.conf").read_text()),
        ("gpu:8", "AutoDetect=rsmi"),
        ("gpu:8", "NodeName=localhost AutoDetect=oneapi"),
        ("gpu:mi250:8", None),
    ],
)
def test_other_makers_gpus_stay_with_slurm_alone(tmp_path, gres, gres_conf):
    conf = (ROOT / "tests/faults/slurm/amd-gpus/slurm.conf").read_text()
    (tmp_path / "slurm.conf").write_text(conf.replace("gpu:8", gres))
    if gres_conf:
        (tmp_path / "gres.conf").write_text(gres_conf)
    site = from_slurm(tmp_path)
    cluster = written(site, tmp_path)
    assert "not NVIDIA's" in said(site, "other-gpus")
    assert gpus(cluster) == []
    files = rendered(cluster)
    assert f"Gres={gres}" in files["slurm.conf"]
    assert "GresTypes=gpu" in files["slurm.conf"]
    assert files.get("gres.conf", "").split() == (gres_conf or "").split()


@pytest.mark.parametrize("kind", ["a100", "2080ti", "gemini100", "h100_pcie", "1g.10gb"])
def test_nvidias_types_are_not_taken_for_another_makers(kind):
    assert not gpu_kinds.is_foreign(kind)


def test_an_inventory_with_amds_gpus_says_so(tmp_path):
    (tmp_path / "hosts.ini").write_text('[compute]\ngpu1 gpu_count=8 gpu_type="AMD MI300X"\n')
    site = from_inventory(tmp_path / "hosts.ini", None)
    assert said(site, "other-gpus")
    assert gpus(written(site, tmp_path)) == []
