"""`init` against running hosts and a real slurmctld."""

import os
import re
import shlex
from random import Random

import pytest

from hpcdeploy.importers.slurm import from_slurm
from hpcdeploy.spec import loader
from tests.importing import SLURM_SAMPLES, rendered, slurm_sample, written
from tests.support import NO_ROUTE, SAMPLES, checks, hpcdeploy_json, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

HOSTS = "head1,node[1-3]"
# Not the times of folders, in which checks make and remove their own files.
STATE = "find /etc /opt /root /usr/local /apps /home -xdev -type d -print -o -printf '%p %s %T@\\n'"


@pytest.fixture
def admin(small, tmp_path):
    """Runs hpcdeploy as an admin whose SSH configuration leads to the lab, and nowhere else."""
    options = {
        "cwd": tmp_path,
        "prefix": NO_ROUTE,
        "env": {
            **os.environ,
            "PATH": f"{small.ssh_wrapper(tmp_path / 'bin')}:{os.environ['PATH']}",
        },
    }
    return lambda *arguments, code=0: hpcdeploy_json(*arguments, code=code, **options)


def described(file):
    cluster = loader.load(file)[0]
    hosts = {
        name: (host.group.system.name, host.group.spec.roles, host.addresses)
        for name, host in cluster.hosts.items()
    }
    hardware = {
        h.name: (h.group.spec.cpu_count, h.group.spec.memory) for h in cluster.with_role("compute")
    }
    partitions = {
        name: (
            [host.name for host in cluster.partition_hosts(name)],
            partition.max_time,
            partition.default,
        )
        for name, partition in cluster.partitions.items()
    }
    networks = {
        name: (network.subnet, network.mtu) for name, network in cluster.spec.networks.items()
    }
    return (
        cluster.name,
        hosts,
        hardware,
        partitions,
        networks,
        {store.path for store in cluster.spec.storage.values()},
    )


def test_a_discovered_lab_is_the_same_passes_and_needs_no_change(small, admin, tmp_path):
    before = set(small.sh("head1", STATE).splitlines())
    # This lab has no healing, which a new file turns on.
    assert [found["code"] for found in admin("init", "--discover", HOSTS)["problems"]] == ["added"]
    assert described(tmp_path / "cluster.yaml") == described(small.file)
    # `apply` ends with all the checks of `validate`.
    applied = admin("apply", "cluster.yaml")
    assert applied["changes"] == []
    assert checks(applied, "pass").keys() >= {
        "host.memory",
        "net.mtu.path",
        "storage.mounted",
        "scheduler.job",
    }
    assert checks(applied, "fail") == {}
    assert set(small.sh("head1", STATE).splitlines()) ^ before == set()


def test_lab_discovers_the_lab_beside_the_new_file_which_then_reaches_only_that_lab(small):
    file = small.file.with_name("found.yaml")
    hpcdeploy_json("init", "--discover", HOSTS, "--lab", "-o", file, prefix=NO_ROUTE)
    assert loader.load(file)[0].connection == "lab"
    assert described(file) == described(small.file)
    assert checks(hpcdeploy_json("validate", file, prefix=NO_ROUTE), "fail") == {}


def test_a_discovered_lab_validates_and_would_get_the_same_slurm_files(small, admin, tmp_path):
    admin("init", "--discover", HOSTS)
    assert checks(admin("validate", "cluster.yaml"), "fail") == {}
    file = tmp_path / "cluster.yaml"
    # `init` proposes it for every cluster.
    file.write_text(re.sub(r"  health_check: .*\n", "", file.read_text()))
    before = small.sh("head1", "cat /etc/slurm/slurm.conf")
    assert sorted(rendered(loader.load(file)[0])["slurm.conf"].split()) == sorted(before.split())


def test_discovery_points_out_the_odd_host_and_the_one_that_is_down(small, admin, tmp_path):
    def smi(gpus):
        script = "#!/bin/sh\n" + "echo 'NVIDIA L4, 580.65.06'\n" * gpus
        return (
            f"printf %s {shlex.quote(script)} > /usr/local/bin/nvidia-smi; "
            "chmod +x /usr/local/bin/nvidia-smi"
        )

    undo = "rm /usr/local/bin/nvidia-smi; ip link set eth0 mtu 9000"
    with (
        small.broken("node1", smi(4), undo),
        small.broken("node2", f"{smi(4)}; ip link set eth0 mtu 1500", undo),
        small.broken("node3", smi(3), undo),
    ):
        document = admin("init", "--discover", f"root@{HOSTS},node4", code=1)
        assert [
            found["message"] for found in document["problems"] if found["code"] == "odd-host"
        ] == [
            "node3 has 3 GPUs, and its peers have 4 GPUs.",
            "node2 has MTU 1500 on cluster (10.77.0.0/24), and the other hosts have 9000.",
        ]
        assert "node4" in problem(document, "unreachable")["message"]
        failed = checks(admin("validate", "cluster.yaml", "--only", "net", code=1), "fail")
        assert failed["net.mtu.link"] == ["node2"]
    assert (document["summary"]["hosts"], document["summary"]["gpus"]) == (5, 11)


def test_the_slurm_conf_of_a_running_site_leads_to_a_report_in_two_commands(small, admin, tmp_path):
    (tmp_path / "slurm.conf").write_text(small.sh("head1", "cat /etc/slurm/slurm.conf"))
    admin("init", "--from-slurm", "slurm.conf")
    assert checks(admin("validate", "cluster.yaml"), "pass")["scheduler.job"] == [
        "node1",
        "node2",
        "node3",
    ]


# A slurmctld of its own, in a network, a /etc/slurm and folders of its own. The last value of a key
# counts.
# Both sides lose what needs a database, and what Slurm 22.05 no longer has.
SHOW = """
mount -t tmpfs tmpfs /etc/slurm; mount -t tmpfs tmpfs /mnt; ip link set lo up; ip address add 10.0.0.1/32 dev lo
mount --bind /root/compared/hosts /etc/hosts
cp /root/compared/* /etc/slurm; cd /etc/slurm
sed -i -E '/^(FastSchedule|TaskPluginParam|SlurmctldHost|ControlMachine)/d' slurm.conf
printf '%s\\n' '' 'SlurmctldHost=head1(127.0.0.1)' SlurmUser=root StateSaveLocation=/mnt SlurmctldPidFile=/mnt/pid \
  SlurmctldLogFile=/mnt/log SlurmSchedLogFile=/mnt/sched AccountingStorageType=accounting_storage/none \
  JobCompType=jobcomp/none PreemptType=preempt/partition_prio PreemptMode=REQUEUE >> slurm.conf
grep -qi ^SelectType= slurm.conf || echo SelectType=select/cons_tres >> slurm.conf
sed -i -E 's/ (QOS|AllowQos)=[a-z]+//' slurm.conf
slurmctld -D -i >/mnt/out 2>&1 &
trap 'kill -9 $!' EXIT
timeout 20 sh -ec "until timeout 2 sinfo >/dev/null 2>&1; do kill -0 $!; done" || { tail /mnt/out >&2; exit 1; }
scontrol --oneliner show nodes; scontrol --all --oneliner show partitions; scontrol show topology; scontrol show config
"""
# Times, the keys that `init` says it adds, the order of a node's partitions, and the names of node
# sets.
DIFFERS = (
    r"^(Configuration data|BOOT_TIME|HASH_VAL|SlurmctldParameters|SelectTypeParameters).*"
    r"|\S*Time=20\d\d-\S*|\[root@.*?\]| Partitions=\S*| NodeSets=\S*"
)
OWN = """\
ClusterName=own
SlurmctldHost=head
GresTypes=gpu
NodeName=b[10,9],a1 NodeAddr=10.2.0.[7-9] Port=7001-7003 Procs=6
NodeName=big Boards=2 SocketsPerBoard=2 CoresPerSocket=4 RealMemory=498073 Reason="fan \\#2" State=DRAIN
NodeName=cores CPUs=8 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 Gres=gpu,gpu:no_consume:1
NodeName=threads CPUs=8 ThreadsPerCore=2 Gres=gpu:a:1,gpu:b:2
PartitionName=only Nodes=ALL MaxTime=1-12
"""


def as_slurm_sees(lab, site, files):
    files = {
        **files,
        "hosts": "".join(f"127.0.0.1 {name}\n" for name in ["localhost", "head1", *site.nodes]),
    }
    puts = (
        f"printf %s {shlex.quote(text)} > /root/compared/{name}" for name, text in files.items()
    )
    with lab.broken("head1", "; ".join(["mkdir /root/compared", *puts]), "rm -r /root/compared"):
        shown = lab.sh("head1", f"unshare --mount --net sh -ec {shlex.quote(SHOW)}")
    lines = (" ".join(re.sub(DIFFERS, "", line).split()) for line in shown.splitlines())
    return sorted(filter(None, lines))


@pytest.mark.parametrize("name", ["own", *SLURM_SAMPLES])
def test_slurmctld_sees_the_same_cluster_in_the_rendered_import(small, tmp_path, name):
    if name == "own":
        (folder := tmp_path / name).mkdir()
        (folder / "slurm.conf").write_text(OWN)
    elif SAMPLES.is_dir():
        folder = slurm_sample(name, tmp_path)
    else:
        pytest.skip("no samples")
    site = from_slurm(folder)
    theirs = as_slurm_sees(
        small, site, {file.name: file.read_text() for file in folder.glob("*.conf")}
    )
    ours = as_slurm_sees(small, site, rendered(written(site, tmp_path)))
    assert sum(line.startswith("NodeName=") for line in ours) == sum(
        "compute" in n.roles for n in site.nodes.values()
    )
    assert ours == theirs


def made_up_conf(random):
    """From a small grammar: defaults, ways to count CPUs, GPUs, weights, node sets and times."""
    layouts = (
        "CPUs=8",
        "Procs=6",
        "CPUs=16 Procs=8 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2",
        "Sockets=2 CoresPerSocket=3",
        "CPUs=8 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2",
        "Boards=2 SocketsPerBoard=1 CoresPerSocket=4",
        "cpus=12 threadspercore=2",
    )
    extras = ("RealMemory=64000", "Gres=gpu:4", "Features=a,b", "Weight=7", "TmpDisk=10")
    times = ("", "MaxTime=90", "MaxTime=1-12", "MaxTime=02:30:00", "maxtime=INFINITE")
    lines = ["ClusterName=made", "SlurmctldHost=head", "GresTypes=gpu"]
    groups = []
    for letter in "abcdef"[: random.randint(2, 6)]:
        if random.random() < 0.3:
            lines.append(f"NodeName=DEFAULT {random.choice(('RealMemory=1000', 'Weight=3'))}")
        groups.append(letter + random.choice(("1", "[1-3]", "[08-11]", "[1,5]")))
        keys = [random.choice(layouts), *random.sample(extras, random.randint(0, 3))]
        lines.append(f"NodeName={groups[-1]} " + random.choice((" ", " \\\n ")).join(keys))
    lines += [f"NodeSet=some Nodes={groups[0]}", "PartitionName=every Nodes=ALL Default=YES"]
    for number in range(random.randint(1, 4)):
        if random.random() < 0.3:
            lines.append("PartitionName=DEFAULT MaxTime=600 OverSubscribe=YES")
        nodes = random.choice(("some", "ALL", ",".join(random.sample(groups, 2))))
        lines.append(f"PartitionName=p{number} Nodes={nodes} {random.choice(times)}  # a note")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("seed", range(12))
def test_slurmctld_sees_the_same_in_a_made_up_file_and_in_its_import(small, tmp_path, seed):
    text = made_up_conf(Random(seed))
    (tmp_path / "slurm.conf").write_text(text)
    site = from_slurm(tmp_path)
    theirs = as_slurm_sees(small, site, {"slurm.conf": text})
    assert sum(line.startswith("NodeName=") for line in theirs) == len(site.nodes) - 1
    assert as_slurm_sees(small, site, rendered(written(site, tmp_path))) == theirs, text
