"""Each check is shown a real fault, and must pin it on the right hosts."""

import pytest

from tests.support import checks, needs_root

pytestmark = needs_root


def failure(document, check):
    (found,) = [c for c in document["checks"] if (c["id"], c["status"]) == (check, "fail")]
    return found


def test_a_healthy_lab_passes_strictly_with_a_job_in_every_partition(small):
    document = small.json("validate", "--strict")
    jobs = {check["message"]: check["hosts"] for check in document["checks"] if check["id"] == "scheduler.job"}
    assert jobs == {"A job of ada ran in batch.": ["node1", "node2", "node3"], "A job of ada ran in short.": ["node1"]}


def test_a_switch_port_at_1500(small):
    with small.broken("switch", "ip link set node2 mtu 1500", "ip link set node2 mtu 9000"):
        document = small.json("validate", "--only", "net", code=1)
    assert checks(document, "fail") == {"net.mtu.path": ["node2"]}
    found = failure(document, "net.mtu.path")
    # A Linux bridge allows four more bytes, for a VLAN tag.
    assert found["measured"] in (1500, 1504)
    assert "switch ports" in found["remedy"]


def test_a_host_at_1500(small):
    with small.broken("node3", "ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000"):
        document = small.json("validate", "--only", "net", code=1)
    assert checks(document, "fail") == {"net.mtu.link": ["node3"], "net.mtu.path": ["node3"]}
    assert "own MTU is 1500" in failure(document, "net.mtu.path")["remedy"]


def test_a_node_that_cannot_start_jobs(small):
    # Slurm still has the node as idle, so only a real job shows it.
    with small.broken("node2", "chmod o-x /usr/bin/dash", "chmod o+x /usr/bin/dash"):
        document = small.json("validate", "--only", "scheduler", code=1)
    assert checks(document, "fail") == {"scheduler.job": ["node2"]}


@pytest.mark.slow
def test_a_stopped_controller_fails_and_the_job_that_could_not_run_is_skipped(small):
    with small.broken("head1", "systemctl stop slurmctld", "systemctl start slurmctld"):
        document = small.json("validate", "--only", "scheduler", "--limit", "node2", code=1)
    assert checks(document, "fail") == {"scheduler.nodes": ["head1"]}
    assert checks(document, "skip") == {"scheduler.job": ["node2"]}
    small.wait_until("head1", '[ "$(sinfo -h -p batch -o %T)" = idle ]')


def test_hardware_and_users_that_differ_from_the_file(small):
    more = "cpus: 4096, memory: 100TiB, gpus: {model: t4}, os: debian-13"
    with small.edited(("cpus: 2, memory: 4GiB", more), ("uid: 2001", "uid: 2009")):
        document = small.json("validate", "--only", "host,gpu", "--limit", "node1", code=1)
    assert checks(document, "fail").keys() == {"host.os", "host.cpus", "host.memory", "host.users", "gpu.count"}


def test_storage_that_is_not_there(small):
    with small.edited(("storage:\n", "storage:\n  data: {kind: external, path: /data, nodes: node3}\n")):
        assert checks(small.json("validate", "--only", "storage", code=1), "fail") == {"storage.mounted": ["node3"]}


def test_a_skipped_check_gives_its_reason_and_fails_only_when_strict(small):
    with small.edited(("users:", "checks: {net.mtu.path: {skip: ICMP is filtered}}\nusers:")):
        assert small.json("validate", "--only", "net")["checks"][-1]["message"] == "ICMP is filtered"
        small.json("validate", "--only", "net", "--strict", code=1)
