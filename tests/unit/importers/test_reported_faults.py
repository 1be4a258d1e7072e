"""Small inputs, after real files that were once imported wrongly."""

from pathlib import Path

import pytest

from hpcdeploy.base.problems import BadInput
from hpcdeploy.envs.request import package_names
from hpcdeploy.importers.slurm import from_slurm
from hpcdeploy.spec import loader
from tests.importing import meaning, rendered, said, written
from tests.support import NO_ROUTE, hpcdeploy_json

FAULTS = Path(__file__).parents[2] / "faults"


@pytest.fixture
def slurm(tmp_path):
    def slurm(name):
        site = from_slurm(FAULTS / "slurm" / name)
        cluster = written(site, tmp_path)
        return said(site), cluster, rendered(cluster)

    return slurm


@pytest.fixture
def inventory(tmp_path):
    def inventory(name, *flags):
        file = FAULTS / "inventory" / name
        document = hpcdeploy_json(
            "init", "--from-inventory", file, *flags, cwd=tmp_path, prefix=NO_ROUTE
        )
        return document, loader.load(tmp_path / "cluster.yaml")[0]

    return inventory


def names(cluster, role):
    return [host.name for host in cluster.with_role(role)]


def test_cpus_count_before_procs(slurm):
    assert meaning(slurm("cpus-and-procs")[2]["slurm.conf"])[0]["w1"]["cpus"] == "16"


def test_keys_that_slurm_has_lost_are_named_and_not_rendered(slurm):
    told, _, files = slurm("removed-keys")
    for key in ("CacheGroups", "JobCheckpointDir", "DefaultStorageType", "DefaultStorageHost"):
        assert (key in told, key in files["slurm.conf"]) == (True, False)


def test_what_a_shipped_file_includes_is_shipped(slurm):
    told, _, files = slurm("spank-include")
    assert "spank_boxes.so" in files["plugstack.conf"]
    assert "spank_boxes.so is not shipped" in told


def test_repeated_bare_gres_lines_are_a_warning(slurm):
    assert "gres.conf:3: warning" in slurm("gres-repeated")[0]


def test_a_node_in_no_partition_is_a_login_host(slurm):
    assert names(slurm("login-node")[1], "login") == ["door1"]


def test_nodes_that_differ_only_in_weight_stay_one_group(tmp_path):
    nodes = "".join(f"NodeName=n{n} CPUs=4 Weight={n}\n" for n in range(1, 34))
    text = f"ClusterName=a\nSlurmctldHost=h\n{nodes}PartitionName=p Nodes=ALL\n"
    (tmp_path / "slurm.conf").write_text(text)
    cluster = written(from_slurm(tmp_path), tmp_path)
    assert len(cluster.groups) == 2
    assert meaning(rendered(cluster)["slurm.conf"])[0] == meaning(text)[0]


def test_the_most_exact_group_gives_the_controller_and_the_guess_is_told(inventory):
    document, cluster = inventory("other-masters.ini")
    assert names(cluster, "controller") == ["boss1"]
    assert any("boss1: controller" in guess for guess in document["guesses"])


def test_several_clusters_are_noticed(inventory):
    (warning,) = inventory("three-clusters.ini")[0]["problems"]
    assert "3 clusters" in warning["message"]
    assert "--limit east" in warning["remedy"]


def test_one_of_several_clusters_is_picked(inventory):
    cluster = inventory("three-clusters.ini", "--limit", "west")[1]
    assert (names(cluster, "controller"), names(cluster, "compute")) == (["wboss"], ["w1", "w2"])


def test_hardware_is_read_and_localhost_is_no_node(inventory):
    document, cluster = inventory("hardware-vars.yml")
    assert (document["summary"]["gpus"], names(cluster, "login")) == (8, ["door1"])
    assert "localhost" not in cluster.hosts


def test_equal_warnings_are_one(inventory):
    assert len(inventory("empty-groups.ini")[0]["problems"]) == 1


def conda(load, name):
    return load(
        f"nodes: {{g: {{hosts: g1}}}}\nenvironments: {{x: {{file: {FAULTS}/conda/{name}}}}}"
    )


def test_selectors_choose_for_linux(load):
    assert not {"pywin32", "appnope"} & {*package_names(conda(load, "selector-comment.yml"), "x")}
    assert {"zlib", "colorama"} & {*package_names(conda(load, "selector-map.yml"), "x")} == {"zlib"}


def test_a_package_pinned_under_both_conda_and_pip_is_named_with_both_lines(load):
    with pytest.raises(BadInput) as refused:
        conda(load, "conda-and-pip.yml")
    (found,) = (p for p in refused.value.problems if p.severity == "error")
    assert (found.line, "line 4" in str(found)) == (7, True)
