"""Two simulated NVL72 racks under a real Slurm, and their topology, discovered.

FABRIC_RECORDING may name a file from ibnetdiscover, such as the one of 40 switches and 582 adapters
in NVIDIA/topograph. It then runs under ibsim.
"""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.importers.found_topology import add_switches
from hpcdeploy.importers.site import Node, Site
from hpcdeploy.spec import loader, topology
from tests.importing import rendered, written
from tests.lab.harness import Lab
from tests.lab.test_import import as_slurm_sees
from tests.support import NO_ROUTE, checks, finding, hpcdeploy_json, needs_root
from tests.unit.importers.test_discover import host

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: racks
os: debian-13
connection: lab
ssh: {network: mgmt}
networks:
  mgmt: {subnet: 10.77.0.0/24}
  ib: {subnet: 10.78.0.0/24, kind: infiniband}
switches: {a: {nodes: "gb[1-2]"}, b: {nodes: "gb[3-4]"}, top: {switches: [a, b]}}
nvlink_domains: {odd: "gb[1,3]", even: "gb[2,4]"}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {mgmt: 10.77.0.1}}
  gb200:
    hosts: gb[1-4]
    addresses: {mgmt: 10.77.0.10 + n, ib: 10.78.0.10 + n}
    cpus: 2
    gpus: {model: gb200, count: 4}
users: {ada: {uid: 2001, home: /tmp/ada}}
scheduler: {kind: slurm, health_check: off}
"""
NODES = ["gb1", "gb2", "gb3", "gb4"]
OURS = ("--only", "gpu.imex,gpu.domain,net.topology")
# A second ibsim beside the host's own.
RECORDED = """
. /etc/lab/fabric; export IBSIM_SOCKNAME=recorded; cd /tmp; cat > recorded.net
$TOOLS/usr/bin/ibsim -s -n -N 4096 -S 512 -P 32768 recorded.net > recorded.log 2>&1 &
trap 'kill $!' EXIT
until LD_PRELOAD=$UMAD2SIM timeout 60 /usr/sbin/ibnetdiscover 2>/dev/null; do kill -0 $!; sleep 1; done
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("racks"), FILE) as lab:
        lab.apply()
        yield lab


def test_whole_racks_pass_and_a_second_apply_has_nothing_to_do(lab):
    document = lab.json("validate", "--only", "gpu,net.topology")
    assert checks(document, "warn") == {}
    passed = checks(document, "pass")
    assert [sorted(passed[check]) for check in OURS[1].split(",")] == [NODES] * 3
    assert lab.json("plan")["changes"] == []


def test_a_job_that_fits_one_rack_waits_for_one_and_is_not_split(lab):
    def hosts_of(nodes):
        return sorted(lab.as_ada(f"srun -D /tmp -N{nodes} --gpus-per-node=4 hostname").split())

    def submit(*options):
        return lab.as_ada(shlex.join(["sbatch", "--parsable", "-D/tmp", "-o/dev/null", *options]))

    assert hosts_of(2) in (["gb1", "gb3"], ["gb2", "gb4"])
    assert hosts_of(4) == NODES
    first, second = (submit("-w", name, "--exclusive", "--wrap=sleep 600") for name in NODES[:2])
    lab.wait_until("head1", '[ "$(squeue -ht R | wc -l)" = 2 ]')
    # Each rack has one idle node now.
    job = submit("-N2", "--gpus-per-node=4", "--wrap=sleep 600")
    lab.wait_until("head1", f"squeue -hj {job} -o %r | grep -q Resources")
    lab.sh("head1", f"scancel {second}")
    lab.wait_until("head1", f"squeue -ht R -j {job} | grep -q .")
    assert lab.sh("head1", f"squeue -hj {job} -o %N; scancel {job} {first}") == "gb[2,4]"


def test_a_dead_imex_and_a_gpu_in_another_clique_are_named(lab):
    with lab.broken("gb3", "systemctl stop nvidia-imex", "systemctl start nvidia-imex"):
        document = lab.json("validate", *OURS, code=1)
    assert checks(document, "fail") == {"gpu.imex": ["gb3"]}
    assert "lacks gb3" in finding(document, "gpu.domain", "warn")["message"]
    edit = "sed -i '$s/clique={}/clique={}/' /etc/lab/gpus"
    with lab.broken("gb2", edit.format(32766, 7), edit.format(7, 32766)):
        document = lab.json("validate", *OURS, code=1)
    assert checks(document, "fail") == {"gpu.domain": ["gb2"]}
    assert "GPU 3" in finding(document, "gpu.domain")["message"]


def test_validate_says_when_the_file_and_the_cabling_differ(lab):
    with lab.edited(('"gb[1-2]"', '"gb[1-3]"'), ('"gb[3-4]"', "gb4")):
        document = lab.json("validate", "--only", "net.topology")
    assert checks(document, "warn") == {"net.topology": ["gb3"]}


def test_discovery_finds_the_racks_and_the_switches(lab, tmp_path):
    path = f"{lab.ssh_wrapper(tmp_path / 'bin')}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "prefix": NO_ROUTE, "env": os.environ | {"PATH": path}}
    # As at a site that has no topology yet.
    move = "mv /etc/slurm/topology.{} /etc/slurm/topology.{}"
    with lab.broken("head1", move.format("conf", "away"), move.format("away", "conf")):
        hpcdeploy_json("init", "--discover", "head1,gb[1-4]", **options)
    cluster, _ = loader.load(tmp_path / "cluster.yaml")
    assert topology.domains(cluster) == {"rack1": ("gb1", "gb3"), "rack2": ("gb2", "gb4")}
    assert [branch.below for branch in topology.declared_tree(cluster)] == [
        ("leaf1", "leaf2"),
        ("gb1", "gb2"),
        ("gb3", "gb4"),
    ]


@pytest.mark.skipif("FABRIC_RECORDING" not in os.environ, reason="needs FABRIC_RECORDING")
def test_slurmctld_accepts_the_topology_of_a_recorded_fabric(lab, tmp_path):
    recording = Path(os.environ["FABRIC_RECORDING"]).read_text()
    seen = lab.sh("gb1", RECORDED, input=recording)
    assert seen.count("\nCa\t") == recording.count("\nCa\t")
    # Its hosts are not here, so all but one are known only by their adapters' descriptions.
    names = sorted(set(re.findall(r'(?m)^Ca.*"(\S+-c\d+) \S+"', seen)))
    guid = re.search(rf'\((\w+)\)\s+# "{names[0]} ', seen)[1]
    ports = f"CA 'mlx5_0'\nPort 1:\nState: Active\nRate: 400\nPort GUID: 0x{guid}\n"
    site = Site("recorded", [], {name: Node(name, {"compute"}) for name in names})
    site.nodes["head"] = Node("head", {"controller"})
    site.keys["scheduler"] = {"kind": "slurm"}
    add_switches(site, {names[0]: replace(host(1), ports=ports)}, lambda *_: Output(0, seen, ""))
    files = rendered(written(site, tmp_path))
    print(files["topology.conf"], site.problems)
    shown = [line for line in as_slurm_sees(lab, site, files) if line.startswith("SwitchName=")]
    assert len(shown) == files["topology.conf"].count("SwitchName=") > 2
    assert topology.OTHERS not in files["topology.conf"]
