from dataclasses import replace

import pytest

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.probe.stock import Stock, StockAdapter, TakeStock
from hpcdeploy.agent.probe.system import Describe
from hpcdeploy.importers import this_machine
from hpcdeploy.importers.discover import site_of
from hpcdeploy.importers.found_hardware import installed_memory
from hpcdeploy.importers.survey import Evidence
from hpcdeploy.remote.route import route
from hpcdeploy.spec import loader
from tests.importing import meaning, rendered, said, written
from tests.support import NO_ROUTE, hpcdeploy_json, problem

H100 = "NVIDIA H100 80GB HBM3, 580.65.06\n"
MOUNTS = """\
20 1 8:1 / / rw - ext4 /dev/sda1 rw
21 20 0:5 / /proc rw - proc proc rw
22 20 8:1 /srv/data /data rw - ext4 /dev/sda1 rw
23 20 9:0 / /scratch rw shared:3 - xfs /dev/md0 rw
24 20 0:40 / /apps rw - autofs systemd-1 rw
25 24 0:41 / /apps rw - nfs4 head:/apps rw
26 20 0:42 / /home rw - autofs auto.home rw
27 26 0:43 / /home/ada rw - nfs4 head:/home/ada rw
"""
LUSTRE = "28 20 0:44 / /lustre/work rw - lustre 10.2.0.9@o2ib:/work rw\n"
CONF = """\
ClusterName=site
SlurmctldHost=head
GresTypes=gpu
NodeName=gpu[1-4] CPUs=8 RealMemory=500000 Gres=gpu:h100:8 Weight=3
PartitionName=main Nodes=ALL Default=YES
PartitionName=last Nodes=gpu4
"""


def link(name, address, mtu, kind="ether"):
    entry = {"local": address, "prefixlen": 24, "scope": "global"}
    return {"ifname": name, "mtu": mtu, "link_type": kind, "addr_info": [entry]}


def host(
    number, gpus=H100 * 8, mtu=9000, rails=(400, 400), mounts=MOUNTS + LUSTRE, daemons=(), **machine
):
    facts = {
        "os_id": "ubuntu",
        "os_version": "24.04",
        "arch": "x86_64",
        "cpus": 8,
        "memory": 503 * 2**30 + number,
    }
    stock = Stock(
        hostname=f"gpu{number}" if gpus else "head",
        reached_at=f"10.1.0.{number + 10}",
        cores=[f"{socket}:{core}" for socket in "01" for core in "0011"],
        gpus_on_bus=gpus.count("\n"),
        speeds={"eno1": 25000},
        adapters=[
            StockAdapter(f"mlx5_{i}", "InfiniBand", bool(rate), rate, [])
            for i, rate in enumerate(rails)
        ],
        mountinfo=mounts,
        daemons=list(daemons),
        slurm_conf="/etc/slurm/slurm.conf" if any("slurm" in daemon for daemon in daemons) else "",
    )
    links = [
        link("eno1", f"10.1.0.{number + 10}", mtu),
        link("ib0", f"10.2.0.{number + 10}", 4092, "infiniband"),
    ]
    links += [link("docker0", "172.17.0.1", 1500), link("usb0", "192.168.7.2", 1500)]
    listing = Output(0 if gpus else 127, gpus, "")
    return Evidence(
        replace(Describe().answer(), **facts | machine),
        stock,
        listing,
        links,
        True,
        "slurm 24.11.5",
    )


class Folder(dict):
    read = dict.get

    def matching(self, pattern):
        return [path for path in self if path == pattern]

    def label(self, path):
        return f"head:{path}"


@pytest.fixture
def discovered(tmp_path):
    def discovered(evidence, conf=CONF, silent=()):
        site = site_of(
            [*evidence, *silent], "admin", evidence, lambda _, path: Folder({path: conf}), None
        )
        return site, written(site, tmp_path)

    return discovered


def four(**of_the_third):
    return {
        f"gpu{number}": host(number, **(of_the_third if number == 3 else {}))
        for number in range(1, 5)
    }


def with_slurm(**of_the_third):
    nodes = {
        f"gpu{n}": host(n, daemons=["slurmd"], **(of_the_third if n == 3 else {}))
        for n in range(1, 5)
    }
    return {"head": host(0, gpus="", daemons=["slurmctld"]), **nodes}


def test_hosts_that_are_alike_become_one_group_with_all_that_was_found(discovered):
    site, cluster = discovered(four())
    spec, (group,) = cluster.spec, cluster.spec.nodes.values()
    assert (site.problems, spec.os, spec.manage, spec.nvidia.driver) == (
        [],
        "ubuntu-24.04",
        (),
        "580",
    )
    assert (group.cpus.sockets, group.cpus.cores, group.cpus.threads, group.memory) == (
        2,
        2,
        2,
        512 * 2**30,
    )
    assert ([(gpus.model, gpus.count) for gpus in group.gpus], group.scratch) == (
        [("h100-sxm", 8)],
        "/scratch",
    )
    assert {
        name: (n.kind, str(n.subnet), n.mtu, n.adapters, n.speed * 8e-9)
        for name, n in spec.networks.items()
    } == {
        "cluster": ("ethernet", "10.1.0.0/24", 9000, None, 25),
        "infiniband": ("infiniband", "10.2.0.0/24", 4092, ("mlx5_0", "mlx5_1"), 400),
    }
    assert str(cluster.hosts["gpu4"].addresses["infiniband"]) == "10.2.0.14"
    assert [store.path for store in spec.storage.values()] == ["/apps", "/lustre/work"]
    way = route(cluster, cluster.hosts["gpu2"])
    assert (way.user, way.address, spec.scheduler, spec.checks) == ("admin", "gpu2", None, {})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"gpus": H100 * 7}, "gpu3 has 7 GPUs, and its peers have 8"),
        ({"gpus": ""}, "gpu3 has 0 GPUs"),
        ({"gpus": H100.replace("580", "570") * 8}, "gpu3 has driver 570"),
        (
            {"mtu": 1500},
            "gpu3 has MTU 1500 on cluster (10.1.0.0/24), and the other hosts have 9000",
        ),
        ({"memory": 472 * 2**30}, "gpu3 has 480GiB of memory, and its peers have 512GiB"),
        ({"cpus": 4}, "gpu3 has 4 CPUs"),
        ({"os_version": "22.04"}, "gpu3 has ubuntu 22.04"),
        ({"rails": (400, 0)}, "gpu3 has 1 active adapters on infiniband"),
        ({"rails": (400, 200)}, "gpu3 has a link of 200 Gb/s"),
        ({"mounts": MOUNTS}, "gpu3 does not mount /lustre/work"),
    ],
)
def test_the_odd_host_is_pointed_out(discovered, fault, words):
    site, cluster = discovered(four(**fault))
    (found,) = site.problems
    assert (found.code, words in found.message) == ("odd-host", True), found
    networks = cluster.spec.networks
    assert (networks["cluster"].mtu, len(networks["infiniband"].adapters)) == (9000, 2)


def test_a_head_with_less_than_the_nodes_is_not_held_to_their_links(discovered):
    site, cluster = discovered({**four(), "head": host(0, gpus="", rails=(100,))})
    fabric = cluster.spec.networks["infiniband"]
    assert (fabric.adapters, fabric.speed, site.problems) == (None, None, [])


def test_a_gpu_short_is_seen_among_many_hosts_without_any(discovered):
    evidence = {f"n{i}": host(i, gpus=H100 * {1: 8, 2: 7}.get(i, 0)) for i in range(1, 9)}
    site, cluster = discovered(evidence)
    assert [found.message for found in site.problems] == [
        "n2 has 7 GPUs, and its peers have 8 GPUs."
    ]
    assert [cluster.hosts[f"n{i}"].group.spec.gpu_count for i in (1, 2, 3)] == [8, 8, 0]


@pytest.mark.parametrize("seen", [7, 0])
def test_a_host_with_fewer_gpus_than_its_peers_is_held_to_their_number(discovered, seen):
    _, cluster = discovered(four(gpus=H100 * seen))
    assert cluster.hosts["gpu3"].group is cluster.hosts["gpu1"].group


def test_gpus_that_no_driver_shows_are_pointed_out(discovered):
    site, _ = discovered({"gpu1": replace(host(1), gpus=Output(127, "", "not found"))})
    assert "8 NVIDIA GPUs are on the PCI bus" in said(site, "odd-host")


def test_slurm_gives_roles_and_partitions_and_keeps_its_node_line(discovered):
    site, cluster = discovered(with_slurm())
    assert (cluster.name, cluster.spec.scheduler.version, said(site, "odd-host")) == (
        "site",
        "24.11",
        "",
    )
    assert cluster.controller.group.spec.roles == ("controller", "login")
    group = cluster.hosts["gpu1"].group.spec
    assert (group.memory, [(g.model, g.count, g.type) for g in group.gpus]) == (
        2**39,
        [("h100-sxm", 8, "h100")],
    )
    assert meaning(rendered(cluster)["slurm.conf"])[:2] == meaning(CONF)[:2]


@pytest.mark.parametrize(
    ("printed", "uid", "gid"),
    [
        ("202\n202\n", 202, None),
        ("990\n985\n", 990, 985),
        ("64030\n120\n", 64030, 120),
        ("64030\n64030\n", 64030, None),
        ("", 64030, None),
    ],
)
def test_slurms_user_keeps_its_ids(discovered, printed, uid, gid):
    hosts = {name: replace(own, slurm_ids=printed) for name, own in with_slurm().items()}
    site, cluster = discovered(hosts)
    assert (cluster.spec.scheduler.uid, cluster.spec.scheduler.gid) == (uid, gid)
    assert said(site, "odd-host") == ""


def test_the_controllers_ids_decide_and_hosts_with_others_are_pointed_out(discovered):
    hosts = {name: replace(own, slurm_ids="990\n985\n") for name, own in with_slurm().items()}
    hosts["head"] = replace(hosts["head"], slurm_ids="202\n202\n")
    site, cluster = discovered(hosts)
    assert (cluster.spec.scheduler.uid, cluster.spec.scheduler.gid) == (202, None)
    assert "gpu[1-4] has the ids 990:985 for the user slurm" in said(site, "odd-host")


def test_a_host_with_fewer_gpus_than_slurm_says_is_declared_with_slurms(discovered):
    site, cluster = discovered(with_slurm(gpus=H100 * 7))
    assert "gpu3 has 7 GPUs, and 8 in slurm.conf" in said(site, "odd-host")
    assert cluster.hosts["gpu3"].group.spec.gpu_count == 8


def test_hosts_given_by_address_get_their_names_and_are_reached_as_before(discovered):
    site, cluster = discovered(
        {own.stock.reached_at: own for name, own in with_slurm().items() if name != "gpu4"}
    )
    assert {name: route(cluster, own).address for name, own in cluster.hosts.items()} == {
        "head": "10.1.0.10",
        **{f"gpu{number}": f"10.1.0.1{number}" for number in (1, 2, 3)},
    }
    assert list(cluster.partitions) == ["main"]
    assert all(words in said(site, "not-carried") for words in ("Slurm's gpu4", "partition last"))


def test_a_host_that_did_not_answer_stays_in_the_file(discovered):
    evidence = with_slurm()
    del evidence["gpu4"]
    _, cluster = discovered(evidence, silent=["gpu4"])
    assert [host.name for host in cluster.partition_hosts("last")] == ["gpu4"]
    assert cluster.hosts["gpu4"].group.spec.gpu_count == 8


def test_a_broken_slurm_conf_costs_only_the_scheduler(discovered):
    site, cluster = discovered(with_slurm(), conf="ClusterName=x\nwhat")
    assert (
        cluster.scheduler,
        len(cluster.hosts),
        "head:/etc/slurm/slurm.conf:2" in said(site),
    ) == ("none", 5, True)


def test_pbs_an_unknown_system_and_no_sudo(discovered):
    server = replace(host(0, gpus="", daemons=["pbs_server"], os_id="sles"), has_root=False)
    site, cluster = discovered({"head": server, "gpu1": host(1, daemons=["pbs_mom"])})
    assert (cluster.scheduler, cluster.controller.name, cluster.spec.become) == (
        "pbs",
        "head",
        False,
    )
    assert [group.system and group.system.name for group in cluster.groups.values()] == [
        None,
        "ubuntu-24.04",
    ]
    assert "does not know sles" in said(site)


@pytest.mark.parametrize(
    ("seen", "installed"), [(7.75, 8), (187.5, 192), (376.6, 384), (1007.4, 1024), (2015.5, 2048)]
)
def test_memory_is_rounded_to_what_is_installed(seen, installed):
    assert installed_memory(int(seen * 2**30)) == installed * 2**30


def test_the_probe_reads_the_kernels_tables(tmp_path):
    port = "sys/class/infiniband/mlx5_0/ports/1"
    files = {
        f"{port}/state": "4: ACTIVE",
        f"{port}/rate": "400 Gb/sec (4X NDR)",
        f"{port}/link_layer": "InfiniBand",
        "sys/class/infiniband/mlx5_0/device/net/ib0/mtu": "4092",
        "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN",
        **{
            f"sys/class/net/{name}": "25000"
            for name in ("eno1/speed", "eno1/device/x", "veth0/speed")
        },
        "sys/class/net/eno2/speed": "-1",
        "sys/class/net/eno2/device/x": "",
        **{f"sys/bus/pci/devices/{slot}/vendor": "0x10de" for slot in "ab"},
        "sys/bus/pci/devices/a/class": "0x030200",
        "sys/bus/pci/devices/b/class": "0x068000",
        **{
            f"sys/devices/system/cpu/cpu0/topology/{name}": "3"
            for name in ("physical_package_id", "core_id")
        },
        "proc/7/comm": "pbs_server.bin",
        "proc/8/comm": "slurmdbd",
        "run/slurm/conf/slurm.conf": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    stock = TakeStock(str(tmp_path)).answer()
    assert stock.adapters == [
        StockAdapter("mlx5_0", "InfiniBand", True, 400, ["ib0"]),
        StockAdapter("mlx5_1", "", False, 0, []),
    ]
    assert (stock.speeds, stock.gpus_on_bus, stock.cores, stock.daemons) == (
        {"eno1": 25000},
        1,
        ["3:3"],
        ["pbs_server"],
    )
    assert stock.slurm_conf == f"{tmp_path}/run/slurm/conf/slurm.conf"


@pytest.mark.parametrize(
    ("hosts", "code", "kind"),
    [
        ("n[1-999999999]", 2, "usage"),
        ("-oProxyCommand=x@a", 2, "usage"),
        ("127.0.0.1", 1, "unreachable"),
    ],
)
def test_nothing_is_written_without_a_host(tmp_path, hosts, code, kind):
    assert problem(
        hpcdeploy_json("init", f"--discover={hosts}", code=code, cwd=tmp_path, prefix=NO_ROUTE),
        kind,
    )
    assert list(tmp_path.glob("*.yaml")) == []


def test_this_machine_lists_gpus_in_device_order_and_survives_a_name_that_could_be_several(
    tmp_path,
):
    listing = "".join(f"NVIDIA {name}, 580.65.06\n" for name in ("L4", "H100", "H100", "L4"))
    cluster, _ = loader.load(
        tmp_path / "c.yaml", text=this_machine.cluster_file(host(1).machine, listing)
    )
    found = [(gpus.model, gpus.count) for gpus in cluster.spec.nodes["here"].gpus]
    assert found == [("l4", 1), ("unknown", 2), ("l4", 1)]
