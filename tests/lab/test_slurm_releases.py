"""A short day on one release of Slurm. `make test-slurm` runs it on each."""

import json

import pytest

from tests.lab.harness import Lab, on_slurm
from tests.support import hpcdeploy, needs_root

pytestmark = [needs_root, pytest.mark.slow]

# From 26.05 on Slurm numbers tasks by switch, and the first switch has the last node.
FILE = on_slurm("""\
version: 1
name: releases
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24, mtu: 9000}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
switches:
  leaf1: {nodes: node2}
  leaf2: {nodes: node1}
storage:
  home: {kind: external, path: /home}
users:
  ada: {uid: 2001}
scheduler:
  accounting: true
  health_check: 30s
  partitions:
    batch: {default: true}
environments:
  tools: {packages: [bzip2]}
""")
MEET = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    server = socket.create_server(("", address[1]))
    server.settimeout(120)
    print("rank 0 met", server.accept()[0].recv(9).decode())
else:
    for attempt in range(120):
        try:
            socket.create_connection(address).send(os.environ["RANK"].encode())
            break
        except OSError:
            time.sleep(1)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("releases"), FILE) as lab:
        lab.apply()
        yield lab


def test_a_job_on_two_switches_finds_its_rank_0(lab):
    lab.as_ada("cat > meet.py", input=MEET)
    submit = "hpcdeploy submit --env tools --nodes 2 --wait --json -- /usr/bin/python3 meet.py"
    job = json.loads(lab.as_ada(submit))["job_id"]
    assert "rank 0 met 1" in lab.as_ada(f"hpcdeploy job logs {job}")


def test_a_node_is_drained_for_a_fault_and_returns_when_that_is_gone(lab):
    state = "sinfo -h -p batch -n node2 -o '%T %E'"
    hpcdeploy("lab", "fault", lab.file, "mtu", "node2")
    try:
        lab.wait_until("head1", f"{state} | grep -q 'drained net.mtu'", seconds=600)
    finally:
        hpcdeploy("lab", "fault", lab.file, "mtu", "node2", "--clear")
    lab.wait_until("head1", f"{state} | grep -q ^idle", seconds=600)


def test_a_rolling_reboot_waits_for_a_job(lab):
    boot_id = "cat /proc/sys/kernel/random/boot_id"
    before = lab.sh("node1", boot_id)
    with lab.job("-w", "node1") as job, lab.started(("node", "reboot"), "compute", "--yes") as run:
        run.until("Waiting for job")
        lab.finish(job)
        assert sorted(run.end()["rebooted"]) == ["node1", "node2"]
    assert lab.sh("node1", boot_id) != before
    assert set(lab.node_states().values()) == {"idle"}


def test_a_lost_controller_is_restored_under_a_job(lab, tmp_path):
    with lab.job("-w", "node1") as job:
        lab.json("backup", "-o", tmp_path / "backup.tar.gz")
        lab.reinstall("head1")
        lab.json("restore", tmp_path / "backup.tar.gz", "--yes", "--no-validate")
        lab.finish(job)
    lab.wait_until("head1", f"sacct -nX -j {job} -o State | grep -q COMPLETED")
    lab.assert_in_step()
