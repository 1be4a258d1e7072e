"""What NVL72 racks get: IMEX, and Slurm's blocks."""

import pytest

from hpcdeploy.agent.changes import driver
from hpcdeploy.components import desired_state
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.spec import loader
from hpcdeploy.spec.driver import choice

FILE = """
    os: debian-13
    networks: {{lan: {{subnet: 10.0.0.0/24}}}}
    nodes:
      head: {{hosts: head, roles: [controller], addresses: {{lan: 10.0.0.200}}}}
      gb: {{hosts: "gb[1-{hosts}]", addresses: {{lan: 10.0.0.0 + n}}, gpus: {{model: gb200, count: 4}}}}
      {group}
    scheduler: {{{scheduler}}}
    {more}
"""
CPUS = 'cpu: {hosts: "cpu[1-2]", addresses: {lan: 10.0.0.100 + n}}'
RACKS = ["BlockName=gb-1 Nodes=gb[1-18]", "BlockName=gb-2 Nodes=gb[19-36]"]


@pytest.fixture
def racks(write):
    def racks(hosts=36, group="", scheduler="kind: slurm", more=""):
        text = FILE.format(hosts=hosts, group=group, scheduler=scheduler, more=more)
        cluster, warnings = loader.load(write(text))
        return cluster, " ".join(w.message for w in warnings if w.code == "racks")

    return racks


def topology(cluster):
    return conf.files(cluster).get("topology.conf", "").splitlines()[1:]


def resources(cluster, host):
    parts = desired_state(cluster, {}, [cluster.hosts[host]])
    return {resource.name: resource for part in parts for resource in part.resources}


def test_a_group_fills_racks_that_are_blocks_with_a_channel_for_each_job(racks):
    cluster, warnings = racks()
    assert (topology(cluster), warnings) == ([*RACKS, "BlockSizes=18"], "")
    assert conf.setting(cluster, "TopologyPlugin") == "topology/block"
    assert conf.setting(cluster, "SwitchType") == "switch/nvidia_imex"
    own = resources(cluster, "gb20")
    peers = own["/etc/nvidia-imex/nodes_config.cfg"].content.decode().split()
    assert peers == [f"10.0.0.{number}" for number in range(19, 37)]
    assert own["nvidia-imex"].disturbs_jobs
    assert "/usr/local/sbin/hpcdeploy-imex-channel" not in own


@pytest.mark.parametrize(
    ("keys", "last_line", "warning"),
    [
        ({"hosts": 35}, "BlockSizes=17", "smallest block has 17"),
        ({"hosts": 35, "scheduler": 'version: "25.05"'}, "BlockSizes=18", ""),
        ({"hosts": 20}, "SwitchName=hpcdeploy-top Switches=gb-[1-2]", "gb-2 is much smaller"),
        ({"group": CPUS}, "SwitchName=hpcdeploy-top Switches=gb-[1-2],hpcdeploy-others", "mixes"),
        ({"scheduler": 'version: "23.11"'}, "SwitchName=hpcdeploy-top Switches=gb-[1-2]", "24.05"),
    ],
)
def test_no_block_is_written_that_this_slurm_would_stop_at(racks, keys, last_line, warning):
    cluster, warnings = racks(**keys)
    assert topology(cluster)[-1] == last_line
    assert warning in warnings if warning else not warnings


def test_other_nodes_get_a_block_only_where_they_share_a_partition_with_racks(racks):
    mixed, _ = racks(group=CPUS, scheduler='version: "25.05"')
    assert "BlockName=hpcdeploy-others Nodes=cpu[1-2]" in topology(mixed)
    apart = "partitions: {gb: {nodes: gb, default: true}, cpu: {nodes: cpu}}"
    assert topology(racks(group=CPUS, scheduler=apart)[0]) == [*RACKS, "BlockSizes=18"]


def test_without_slurms_plugin_the_host_makes_a_channel(racks):
    cluster, _ = racks(scheduler='settings: {SwitchType: "", TopologyPlugin: ""}')
    assert (topology(cluster), conf.setting(cluster, "SwitchType")) == ([], "")
    assert "/usr/local/sbin/hpcdeploy-imex-channel" in resources(cluster, "gb1")


def test_hosts_in_no_rack_get_nothing(racks):
    cluster, _ = racks(more="nvlink_domains: {}")
    assert (topology(cluster), conf.setting(cluster, "SwitchType")) == ([], "")
    assert "nvidia-imex" not in resources(cluster, "gb1")


def test_a_domain_has_known_hosts_with_gpus_that_are_in_no_other(errors):
    def said(domains, scheduler="kind: slurm"):
        more = f"nvlink_domains: {domains}"
        text = FILE.format(hosts=4, group="", scheduler=scheduler, more=more)
        return " ".join(problem.message for problem in errors(text))

    assert "gb2 is in another" in said('{a: "gb[1-2]", b: "gb[2-3]"}')
    assert "head has no GPUs" in said("{a: all}")
    assert "gb9" in said("{a: gb9}")
    assert "gb9" in said("{a: gb}", "partitions: {p: {nodes: gb9}}")


@pytest.mark.parametrize(("version", "name"), [("570", "nvidia-imex-570"), ("580", "nvidia-imex")])
def test_imex_is_installed_at_the_drivers_exact_version(racks, version, name):
    source = f'nvidia: {{driver: "{version}", repository: "https://mirror.example.org/cuda"}}'
    cluster, _ = racks(more=source)
    group = cluster.groups["gb"]
    imex = choice(cluster, group, group.system).imex
    wanted = driver.Driver("apt", version, "nvidia-open", "closed", (), "true", None, imex=imex)
    step = driver.imex_step(wanted, driver.Installed({"nvidia-open": f"{version}.95.05"}))
    assert f"'{name}={version}.95.05-*'" in step.script


def test_nvml_takes_the_place_of_device_files_and_needs_a_type_that_it_finds(load, errors):
    text = """
        os: debian-13
        nodes: {g: {hosts: g1, roles: [controller, compute], gpus: {model: h100-sxm, type: %s}}}
        scheduler: {nvml: true}
    """
    assert "NodeName=g1 AutoDetect=nvml" in conf.files(load(text % "h100"))["gres.conf"]
    assert "nvidia_h100_80gb_hbm3" in errors(text % "big")[0].message


@pytest.mark.parametrize(
    ("domains", "words"),
    [
        ('{a: "gb[1-18]", b: "gb[19-36]"}', ""),
        ("{}", ""),
        ('{a: "gb[1-19]", b: "gb[20-36]"}', "It has 76 GPUs"),
        ('{a: "gb[1-18]", b: "gb[19-35]"}', "gb36 is in no NVLink domain"),
        ('{a: "gb[1-18]", b: "gb[19-36]", c: hgx}', "b[1-2] have no NVLinks to other hosts"),
    ],
)
def test_lint_warns_of_a_domain_that_cannot_be_a_rack(domains, words, write):
    group = 'hgx: {hosts: "b[1-2]", addresses: {lan: 10.0.0.100 + n}, gpus: {model: b200}}'
    text = FILE.format(hosts=36, group=group, scheduler="", more=f"nvlink_domains: {domains}")
    found = [w.message for w in loader.load(write(text))[1] if "nvlink_domains" in (w.path or "")]
    assert [words in message for message in found] == ([True] if words else [])
