"""Exit code 0 means that the cluster can do its work, and what an admin set by hand stays."""

import json
import shlex

import pytest

from tests.regressions.site import LONGER_JOBS, Site, said
from tests.support import checks, hpcdeploy, needs_root

pytestmark = [needs_root, pytest.mark.regressions]

HEALTH_CHECK = ("scheduler:\n", "scheduler:\n  health_check: 30s\n")
SMALL_FRAMES = "ip link set eth0 mtu 1500"
REASONS = "sinfo -hNR -o '%N %E'"
HERE = """\
version: 1
name: here
connection: local
become: false
nodes: {here: {hosts: localhost}}
software: {prefix: PREFIX}
environments: {tools: {packages: [bzip2]}}
"""
RAILS = """\
version: 1
name: rails
os: debian-12
connection: lab
manage: [network]
ssh: {network: mgmt}
networks:
  mgmt: {subnet: 10.77.0.0/24}
  ib: {kind: infiniband, subnet: 10.78.0.0/24, interface: ib0}
nodes:
  gpu: {hosts: "gpu[1-2]", addresses: {mgmt: 10.77.0.10 + n, ib: 10.78.0.10 + n}}
"""
# Eight adapters, of which only the first has an interface with an address.
ADAPTERS = """
mkdir /run/net; cp -d /sys/class/net/* /run/net; mount -t tmpfs tmpfs /sys/class; cd /sys/class
cp -a /run/net .
for n in 0 1 2 3 4 5 6 7; do
  own=infiniband/mlx5_$n; mkdir -p $own/device/net/ib$n $own/ports/1
  echo 0x1021 > $own/device/device
  echo InfiniBand > $own/ports/1/link_layer; echo '5: LinkUp' > $own/ports/1/phys_state
done
"""
IP = """/bin/ip "$@" | sed -E 's/("ifname":"ib0"[^}]*"link_type":)"ether"/\\1"infiniband"/'"""


def test_the_same_fault_on_all_nodes_drains_one(site):
    site.edit(HEALTH_CHECK)
    site.deploy()
    for node in ("node1", "node2"):
        site.sh(node, SMALL_FRAMES)
    site.wait_until("head1", f"{REASONS} | grep -q .")
    # Two more rounds of the check.
    site.sh("head1", "sleep 65")
    assert len(site.sh("head1", REASONS).splitlines()) == 1
    for node in ("node1", "node2"):
        site.sh(node, "ip link set eth0 mtu 9000")
    site.wait_until("head1", f'[ -z "$({REASONS})" ]')


def test_a_partition_in_which_no_job_can_run_fails(site):
    site.sh("head1", "scontrol update 'NodeName=node[1-2]' State=DRAIN Reason=fans")
    assert [site.run(command)["code"] for command in ("validate", "apply")] == [1, 1]


def test_a_partition_that_an_admin_closed_stays_closed(site):
    site.sh("head1", "scontrol update PartitionName=batch State=DRAIN")
    site.edit(LONGER_JOBS)
    site.deploy()
    assert site.sh("head1", "sinfo -h -o '%a %l'") == "drain 45:00"


def test_another_live_change_to_a_partition_is_drift(site):
    site.sh("head1", "scontrol update PartitionName=batch MaxTime=5")
    assert site.run("plan", "--exit-code")["code"] == 3
    site.deploy()
    assert site.sh("head1", "sinfo -h -o %l") == "30:00"


def test_validate_keeps_the_reason_of_a_node_that_is_down(site):
    site.sh("head1", "scontrol update NodeName=node2 State=DOWN Reason='new board'")
    site.sh("node2", SMALL_FRAMES)
    assert site.run("validate", "--only", "net.mtu.link", "--drain")["code"] == 1
    assert site.sh("head1", REASONS) == "node2 new board"


def test_a_dead_slurmd_is_named_at_once(site):
    site.sh("node2", "systemctl stop slurmd")
    document = site.run("validate", "--only", "scheduler.nodes")
    assert checks(document, "fail") == {"scheduler.nodes": ["node2"]}


def test_a_partition_that_is_down_is_not_called_busy(site):
    site.sh("head1", "scontrol update PartitionName=batch State=DOWN")
    document = site.run("validate", "--only", "scheduler")
    assert "busy" not in said(document)
    assert "batch, which is down" in said(document)


def test_plan_refuses_a_group_that_is_not_there(site):
    site.edit(("[video, sudo]", "[video, sudo, vision]"))
    refusal = site.run("plan")
    assert (refusal["code"], "vision" in said(refusal["problems"])) == (2, True)


def submit(site, *options, script):
    words = ["hpcdeploy", "submit", "--env", "tools", "--wait", *options, "--", "sh", "-c", script]
    return site.as_ada(f"{shlex.join(words)} 2>&1")


def test_each_node_of_a_job_knows_its_rank(site):
    log = submit(site, "--nodes", "2", script="echo ranks=$NODE_RANK,$GROUP_RANK,$LOCAL_WORLD_SIZE")
    assert ("ranks=0,0,1" in log, "ranks=1,1,1" in log) == (True, True)


def test_a_sweep_reads_a_metric_as_hugging_faces_trainer_prints_it(site):
    site.as_ada("cat > train.py", input="print({'eval_loss': '0.25'})")
    sweep = "hpcdeploy sweep --json --env tools --trials 2 --param x=int:1:9 --metric eval_loss"
    document = json.loads(site.as_ada(f"{sweep} -- python train.py {{x}}", code=None))
    assert [trial["value"] for trial in document["trials"]] == [0.25, 0.25]


def test_nccl_gets_all_rails_though_one_has_an_address(tmp_path, variables):
    with Site(tmp_path, RAILS, variables) as site:
        site.deploy()
        site.sh("gpu1", ADAPTERS)
        site.install_programs("gpu1", ip=IP)
        site.deploy()
        rails = ",".join(f"mlx5_{number}:1" for number in range(8))
        assert site.sh("gpu1", "grep HCA /etc/nccl.conf") == f"NCCL_IB_HCA=={rails}"


def test_the_sites_own_nccl_interface_stays(site):
    for node in ("node1", "node2"):
        site.sh(node, "echo NCCL_SOCKET_IFNAME=bond7 > /etc/nccl.conf")
    log = submit(site, "--nodes", "2", script="echo link=${NCCL_SOCKET_IFNAME:-bond7}")
    assert log.count("link=bond7") == 2


def test_no_variable_of_hpcdeploys_leaks_into_a_job(offline, tmp_path, variables):
    assert offline(HERE.replace("PREFIX", str(tmp_path)), "apply", "--no-validate")["ok"]
    own = variables | {"HPCDEPLOY_SITE": str(tmp_path / "site.json")}
    done = hpcdeploy("submit", "--env", "tools", "--wait", "--", "env", env=own, cwd=tmp_path)
    log = done.stdout + done.stderr
    assert ("WORLD_SIZE=1" in log, "PYDANTIC" in log) == (True, False)


def test_an_entry_of_a_later_command_is_listed(site):
    history = "/var/lib/hpcdeploy/site/history"
    entry = json.loads(site.sh("head1", f"cat {history}/000001.json"))
    later = json.dumps(entry | {"id": 2, "command": "later"})
    site.sh("head1", f"cat > {history}/000002.json", input=later)
    document = site.run("history")
    assert document["problems"] == []
    assert [entry["command"] for entry in document["entries"]] == ["apply", "later"]
